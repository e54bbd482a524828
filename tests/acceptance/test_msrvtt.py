"""The commands of docs/msrvtt.md, as they stand there, on real key frames."""

import json
import os
import re
import statistics
import subprocess
import sysconfig
import tarfile

import pytest

from tests.every_model import MODELS
from tests.test_docs import ROOT

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(3 * 3600)]

DATA, VALIDATE_ALL, TEST_ALL, RETRIEVAL, OTHER_TASKS = re.findall(
    r"```sh\n(.*?)```", (ROOT / "docs" / "msrvtt.md").read_text(), re.DOTALL
)


@pytest.fixture(scope="module")
def run(shared, demo_folder):
    """Runs commands beside the prepared data, and gives the JSON lines that they print."""
    frames, folder = shared / "data" / "videos" / "msrvtt_keyframes", demo_folder / "msrvtt"
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"} | {
        "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
        "PYTHONPATH": str(ROOT),
        "INFO": str(frames / "videodatainfo.json.gz"),
        "TEST_LIST": str(shared / "data" / "annotations" / "msrvtt" / "MSRVTT_JSFUSION_test.csv"),
    }

    def run(commands):
        done = subprocess.run(
            ["bash", "-ec", commands], cwd=folder, env=environment, stdout=subprocess.PIPE, check=True
        )
        return [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{")]

    if not (folder / "streams" / "test").exists():
        for split in ("train", "validate", "test"):
            with tarfile.open(frames / f"{split}.tar.gz") as archive:
                archive.extractall(folder / "videos", filter="data")
        run(DATA)
    return run


@pytest.fixture(scope="module")
def compared(run, demo_folder):
    """The rows on the validation split, those on the test split, and the baseline's lines for both."""
    results = demo_folder / "msrvtt" / "comparison" / "results.json"
    run(VALIDATE_ALL)
    validated = json.loads(results.read_text())
    plain = run(TEST_ALL)
    print(*plain, sep="\n")
    return validated, json.loads(results.read_text()), plain


def recall(rows, model):
    return statistics.mean(row["scores"]["R@10"] for row in rows if row["model"] == model)


VATT_MISSES = pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="its R@10 is 15.6 where 25.6 is needed, as docs/msrvtt.md explains"
)


@pytest.mark.parametrize("model", [pytest.param(m, marks=[VATT_MISSES] if m == "vatt" else []) for m in MODELS])
def test_it_retrieves_at_six_times_chance(compared, model):
    validated, _, _ = compared
    assert recall(validated, model) >= 6 * validated[0]["chance"]["R@10"]


def test_vatt_still_learns_and_every_model_is_scored_on_the_whole_test_split(compared):
    validated, tested, _ = compared
    assert recall(validated, "vatt") >= 3 * validated[0]["chance"]["R@10"]
    assert {(row["status"], row["protocol"]["records"]) for row in tested} == {("ok", 454)}


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="it only ties, as docs/msrvtt.md explains")
def test_the_best_beats_a_plain_dual_encoder(compared):
    validated, _, plain = compared
    to_beat = statistics.mean(line["R@10"] for line in plain if "validate" in line["shards"])
    assert max(recall(validated, model) for model in MODELS) > to_beat


def test_univl_small_learns_retrieval_captions_and_categories(run):
    retrieval, captions, categories = run(RETRIEVAL + OTHER_TASKS)
    print(retrieval, captions, categories)
    assert (retrieval["queries"], retrieval["clips"]) == (454, 454) and retrieval["R@10"] >= 28
    assert captions["CIDEr"] > captions["chance"]["CIDEr"]
    assert categories["protocol"]["classes"] == 20 and categories["top1"] > categories["chance"]["top1"]
