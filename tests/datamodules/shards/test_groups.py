"""The groups of another program's tar: we read what `webdataset` reads, or say why not."""

import gzip
import io
import json
import posixpath
import random
import shutil
import tarfile
import wave
from collections import Counter, defaultdict
from urllib.parse import unquote

import numpy as np
import pytest
import webdataset
from webdataset.tariterators import base_plus_ext

from datamodules import ShardSet, UserError, check
from datamodules.core.record import Label
from datamodules.io import cache
from datamodules.shards.folders import open_folder
from datamodules.shards.stores import Store
from tests.datamodules.media.clips import encode, numbered_frames
from tests.datamodules.media.test_pictures import NOISE, PIXELS, saved
from tests.datamodules.shards.test_foreign import contents, write_tar
from tests.support import curve, train_toy

CLIP = encode(numbered_frames(5))
JPEG = saved(PIXELS)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_keys_may_start_with_underscores(tmp_path):
    keys = ["__8dK3xQ_aE", "dir/__a", "__both__", "_one"]
    members = [(f"{key}.{e}", content) for key in keys for e, content in (("mp4", CLIP), ("txt", key.encode()))]
    macos = [("__MACOSX/._one.mp4", b"fork"), ("dir/.___a.mp4", b"fork"), ("dir/.DS_Store", b"view")]
    tar = write_tar(tmp_path / "t.tar", [*members, *macos, ("__meta__/about.json", b"{}")])
    assert contents(tar) == {key: ([key], CLIP) for key in keys} and check(tar, workers=0).bad == []


@pytest.mark.parametrize(
    ("texts", "captions"),
    [
        ({"caption.txt": b"one"}, ["one"]),
        ({"info.json": b'{"caption": "one"}'}, ["one"]),
        ({"text": b"one"}, ["one"]),
        ({"transcript": b"one"}, ["one"]),
        ({"txt.gz": gzip.compress(b"one")}, ["one"]),
        ({"JSON.GZ": gzip.compress(b'{"text": "one"}')}, ["one"]),
        ({"url.txt": b"no", "caption.txt": b"one", "json": b"{}"}, ["one"]),
        ({"url.txt": b"no", "json": b'{"caption": "one"}'}, ["one"]),
        ({"caption.txt": b"no", "txt": b"one"}, ["one"]),
        ({"en.txt": b"one", "de.txt": b"eins"}, ["eins", "one"]),
    ],
)
@pytest.mark.parametrize("key", ["k", "k.1"])
def test_every_spelling_of_a_caption_is_read(tmp_path, key, texts, captions):
    members = [(f"{key}.{suffix}", content) for suffix, content in {**texts, "mp4": CLIP}.items()]
    assert contents(write_tar(tmp_path / "t.tar", members)) == {key: (captions, CLIP)}


def test_a_dotted_id_never_gets_its_neighbours_caption(tmp_path):
    members = [("a.1.mp4", CLIP), ("a.1.caption.txt", b"one"), ("a.2.mp4", CLIP), ("a.3.txt", b"three")]
    tar = write_tar(tmp_path / "t.tar", [*members, ("b.video.mp4", CLIP), ("b.caption.txt", b"bee")])
    assert contents(tar) == {"a.1": (["one"], CLIP), "b.video": (["bee"], CLIP)}
    assert [problem.key for problem in check(tar, workers=0).bad] == ["a%2E2", "a%2E3"]


def test_pictures_of_other_formats_and_class_numbers_are_read(tmp_path):
    pictures = {"webp": saved(PIXELS, "WEBP"), "ppm": saved(PIXELS, "PPM"), "bmp": saved(PIXELS, "BMP"), "jpg": JPEG}
    members = [one for e, content in pictures.items() for one in ((f"{e}.cls", b"7\n"), (f"{e}.{e}", content))]
    tar = write_tar(tmp_path / "t.tar", members)
    assert contents(tar) == {extension: ([], content) for extension, content in pictures.items()}
    assert {stored.record.classes for stored in ShardSet(tar)} == {(Label("7", index=7),)}
    assert (report := check(tar, workers=0)).bad == [] and report.items == {"classes": 4}


def test_arrays_with_captions_train_as_features(tmp_path):
    arrays = {f"v{n}": np.random.default_rng(n).normal(size=(4 + n, 12)).astype(np.float32) for n in range(6)}
    odd = {"pickled": np.array([{}], dtype=object), "narrow": np.ones((4, 3)), "nan": np.full((4, 12), np.nan)}
    members = [(f"{key}.{'clip.npy' if key == 'v1' else 'npy'}", npy(rows)) for key, rows in (arrays | odd).items()]
    texts = [(f"{key}.txt", b"add the salt") for key in arrays | odd]
    tar = write_tar(tmp_path / "t.tar", members + texts)
    for stored, rows in zip(ShardSet(tar), arrays.values(), strict=False):
        np.testing.assert_array_equal(stored.features("features").read(0, len(rows)), rows.astype(np.float16))
        assert stored.record.duration == len(rows)
    report = check(tar, workers=0)
    assert report.videos == 6 and [problem.key for problem in report.bad] == list(odd)
    assert all(map(str.__contains__, [p.reason for p in report.bad], ["never loaded", "3 wide", "not finite"]))
    train_toy(write_tar(tmp_path / "good.tar", members[:6] + texts[:6]), tmp_path / "run", {"trainer.steps": 2})
    assert [row["loss"] > 0 for row in curve(tmp_path / "run")] == [True, True]


def test_our_features_are_not_given_a_rate_when_their_manifest_is_lost(features, tmp_path):
    shutil.copy(features / "shard-000000.tar", tmp_path)
    with pytest.raises(UserError, match=r"manifest\.json"):
        train_toy(tmp_path, tmp_path / "run", {"trainer.steps": 1})


def test_sounds_are_records_unless_they_lie_among_videos(tmp_path):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16000))
    members = [("s.wav", sound.getvalue()), ("s.txt", b"silence")]
    alone = write_tar(tmp_path / "sounds.tar", members)
    assert (report := check(alone, workers=0)).bad == [] and report.seconds == 1
    assert ShardSet(alone).has_sound and ShardSet(alone).video is None
    among = write_tar(tmp_path / "videos.tar", [*members, ("v.mp4", CLIP), ("v.txt", b"video")])
    assert [(p.key, p.reason) for p in check(among, workers=0).bad] == [
        ("s", "it has no video or picture, only .wav and .txt")
    ]


def first_release_index(tar, keys):
    """Leave beside the tar the index that the first release made of these keys, and return its fingerprint's part."""
    with tarfile.open(tar) as file:
        spans = {member.name: (member.offset_data, member.size) for member in file}
    records = {key: {extension: spans[f"{key}.{extension}"] for extension in ("mp4", "txt")} for key in keys}
    summary = {"stat": [tar.stat().st_size, str(tar.stat().st_mtime_ns)], "records": len(keys), "left_out": 0}
    summary |= {"format": "vidlang-tar-index", "version": 1, "fault": None, "digest": cache.name_for(records)[:16]}
    (tar.parent / ".vidlang").mkdir(exist_ok=True)
    body = {"records": records, "left_out": []}
    (tar.parent / ".vidlang" / f"{tar.name}.jsonl").write_text(f"{json.dumps(summary)}\n{json.dumps(body)}\n")
    return summary["digest"]


def test_an_earlier_releases_index_hides_nothing_and_unchanged_records_keep_their_digest(tmp_path):
    members = [("b.txt", b"b"), ("a.cls", b"1"), ("a.mp4", CLIP), ("a.txt", b"a"), ("a.info.json", b"{}")]
    same = write_tar(tmp_path / "same.tar", [*members, ("b.mp4", CLIP)])
    digest = first_release_index(same, ["b", "a"])
    assert [entry.digest for _, entry in ShardSet(same).shards] == [digest]
    more = write_tar(tmp_path / "more.tar", [*members[1:], ("__c.mp4", CLIP), ("__c.txt", b"c")])
    first_release_index(more, ["a"])
    assert [stored.key for stored in ShardSet(more)] == ["a", "__c"]


FOLDERS = ["", "", "./", "train/", "v1.0/", "Train/", "__x/", "__meta__/", "é 字/", "d" * 120 + "/"]
NAMES = ["a", "A", "0007", "__8dK3xQ_aE", "__both__", "-dash", "with space", "ünï", "100%25", "n" * 130, ".hidden"]
TAGS = ["", "", "", "", "", ".1", ".left", ".caption", ".info"]
VISUAL = ["jpg", "JPG", "jpeg", "png", "webp", "mp4"]
TEXTS = ["txt", "TXT", "text", "json", "cls", "txt.gz"]
OTHERS = ["npy", "wav", "pth", "pyd", "vtt", ""]
NOT_FILES = [tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.CHRTYPE, tarfile.BLKTYPE]


def generated_tar(path, rng):
    """Each member has bytes of its own, and is sound. Most keys have something to see and something to read."""
    names = []
    for _ in range(rng.randint(1, 7)):
        key = rng.choice(FOLDERS) + rng.choice(NAMES)
        suffixes = [rng.choice(some) for some in (VISUAL, TEXTS) if rng.random() < 0.85]
        suffixes += rng.choices(VISUAL + TEXTS + OTHERS, k=rng.choice([0, 0, 1, 3]))
        rng.shuffle(suffixes)
        names += [f"{key}{rng.choice(TAGS)}.{suffix}".rstrip(".") for suffix in suffixes]
    if rng.random() < 0.3:
        rng.shuffle(names)
    with tarfile.open(path, "w", format=rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])) as tar:
        for number, name in enumerate(["plain.jpg", "plain.txt", *names]):
            header, content = tarfile.TarInfo(name), content_for(name.lower(), number)
            if number > 1 and rng.random() < 0.05:
                header.type, header.linkname, content = rng.choice(NOT_FILES), "plain.jpg", b""
            elif number > 1 and rng.random() < 0.05:
                header.type = rng.choice([tarfile.AREGTYPE, tarfile.CONTTYPE])
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return path


PICTURES = {"jpg": "JPEG", "jpeg": "JPEG", "png": "PNG", "webp": "WEBP"}


def content_for(name, number):
    extension, text = name.rpartition(".")[2], b"%d" % number
    if extension in PICTURES:
        return saved(np.roll(NOISE, number, 0)[:8, :8], PICTURES[extension])
    mark = b"\0\0\0\x0cfree" + number.to_bytes(4)
    return {"mp4": CLIP + mark, "json": b'{"caption": "%s"}' % text, "gz": gzip.compress(text)}.get(extension, text)


def their_groups(tar):
    """By key, the suffix and bytes of each member. We join a key's members wherever they lie, so this does too."""
    groups = defaultdict(list)
    for sample in webdataset.tarfile_samples([{"url": str(tar)}], handler=webdataset.ignore_and_continue):
        groups[key_of(sample["__key__"])] += [item for item in sample.items() if not item[0].startswith("__")]
    return groups


def key_of(name):
    return posixpath.normpath(base_plus_ext(f"{name}.suffix")[0])


def number_in(suffix, content):
    content = gzip.decompress(content) if suffix.endswith("gz") else content
    return json.loads(content)["caption"] if suffix.endswith("json") else content.decode()


def test_the_records_of_200_generated_tars_are_webdatasets_groups_or_are_named(tmp_path):
    seen = Counter()
    tars = [generated_tar(tmp_path / f"{seed:03d}.tar", random.Random(seed)) for seed in range(200)]
    folder = open_folder(Store(str(tmp_path)))
    for tar in tars:
        groups, records = their_groups(tar), defaultdict(list)
        for number in range(folder.entries[tar.name].records):
            stored = folder.read(tar.name, number)
            records[key_of(unquote(stored.key))].append(stored)
        named = {key_of(unquote(problem.key)): problem.reason for problem in folder.left_out(tar.name)}
        assert records.keys() <= groups.keys() <= records.keys() | named.keys() and all(named.values()), tar
        assert all("for metadata" in named[key] for key in named.keys() - groups.keys()), tar  # It drops these unsaid.

        for key, members in groups.items():
            kinds = [suffix.removesuffix(".gz").rpartition(".")[2] for suffix, _ in members]
            visual = [content for kind, (_, content) in zip(kinds, members, strict=True) if kind in VISUAL]
            texts = {number_in(*member) for kind, member in zip(kinds, members, strict=True) if kind in TEXTS}
            for stored in records.get(key, ()):
                words = {caption.text for caption in stored.captions} | {label.name for label in stored.record.classes}
                assert stored.video_file().read() in visual and words and words <= texts, (tar, key)
            # A reason must be true: a group of one picture or video and some text is left out only for these.
            if len(visual) == 1 and texts and key not in records:
                assert "members of this name" in named[key] or "hidden" in named[key], (tar, key)
            seen["read" if key in records else named[key][:12]] += 1
    assert seen["read"] > 600 and len(seen) >= 5
