import json
import subprocess
import sys
from dataclasses import replace

import pytest

from datamodules.core.errors import UserError
from datamodules.core.record import Caption, Label, Record
from datamodules.formats import read_annotations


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


@pytest.mark.parametrize("layout", ["caption.json", "csv/{}.csv"])
def test_a_list_chooses_videos_and_gives_the_narrated_ones_their_category(layout, write, records):
    for video_id in "ab":
        as_json = json.dumps({key: {"start": [0], "end": [1], "text": ["x"]} for key in "ab"})
        write(layout.format(video_id), as_json if layout == "caption.json" else "start,end,text\n0,1,x\n")
    narrated = Record("a", (Caption("x", 0, 1),))
    with_labels = records("howto100m", write("HowTo100M_v1.csv", "video_id,category_1\na,Food\nc,Cars\n"))
    assert with_labels == {"a": replace(narrated, classes=(Label("Food", "category"),)), "c": Record("c")}
    assert records("howto100m", write("howto100m_videos.csv", "video_path\nx/a.mp4\n")) == {"a": narrated}


READ_AND_MEASURE = """
import re, sys
from pathlib import Path
from datamodules.formats import read_annotations

path = Path(sys.argv[1])
print(sum(len(source.record.captions) for source in read_annotations("howto100m", path, path.parent)))
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.acceptance
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc, since getrusage counts the parent's")
def test_ten_million_captions_are_read_in_little_memory(tmp_path, pytestconfig):
    path = tmp_path / "caption.json"
    times = {"start": [n * 3.51 for n in range(100)], "end": [n * 3.51 + 4 for n in range(100)]}
    entry = json.dumps(times | {"text": [f"chop onion number {n} finely then fry" for n in range(100)]})
    with path.open("w") as file:
        file.writelines(f'{"," if number else "{"}"{number:011}": {entry}' for number in range(100_000))
        file.write("}")
    size = path.stat().st_size
    output = subprocess.check_output([sys.executable, "-c", READ_AND_MEASURE, path], cwd=pytestconfig.rootpath)
    path.unlink()
    captions, peak_kilobytes = map(int, output.split())
    print(f"{size / 1e6:.0f} MB of JSON, peak {peak_kilobytes * 1024 / 1e6:.0f} MB")
    assert captions == 10_000_000 and peak_kilobytes * 1024 < min(2e9, size / 2)
