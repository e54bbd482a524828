import numpy as np
import pytest

from datamodules import ShardSet, UserError
from datamodules.preparation.exclusion import Exclusion
from tests.datamodules.sources import prepare_features, write_features
from tests.support import cli


def listing(tmp_path, text, name="ids.txt"):
    (tmp_path / name).write_bytes(text.encode())
    return Exclusion(tmp_path / name)


@pytest.mark.parametrize(
    ("listed", "video_id", "is_held"),
    [
        ("v_Ab3dEf6hIj9", "Ab3dEf6hIj9", True),
        ("Ab3dEf6hIj9.MP4", "v_Ab3dEf6hIj9", True),
        ("v_v_cdefghijk.mkv", "train/v_cdefghijk", True),
        ("v_cdefghijk", "cdefghijk", False),
        ("Ab3dEf6hIj9", "ab3def6hij9", False),
        ("-b3dEf6h_j9", "yoga/-b3dEf6h_j9_000010_000020", True),
        ("Ab3dEf6hIj9_10_20", "Ab3dEf6hIj9_30_40", False),
        ("data\\a\\1.avi", "a/1", True),
        ("a/1", "b/1", False),
        ("clip.v2", "clip", False),
    ],
)
def test_ids_match_across_spellings_and_no_further(tmp_path, listed, video_id, is_held):
    assert listing(tmp_path, listed).holds(video_id) == is_held


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ids.txt", "\ufeff# test set, 2 videos\r\n 7 \r\n\r\nb\r\n7\r\n"),
        ("ids.csv", 'Video_ID,,\n"7",,\n,,\nb,,\n'),
        ("ids.csv", "Held out\nend;start;Video ID\n3;1;7\n3;1;b\n"),
        ("ids.jsonl", '{"vid_name": 7, "end": 3}\n{"vid_name": "b", "end": 3}\n'),
    ],
)
def test_a_list_or_a_table_gives_its_ids_alone(tmp_path, name, text):
    exclusion = listing(tmp_path, text, name)
    assert [each for each in ("1", "3", "7", "b", "Video_ID") if exclusion.holds(each)] == ["7", "b"]


@pytest.mark.parametrize(("text", "named"), [("\n", "lists no videos"), ("a,1,2\nb,3,4\n", "one id on each line")])
def test_a_file_without_clear_ids_is_refused(tmp_path, text, named):
    with pytest.raises(UserError, match=named):
        listing(tmp_path, text)


def test_real_evaluation_lists_are_taken_as_they_are(shared):
    folder = shared / "data" / "annotations"
    exclusion = Exclusion(folder / "msrvtt" / "MSRVTT_JSFUSION_test.csv")
    assert np.sum([exclusion.holds(f"video{number}") for number in range(10_000)]) == 1000


def test_excluded_videos_are_counted_and_a_list_that_matches_nothing_warns(tmp_path, capfd):
    table, ids = write_features(tmp_path / "sources", 4), tmp_path / "ids.txt"
    command = "prepare", "table", "--annotations", table, "--features", table.parent, "--extractor", "toy", "--rate", 1
    ids.write_text("v1.mp4\nv3\nv9\n")
    _, output, errors = cli(capfd, *command, "--exclude", ids, "--out", tmp_path / "some")
    assert "2 videos with 2 captions" in output and "excluded 2 videos" in output and "2 of the 3 ids" in errors
    assert [stored.key for stored in ShardSet(tmp_path / "some")] == ["v0", "v2"]
    ids.write_text("video1\n")
    status, output, errors = cli(capfd, *command, "--exclude", ids, "--out", tmp_path / "all")
    assert status == 0 and "4 videos" in output and "warning: nothing is excluded" in errors and "'video1'" in errors
    with pytest.raises(UserError, match="all 4 videos are on the list"):
        prepare_features(table, tmp_path / "none", exclude=table)
