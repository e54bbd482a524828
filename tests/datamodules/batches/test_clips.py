import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from datamodules import Caption, Record, ShardSet, prepare
from datamodules.batches.clip_readers import FrameReader, RowGrid
from datamodules.batches.clips import draw_bag, widen
from datamodules.media import write_video

NARRATION = tuple(
    Caption(text, *span) for text, span in zip("abcde", [(0, 4), (4, 6), (6, 7), (7, 13), (40, 41)], strict=True)
)


def test_a_short_caption_absorbs_the_nearer_neighbour_first_and_never_crosses_a_long_pause():
    clips = [widen(NARRATION, centre, 5, 60) for centre in range(5)]
    assert clips == [(0, 6, "a b"), (0, 7, "a b c"), (0, 7, "a b c"), (7, 13, "d"), (40, 41, "e")]


def test_other_wordings_of_one_span_are_not_joined():
    captions = (Caption("one", 0, 2), Caption("other", 0, 2))
    assert widen(captions, 0, 5, 9) == (0, 2, "one")


def test_a_bag_is_any_run_of_neighbours():
    record = Record("v", NARRATION, duration=60)
    bags = {"".join(c.text for c in draw_bag(record, 3, 0, np.random.default_rng(seed))) for seed in range(30)}
    assert bags == {"abc", "bcd", "cde"}


@given(st.integers(1, 6), st.integers(1, 4), st.booleans())
def test_a_bag_is_full_and_repeats_only_when_it_must(captions, size, timed):
    record = Record("v", tuple(Caption(str(n), *((n, n + 1) if timed else ())) for n in range(captions)), duration=9)
    bag = draw_bag(record, size, 0, np.random.default_rng(0))
    assert len(bag) == size and len(set(bag)) == min(size, captions)


@given(st.floats(0, 50), st.floats(0, 50), st.floats(0.05, 40), st.floats(0.2, 10), st.integers(1, 9), st.booleans())
def test_a_clip_has_rows_inside_the_video(start, length, duration, rate, most, spread):
    rows = RowGrid(rate, most, spread).rows((start, start + length), duration)
    assert 1 <= len(rows) <= most and (np.diff(rows) > 0).all() and 0 <= rows[-1] / rate < duration


def test_a_clip_of_a_long_video_shows_its_captions_seconds(tmp_path):
    brightness = np.repeat(np.arange(60) * 4, 5).astype(np.uint8)
    write_video(tmp_path / "long.mp4", np.broadcast_to(brightness[:, None, None, None], (300, 32, 48, 3)).copy(), 5)
    (tmp_path / "long.srt").write_text("1\n00:00:41,200 --> 00:00:44,500\nstir\n")
    prepare("subtitles", None, tmp_path, tmp_path / "shards", workers=0)
    stored = ShardSet(tmp_path / "shards")[0]
    (clip,) = draw_bag(stored.record, 1, 5, np.random.default_rng(0))
    (frames,) = FrameReader(RowGrid(1, 64), 16, 2).read(stored, [clip[:2]], None)
    assert frames.dtype == np.uint8 and frames.shape == (4, 2, 16, 16, 3)
    assert np.allclose(frames.mean((1, 2, 3, 4)) / 4, [41, 42, 43, 44], atol=0.6)
