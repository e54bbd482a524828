"""`prepare videos`: a folder with no annotations."""

import json
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest

from datamodules import ShardSet, UserError, prepare
from datamodules.media import write_video
from tests.support import cli

SRT = "1\n00:00:01,000 --> 00:00:02,000\nbeside the file\n"


def write_clip(path):
    path.parent.mkdir(exist_ok=True)
    write_video(path, np.zeros((20, 16, 16, 3), np.uint8), 5, np.zeros(64_000, np.float32))
    return path


def with_tracks(source, target, tracks, delay=0):
    """A Matroska copy that starts at `delay`, with a subtitle track for each (language, disposition, file's text)."""
    with av.open(source) as original, av.open(target, "w") as copy:
        inputs = [original]
        for number, (_, _, text) in enumerate(tracks):
            (path := source.with_name(f".{number}.{'ass' if text.startswith('[') else 'srt'}")).write_text(text)
            inputs.append(av.open(path))
        streams = {one: copy.add_stream_from_template(one) for each in inputs for one in each.streams}
        copy.streams.audio[0].metadata["language"] = "fra"
        for stream, (language, disposition, _) in zip(list(streams.values())[2:], tracks, strict=True):
            stream.metadata["language"], stream.disposition = language, disposition
        for packet in (packet for each in inputs for packet in each.demux() if packet.pts is not None):
            shift = int(Fraction(delay) / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, streams[packet.stream]
            copy.mux(packet)


def records(folder, **options):
    report = prepare("videos", None, folder, folder / ".shards", workers=0, **options)
    return {one.record.video_id: one.record for one in ShardSet(folder / ".shards")}, report


def test_every_video_is_stored_with_what_lies_beside_it_and_the_rest_is_named(tmp_path):
    write_clip(tmp_path / "plain.MP4")
    shutil.copy(write_clip(tmp_path / "deep" / "twin.mp4"), tmp_path / "deep" / "twin.mov")
    write_clip(tmp_path / "讲座.mp4")
    (tmp_path / "讲座.zh.srt").write_text(SRT)
    notes = {"title": "做面包", "description": None, "categories": ["Howto & Style"], "tags": ["bread", 2024]}
    (tmp_path / "讲座.info.json").write_text(json.dumps(notes))
    for name in ("broken.mp4", "podcast.mp3", "plain.m4a", "notes.txt"):
        (tmp_path / name).write_text("not media")
    found, report = records(tmp_path)
    assert list(found) == ["deep/twin.mov", "deep/twin.mp4", "plain", "讲座"] and not found["plain"].captions
    assert [(one.text, one.start, one.end) for one in found["讲座"].captions] == [("beside the file", 1, 2)]
    labels = [(one.kind, one.name) for one in found["讲座"].classes]
    assert labels == [("category", "Howto & Style"), ("tag", "bread"), ("tag", "2024")]
    assert found["讲座"].labels["title"] == "做面包"
    assert [problem.key for problem in report.left_out] == ["broken", "podcast.mp3"]
    assert report.left_out[1].reason == "it is a sound with no picture"


ASS = """[Script Info]
ScriptType: v4.00+

[Events]
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
Dialogue: 0,0:00:01.00,0:00:02.50,Default,,0,0,0,,{\\i1}crème,{\\i0}\\Nbrûlée
Dialogue: 0,0:00:03.00,0:00:03.50,Default,,0,0,0,,{\\p1}m 0 0 l 9 9
"""


@pytest.mark.parametrize(
    ("text", "delay"), [(ASS, 0), ("1\n00:00:01,000 --> 00:00:02,500\n<i>crème,</i>\nbrûlée\n", 7)]
)
def test_subtitles_inside_a_file_are_those_in_its_spoken_language(text, delay, tmp_path):
    from av.stream import Disposition

    source = write_clip(tmp_path / ".source" / "clip.mp4")
    tracks = [("fra", Disposition.forced, SRT), ("eng", Disposition.default, SRT), ("fra", Disposition(0), text)]
    for name in ("inside", "both"):
        with_tracks(source, tmp_path / f"{name}.mkv", tracks, delay)
    (tmp_path / "both.srt").write_text(SRT)
    found, _ = records(tmp_path)
    (caption,) = found["inside"].captions
    assert caption.text == "crème, brûlée" and (caption.start, caption.end) == pytest.approx((1, 2.5), abs=0.07)
    assert [one.text for one in found["both"].captions] == ["beside the file"]


def test_a_folder_without_videos_is_refused(tmp_path):
    with pytest.raises(UserError, match="found no video files"):
        records(tmp_path)


def test_training_on_videos_without_captions_says_to_transcribe_them(tmp_path, capfd):
    write_clip(tmp_path / "clip.mp4")
    assert cli(capfd, "prepare", "videos", "--videos", tmp_path, "--out", tmp_path / "shards")[0] == 0
    status, _, errors = cli(capfd, "train", "univl/tiny", "--shards", tmp_path / "shards", "--out", tmp_path / "run")
    assert status == 2 and "vidlang transcribe" in errors.splitlines()[-1]


@pytest.mark.parametrize(
    "content",
    [
        "Video_ID,Title,Description,Category,Tags\na,做面包,从和面开始,美食 > 烘焙,面包、早餐 ，面包\n",  # noqa: RUF001
        '{"video": "a.mp4", "title": "做面包", "abstract": "从和面开始", "categories": ["美食"], '
        '"leaf_category": "烘焙", "tags": ["面包", "早餐"]}\n',
    ],
)
def test_a_table_in_alivols_shape(content, tmp_path):
    write_clip(tmp_path / "a.mp4")
    (path := tmp_path / ("t.jsonl" if content[0] == "{" else "t.csv")).write_text(content)
    prepare("alivol", path, tmp_path, tmp_path / "shards", workers=0)
    record = ShardSet(tmp_path / "shards")[0].record
    assert {one.kind: one.text for one in record.captions} == {"title": "做面包", "description": "从和面开始"}
    expected = [("category", "美食"), ("subcategory", "烘焙"), ("tag", "面包"), ("tag", "早餐")]
    assert sorted((one.kind, one.name) for one in record.classes) == sorted(expected)
