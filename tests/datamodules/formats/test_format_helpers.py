import json
from datetime import time, timedelta
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules.core.errors import UserError
from datamodules.formats.common import files
from datamodules.formats.common.times import parse_seconds
from datamodules.formats.common.videos import VideoFolder


@pytest.mark.parametrize(
    "value",
    [
        *("1262.5", "1262,5", "1,262.5", "1.262,5", "1\xa0262,500", " 1262.5 s", "1.2625E3", "21:02.5", "00:21:02,500"),
        *(1262.5, timedelta(seconds=1262.5), time(0, 21, 2, 500_000)),
    ],
)
def test_every_spelling_of_a_time_gives_the_same_seconds(value):
    assert parse_seconds(value, "here") == 1262.5


@pytest.mark.parametrize("value", ["1,500", "1:75", "1:60:00", "00:01:02:15", "1.2.3", "1_0", "inf", "", None, True])
def test_a_doubtful_time_is_refused_with_its_place_and_value(value):
    with pytest.raises(UserError) as raised:
        parse_seconds(value, "here")
    assert str(raised.value).startswith(f"here: {value!r}")


@given(st.integers(0, 10**8), st.sampled_from(".,"))
def test_clock_times_are_exact(milliseconds, mark):
    minutes, rest = divmod(milliseconds, 60_000)
    clock = f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{mark}{rest % 1000:03}"
    assert parse_seconds(clock, "here") == milliseconds / 1000


@pytest.mark.parametrize("name", ["a.1.mp4", "a.1.MKV", "deep/er/a.1.webm", "a.1.dv"])
def test_a_video_is_found_among_its_sidecars_whatever_its_extension(name, write, videos):
    for other in ["a.1.json", "a.1.jpg", "a.1.vtt", "._a.1.mp4", ".trash/a.1.mp4", "a.mp4"]:
        write(f"videos/{other}")
    path = write(f"videos/{name}")
    assert VideoFolder(videos).find("a.1") == VideoFolder(videos).find("a.1.avi") == path


def test_two_files_for_one_id_are_refused_only_when_that_id_is_wanted(write, videos):
    write("videos/a.mp4")
    write("videos/old/a.webm")
    folder = VideoFolder(videos)
    assert folder.find("missing") == videos / "missing.mp4"
    with pytest.raises(UserError, match=r"a\.mp4, old/a\.webm"):
        folder.find("a")


def test_linked_folders_are_followed_without_looping(write, videos):
    (videos / "linked").symlink_to(write("disk/a.mp4").parent)
    (videos / "loop").symlink_to(videos)
    assert VideoFolder(videos).names() == ["linked/a.mp4"]


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a{}[],:"\\\n é'),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text('a"}'), values, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.text('ab":'), JSON_VALUES), st.booleans(), st.sampled_from([None, 1]), st.integers(2, 20))
def test_streamed_json_equals_loaded_json_wherever_it_is_cut(tmp_path_factory, members, as_list, indent, chunk):
    document = list(members.values()) if as_list else members
    path = tmp_path_factory.mktemp("json") / "a.json"
    path.write_text(json.dumps(document, indent=indent))
    with mock.patch.object(files, "_CHUNK_CHARACTERS", chunk):
        streamed = list(files.stream_json(path, type(document)))
        assert streamed == list(enumerate(document) if as_list else members.items())
        path.write_text(path.read_text()[:-1])
        with pytest.raises(UserError, match="not valid JSON"):
            list(files.stream_json(path, type(document)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[1,\n" + "2,\n" * 30 + "oops]", "line 32: not valid JSON at 'oops"),
        ("[1] [2]", r"goes on with '\[2\]'"),
        ('["' + "x" * 500 + '"]', "an entry is over 100 characters"),
        ("[" * 100_000, r"a\.json"),
    ],
    ids=["fault", "two documents", "long entry", "deep"],
)
def test_a_fault_in_streamed_json_is_named(text, message, write, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_CHARACTERS", 8)
    monkeypatch.setattr(files, "LONGEST_ENTRY", 100)
    with pytest.raises(UserError, match=message):
        list(files.stream_json(write("a.json", text), list))
