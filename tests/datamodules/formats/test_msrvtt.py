import json

import pytest

from datamodules.core.errors import UserError
from datamodules.core.record import Caption, Label, Record, Source
from datamodules.formats import read_annotations

VIDEO = {"video_id": "video1", "category": 9, "split": "validate", "start time": 30.5, "end time": 41.0}
SENTENCE = {"video_id": "video1", "caption": " a dog runs "}


@pytest.mark.parametrize("split", [None, "val", "validate", "validation"])
def test_a_clip_has_untimed_captions_and_its_category(split, write, videos):
    path = write("data.json", json.dumps({"videos": [VIDEO], "sentences": [SENTENCE]}))
    record = Record("video1", (Caption("a dog runs"),), {"category": 9}, classes=(Label("9", "category", 9),))
    assert list(read_annotations("msrvtt", path, videos, split)) == [Source(record, videos / "video1.mp4")]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"videos": [VIDEO]}, "'sentences'"),
        ({"videos": [VIDEO, VIDEO], "sentences": []}, r"videos\[1\].*repeated"),
        ({"videos": [], "sentences": [SENTENCE]}, r"sentences\[0\]: 'video1' is not listed"),
        ({"videos": [VIDEO | {"category": "music"}], "sentences": []}, "category is 'music'"),
    ],
)
def test_a_malformed_file_is_refused_with_the_entry(document, message, write, videos):
    with pytest.raises(UserError, match=message):
        read_annotations("msrvtt", write("data.json", json.dumps(document)), videos)


def test_a_folder_with_two_copies_is_refused(write, videos):
    for name in ["videodatainfo.json", "old_videodatainfo.json"]:
        path = write(f"notes/{name}", json.dumps({"videos": [VIDEO], "sentences": []}))
    with pytest.raises(UserError, match="video1 is in"):
        read_annotations("msrvtt", path.parent, videos)


@pytest.mark.parametrize(
    ("name", "split", "clips", "captions"),
    [
        ("annotations/msrvtt", None, 30, 600),
        ("annotations/msrvtt", "test", 15, 300),
        ("annotations/msrvtt/train_val_videodatainfo.json", "train", 10, 200),
        ("annotations/msrvtt/MSRVTT_JSFUSION_test.csv", None, 1000, 1000),
        ("annotations/msrvtt/MSRVTT_JSFUSION_test.csv", "test", 1000, 1000),
        ("videos/msrvtt_keyframes/videodatainfo.json.gz", "val", 234, 4680),
    ],
)
def test_real_files_give_their_true_counts(name, split, clips, captions, shared, videos):
    sources = list(read_annotations("msrvtt", shared / "data" / name, videos, split))
    assert len({source.record.video_id for source in sources}) == len(sources) == clips
    assert sum(len(source.record.captions) for source in sources) == captions


def test_the_test_list_is_not_served_as_a_training_split(write, videos):
    with pytest.raises(UserError, match="use one of test"):
        read_annotations("msrvtt", write("list.csv", "key,video_id,sentence\nret0,video1,x\n"), videos, "train")
