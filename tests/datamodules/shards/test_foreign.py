"""Tars that other programs wrote."""

import gzip
import io
import json
import random
import shutil
import tarfile

import pytest
import webdataset

import pipeline
from benchmarks.loopback import serving
from datamodules import ShardSet, UserError, check
from datamodules.shards.external import records as foreign
from tests.datamodules.samples import sampled_from
from tests.every_model import MODELS, ShortRun
from tests.support import curve, lines


@pytest.fixture(scope="module")
def clips(synthetic):
    return [path.read_bytes() for path in sorted(synthetic.parent.glob("*.mp4"))]


def write_tar(path, members):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return path


def numbered(path, clips, first=0):
    numbers = range(first, first + len(clips))
    pairs = [((f"{n}.mp4", clip), (f"{n}.txt", b"clip %d" % n)) for n, clip in zip(numbers, clips, strict=True)]
    return write_tar(path, [member for pair in pairs for member in pair])


def contents(shards):
    return {s.record.video_id: ([c.text for c in s.record.captions], s.video_file().read()) for s in ShardSet(shards)}


@pytest.fixture
def video2dataset(shared, tmp_path):
    (tmp_path / "source").mkdir()
    return shutil.copy(shared / "data/shards/video2dataset_return_all_test.tar", tmp_path / "source")


def test_the_video2dataset_tar_has_three_videos_and_three_pictures(video2dataset):
    report = check(video2dataset, workers=0)
    assert (report.videos, report.captions, report.bad) == (6, 6, [])
    with tarfile.open(video2dataset) as tar:
        for stored in ShardSet(video2dataset):
            assert stored.captions[0].text == tar.extractfile(f"{stored.key}.txt").read().decode().strip()
    durations = sorted(round(stored.record.duration, 1) for stored in ShardSet(video2dataset))
    assert durations[:3] == [0, 0, 0] and durations[3] == 5 and durations[5] == 29.8


@pytest.mark.parametrize("model", [pytest.param(m, marks=[pytest.mark.acceptance] * (m != "univl")) for m in MODELS])
def test_the_video2dataset_tar_trains_untouched(video2dataset, tmp_path, model):
    ShortRun(model, video2dataset, tmp_path / "run", {"trainer.steps": 2, "trainer.workers": 1})()
    assert [row["gradient_norm"] > 0 for row in curve(tmp_path / "run")] == [True, True]
    assert not lines(tmp_path / "run" / "skipped.jsonl")


def test_a_webdataset_writers_tar_extracts_and_joins(clips, tmp_path):
    (tmp_path / "tars").mkdir()
    with webdataset.TarWriter(str(tmp_path / "tars" / "000.tar")) as tar:
        for number, clip in enumerate(clips[:3]):
            tar.write({"__key__": f"cooking/{number}", "mp4": clip, "json": {"caption": f"clip {number}"}, "cls": 3})
    expected = {f"cooking/{number}": ([f"clip {number}"], clip) for number, clip in enumerate(clips[:3])}
    assert contents(tmp_path / "tars") == expected
    pipeline.extract(tmp_path / "tars", "colours", tmp_path / "features", workers=0)
    assert contents(tmp_path / "features") == expected


@pytest.mark.parametrize("seed", range(3))
def test_members_pair_up_in_any_order_and_odd_ones_are_named(clips, tmp_path, seed):
    members = [
        *[
            ("./a.1.mp4", clips[0]),
            ("./a.1.txt", b"one"),
            ("./a.2.MP4", clips[1]),
            ("./a.2.TXT", b"\xef\xbb\xbftwo\r\n"),
        ],
        *[("b.left.mp4", clips[2]), ("b.right.mp4", clips[3]), ("b.txt", b"both")],
        *[("c.mp4", clips[4]), ("c.jpg", b"cover"), ("c.small.jpg", b"cover"), ("._c.mp4", b"macOS"), ("c.txt", b" ")],
        ("c.json", json.dumps({"Captions": ["切菜", "chops"]}).encode()),
        *[("twice.mp4", clips[5]), ("twice.mp4", clips[6]), ("twice.txt", b"which?")],
        *[("lost.txt", b"no video"), ("mute.mp4", clips[7]), ("c.other.mp4", clips[8])],
    ]
    random.Random(seed).shuffle(members)
    tar = write_tar(tmp_path / "odd.tar", members)
    assert contents(tar) == {
        "a.1": (["one"], clips[0]),
        "a.2": (["two"], clips[1]),
        "b.left": (["both"], clips[2]),
        "b.right": (["both"], clips[3]),
        "c": (["切菜", "chops"], clips[4]),
    }
    assert {problem.key: problem.reason for problem in check(tar, workers=0).bad} == {
        "twice": "the tar has 2 .mp4 members of this name",
        "lost": "it has no video or picture, only .txt",
        "mute": "it has no .txt or .json member to give its caption",
        "c%2Eother": "it has no .txt or .json member to give its caption",
    }


def test_unreadable_captions_are_named(clips, tmp_path):
    texts = {"a.txt": b"caf\xe9", "b.json": b"{", "c.json": b'{"caption": 3}', "d.json": b"{}", "e.txt": b"good"}
    tar = write_tar(tmp_path / "t.tar", [*texts.items(), *((f"{name}.mp4", clips[0]) for name in "abcde")])
    reasons = [problem.reason for problem in check(tar, workers=0).bad]
    assert (
        all(map(str.__contains__, reasons, ["UTF-8", "damaged", "neither a text", "no captions"])) and len(reasons) == 4
    )


@pytest.mark.parametrize("damage", ["inside a member", "at a header", "zeros", "noise"])
def test_a_cut_or_damaged_tar_gives_its_whole_records_and_is_named(clips, tmp_path, caplog, damage):
    tar = numbered(tmp_path / "t.tar", clips[:5])
    whole, content = contents(tar), tar.read_bytes()
    header = ShardSet(tar)[3].members["mp4"][0] - 512
    spoilt = {"zeros": bytes(512), "noise": b"x" * 512}.get(damage)
    tar.write_bytes(
        content[:header] + spoilt + content[header + 512 :] if spoilt else content[: header + 900 * ("in" in damage)]
    )
    found = contents(tar)
    assert all(whole[key] == record for key, record in found.items())
    assert 2 <= len(found) <= 3
    word = "damaged" if spoilt else "truncated"
    assert word in caplog.text and word in {p.key: p.reason for p in check(tar, workers=0).bad}["t.tar"]


def test_a_tar_is_scanned_once_and_again_when_it_changes(clips, tmp_path, monkeypatch):
    scans, scan = [], foreign.scan
    monkeypatch.setattr(foreign, "scan", lambda *arguments: scans.append(arguments) or scan(*arguments))
    tar = numbered(tmp_path / "tars" / "t.tar", clips[:3])
    assert contents(tar.parent) == contents(tar) and len(scans) == 1
    numbered(tar, clips[:3][::-1])
    assert contents(tar)["0"][1] == clips[2] and len(scans) == 2
    (index,) = (tar.parent / ".vidlang").iterdir()
    index.write_bytes(index.read_bytes()[:-9])
    assert contents(tar)["0"][1] == clips[2] and len(scans) == 3


def test_a_read_only_folder_a_url_and_a_pipe_give_the_same_run(clips, tmp_path):
    folder = tmp_path / "tars"
    for number in range(2):
        tar = numbered(folder / f"{number}.tar", clips[4 * number : 4 * number + 4], 4 * number)
        (tmp_path / f"{number}.tgz").write_bytes(gzip.compress(tar.read_bytes()))
    (folder / "manifest.json").write_text('{"made by": "another program"}')
    folder.chmod(0o555)
    expected = sampled_from(folder, 2)
    assert len(list(folder.iterdir())) == 3
    with serving(folder) as server:
        for place in (server.url + "/{0,1}.tar", f"pipe:gunzip -c {tmp_path}/{{0,1}}.tgz"):
            assert sampled_from(place, 2, workers=1) == expected
            assert ShardSet(place).fingerprint == ShardSet(folder).fingerprint
        sent = server.sent_bytes
        assert len(ShardSet(server.url + "/{0,1}.tar")) == 8 and server.sent_bytes - sent < 100


def test_what_holds_no_records_is_refused_with_the_cause(clips, tmp_path):
    (tmp_path / "zipped.tar").write_bytes(gzip.compress(numbered(tmp_path / "t.tar", clips[:1]).read_bytes()))
    (tmp_path / "page.tar").write_text("<html>Not found</html>")
    write_tar(tmp_path / "texts.tar", [("a.txt", b"alone")])
    (tmp_path / "begun" / ".unfinished").mkdir(parents=True)
    for name, cause in {
        "zipped.tar": "compressed",
        "t.tar.gz": "compressed",
        "page.tar": "is not a tar",
        "texts.tar": "no video or picture",
        "absent.tar": "is missing",
        "begun": "unfinished",
    }.items():
        with pytest.raises(UserError, match=cause):
            ShardSet(tmp_path / name)
