"""`transcribe`, with whisper-tiny on synthetic speech."""

import json
import re
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from datamodules import ShardSet, UserError, check, prepare
from datamodules.media import write_video
from pipeline.corpus.transcription import speech
from pipeline.corpus.transcription.speech import FRAME, FRAME_SECONDS, Sound, Window, windows_of
from pipeline.corpus.transcription.whisper import Whisper, sentences_in
from tests.speech import WHISPER, said, silence, tones, write_with_sound
from tests.support import cli, files_in, lines

ONIONS, WATER = "First we chop the onions and put them in the pan.", "Now pour in the water and wait."
QUICK = {"model": WHISPER, "beams": 1}


def words(text):
    return re.findall(r"\w+", text.lower())


def text_of(captions):
    return words(" ".join(caption.text for caption in captions))


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    """Two shards of videos with no annotations, and where the two sentences of the long one lie."""
    folder = tmp_path_factory.mktemp("raw")
    # The second sentence lies across the border of the first two pieces that are decoded.
    spans = write_with_sound(folder / "a-long.mp4", tones(8), said(ONIONS), tones(20), silence(90.6), said(WATER))
    write_with_sound(folder / "b-silence.mp4", silence(60))
    write_video(folder / "c-mute.mp4", np.zeros((2, 16, 16, 3), np.uint8), 1)
    write_with_sound(folder / "d-tones.mp4", tones(60))
    write_with_sound(folder / "e-short.mp4", said(WATER))
    write_with_sound(folder / "f-subtitled.mp4", said(WATER))
    (folder / "f-subtitled.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\nas it was typed\n")
    prepare("videos", None, folder, folder / "shards", shard_records=3, workers=0)
    return folder / "shards", (spans[1], spans[4])


@pytest.fixture(scope="module")
def narrated(raw, tmp_path_factory):
    out = tmp_path_factory.mktemp("narrated")
    pipeline.transcribe(raw[0], out, **QUICK)
    return out


@pytest.mark.slow
def test_speech_gets_its_words_and_times_and_anything_else_a_reason(raw, narrated):
    long, short, subtitled = (stored.record for stored in ShardSet(narrated))
    assert raw[1][1][0] < 122.88 < raw[1][1][1]
    assert [words(caption.text) for caption in long.captions] == [words(ONIONS), words(WATER)]
    np.testing.assert_allclose([(caption.start, caption.end) for caption in long.captions], raw[1], atol=0.5)
    assert text_of(short.captions) == words(WATER) and short.captions[-1].end <= short.duration
    assert (short.labels["speech_model"], short.labels["speech_language"]) == (WHISPER, "en")
    assert text_of(subtitled.captions) == words("as it was typed") and not subtitled.subtitles
    assert {line["key"]: line["reason"] for line in lines(narrated / "left_out.jsonl")} == {
        "b-silence": "no speech was found in it",
        "c-mute": "it has no sound",
        "d-tones": "no speech was found in it",
    }


@pytest.mark.slow
def test_whisper_alone_invents_words_for_that_silence():
    import torch

    heard = Window(0, np.zeros(10 * speech.SAMPLE_RATE, np.float32), np.ones(313, bool))
    ((sentences, _),) = Whisper(WHISPER, torch.device("cpu"), "fp32", 1).transcribe([heard], ["en"])
    assert sentences


@pytest.mark.slow
def test_the_result_joins_to_the_videos_and_copies_none(raw, narrated):
    assert all(list(stored.members) == ["json"] for stored in ShardSet(narrated))
    report = check(narrated, workers=0)
    assert (report.videos, report.bad) == (3, []) and ShardSet(narrated).video == ShardSet(raw[0]).video
    assert json.loads((narrated / "manifest.json").read_text())["settings"]["model"] == WHISPER


@pytest.mark.slow
def test_hosts_share_the_shards_and_a_rerun_does_only_what_is_left(raw, narrated, tmp_path_factory, monkeypatch):
    out, batches, run = tmp_path_factory.mktemp("shared"), [], Whisper.transcribe
    monkeypatch.setattr(Whisper, "transcribe", lambda self, *batch: batches.append(len(batch[0])) or run(self, *batch))
    assert pipeline.transcribe(raw[0], out, rank=1, world_size=2, **QUICK).unfinished_shards == 1
    with pytest.raises(UserError, match="language was detected, not fr"):
        pipeline.transcribe(raw[0], out, language="French", **QUICK)
    pipeline.transcribe(raw[0], out, workers=0, **QUICK)
    assert batches == [1, 2] and files_in(out) == files_in(narrated)


@pytest.mark.slow
@pytest.mark.parametrize("into", ["auto", "captions"])
def test_captions_that_people_wrote_stay_unless_asked(into, tmp_path, capfd):
    write_with_sound(tmp_path / "spoken.mp4", said(WATER))
    write_with_sound(tmp_path / "quiet.mp4", silence(2))
    (tmp_path / "t.csv").write_text("video,caption\nspoken.mp4,a cook at work\nquiet.mp4,an empty kitchen\n")
    prepare("table", tmp_path / "t.csv", tmp_path, tmp_path / "shards", workers=0)
    flags = ["--model", WHISPER, "--into", into, "--language", "en-GB", "--beams", 1]
    assert cli(capfd, "transcribe", tmp_path / "shards", "--out", tmp_path / "out", *flags)[0] == 0
    found = [(text_of(one.captions), text_of(one.record.subtitles)) for one in ShardSet(tmp_path / "out")]
    kept = [(words("a cook at work"), words(WATER)), (words("an empty kitchen"), [])]
    assert found == (kept if into == "auto" else [(words(WATER), [])])


@pytest.mark.slow
def test_mistakes_are_named(raw, features, tmp_path):
    for shards, options, message in (
        (features, {}, "has sound"),
        (f"{raw[0]}::{features}", {}, "names 2 folders"),
        (raw[0], {"model": "google/bert_uncased_L-2_H-128_A-2"}, "is a bert model"),
        (raw[0], {"language": "Elvish"}, "does not know the language 'Elvish'"),
        (raw[0], {"into": "labels"}, "--into is 'labels'"),
    ):
        with pytest.raises(UserError, match=message):
            pipeline.transcribe(shards, tmp_path, **QUICK | options)
    assert not list(tmp_path.iterdir())


@given(st.lists(st.tuples(st.integers(1, 1500), st.integers(20, 1500)), max_size=6), st.integers(1, 3000))
def test_windows_hold_all_speech_once_however_the_sound_arrives(runs, piece):
    spoken = np.concatenate([[0.0], *(np.repeat([0.0, 1.0], run) for run in runs)]).astype(np.float32)
    samples = np.repeat(np.arange(len(spoken), dtype=np.float32)[:, None], FRAME, 1)

    def frames(size):
        pieces = (Sound(samples[at : at + size], spoken[at : at + size]) for at in range(0, len(spoken), size))
        return [
            (round(window.start / FRAME_SECONDS), window.samples[::FRAME].tolist()) for window in windows_of(pieces)
        ]

    windows = frames(piece)
    assert windows == frames(len(spoken))
    assert all(held == list(range(first, first + len(held))) for first, held in windows)
    assert all(len(held) * FRAME_SECONDS <= 30 and spoken[np.int64(held)].any() for _, held in windows)
    assert all(before[-1] < after[0] for (_, before), (_, after) in pairwise(windows))
    assert set(spoken.nonzero()[0]) <= {frame for _, held in windows for frame in held}


def test_text_over_no_speech_remarks_and_endless_repeats_are_dropped():
    window = Window(100, np.empty(0), np.arange(900) < 500)
    written = [("[Music]", 0, 1), (" Hello  there", 1, 2), ("no " * 50, 2, 3), *[("Stir.", 3, 4)] * 3, ("Bye", 20, 22)]
    kept, dropped = sentences_in(window, written)
    assert [(one.text, one.start) for one in kept] == [("Hello there", 101), ("Stir.", 103), ("Stir.", 103)]
    assert [reason.split(" s ")[1][:8] for reason in dropped] == ["repeats ", "repeats ", "is where"]
