import http.server
import io
import json
import re
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from datamodules import Caption, Record, ShardSet, StorageError, UserError
from datamodules.shards import storage
from datamodules.shards.manifest import Manifest
from datamodules.shards.writer import key_for, write_shard
from tests.ranks import SignalDuring
from tests.support import curve, lines, train_toy, write_feature_shards


def test_the_webdataset_library_reads_what_the_index_points_at(videos, features):
    for folder in (videos, features):
        tars = sorted(map(str, folder.glob("*.tar")))
        for sample, ours in zip(webdataset.WebDataset(tars, shardshuffle=False), ShardSet(folder), strict=True):
            assert sample["__key__"] == ours.key and Record.from_json(sample["json"]) == ours.record
            if "mp4" in sample:
                assert sample["mp4"] == ours.video_file().read()
            else:
                assert np.array_equal(np.load(io.BytesIO(sample["toy.npy"]))[1:3], ours.features("toy").read(1, 3))


@given(st.lists(st.text(min_size=1), unique=True))
def test_distinct_ids_get_distinct_keys_without_dots(ids):
    keys = {key_for(video_id) for video_id in ids}
    assert len(keys) == len(ids) and all(re.fullmatch(r"[\w%-]+", key, re.ASCII) for key in keys)


def test_long_and_odd_ids_survive(tmp_path):
    records = [Record(name, (Caption('naïve "text"\n切'),)) for name in ("a.b/c d", "视频" * 40, "a%2Eb")]
    Manifest([write_shard(tmp_path / "s.tar", [(record, {"mp4": b"x" * 512}) for record in records])]).write(tmp_path)
    assert [(s.record, s.video_file().read()) for s in ShardSet(tmp_path)] == [(r, b"x" * 512) for r in records]


def test_brace_patterns_choose_tars_and_join_folders(features, tmp_path):
    assert ShardSet(f"{features}/shard-{{000001..000003}}.tar").counts.tolist() == [14, 7, 1]
    for name in ("a", "b"):
        write_feature_shards(tmp_path / name, [2, 3])
    assert ShardSet(f"{tmp_path}/{{a,b}}").counts.tolist() == [2, 3, 2, 3]
    for pattern, message in (
        (f"{features}/shard-{{000006..000007}}.tar", "lists no shard"),
        (f"{tmp_path}/{{a,a}}", "twice"),
    ):
        with pytest.raises(UserError, match=message):
            ShardSet(pattern)


def test_a_newer_format_and_a_stale_index_are_refused(features, tmp_path):
    folder = shutil.copytree(features, tmp_path / "copy")
    shutil.copy(folder / "shard-000001.index.json", folder / "shard-000000.index.json")
    with pytest.raises(UserError, match="does not belong"):
        ShardSet(folder)[0]
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(UserError, match="format version 2"):
        ShardSet(folder)


@contextmanager
def serving(folder, fails=lambda number: False):
    """A loopback server with byte ranges. It yields its URL and the size of each answer from a tar."""
    sent = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = Path(folder, self.path[1:])
            content = path.read_bytes()
            if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                content = content[int(asked[1]) : int(asked[2]) + 1]
                sent.append(len(content))
                if fails(len(sent)):
                    return self.send_error(503)
            self.send_response(206 if asked else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return self.command == "GET" and self.wfile.write(content)

        do_HEAD = do_GET

        def log_message(self, *arguments): ...

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()


def test_features_are_read_by_row_range(features):
    with serving(features) as (url, sent):
        rows = ShardSet(url)[5].features("toy").read(1, 3)
    assert np.array_equal(rows, ShardSet(features)[5].features("toy").read(1, 3))
    assert sent == [128, 2 * 12 * 2]


def test_a_flaky_server_gives_the_run_that_the_disk_does(features, tmp_path, unbroken, monkeypatch):
    monkeypatch.setattr(storage, "RETRY_DELAYS_SECONDS", (0, 0))
    with serving(features, fails=lambda number: number % 5 == 0) as (url, _):
        train_toy(url, tmp_path, {"trainer.workers": 1}, callbacks=[SignalDuring(3)])
    assert curve(tmp_path) == curve(unbroken)[:3] and not lines(tmp_path / "skipped.jsonl")


@pytest.mark.parametrize("kind", ["features", "videos"])
def test_a_storage_failure_stops_the_run_and_blames_no_record(request, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(storage, "RETRY_DELAYS_SECONDS", (0,))
    folder = request.getfixturevalue(kind)
    # The vocabulary reads each record once, and the first sample's JSON and first bytes of video come next.
    with serving(folder, fails=lambda number: number > len(ShardSet(folder)) + 1) as (url, _):  # noqa: SIM117
        with pytest.raises(StorageError, match=r"could not read .* in 2 attempts"):
            train_toy(url, tmp_path)
    assert (tmp_path / "config.yaml").exists() and not lines(tmp_path / "skipped.jsonl")
