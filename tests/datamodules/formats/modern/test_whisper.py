import json

import pytest

from datamodules.core.errors import UserError
from datamodules.core.record import Caption, Record
from datamodules.formats import read_annotations

SAID = [(0.0, 2.5, " Chop the leek."), (2.5, 4.0, " 加盐")]
CAPTIONS = (Caption("Chop the leek.", 0, 2.5), Caption("加盐", 2.5, 4))
SEGMENTS = [{"id": 0, "start": start, "end": end, "text": text, "tokens": [50364]} for start, end, text in SAID]
OPENAI = json.dumps({"text": "", "segments": SEGMENTS, "language": "en"})
OFFSETS = [{"offsets": {"from": 1000 * start, "to": 1000 * end}, "text": text} for start, end, text in SAID]
LAYOUTS = {
    "talk.v2.json": OPENAI,
    "talk.v2.jsonl": "\n".join(map(json.dumps, SEGMENTS)),
    "talk.v2.mp4.json": json.dumps({"chunks": [{"timestamp": said[:2], "text": said[2]} for said in SAID]}),
    "talk.v2.wav.json": json.dumps({"transcription": OFFSETS}),
}


def found(annotations, videos):
    sources = read_annotations("whisper", annotations, videos)
    return {source.path.relative_to(videos).as_posix(): source.record for source in sources}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_captions(name, write, videos):
    write("videos/a/talk.v2.mp4"), write("videos/talk.v2.wav")
    path = write(f"transcripts/{name}", LAYOUTS[name])
    assert found(path, videos) == found(path.parent, videos) == {"a/talk.v2.mp4": Record("a/talk.v2", CAPTIONS)}


def test_a_folder_is_paired_by_subfolder_and_names_what_is_unpaired(write, videos, caplog):
    for name in ("a/intro.mp4", "b/intro.mp4", "pod.mp3", "a/intro.info.json", "settings.json"):
        write(f"videos/{name}", "{}")
    for name in ("a/intro.json", "pod.json", "c/intro.json"):
        write(f"videos/{name}", OPENAI)
    write("videos/a/intro.jsonl", LAYOUTS["talk.v2.jsonl"])
    assert found(None, videos) == {
        "a/intro.mp4": Record("a/intro", CAPTIONS),
        "b/intro.mp4": Record("b/intro"),
        "c/intro.mp4": Record("c/intro", CAPTIONS),
        "pod.mp3": Record("pod", CAPTIONS),
    }
    assert "1 JSON files" in caplog.text and "settings.json" in caplog.text


def test_silence_is_left_out_and_an_open_chunk_is_kept(write, videos):
    chunks = [{"timestamp": [0, 5], "text": " [BLANK_AUDIO]"}, {"timestamp": [5, None], "text": " and then"}]
    [source] = read_annotations("whisper", write("talk.json", json.dumps({"chunks": chunks})), videos)
    assert source.record.captions == (Caption("and then", 5, 35),)
    assert source.dropped[0].endswith("chunks[0]: the segment is silence")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("talk.json", '{"text": "no times"}', "talk.json is not a timed transcript"),
        ("talk.json", OPENAI[:-20], "talk.json, line 1.*not valid JSON"),
        ("talk.json", '{"segments": [{"start": null, "end": 1, "text": "x"}]}', r"segments\[0\]: None is not a time"),
        ("talk.json", '{"transcription": [{"text": "x"}]}', "expected an object with 'offsets'"),
        ("talk.wav.json", OPENAI, "are transcripts of 'talk'; keep one"),
    ],
    ids=range(5),
)
def test_a_bad_transcript_of_a_video_is_refused(name, text, message, write, videos):
    write("videos/talk.mp4"), write("videos/talk.json", OPENAI), write(f"videos/{name}", text)
    with pytest.raises(UserError, match=message):
        found(None, videos)
