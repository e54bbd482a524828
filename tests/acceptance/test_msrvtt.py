"""The commands of docs/msrvtt.md, as they stand there, on real key frames."""

import json
import os
import re
import subprocess
import sysconfig
import tarfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(5400)]


def test_univl_small_learns_retrieval_captions_and_categories(shared, tmp_path):
    frames = shared / "data" / "videos" / "msrvtt_keyframes"
    for split in ("train", "validate", "test"):
        with tarfile.open(frames / f"{split}.tar.gz") as archive:
            archive.extractall(tmp_path / "videos", filter="data")
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | {
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        "INFO": str(frames / "videodatainfo.json.gz"),
        "TEST_LIST": str(shared / "data" / "annotations" / "msrvtt" / "MSRVTT_JSFUSION_test.csv"),
    }
    page = (Path(__file__).parents[2] / "docs" / "msrvtt.md").read_text()
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    done = subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, check=True)
    retrieval, captions, categories = (json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{"))
    print(retrieval, captions, categories)
    assert (retrieval["queries"], retrieval["clips"]) == (454, 454) and retrieval["R@10"] >= 28
    assert captions["CIDEr"] > captions["chance"]["CIDEr"]
    assert categories["protocol"]["classes"] == 20 and categories["top1"] > categories["chance"]["top1"]
