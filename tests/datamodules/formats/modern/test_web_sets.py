import csv
import io
import json
import sqlite3
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from datamodules import ShardSet
from datamodules.core.errors import UserError
from datamodules.core.record import Caption, Record, Segment
from datamodules.formats import read_annotations
from datamodules.formats.web.grouping import grouped
from datamodules.media import write_video
from launch.cli import main

A, B = "-Qx7mTz0aB1", "Zk3_pW9dEf2"
FIRST, SECOND = f"{A}_200_1500", f"{A}_62000_63800"
CLIPS = [(A, "0:00:00.200", "0:00:01.500", "A cook, chopping."), (A, "0:01:02.000", "0:01:03.800", "The cook's pan.")]
WHOLE = Record(A, (Caption(CLIPS[0][3], 0.2, 1.5), Caption(CLIPS[1][3], 62, 63.8)))
CUT = [Record(FIRST, (Caption(CLIPS[0][3]),)), Record(SECOND, (Caption(CLIPS[1][3]),))]


def as_csv(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def by_upload(clips):
    return {upload: [clip[1:] for clip in clips if clip[0] == upload] for upload, *_ in clips}.items()


def panda70m(write, clips, name="panda70m_training_2m.csv"):
    rows = [
        (upload, f"https://www.youtube.com/watch?v={upload}", [[*c[:2]] for c in own], [c[2] for c in own], [0.44])
        for upload, own in by_upload(clips)
    ]
    return write(name, as_csv(("videoID", "url", "timestamp", "caption", "matching_score"), *rows))


def internvid(write, clips):
    keys = ("YoutubeID", "Start_timestamp", "End_timestamp", "Caption", "UMT_Score")
    rows = [(upload, f"0{start}", f"0{end}", text, 0.4) for upload, start, end, text in clips]
    return write("InternVid-10M-flt.jsonl", as_lines(dict(zip(keys, row, strict=True)) for row in rows))


def hdvila(write, clips):
    uploads, texts = [], []
    for upload, own in by_upload(clips):
        spans = [{"clip_id": f"{upload}.{n}.mp4", "span": [f"0{c[0]}", f"0{c[1]}"]} for n, c in enumerate(own, 1)]
        uploads.append({"video_id": upload, "url": f"https://www.youtube.com/watch?v={upload}", "clip": spans})
        texts += [{"clip_id": f"{upload}.{n}", "text": c[2]} for n, c in enumerate(own, 1)]
    write("hdvila_clip_text_100m.jsonl", as_lines(reversed(texts)))
    return write("hdvila_part0.jsonl", as_lines(uploads))


WRITERS = {"panda70m": panda70m, "internvid": internvid, "hdvila": hdvila}
each_set = pytest.mark.parametrize("format", WRITERS)


def found(format, annotations, videos, split=None):
    return [(source.record, source.path) for source in read_annotations(format, annotations, videos, split)]


def download(write, name, clips):
    write(f"videos/00000/{name}.json", json.dumps({"url": f"https://www.youtube.com/watch?v={A}", "clips": clips}))
    return write(f"videos/00000/{name}.mp4")


@each_set
def test_a_whole_upload_gets_timed_captions_however_its_rows_lie(format, write, videos, tmp_path):
    other = (B, "0:00:20.000", "0:00:25.000", "一只狗")
    WRITERS[format](write, [CLIPS[1], other, CLIPS[0]])
    video = write(f"videos/part1/Cooking [{A}].webm")
    lone = Record(B, (Caption("一只狗"),), excerpt=(20, 25))
    assert found(format, tmp_path, videos) == [(WHOLE, video), (lone, videos / f"{B}.mp4")]


@pytest.mark.parametrize(
    ("format", "names"),
    [
        ("internvid", [f"{A}_00:00:00.200_00:00:01.500.mp4", f"{A}_00:01:02.000_00:01:03.800.mp4"]),
        ("hdvila", [f"video_clips/{A}/{A}.1.mp4", f"video_clips/{A}/{A}.2.mp4"]),
        ("panda70m", [f"{FIRST}.mp4", f"{SECOND}.mkv"]),
    ],
)
def test_cut_clips_are_records_and_no_footage_is_stored_twice(format, names, write, videos):
    annotations, first = WRITERS[format](write, CLIPS), write(f"videos/{names[0]}")
    assert found(format, annotations, videos) == [(CUT[0], first), (CUT[1], videos / f"{SECOND}.mp4")]
    whole = write(f"videos/download_videos/{A}.mp4")
    assert found(format, annotations, videos) == [(WHOLE, whole)]
    second = write(f"videos/{names[1]}")
    assert found(format, annotations, videos) == [(CUT[0], first), (CUT[1], second)]


@each_set
def test_numbered_downloads_are_paired_by_address_and_span_not_by_number(format, write, videos):
    second = download(write, "0000000_00000", "[('00:01:02.000', '00:01:03.800')]")
    first = download(write, "0000000_00001", [[0.2, 1.5]])
    assert found(format, WRITERS[format](write, CLIPS), videos) == [(CUT[0], first), (CUT[1], second)]


def test_a_numbered_download_without_clips_is_whole_and_a_broken_note_is_named(write, videos, caplog):
    whole = download(write, "0000000", None)
    download(write, "0000001_00000", None).with_suffix(".json").write_text('{"url": "htt')
    assert found("panda70m", panda70m(write, CLIPS), videos) == [(WHOLE, whole)]
    assert "1 numbered videos count as missing" in caplog.text and "0000001_00000.json" in caplog.text


@each_set
def test_a_bad_clip_is_left_out_with_its_reason(format, write, videos):
    bad = [(A, "0:00:09.000", "0:00:08.000", "reversed"), (A, "0:00:10.000", "0:00:11.000", " ")]
    [source] = read_annotations(format, WRITERS[format](write, CLIPS + bad), videos)
    assert source.record == WHOLE
    assert [reason.rpartition(": ")[2] for reason in source.dropped] == [
        "the caption ends at 8.0 s, before its start at 9.0 s",
        "the caption is empty",
    ]


@each_set
@pytest.mark.parametrize(
    ("clip", "message"),
    [(("#NAME?", *CLIPS[0][1:]), "'#NAME\\?' is not a YouTube id"), ((A, "soon", "0:00:01", "x"), "is not a time")],
)
def test_a_bad_id_or_time_is_refused_with_its_line(format, clip, message, write, videos):
    with pytest.raises(UserError, match=rf"line \d.*{message}"):
        read_annotations(format, WRITERS[format](write, [clip]), videos)


def test_pandas_nested_subsets_count_a_clip_once_and_can_be_chosen(write, records, tmp_path):
    panda70m(write, CLIPS[:1])
    panda70m(write, CLIPS, "panda70m_training_full.csv")
    panda70m(write, [(B, *CLIPS[0][1:])], "panda70m_testing.csv")
    assert records("panda70m", tmp_path, "train") == records("panda70m", tmp_path, "full") == {A: WHOLE}
    assert len(records("panda70m", tmp_path, "2m")[A].captions) == 1
    assert list(records("panda70m", tmp_path, "test")) == [B]


@pytest.mark.parametrize(
    ("times", "captions", "message"),
    [
        ("[[0, 1]]", "[open('{mark}', 'w').name]", "the caption is .*write a list of plain values"),
        ("[[0, 1]]", "['cut short", "the caption is"),
        ("[[0, 1]]", "a sentence", "the caption is"),
        pytest.param("[" * 5000, "['a']", "the timestamp is", id="deep"),
        ("[[0, 1], [1, 2]]", "['a']", "found 2 timestamps and 1 captions"),
        ("[[0, 1, 2]]", "['a']", ".* is not a span"),
    ],
)
def test_a_cell_that_is_no_plain_list_is_refused_and_never_run(times, captions, message, write, videos):
    mark = videos / "ran"
    path = write("a.csv", as_csv(("videoID", "timestamp", "caption"), (A, times, captions.format(mark=mark))))
    with pytest.raises(UserError, match=f"line 2: {message}"):
        read_annotations("panda70m", path, videos)
    assert not mark.exists()


def test_lists_read_alike_as_python_json_and_stored_lists(write, records):
    row = {"videoID": A, "timestamp": [[0, 1], [1, 2]], "caption": ['a "b\'s" 🐼', "c\\d"]}
    paths = [write("a.jsonl", as_lines([row]))]
    paths += [write(f"{n.__name__}.csv", as_csv(row, [A, *map(n, list(row.values())[1:])])) for n in (repr, json.dumps)]
    for path in paths:
        assert [caption.text for caption in records("panda70m", path)[A].captions] == row["caption"]


def test_pandas_zip_is_refused_with_the_remedy(write, videos):
    with pytest.raises(UserError, match="unzip it"):
        read_annotations("panda70m", write("panda70m_training_2m.csv.zip"), videos)


def test_hdvila_without_its_text_gives_segments_and_says_so(write, records, caplog):
    path = hdvila(write, CLIPS)
    path.with_name("hdvila_clip_text_100m.jsonl").unlink()
    assert records("hdvila", path) == {A: Record(A, segments=(Segment(0.2, 1.5), Segment(62, 63.8)))}
    assert "its clips get no captions" in caplog.text


def test_a_full_temporary_folder_is_a_user_error(monkeypatch):
    database = sqlite3.connect("")
    database.execute("PRAGMA max_page_count = 4")
    monkeypatch.setattr(sqlite3, "connect", lambda *_, **__: database)
    with pytest.raises(UserError, match=r"full.*TMPDIR"):
        list(grouped([("a", "x" * 100_000)]))


def test_prepare_stores_clips_and_uploads_and_excludes_by_upload(write, videos, tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (24, 32, 32, 3), dtype=np.uint8)
    whole, cut, excluded = (letter * 11 for letter in "wcx")
    for name, count in [(whole, 24), (cut, 4), (FIRST, 4), (f"{excluded}_3000_4000", 4)]:
        write_video(videos / f"{name}.mp4", frames[:count], 4)
    clips = [CLIPS[0], *((upload, "0:00:03.000", "0:00:04.000", "x") for upload in (whole, cut, excluded))]
    options = {"annotations": panda70m(write, clips), "videos": videos, "exclude": write("test.txt", excluded)}
    options |= {"out": tmp_path / "out", "workers": 0}
    assert main(["prepare", "panda70m", *(f"--{name}={value}" for name, value in options.items())]) == 0
    stored = [replace(sample.record, duration=0) for sample in ShardSet(tmp_path / "out")]
    assert stored == [CUT[0], Record(cut, (Caption("x"),)), Record(whole, (Caption("x", 3, 4),))]


def test_openvid_joins_its_two_tables(write, videos, tmp_path):
    header = ("video", "caption", "aesthetic score", "motion score", "camera motion", "frame", "fps", "seconds")
    name, text = f"{A}_13_0to241", 'A man, in a "hat".\nHe waves.'
    rest = (5.4, 1.2, "static", 241, 29.97, 8.04)
    write("train/OpenVid-1M.csv", as_csv(header, (f"{name}.mp4", text, *rest), ("pexels_1.mp4", "", *rest)))
    write("train/OpenVidHD.csv", as_csv(header, (f"{name}.mp4", text, *rest)))
    both = [(Record(name, (Caption(text),)), write(f"videos/part0/{name}.mp4"))]
    assert found("openvid", tmp_path, videos, "hd") == both
    both.append((Record("pexels_1"), videos / "pexels_1.mp4"))
    assert all(found("openvid", tmp_path, videos, split) == both for split in (None, "train", "1m"))
    with pytest.raises(UserError, match="no split 'test'"):
        found("openvid", tmp_path, videos, "test")
    with pytest.raises(UserError, match="line 2: the video is empty"):
        found("openvid", write("a.csv", "video,caption\n,x\n"), videos)


CLIP = f"{A}_000006_000016"
ENTRY = {"videoID": CLIP, "enCap": ["A man climbs.", "He slips."], "chCap": ["一个人在攀岩。", "他滑倒了。"]}


@pytest.mark.parametrize(("format", "key"), [("vatex", "enCap"), ("vatex_zh", "chCap")])
@pytest.mark.parametrize(("name", "excerpt"), [(CLIP, None), (f"climbing/{A}_6_16", None), (A, (6, 16))])
def test_vatex_reads_one_language_for_a_cut_or_whole_file(format, key, name, excerpt, write, videos):
    video, record = write(f"videos/{name}.mp4"), Record(CLIP, tuple(map(Caption, ENTRY[key])), excerpt=excerpt)
    assert found(format, write("vatex_training_v1.0.json", json.dumps([ENTRY])), videos) == [(record, video)]


def test_vatex_times_clips_that_share_an_upload_only_if_it_is_there(write, records):
    path = write("a.json", json.dumps([ENTRY, ENTRY | {"videoID": f"{A}_000020_000030"}]))
    assert [record.captions[0].start for record in records("vatex", path).values()] == [None, None]
    write(f"videos/{A}.mp4")
    assert [record.captions[0].start for record in records("vatex", path).values()] == [6, 20]


def test_vatex_test_sets(write, records, tmp_path, caplog):
    write("vatex_public_test_english_v1.1.json", json.dumps([{"videoID": CLIP, "enCap": ["x"]}]))
    write("vatex_public_test_without_annotations.json", json.dumps([{"videoID": CLIP}]))
    write("vatex_private_test_without_annotations.json", json.dumps([{"videoID": B}]))
    assert records("vatex", tmp_path, "test") == {CLIP: Record(CLIP, (Caption("x"),))}
    assert records("vatex", tmp_path, "private_test") == {B: Record(B, segments=(Segment(),))}
    assert records("vatex_zh", tmp_path, "test") == {CLIP: Record(CLIP, segments=(Segment(),))}
    assert "english_v1.1.json holds no chCap" in caplog.text


@pytest.mark.parametrize(
    ("entry", "message"),
    [(ENTRY, "described twice"), ({"videoID": B}, "'enCap'"), ({"videoID": B, "enCap": "x"}, "'enCap' is 'x'")],
)
def test_a_malformed_vatex_entry_is_refused(entry, message, write, videos):
    with pytest.raises(UserError, match=f"entry 1: .*{message}"):
        read_annotations("vatex", write("a.json", json.dumps([ENTRY, entry])), videos)


READ_AND_MEASURE = """
import re, sys
from pathlib import Path
from datamodules.formats import read_annotations

path = Path(sys.argv[1])
print(sum(len(source.record.captions) for source in read_annotations("internvid", path, path.parent)))
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.acceptance
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc, since getrusage counts the parent's")
def test_memory_does_not_grow_with_scattered_rows(tmp_path, pytestconfig):
    path, peaks = tmp_path / "InternVid.jsonl", []
    line = (
        '{{"YoutubeID": "{:011}", "Start_timestamp": "00:0{}:10.567", "End_timestamp": "00:0{}:11.200", "Caption": '
        '"a woman uses a computer mouse and a keyboard", "Aesthetic_Score": 4.59, "UMT_Score": 0.398}}\n'
    )
    for uploads in (10_000, 100_000):
        with path.open("w") as file:
            file.writelines(line.format(upload, n, n) for n in range(5) for upload in range(uploads))
        output = subprocess.check_output([sys.executable, "-c", READ_AND_MEASURE, path], cwd=pytestconfig.rootpath)
        captions, peak_kilobytes = map(int, output.split())
        assert captions == 5 * uploads
        peaks.append(peak_kilobytes * 1024 / 1e6)
        print(f"{captions} rows, {path.stat().st_size / 1e6:.0f} MB, peak {peaks[-1]:.0f} MB")
    path.unlink()
    assert peaks[1] < peaks[0] + 5
