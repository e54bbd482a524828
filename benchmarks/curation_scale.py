"""The time and memory of `curate` on stored embeddings, at several sizes.

    python -m benchmarks.curation_scale [RECORDS ...]

Each record has four rows of embeddings and one caption, and one in a hundred is a copy of another. The scorer is a CLIP
of one small layer, so the figures are those of `curate` itself and leave out a real text tower's time.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from datamodules import Caption, Record
from datamodules.shards.format.manifest import Extractor, Manifest, ShardEntry
from datamodules.shards.format.writer import encode_features, write_shard
from launch.processes.local import vidlang_command
from pipeline.backbones.hub import weights_label
from tests.image_text import COLOURS, write_clip_model

_SHARD_RECORDS, _ROWS, _WIDTH, _COPY_EVERY = 2000, 4, 768, 100
_MEASURING = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(chr(0), used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


def measure(sizes: list[int]) -> dict[int, dict[str, float]]:
    """Each size is a multiple of 2,000."""
    with TemporaryDirectory() as scratch:
        scorer = write_clip_model(Path(scratch, "scorer"), steps=0, width=_WIDTH)
        shards = _write_shards(Path(scratch, "shards"), max(sizes), weights_label(str(scorer)))
        return {size: _curate(shards, size, scorer, Path(scratch, f"view-{size}")) for size in sizes}


def _write_shards(folder: Path, records: int, weights: str) -> Path:
    folder.mkdir()
    rng, colours, entries = np.random.default_rng(0), np.array(list(COLOURS)), list[ShardEntry]()
    for first in range(0, records, _SHARD_RECORDS):
        rows = rng.standard_normal((_SHARD_RECORDS, _ROWS, _WIDTH), np.float32)
        rows[1::_COPY_EVERY] = rows[::_COPY_EVERY]
        texts = [" ".join(words) for words in rng.choice(colours, (_SHARD_RECORDS, 8)).tolist()]
        made = (
            (Record(f"v{first + n}", (Caption(text),), duration=_ROWS), {"clip.npy": encode_features(rows[n])})
            for n, text in enumerate(texts)
        )
        entries.append(write_shard(folder / f"shard-{len(entries):06d}.tar", made))
    Manifest(entries, streams={"clip": Extractor("clip", weights, _WIDTH)}).write(folder)
    return folder


def _curate(shards: Path, records: int, scorer: Path, out: Path) -> dict[str, float]:
    pattern = f"{shards}/shard-{{000000..{records // _SHARD_RECORDS - 1:06d}}}.tar"
    flags = ["--out", str(out), "--scorer", str(scorer), "--min_score=-0.06", "--json"]
    printed, figures = run_measured(["curate", pattern, *flags])
    report = json.loads(printed)
    return figures | {"kept_videos": report["kept_videos"], "duplicates": report["dropped_videos"].get("duplicate", 0)}


def run_measured(arguments: list[object]) -> tuple[str, dict[str, float]]:
    """What a vidlang command printed, its time, and the peak memory of its largest process."""
    start = time.perf_counter()
    # Through a small parent, as a process's peak would otherwise start from this one's size.
    command = [sys.executable, "-c", _MEASURING, *vidlang_command(), *map(str, arguments)]
    printed, _, usage = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.rpartition("\0")
    cpu_seconds, kilobytes = map(float, usage.split())
    seconds = time.perf_counter() - start
    return printed, {"seconds": seconds, "cpu_seconds": cpu_seconds, "peak_gigabytes": kilobytes * 1024 / 1e9}


if __name__ == "__main__":
    print(json.dumps(measure([*map(int, sys.argv[1:])] or [100_000, 300_000, 1_000_000]), indent=1))
