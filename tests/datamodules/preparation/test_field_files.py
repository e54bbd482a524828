"""Files in the shapes that people really have, each of which once gave a wrong result, mostly in silence."""

import numpy as np
import pytest

from datamodules import ShardSet, UserError, check, prepare
from datamodules.media import Encoding, open_video, read_audio
from tests.datamodules.media.clips import numbers_in, onset_seconds

each_storage = pytest.mark.parametrize("encoding", [Encoding(), None], ids=["re-encoded", "kept"])


@pytest.fixture
def prepared(shared, tmp_path):
    def run(name, table="t.csv", encoding=None, **columns):
        folder = shared / "data" / "field" / name
        source = ("table", folder / table) if table else ("subtitles", folder)
        report = prepare(*source, folder, tmp_path / "out", columns=columns, encoding=encoding, workers=0)
        assert (report.left_out, report.dropped_captions, check(tmp_path / "out", workers=0).bad) == ([], [], [])
        return ShardSet(tmp_path / "out")

    return run


def frames_of(stored, times):
    with open_video(stored.video_file()) as video:
        return video.frames_at(times, 64)


def captions_of(stored):
    return [(caption.text, caption.start, caption.end) for caption in stored.record.captions]


@each_storage
@pytest.mark.parametrize(
    ("name", "seconds", "captions", "stripes"),
    [
        ("held-last-frame", 6, 2, {5: 20}),
        ("variable-rate-mp4", 3.84, 2, {3.05: 30}),
        ("cover-track-first", 4, 1, {3.05: 30}),
        ("ycgco-tag", 4, 1, {3.05: 30}),
        ("joined-ts", 4, 1, {tenth / 10 + 0.05: 10 + tenth for tenth in range(0, 40, 2)}),
    ],
)
def test_a_video_is_stored_as_a_player_shows_it(prepared, encoding, name, seconds, captions, stripes):
    [stored] = prepared(name, encoding=encoding)
    assert stored.record.duration == pytest.approx(seconds, abs=0.05) and len(stored.record.captions) == captions
    assert numbers_in(frames_of(stored, list(stripes))) == list(stripes.values())


@each_storage
def test_cues_stay_on_their_frames_and_sound_when_the_picture_starts_late(prepared, encoding):
    [stored] = prepared("picture-starts-late", None, encoding)
    beep, _ = stored.record.captions
    assert numbers_in(frames_of(stored, [beep.start + 0.05])) == [30]
    assert onset_seconds(read_audio(stored.video_file(), 0, 6, 16000), 16000) == pytest.approx(beep.start, abs=0.02)


@each_storage
def test_a_clock_that_restarts_is_the_reason(prepared, encoding):
    with pytest.raises(UserError, match=r"its clock restarts after 2\.0 s"):
        prepared("ts-clock-restarts", encoding=encoding)


@each_storage
def test_a_square_stays_square_when_the_picture_changes_shape(prepared, encoding):
    [stored] = prepared("shape-changes", encoding=encoding)
    rows, columns = np.nonzero(frames_of(stored, [3])[0].min(-1) > 200)
    assert np.ptp(rows) == pytest.approx(np.ptp(columns), abs=2) and np.ptp(rows) > 15


@pytest.mark.parametrize(
    ("name", "table", "columns", "captions"),
    [
        ("joined-vtt", None, {}, [("chop the leek", 0.2, 1), ("stir the pot", 1.5, 2.5), ("pour it out", 3, 3.8)]),
        ("highlighted-words", None, {}, [("chop the leek", 0, 1.2), ("add salt", 2, 3)]),
        (
            "lists-in-cells",
            "t.csv",
            {"video": "videoID"},
            [("A cook chops a leek.", 0.2, 1.5), ("The cook's pan steams.", 2, 3.8)],
        ),
        (
            "json-list",
            "t.json",
            {"video": "path", "caption": "cap"},
            [("a cook chops a leek", None, None), ("someone cuts a vegetable", None, None)],
        ),
        ("utf16", "t.txt", {}, [("crème brûlée is served", None, None)]),
        ("utf16", None, {}, [("crème brûlée is served", 0, 1)]),
        ("times-ignored", "camel.csv", {"start": "clipStart", "end": "clipEnd"}, [("a cook chops", 1, 2)]),
        ("times-ignored", "length.csv", {"start": "start_time", "duration": "duration"}, [("a cook chops", 1, 2)]),
    ],
)
def test_the_captions_are_those_that_the_file_means(prepared, name, table, columns, captions):
    [stored] = prepared(name, table, **columns)
    assert captions_of(stored) == captions


@pytest.mark.parametrize(
    ("name", "table", "advice"),
    [
        ("times-ignored", "camel.csv", "--columns start=clipstart end=clipend"),
        ("times-ignored", "length.csv", "--columns start=start_time duration=duration"),
        ("other-header", "metadata.csv", "'file_name,text'.*--columns video=file_name caption=text"),
    ],
)
def test_a_refusal_gives_the_columns_to_name(prepared, name, table, advice):
    with pytest.raises(UserError, match=advice):
        prepared(name, table)


def test_a_comma_that_cuts_a_caption_is_named_once(prepared, caplog):
    prepared("comma-cuts-caption")
    assert caplog.text.count("differ in width") == 1 and "3 cells, such as line 2" in caplog.text


def test_a_table_finds_videos_by_id(prepared):
    found = {stored.record.video_id: stored.record.captions[0].text for stored in prepared("id-not-found")}
    assert found == {"Qx7mTz0aB1c": "a cook chops", "Zr4kLp9dE2f": "a cook stirs"}


def test_a_long_cell_is_read(prepared):
    [stored] = prepared("long-cell", "t.csv.gz")
    assert len(stored.record.captions) == 1
