"""The commands of docs/msrvtt.md, as they stand there, on real key frames."""

import json
import os
import re
import subprocess
import sysconfig
import tarfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(3600)]


def test_univl_small_learns_retrieval(shared, tmp_path):
    frames = shared / "data" / "videos" / "msrvtt_keyframes"
    for split in ("train", "validate", "test"):
        with tarfile.open(frames / f"{split}.tar.gz") as archive:
            archive.extractall(tmp_path / "videos", filter="data")
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | {
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        "INFO": str(frames / "videodatainfo.json.gz"),
        "TEST_LIST": str(shared / "data" / "annotations" / "msrvtt" / "MSRVTT_JSFUSION_test.csv"),
    }
    commands = re.search(r"```sh\n(.*?)```", (Path(__file__).parents[2] / "docs" / "msrvtt.md").read_text(), re.DOTALL)[
        1
    ]
    output = subprocess.run(
        ["bash", "-ec", commands], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, check=True
    ).stdout
    scores = json.loads(output.splitlines()[-1])
    print(scores)
    assert (scores["queries"], scores["clips"]) == (454, 454) and scores["R@10"] >= 28
