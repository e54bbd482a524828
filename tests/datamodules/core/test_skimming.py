"""The quick ways to parse a record give what the standard library gives, on sound JSON and on damaged."""

import json
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from datamodules import Caption, Record
from datamodules.core import skimming
from datamodules.core.errors import BadSample
from datamodules.core.record import Skimmed
from datamodules.shards.stored import StoredRecord

CAPTIONS = (Caption('a "b" \u00e9}, {', 0, 2.5), Caption("c"), Caption("d", 1e-7, 12345678.901, "step", "7"))
NARRATED = Record("v", CAPTIONS, {"task": [1, None]}, 9.25).to_json()
ODD = [
    Record("v", (Caption("\ud83d", 1, 2), *CAPTIONS), duration=9).to_json(),
    Record("v", (Caption("e", float("nan"), 2**70), Caption("f", 1, 2, votes=((1, 2),))), duration=9).to_json(),
    Record("v", CAPTIONS, duration=9, subtitles=CAPTIONS).to_json(),
    json.dumps(json.loads(NARRATED), ensure_ascii=False, indent=1).encode(),
]
SPLICES = [bytes([byte]) for byte in b'"\\,:{}[]0-.eux \0\n\x80\xff'] + [b"", b"null", b"true", b"NaN", b"1e999"]


def seen(stored, way):
    def attempt(function, *arguments):
        try:
            return function(*arguments)
        except BadSample as error:
            return str(error)

    def line(number):
        caption = outline.captions[number]
        return repr(caption.text), repr(caption.start), repr(caption.end)

    record = StoredRecord("v", None, {"json": (0, len(stored))})
    record.read = lambda offset, size: stored
    if isinstance(outline := attempt(getattr, record, way), str):
        return outline
    return repr(outline.duration), [attempt(line, number) for number in range(len(outline.captions))]


def assert_same_as_without_msgspec(stored):
    quick = [seen(stored, way) for way in ("outline", "checked_outline", "record")]
    with patch.object(skimming, "_DECODERS", None):
        assert quick == [seen(stored, way) for way in ("outline", "checked_outline", "record")]


def test_narration_takes_the_quick_ways():
    assert not isinstance(skimming.skim(NARRATED, Skimmed), Skimmed) and skimming.parse_narration(NARRATED)


@pytest.mark.parametrize("stored", [NARRATED, *ODD], ids=["narrated", "surrogate", "numbers", "subtitles", "utf-8"])
def test_any_one_changed_byte_is_taken_or_refused_alike(stored):
    assert not isinstance(seen(stored, "record"), str)
    for place in range(len(stored) + 1):
        for splice in SPLICES if stored is NARRATED else SPLICES[place % 8 :: 8]:
            assert_same_as_without_msgspec(stored[:place] + splice + stored[place + 1 :])


@settings(max_examples=200)
@given(st.text(), st.floats(), st.floats() | st.integers())
@example("", -0.0, 5e-324)
def test_any_text_and_times_are_read_alike(text, start, end):
    assert_same_as_without_msgspec(Record("v", (Caption(text, start, end),), duration=end).to_json())
