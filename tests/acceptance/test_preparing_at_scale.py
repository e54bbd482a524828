"""One host's view of a `prepare` of 1.2 million videos into 100,000 shards."""

import json
import os
import shutil

import pytest

from datamodules import ShardSet
from datamodules.shards.format.job import UNFINISHED_NAME
from launch.processes.local import vidlang_command
from tests.processes import started

VIDEOS, SHARDS, HOSTS = 1_200_000, 100_000, 1000


@pytest.mark.acceptance
@pytest.mark.timeout(3600)
def test_a_host_writes_its_share_and_the_manifest_in_bounded_memory(synthetic, tmp_path):
    videos, out, log = tmp_path / "videos", tmp_path / "out", tmp_path / "log"
    videos.mkdir()
    with (tmp_path / "table.csv").open("w") as table:
        table.write("video,caption\n")
        for number in range(VIDEOS):
            if number % 50_000 == 0:  # A file can have only so many links.
                original = shutil.copy(synthetic.parent / "clip0000.mp4", tmp_path / f"{number}.mp4")
            os.link(original, f"{videos}/{number:011d}.mp4")
            table.write(f"{number:011d}.mp4,video number {number}\n")

    def peak_megabytes():
        flags = "--annotations", table.name, "--videos", videos, "--out", out, "--keep_source", "--workers", 1
        sharing = "--shard_records", VIDEOS // SHARDS, "--rank", 0, "--world_size", HOSTS
        with started([*vidlang_command(), "prepare", "table", *flags, *sharing], log) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, log.read_text()
        return usage.ru_maxrss // 1024

    peaks = [peak_megabytes()]
    assert "Wrote 1200 videos with 1200 captions to 100 shards" in log.read_text()
    # The other hosts are played by copies of a receipt, beside empty tars.
    receipt = json.loads((out / UNFINISHED_NAME / "shard-000000.tar.json").read_text())
    for name in (f"shard-{number:06d}.tar" for number in range(SHARDS) if number % HOSTS):
        receipt["shard"]["name"] = name
        (out / UNFINISHED_NAME / f"{name}.json").write_text(json.dumps(receipt))
        (out / name).touch()
    peaks.append(peak_megabytes())
    shards = ShardSet(out)
    print(f"peaks of {peaks} MB; a manifest of {(out / 'manifest.json').stat().st_size} bytes")
    assert (len(shards), len(shards.shards), shards.read(99_000, 11).key) == (VIDEOS, SHARDS, f"{99_001 * 12 - 1:011d}")
    assert max(peaks) < 2000 and not (out / UNFINISHED_NAME).exists()
    shutil.rmtree(tmp_path)
