import json

import pytest

from datamodules.errors import UserError
from datamodules.formats import read_annotations
from datamodules.record import Caption, Record


def test_json_and_csv_layouts_give_the_same_records(write, videos):
    video = write("videos/-a_1.webm")
    narration = {"start": [4, 0.5, 6, 7], "end": [8, 5.5, 9, 9], "text": ["null", " chop", float("nan"), 350]}
    as_json = write("caption.json", json.dumps({"-a_1": narration}))
    as_csv = write("csv/-a_1.csv", "start,end,text\n4,8,null\n0.5,5.5, chop\n6,9,\n7,9,350\n")
    write("csv/HowTo100M_v1.csv", "video_id,rank\n-a_1,1\n")
    record = Record("-a_1", (Caption("chop", 0.5, 5.5), Caption("null", 4, 8), Caption("350", 7, 9)))
    for annotations in [as_json, as_csv, as_csv.parent]:
        [source] = read_annotations("howto100m", annotations, videos)
        assert (source.record, source.path, len(source.dropped)) == (record, video, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": {"start": [0], "end": [], "text": ["x"]}}', "video 'a': found 1 starts, 0 ends"),
        ('{"a": {"start": ["soon"], "end": [1], "text": ["x"]}}', r"video 'a', text\[0\]: 'soon' is not a time"),
        ('{"a": {"start": [0], "end": [1], "text": "x"}}', "'text' is 'x'"),
        ('{"a": {}, "a": {}}', "'a' appears 2 times"),
        ('{"a":\n{"start": [0', "line 2"),
    ],
)
def test_a_malformed_file_is_refused_with_the_place(text, message, write, videos):
    with pytest.raises(UserError, match=message):
        read_annotations("howto100m", write("caption.json", text), videos)
