"""`prepare webdataset`."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import sys

import fsspec
import numpy as np
import pytest
import webdataset
from aiohttp import web

from benchmarks.loopback import serving
from datamodules import Features, ShardSet, UserError, check, prepare
from datamodules.core.errors import StorageOutage
from datamodules.io import storage
from launch.cli import main
from tests.datamodules import sources
from tests.datamodules.shards.test_foreign import contents, write_tar
from tests.datamodules.shards.test_groups import CLIP, JPEG, npy

SECRET = "hush%2Fhush"


def convert(tars, out, **options):
    return prepare("webdataset", None, tars, out, **{"workers": 0, "encoding": None} | options)


def stored_files(folder):
    """The manifest is left out, as its digest names the inputs."""
    return {name: content for name, content in sources.contents(folder).items() if name != "manifest.json"}


@pytest.fixture
def tars(tmp_path):
    """Two tars of three records, written by the library."""
    (folder := tmp_path / "tars").mkdir()
    for number in range(2):
        with webdataset.TarWriter(str(folder / f"{number}.tar")) as tar:
            tar.write({"__key__": f"__v{number}", "mp4": CLIP, "caption.txt": "a video"})
            tar.write({"__key__": f"dir/p{number}", "jpg": JPEG, "json": {"caption": ["one", "two"]}})
            tar.write({"__key__": f"c{number}", "jpg": JPEG, "cls": number})
    return folder


def test_every_kind_of_stream_gives_the_same_shards(tars, tmp_path, monkeypatch):
    report = convert(tars, tmp_path / "plain")
    assert (report.videos, report.captions, report.shards, report.left_out) == (6, 6, 2, [])
    assert [stored.record.classes for stored in ShardSet(tmp_path / "plain")] == [
        stored.record.classes for stored in ShardSet(tars)
    ]
    assert contents(tmp_path / "plain") == contents(tars) and check(tmp_path / "plain", workers=0).bad == []

    (packed := tmp_path / "packed").mkdir()
    for number in range(2):
        content = (tars / f"{number}.tar").read_bytes()
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{number}.tgz", gzip.compress(content))
        for suffix, compress in {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}.items():
            (packed / f"{number}.tar.{suffix}").write_bytes(compress(content))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    with serving(packed, fault_at=lambda number, path: "cut" if number == 1 else "whole") as server:
        streams = [f"{packed}/{{0..1}}.tar.gz", f"{packed}/0.tar.bz2::file://{packed}/1.tar.xz", f"{tars}/0.tar::-"]
        streams += [f"pipe:cat {packed}/{{0,1}}.tar.gz", f"{server.url}/{{0,1}}.tar.xz", f"memory://{tmp_path.name}"]
        for number, stream in enumerate(streams):
            convert(stream, tmp_path / str(number))
            assert stored_files(tmp_path / str(number)) == stored_files(tmp_path / "plain"), stream


def test_the_command_re_encodes_a_real_tar(shared, tmp_path, capsys):
    tar = shared / "data/shards/video2dataset_return_all_test.tar"
    flags = ["--out", str(tmp_path / "out"), "--short_side", "32", "--fps", "1", "--workers", "1"]
    assert main(["prepare", "webdataset", "--videos", f"pipe:gzip -1 < {tar}", *flags]) == 0
    assert "Wrote 6 videos with 6 captions to 1 shards" in capsys.readouterr().out
    assert ShardSet(tmp_path / "out").video.short_side == 32 and check(tmp_path / "out", workers=0).bad == []


def test_a_signature_is_never_stored_or_shown_and_a_new_one_goes_on(tars, tmp_path, capfd):
    (tars / "0.tar").write_bytes((tars / "0.tar").read_bytes()[:-9000] + b"x" * 9000)

    def intercept(request):
        expired = request.path == "/1.tar" and request.query.get("n") == "1"
        return web.Response(status=403) if expired or SECRET not in request.raw_path else None

    def run(url, number):
        out = ["--out", str(tmp_path / "out"), "--keep_source", "--workers", "0"]
        return main(["prepare", "webdataset", "--videos", f"{url}/{{0,1}}.tar?sig={SECRET}&n={number}", *out])

    def written():
        return b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())

    with serving(tars, intercept=intercept) as server:
        url = server.url.replace("//", "//me:hush@")
        assert run(url, 1) == 2 and b"hush" not in written()
        assert run(url, 2) == 0 and server.requests == 3
    shown = "".join(capfd.readouterr())
    assert "sign it again" in shown and "hush" not in shown and b"hush" not in written()
    assert json.loads((tmp_path / "out/left_out.jsonl").read_text().splitlines()[-1])["key"] == "0.tar"


def test_a_stalled_download_times_out(tars, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "TIMEOUT_SECONDS", 0.2)
    monkeypatch.setenv("VIDLANG_OUTAGE_SECONDS", "0")
    with serving(tars, fault_at=lambda *_: "stall") as server, pytest.raises(StorageOutage, match="nothing came"):
        convert(f"{server.url}/0.tar", tmp_path / "out")


def test_only_a_typed_command_is_run(tars, tmp_path, monkeypatch):
    monkeypatch.chdir(tars)
    command = "pipe:touch ran; cat 1.tar"
    write_tar(tars / command, [(f"{command}.jpg", JPEG), (f"{command}.txt", command.encode())])
    (tars / "list.tar").write_text(f"{command}\n")
    report = convert(".", tmp_path / "out")
    assert report.videos == 7 and [(p.key, p.reason) for p in report.left_out] == [("list.tar", "it is not a tar")]
    assert not (tars / "ran").exists()
    assert convert(command, tmp_path / "typed").videos == 3 and (tars / "ran").exists()


def test_long_tars_are_divided_alike_by_any_number_of_hosts(tars, tmp_path):
    convert(tars, tmp_path / "one", shard_records=2)
    for rank in (1, 0):
        report = convert(tars, tmp_path / "two", shard_records=2, rank=rank, world_size=2, workers=rank)
        assert report.unfinished_shards == rank
    assert sources.contents(tmp_path / "two") == sources.contents(tmp_path / "one")
    assert ShardSet(tmp_path / "one").counts.tolist() == [2, 1, 2, 1] and contents(tmp_path / "one") == contents(tars)
    assert list(contents(f"pipe:cat {tmp_path}/one/shard-000001-001.tar")) == ["c1"]
    assert convert(tars, tmp_path / "small", shard_megabytes=1e-6).shards == 6
    with pytest.raises(UserError, match="already holds shards"):
        convert(tars / "0.tar", tmp_path / "one", shard_records=2)


def test_what_is_left_out_is_named_and_damage_is_never_stored(tars, tmp_path):
    members = [(f"{n}.{e}", content) for n in range(4) for e, content in (("txt", b"words"), ("jpg", JPEG))]
    packed = gzip.compress(write_tar(tmp_path / "t.tar", members).read_bytes(), 0)
    (tars / "cut.tgz").write_bytes(packed[: packed.rindex(JPEG[:20]) + 20])
    (tars / "spoilt.tgz").write_bytes(packed.replace(b"words", b"wordz", 1))
    write_tar(tars / "empty.tar", [])
    write_tar(
        tars / "odd.tar", [("a b.mp4", b"no"), ("a b.txt", b"x"), ("b.jpg", JPEG), ("b.txt", b" "), ("é.txt", b"x")]
    )
    (tmp_path / "excluded.txt").write_text("c0\n")
    report = convert(tars, tmp_path / "out", exclude=tmp_path / "excluded.txt")
    assert (report.videos, report.excluded) == (8, 1) and "c0" not in contents(tmp_path / "out")
    reasons = {"3": "last record", "cut.tgz": "truncated", "empty.tar": "no records", "é": "no video"}
    reasons |= {"a b": "", "b": "no usable caption", "spoilt.tgz": "CRC"}
    assert [problem.key for problem in report.left_out] == list(reasons)
    assert all(reasons[problem.key] in problem.reason for problem in report.left_out)


def test_arrays_get_their_extractor_and_rate(tmp_path):
    arrays = {"narrow": np.ones((4, 3)), **{f"v{n}": sources.rows_of(n) for n in range(3)}}
    members = [
        (f"{key}.{e}", npy(some))
        for key, rows in arrays.items()
        for e, some in (("rgb.npy", rows), ("flow.npy", -rows))
    ]
    tar = write_tar(tmp_path / "t.tar", members + [(f"{key}.txt", b"words") for key in arrays])
    with pytest.raises(UserError, match="--array"):
        convert(None, tmp_path / "out", features=Features(tar, "i3d", 2))
    with pytest.raises(UserError, match="--features"):
        convert(write_tar(tmp_path / "one.tar", [members[0], ("narrow.txt", b"words")]), tmp_path / "out")
    report = convert(None, tmp_path / "out", features=Features([f"pipe:cat {tar}"], "i3d", 2, "rgb"))
    assert [problem.key for problem in report.left_out] == ["narrow"]
    assert [(one.width, one.rate) for one in ShardSet(tmp_path / "out").streams.values()] == [(4, 2)]
    for stored, rows in zip(ShardSet(tmp_path / "out"), list(arrays.values())[1:], strict=True):
        np.testing.assert_array_equal(stored.features("i3d").read(0, len(rows)), rows.astype(np.float16))
        assert stored.record.duration == len(rows) / 2


@pytest.mark.parametrize(
    ("named", "options", "message"),
    [
        (None, {}, "name them once"),
        ("tars/{0..2}.tar", {}, r"2\.tar does not exist"),
        ("tars::tars/0.tar", {}, "twice"),
        ("2*tars::1*other", {}, "weights"),
        (".", {}, r"holds no \.tar"),
        ("tars", {"split": "train"}, "leave out --split"),
        ("pipe:echo Please log in", {}, "is not a tar"),
        ("pipe:cat absent.tar", {}, "No such file"),
        ("memory://absent.tar", {}, "is missing"),
    ],
)
def test_a_mistake_is_named_and_the_corrected_command_works(tars, tmp_path, monkeypatch, named, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        convert(named, "out", **options)
    assert convert("tars", "out").videos == 6


def test_a_pattern_that_runs_too_far_is_corrected_without_losing_work(tars, tmp_path):
    with serving(tars) as server:
        with pytest.raises(UserError, match=r"2\.tar"):
            convert(f"{server.url}/{{0..2}}.tar", tmp_path / "out")
        for other in ("{1,0}.tar", "0.tar"):
            with pytest.raises(UserError, match="other inputs"):
                convert(f"{server.url}/{other}", tmp_path / "out")
        assert convert(f"{server.url}/{{0..1}}.tar", tmp_path / "out").videos == 6 and server.requests == 3


def test_the_tars_own_folder_is_not_written_to(tars, tmp_path):
    before = sources.contents(shutil.copytree(tars, tmp_path / "copy"))
    with pytest.raises(UserError, match="another --out"):
        convert(tars, tars)
    assert sources.contents(tars) == before
