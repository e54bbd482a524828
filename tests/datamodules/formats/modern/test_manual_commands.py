import json
import re
import shlex

import numpy as np
import pytest

from datamodules import ShardSet
from datamodules.media import write_video
from launch.cli import main

SEGMENTS = json.dumps({"segments": [{"start": 0, "end": 1, "text": "一只狗"}]})
# The video, the annotation file and its content, under the names that each example uses.
FILES = {
    "whisper": ("talks/talk.mp4", "transcripts/talk.json", SEGMENTS),
    "videofolder": ("pets/train/0001.mp4", "pets/train/metadata.csv", "file_name,text\n0001.mp4,一只狗"),
    "panda70m": ("downloads/a.mp4", "panda70m_training_2m.csv", "videoID;timestamp;caption\na;[[0, 1]];['一只狗']"),
    "openvid": ("video/a.mp4", "OpenVid-1M.csv", "video,caption\na.mp4,一只狗"),
    "vatex_zh": (
        "kinetics600/a.mp4",
        "vatex_training_v1.0.json",
        '[{"videoID": "a_000006_000016", "chCap": ["一只狗"]}]',
    ),
}


@pytest.mark.parametrize("format", FILES)
def test_the_manuals_command_stores_the_caption(format, write, tmp_path, monkeypatch, pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "formats.md").read_text()
    [command] = re.findall(rf"^vidlang (prepare {format} .*)", page, re.MULTILINE)
    video, annotations, content = FILES[format]
    write_video(write(video), np.random.default_rng(0).integers(0, 255, (4, 32, 32, 3), dtype=np.uint8), 4)
    write(annotations, content)
    monkeypatch.chdir(tmp_path)
    assert main([*shlex.split(command), "--workers", "0"]) == 0
    assert [caption.text for sample in ShardSet("shards") for caption in sample.record.captions] == ["一只狗"]
