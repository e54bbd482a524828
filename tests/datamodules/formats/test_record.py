from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.core.errors import BadSample
from datamodules.core.record import ITEM_FIELDS, Caption, Label, Question, Record, Score, Segment

FULL = Record(
    "a.b",
    (Caption("whole", kind="title", id="1"), Caption("late", 5, 10, votes=((5, 10), (0, 5)))),
    {"category": 3},
    subtitles=(Caption("hello", 0, 1), Caption("bye", 6, 7)),
    questions=(
        Question("who?", answer="Ann"),
        Question("", "choice", ("x", "y"), 0, 8, 9),
        Question("it rains", "statement", answer=False),
    ),
    classes=(Label("sit", "action", 0, 5, 5, (0, 0.5, 1, 1), 0),),
    scores=(Score(0.0, "sentiment", 1, 20),),
    segments=(Segment(), Segment(7, 8, "9")),
    steps=("pour", "stir"),
)


@pytest.mark.parametrize("record", [FULL, Record("a"), Record("a", excerpt=(0, 10))])
def test_a_record_survives_storage(record):
    assert repr(Record.from_json(record.to_json())) == repr(record)


def test_a_record_of_plain_captions_is_stored_with_four_keys():
    captions = '[{"text": "x"}, {"text": "y", "start": 0, "end": 1}]'
    stored = f'{{"video_id": "a", "duration": 2.0, "captions": {captions}, "labels": {{"category": 1}}}}'.encode()
    record = Record("a", (Caption("x"), Caption("y", 0, 1)), {"category": 1}, 2.0)
    assert record.to_json() == stored and Record.from_json(stored) == record


@pytest.mark.parametrize(
    "rest", ["", ', "captions": [1]', ', "captions": ["abc"]', ', "captions": [], "classes": [{}]']
)
def test_damaged_json_is_a_bad_sample(rest):
    with pytest.raises(BadSample, match="damaged"):
        Record.from_json(f'{{"video_id": "a", "duration": 1, "labels": {{}}{rest}}}'.encode())


@pytest.mark.parametrize("name", [*ITEM_FIELDS, "labels"])
def test_any_one_kind_of_item_makes_a_record_annotated(name):
    assert Record("a", **{name: getattr(FULL, name)}).is_annotated and not Record("a", steps=("x",)).is_annotated


def test_items_that_start_after_the_end_are_left_out_with_a_reason_each():
    record, reasons = FULL.fitted_to(5)
    late = [("caption", 5), ("subtitle", 6), ("question", 8), ("label", 5), ("segment", 7)]
    assert reasons == [f"a {noun} starts at {start} s and the video ends at 5 s" for noun, start in late]
    assert (record.duration, record.captions, record.scores) == (5, FULL.captions[:1], FULL.scores)


@given(st.floats(0.1, 30))
def test_fitting_accounts_for_every_item_and_is_final(duration):
    record, reasons = FULL.fitted_to(duration)
    assert len(reasons) == sum(len(getattr(FULL, name)) - len(getattr(record, name)) for name in ITEM_FIELDS)
    assert record.fitted_to(duration) == (record, [])


def test_the_duration_tells_an_excerpt_from_its_whole_upload():
    record = Record("a", classes=(Label("x"), Label("y", start=1, end=2)), excerpt=(299, 309))
    assert record.fitted_to(11.08) == (replace(record, duration=11.08, excerpt=None), [])
    placed = (Label("x", start=299, end=309), Label("y", start=300, end=301))
    assert record.fitted_to(308.5) == (Record("a", duration=308.5, classes=placed), [])
    neither, reasons = record.fitted_to(60)
    assert not neither.is_annotated and len(reasons) == 2 and "neither that excerpt nor the whole" in reasons[0]
