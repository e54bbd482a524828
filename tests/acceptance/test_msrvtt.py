"""The commands of docs/msrvtt.md, as they stand there, on real key frames."""

import json
import os
import re
import statistics
import subprocess
import sysconfig
import tarfile

import pytest

import pipeline
from launch.comparing.intervals import Interval
from tests.every_model import MODELS
from tests.test_docs import ROOT

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(3 * 3600)]

DATA, MODERN, CAPTIONER, VALIDATE_ALL, TEST_ALL, RERANKING, FEW_LABELS, STUDENT = re.findall(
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
        lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{")]
        print(*lines, sep="\n")
        return lines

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
    return validated, json.loads(results.read_text()), plain


def interval(rows, model, score, task="retrieval"):
    return Interval.of([row["scores"][score] for row in rows if (row["model"], row["task"]) == (model, task)])


def missed(*values, why):
    return pytest.param(*values, marks=pytest.mark.xfail(raises=AssertionError, reason=f"{why}; see docs/msrvtt.md"))


def recall(rows, model):
    return statistics.mean(row["scores"]["R@10"] for row in rows if row["model"] == model)


VATT_MISSES = pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="its R@10 is 14.5 where 25.6 is needed, as docs/models/vatt.md explains"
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


@pytest.mark.parametrize("model", MODELS)
def test_its_objectives_beat_chance_on_the_validation_split(compared, demo_folder, model):
    folder = demo_folder / "msrvtt"
    for run in sorted(folder.glob(f"comparison/{model}/seed-*/pretraining")) or pytest.fail("it has no runs"):
        for one in pipeline.score_objectives(run, folder / "streams/validate"):
            print(json.dumps({"model": model, **vars(one)}))
            if one.accuracy is None:
                assert one.loss <= 0.9 * one.chance, one
            else:
                assert one.accuracy >= min(one.chance_accuracy + 0.05, 5 * one.chance_accuracy), one


@pytest.mark.usefixtures("compared")
def test_re_ranking_is_no_worse_than_the_first_ranking(run):
    lines = run(RERANKING)
    assert len(lines) == 4 * 3 * 2
    for first in range(0, len(lines), 6):
        by_seed = [lines[first + 2 * seed : first + 2 * seed + 2] for seed in range(3)]
        for score in ("R@1", "R@5"):
            change = Interval.of([after[score] - before[score] for before, after in by_seed])
            assert change.mean >= -min(change.half_width, 0.5), (by_seed[0][0]["protocol"], score)


@pytest.fixture(scope="module")
def modern(run, demo_folder):
    run(MODERN)
    return json.loads((demo_folder / "msrvtt/modern/results.json").read_text())


@pytest.mark.parametrize("control", ["zero-shot", missed("dual-encoder", why="its lead is under 1 point")])
def test_the_modern_recipe_beats_its_control_by_three_points(modern, control):
    assert interval(modern, "univl", "R@1").mean >= interval(modern, control, "R@1").mean + 3


@pytest.fixture(scope="module")
def cider(run, modern):
    """By beam search, by consensus, and by a consensus that the text tower judges."""
    lines = run(CAPTIONER)
    assert len(lines) == 9
    return [statistics.mean(line["CIDEr"] for line in lines[way::3]) for way in range(3)], lines[0]["chance"]["CIDEr"]


def test_the_captioner_doubles_a_constant_captions_cider_and_the_text_tower_helps_its_consensus(cider):
    (by_beams, by_consensus, judged), constant = cider
    assert by_beams >= max(0.35, 2 * constant) and judged > by_consensus


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="it reaches 0.36; see docs/msrvtt.md")
def test_the_modern_captioner_reaches_its_cider(cider):
    assert max(cider[0]) >= 0.40


@pytest.fixture(scope="module")
def few_labels(run, demo_folder):
    run(FEW_LABELS)
    return json.loads((demo_folder / "msrvtt/few-labels/results.json").read_text())


@pytest.mark.parametrize(
    ("task", "score"), [("retrieval", "R@10"), ("classification", "top1"), ("captioning", "CIDEr")]
)
def test_three_models_beat_the_same_fine_tuning_without_pre_training(few_labels, task, score):
    verdicts = {
        model: interval(few_labels, model, score, task).verdict(
            interval(few_labels, f"{model}+no-pretraining", score, task)
        )
        for model in {row["model"].partition("+")[0] for row in few_labels}
    }
    assert list(verdicts.values()).count("higher") >= 3, verdicts


@pytest.fixture(scope="module")
def taught(run):
    """The teachers' results, and their students'."""
    lines = run(STUDENT)
    return lines[::3], lines[1::3]


def test_univl_small_retrieves_and_its_student_is_half_as_large_and_twice_as_fast(taught):
    for teacher, student in zip(*taught, strict=True):
        assert (teacher["queries"], teacher["clips"]) == (454, 454) and teacher["R@10"] >= 28
        assert 2 * student["protocol"]["parameters"] <= teacher["protocol"]["parameters"]
        assert student["protocol"]["examples_per_second"] >= 2 * teacher["protocol"]["examples_per_second"]


def test_the_student_keeps_95_percent_of_its_teachers_recall(taught):
    teacher, student = (statistics.mean(line["R@10"] for line in lines) for lines in taught)
    assert student >= 0.95 * teacher
