"""Shards behind HTTP, S3 and commands, from servers on loopback that misbehave."""

import json
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import pipeline
from benchmarks.data_scale import empty_cache, fetched_by_ranks
from benchmarks.loopback import serving
from datamodules import Record, ShardSet, StorageError, UserError, check
from datamodules.core.errors import StorageOutage
from datamodules.io import cache, outages, storage
from datamodules.shards.format.manifest import Extractor, Manifest
from datamodules.shards.format.writer import encode_features, write_shard
from tests.datamodules.samples import sampled_from
from tests.support import assert_identical_runs, lines, train_toy, write_feature_shards


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(outages, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(storage, "TIMEOUT_SECONDS", 0.5)


def unreliable(number, path):
    return {3: "fail", 9: "cut", 15: "fail", 21: "stall"}.get(number % 24)


def cached_bytes():
    return sum(path.stat().st_size for path in cache.folder().rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """One record with a member of 2 MB."""
    folder, rows = tmp_path_factory.mktemp("large"), np.random.default_rng(0).normal(size=(1000, 1024))
    entry = write_shard(folder / "s.tar", [(Record("v", duration=1000), {"toy.npy": encode_features(rows)})])
    Manifest([entry], streams={"toy": Extractor("toy", "synthetic", 1024)}).write(folder)
    with serving(folder) as server:
        yield folder, server


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(spans=st.lists(st.tuples(st.integers(0, 999), st.integers(1, 300)), min_size=1, max_size=6))
def test_any_reads_give_the_bytes_on_disk(large, spans):
    near, far = (ShardSet(place)[0].features("toy") for place in (large[0], large[1].url))
    for first, count in spans:
        assert np.array_equal(far.read(first, min(1000, first + count)), near.read(first, min(1000, first + count)))


def test_a_few_rows_cost_a_few_pieces_and_a_whole_member_few_requests(large):
    server = large[1]
    sent, rows = server.sent_bytes, ShardSet(server.url)[0].features("toy")
    rows.read(500, 503)
    assert server.sent_bytes - sent < 100_000
    requests = server.requests
    for row in range(1000):
        rows.read(row, row + 1)
    assert server.requests - requests < 15


@pytest.mark.parametrize(("kind", "workers"), [("features", 0), ("videos", 2)])
def test_a_server_that_cuts_stalls_and_fails_gives_the_samples_on_disk(request, kind, workers):
    folder = request.getfixturevalue(kind)
    with serving(folder, fault_at=unreliable) as server:
        assert sampled_from(server.url, workers=workers) == sampled_from(folder)
        assert server.faults >= 4


def test_such_a_server_gives_the_run_that_the_disk_does(features, tmp_path, unbroken, monkeypatch):
    monkeypatch.setenv("VIDLANG_CACHE_GB", "0")
    with serving(features, fault_at=unreliable) as server:
        train_toy(server.url, tmp_path, {"trainer.workers": 1})
    assert_identical_runs(tmp_path, unbroken)
    assert not lines(tmp_path / "skipped.jsonl")


@pytest.mark.slow
def test_such_an_s3_server_gives_the_run_that_the_disk_does(s3, features, videos, tmp_path, unbroken, monkeypatch):
    monkeypatch.setattr(storage, "TIMEOUT_SECONDS", 2)
    s3.files.put(str(features), f"{s3.url}/features", recursive=True)
    s3.files.put([str(tar) for tar in videos.glob("*.tar")], f"{s3.url}/bare/")
    with serving(s3.endpoint, fault_at=unreliable) as server, s3.in_use(server.url, new_bucket=False):
        train_toy(f"{s3.url}/features", tmp_path / "run", {"trainer.workers": 1})
        assert sampled_from(f"{s3.url}/bare", workers=1) == sampled_from(videos)
        assert server.faults >= 8
    assert_identical_runs(tmp_path / "run", unbroken)


@pytest.mark.parametrize(("kind", "workers"), [("features", 1), ("videos", 0)])
def test_a_storage_failure_stops_the_run_and_blames_no_record(request, tmp_path, monkeypatch, kind, workers):
    monkeypatch.setenv("VIDLANG_CACHE_GB", "0")
    monkeypatch.setattr(outages, "outage_seconds", lambda: 0.3)
    fails = lambda number, path: "fail" if (tmp_path / "config.yaml").exists() else None  # noqa: E731
    with (
        serving(request.getfixturevalue(kind), fault_at=fails) as server,
        pytest.raises(StorageOutage, match=r"could not read .* seconds: the server answered 503"),
    ):
        train_toy(server.url, tmp_path, {"trainer.workers": workers})
    assert not lines(tmp_path / "skipped.jsonl")


def test_waiting_for_a_server_is_no_hang(videos):
    with serving(videos, latency=1.1) as server:
        assert sampled_from(server.url, 1, workers=1, decode_deadline=1) == sampled_from(videos, 1)


def test_a_missing_tar_is_told_from_a_failing_server_and_from_one_without_ranges(features, tmp_path, monkeypatch):
    monkeypatch.setenv("VIDLANG_OUTAGE_SECONDS", "0.3")
    folder = shutil.copytree(features, tmp_path / "copy")
    (folder / "shard-000002.tar").unlink()
    with serving(folder, fault_at=lambda number, path: "fail" if "5.tar" in path else "whole") as server:
        assert list(ShardSet(server.url + "/shard-00000{1,2}.tar").damaged_shards().values()) == ["is missing"]
        with pytest.raises(StorageOutage, match=r"shard-000005\.tar"):
            ShardSet(server.url).damaged_shards()
        with pytest.raises(UserError, match="does not serve byte ranges"):
            sampled_from(server.url + "/shard-000001.tar")


def test_the_cache_serves_a_second_epoch_unless_a_piece_is_damaged_or_the_tar_replaced(tmp_path):
    folder = write_feature_shards(tmp_path / "shards", [8])
    with serving(folder) as server:
        first, sent = sampled_from(server.url, 1), server.sent_bytes
        assert sampled_from(server.url, 1) == first
        assert server.sent_bytes - sent == sum(path.stat().st_size for path in folder.glob("*.json"))
        for piece in cache.folder().glob("pieces/*/*"):
            piece.write_bytes(bytes(piece.stat().st_size))
        assert sampled_from(server.url, 1) == first
        # Other features of the same size, under the same manifest.
        start, size = ShardSet(folder)[0].members["toy.npy"]
        with (folder / "shard-000000.tar").open("r+b") as tar:
            tar.seek(start + 128)
            tar.write(bytes(size - 128))
        assert sampled_from(server.url, 1) == sampled_from(folder, 1) != first


def test_the_cache_keeps_to_its_limit(monkeypatch):
    monkeypatch.setenv("VIDLANG_CACHE_GB", "0.001")
    for number in range(4000):
        cache.keep(cache.name_for(number), bytes(400))
    assert 600_000 < cached_bytes() <= 1_000_000
    assert cache.load(cache.name_for(3999), 400) == bytes(400)
    monkeypatch.setenv("VIDLANG_CACHE_GB", "lots")
    with pytest.raises(UserError, match="VIDLANG_CACHE_GB"):
        cache.limit_bytes()


def test_ranks_together_fetch_each_record_about_once(tmp_path):
    assert 0.9 < fetched_by_ranks(tmp_path, records=2, ranks=4)["fetched_over_stored"] < 1.5


def logged_cat(log, path):
    return f"pipe:bash -c 'echo $0 >> {log}; cat $0' {path}"


def test_piped_shards_are_staged_once_for_all_workers(features, tmp_path):
    pattern = logged_cat(tmp_path / "log", f"{features}/shard-{{000000..000006}}.tar")
    assert sampled_from(pattern, 10, workers=2) == sampled_from(features, 10)
    assert ShardSet(pattern).fingerprint == ShardSet(features).fingerprint
    fetched = [line for line in (tmp_path / "log").read_text().split() if line.endswith(".tar")]
    assert sorted(fetched) == sorted(map(str, features.glob("*.tar")))
    assert check(pattern, workers=1).videos == 60


def test_staged_tars_keep_to_the_limit(features, monkeypatch):
    sizes = [tar.stat().st_size for tar in features.glob("*.tar")]
    monkeypatch.setenv("VIDLANG_CACHE_GB", str(1.5 * max(sizes) / 1e9))
    pattern = f"pipe:cat {features}/shard-{{000000..000006}}.tar"
    assert sampled_from(pattern, 3) == sampled_from(features, 3)
    assert 0 < cached_bytes() <= 1.5 * max(sizes) < sum(sizes)
    with empty_cache(1e-6), pytest.raises(UserError, match="more than the cache holds"):
        sampled_from(pattern)


@pytest.mark.parametrize("fault", ["exit 1", "head -c 1000 $0; exit", "head -c 1000 $0; sleep 600"])
def test_a_command_that_fails_cuts_or_stalls_is_run_again(features, tmp_path, fault):
    once = f"if [[ $0 = *.tar ]] && mkdir {tmp_path}/failed; then {fault}; fi; cat $0"
    tar = features / "shard-000001.tar"
    assert sampled_from(f"pipe:bash -c {shlex.quote(once)} {tar}") == sampled_from(tar)
    assert (tmp_path / "failed").exists()


def test_a_command_that_keeps_failing_is_quoted(tmp_path):
    with pytest.raises(StorageError, match="No such file"):
        ShardSet(f"pipe:cat {tmp_path}/absent.tar")
    with pytest.raises(UserError, match="is not a tar"):
        ShardSet("pipe:echo Access denied")


def test_a_stored_file_cannot_name_a_command(videos, tmp_path):
    extract = partial(pipeline.extract, backbone="colours", workers=0)
    extract(f"pipe:cat {videos}/shard-000002.tar", out=tmp_path / "out")
    manifest = Path(tmp_path, "out", "manifest.json")
    assert json.loads(manifest.read_text())["joins"] is None
    for joins in (f"pipe:touch {tmp_path}/ran", f"pipe://; touch {tmp_path}/ran"):
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"joins": joins}))
        assert ShardSet(tmp_path / "out").video is None
    assert not (tmp_path / "ran").exists()
