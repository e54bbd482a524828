"""A store that goes away is waited for. One that was misnamed or refuses is reported at once."""

import errno
import os
import shlex
import shutil
import socket
import threading
from contextlib import contextmanager

import pytest

import pipeline
from benchmarks.loopback import serving
from datamodules import ShardSet, UserError, check
from datamodules.core.errors import AccessDenied, StorageOutage
from datamodules.io import outages, storage
from tests.datamodules.samples import sampled_from
from tests.object_store import Faults
from tests.support import cli, wait_for


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setenv("VIDLANG_CACHE_GB", "0")
    monkeypatch.setenv(outages.SECONDS_VARIABLE, "60")
    monkeypatch.setattr(outages, "BRIEF_SECONDS", 0.05)
    monkeypatch.setattr(outages, "_SILENT_SECONDS", 0.1)
    monkeypatch.setattr(outages, "_LONGEST_PAUSE_SECONDS", 0.02)
    outages._announced_until.value = 0


@contextmanager
def ending_after(condition, end):
    """Calls `end` from another thread once `condition` holds, which it must before the block is over."""
    over, ended = threading.Event(), threading.Event()

    def watch():
        if wait_for(lambda: over.is_set() or condition()) and not over.is_set():
            ended.set()
            end()

    (thread := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()
    assert ended.is_set()


def once_announced(end):
    """The outage lasts until some process has reported it, which is past the patience with a typed path."""
    return ending_after(lambda: outages._announced_until.value, end)


@pytest.fixture
def web(features):
    with serving(features, intercept=(faults := Faults())) as server:
        yield server, faults


@pytest.mark.parametrize(
    ("fault", "matching"), [("fail", "index.json"), ("reset", "index.json"), ("fail", "HEAD|^GET.*tar"), ("cut", "tar")]
)
def test_every_kind_of_request_outlasts_an_outage(web, features, fault, matching):
    server, faults = web
    faults.begin(fault, matching)
    with ending_after(lambda: server.faults > 20, faults.end):
        assert sampled_from(server.url, 2) == sampled_from(features, 2)


def test_the_log_names_an_outage_once_for_all_workers_and_their_threads(web, features, capfd):
    server, faults = web
    cli(capfd, "check", "/absent")  # Sets logging up as the command does.
    faults.begin("fail", "GET.*tar")
    with ending_after(lambda: server.faults > 600 and outages._announced_until.value, faults.end):
        assert sampled_from(server.url, 4, workers=2) == sampled_from(features, 4)
    warning, relief = capfd.readouterr().err.splitlines()
    assert warning.endswith(".tar (the server answered 503); waiting up to 60 seconds for it") and "back" in relief


@pytest.mark.parametrize("matching", ["manifest", "index.json", "tar"])
def test_an_outage_that_lasts_keeps_its_type_out_of_workers_and_threads(web, monkeypatch, capfd, matching):
    monkeypatch.setenv(outages.SECONDS_VARIABLE, "0.1")
    server, faults = web
    with faults.during("fail", matching):
        with pytest.raises(StorageOutage, match=matching):
            sampled_from(server.url, workers=1)
        assert cli(capfd, "check", server.url, "--workers", 1)[0] == 69


def test_a_start_during_an_outage_gives_up_soon_unless_the_store_has_worked_before(web):
    server, faults = web
    faults.begin("reset")
    with pytest.raises(StorageOutage):
        ShardSet(server.url)
    with pytest.raises(StorageOutage):
        storage.exists(server.url + "/manifest.json")
    outages._announced_until.value = 0
    with once_announced(faults.end), storage.patiently():
        assert len(ShardSet(server.url)) == 60
        assert not storage.exists(server.url + "/absent")


def test_a_refused_connection_and_silence_are_outages(monkeypatch):
    monkeypatch.setattr(storage, "TIMEOUT_SECONDS", 0.1)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(StorageOutage, match="Cannot connect"):
            ShardSet(url)
        server.listen()
        with pytest.raises(StorageOutage, match="timed out"):
            ShardSet(url)


@pytest.mark.parametrize("scheme", ["http", pytest.param("s3", marks=pytest.mark.slow)])
def test_an_unknown_host_is_a_mistake_unless_it_has_been_reached_before(request, monkeypatch, scheme):
    def unknown(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    location = "http://localhost:1/set"
    if scheme == "s3":
        location = request.getfixturevalue("s3").url
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://localhost:1")
    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(UserError, match="no such host"):
        ShardSet(location)
    monkeypatch.setenv(outages.SECONDS_VARIABLE, "0.1")
    with pytest.raises(StorageOutage), storage.patiently():
        ShardSet(location)


def test_a_refusal_in_the_middle_of_a_job_is_tried_again_briefly_and_blames_no_record(web, features, monkeypatch):
    server, faults = web
    stored = ShardSet(server.url)[0]
    with faults.during("deny"), pytest.raises(AccessDenied, match="403"):
        stored.features("toy")
    monkeypatch.setattr(outages, "BRIEF_SECONDS", 60)
    faults.begin("deny")
    with once_announced(faults.end):
        assert stored.record == ShardSet(features)[0].record


@pytest.mark.parametrize("kind", ["prepared", "joined", "foreign"])
def test_a_mount_that_vanishes_is_waited_for(videos, tmp_path, kind):
    mount = tmp_path / "mount"
    folder = shutil.copytree(videos, mount / "videos", ignore=lambda *_: ["manifest.json"] * (kind == "foreign"))
    if kind == "joined":
        pipeline.extract(folder / "shard-000002.tar", "colours", folder := mount / "features", workers=0)
    expected = [stored.video_file().read() for stored in ShardSet(folder)]
    for use in (ShardSet.require_whole, lambda shards: shards.video, list)[2 * (kind == "foreign") :]:
        shards = ShardSet(folder)
        if kind == "prepared" and use.__name__ == "<lambda>":
            continue
        mount.rename(tmp_path / "away")
        with once_announced(lambda: (tmp_path / "away").rename(mount)):
            use(shards)
        assert [stored.video_file().read() for stored in shards] == expected


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE])
@pytest.mark.parametrize("call", ["os.pread", "os.stat", "pathlib.Path.read_bytes"])
def test_a_mount_that_fails_is_waited_for_and_blames_no_record(features, monkeypatch, call, number):
    def failing(*arguments, **options):
        raise OSError(number, os.strerror(number))

    def use():
        shards.require_whole()
        return shards[5].record

    shards, expected = ShardSet(features), ShardSet(features)[5].record
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(call, failing)
        with once_announced(patch.undo):
            assert use() == expected
    shards = ShardSet(features)
    monkeypatch.setenv(outages.SECONDS_VARIABLE, "0")
    with pytest.raises(StorageOutage, match=os.strerror(number)), pytest.MonkeyPatch.context() as patch:
        patch.setattr(call, failing)
        use()


def test_the_folder_that_features_join_to_is_waited_for(videos, tmp_path):
    with serving(videos, intercept=(faults := Faults())) as server:
        pipeline.extract(server.url + "/shard-000002.tar", "colours", tmp_path, workers=0)
        faults.begin()
        with ending_after(lambda: server.faults > 20, faults.end):
            assert ShardSet(tmp_path).video == ShardSet(videos).video


@pytest.mark.parametrize("failing", ["*", "*.index.json", "*.tar"])
def test_a_command_is_waited_for_and_its_manifest_never_taken_for_missing(features, tmp_path, monkeypatch, failing):
    monkeypatch.delenv("VIDLANG_CACHE_GB")
    script = f"if [[ $0 = {failing} && -e {tmp_path}/down ]]; then echo 503 >&2; exit 22; fi; cat $0"
    location = f"pipe:bash -c {shlex.quote(script)} {features}/shard-000001.tar"
    (tmp_path / "down").touch()
    with monkeypatch.context() as patch, pytest.raises(StorageOutage, match="503"):
        patch.setenv(outages.SECONDS_VARIABLE, "0")
        sampled_from(location, 1)
    with once_announced((tmp_path / "down").unlink), storage.patiently():
        assert sampled_from(location, 1) == sampled_from(features / "shard-000001.tar", 1)


def test_one_threads_error_ends_the_others_waiting(tmp_path):
    def work(number):
        if number:
            return storage.read_range(str(tmp_path / "absent"), 0, 1)
        wait_for(lambda: outages._announced_until.value)
        raise UserError("first")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="first"):
        patch.setenv(outages.SECONDS_VARIABLE, "86400")
        list(outages.in_threads(work, range(9), 3))


def test_a_mistyped_wait_is_named(features, monkeypatch):
    monkeypatch.setenv(outages.SECONDS_VARIABLE, "15m")
    with pytest.raises(UserError, match=outages.SECONDS_VARIABLE):
        ShardSet(features)


@pytest.mark.slow
def test_any_call_to_s3_outlasts_an_outage_and_nothing_looks_missing(s3):
    first, second = f"{s3.url}/a/first", f"{s3.url}/a/second"
    for arguments in (("pipe_file", first, b"1"), ("exists", first), ("mv", first, second), ("ls", f"{s3.url}/a")):
        s3.faults.begin()
        with pytest.raises(StorageOutage, match="503"):
            storage.call(*arguments)
        outages._announced_until.value = 0
        with once_announced(s3.faults.end), storage.patiently():
            assert storage.call(*arguments) is not False
    assert s3.files.cat(second) == b"1" and not storage.exists(first) and storage.exists(f"{s3.url}/a")


@pytest.mark.slow
def test_a_missing_bucket_is_named_and_never_created_and_a_denied_one_has_a_remedy(s3, features):
    buckets = s3.files.ls("")
    uses = (storage.make_folder, ShardSet, lambda folder: check(folder + "/{0,1}.tar"))
    for use in uses:
        with pytest.raises(UserError, match=r"s3://misspelt/run.*the bucket does not exist; correct its name"):
            use("s3://misspelt/run")
        with s3.outage("deny"), pytest.raises(UserError, match=r"access is denied \(.*403.*AWS_PROFILE"):
            use(f"{s3.url}/run")
    with s3.outage("deny", "^(GET|HEAD)"):
        storage.make_folder(f"{s3.url}/run")
    assert s3.files.ls("") == buckets and not s3.files.find(s3.url)


def test_a_local_folder_is_made_unless_a_file_is_in_the_way(tmp_path):
    storage.make_folder(str(tmp_path / "a" / "b"))
    assert list((tmp_path / "a" / "b").iterdir()) == []
    (tmp_path / "file").touch()
    for name in ("file", "file/below"):
        with pytest.raises(UserError, match="no folder"):
            storage.make_folder(str(tmp_path / name))
