"""The controls of a comparison, their intervals, and the subsets that few-label runs take."""

import numpy as np
import pytest

import pipeline
from datamodules import ShardSet
from datamodules.core.errors import UserError
from launch.comparing.intervals import Interval
from launch.comparing.plan import load_plan
from launch.comparing.results import Outcome, plotted_score, shown_scores
from tests.launch.comparing.test_compare import UNIVL, Page, arguments, results, write_plan
from tests.support import cli

ALL = ["no_pretraining", "zero_shot", "dual_encoder"]
DATA = {"shards": "train", "test_shards": "test"}


def test_an_interval_holds_the_true_mean_19_times_in_20():
    samples = np.random.default_rng(0).normal(size=(4000, 3)).tolist()
    assert np.mean([abs(one.mean) <= one.half_width for one in map(Interval.of, samples)]) == pytest.approx(
        0.95, abs=0.01
    )


def test_only_intervals_that_are_apart_give_a_verdict():
    model = Interval.of([10, 11, 12])
    verdicts = [model.verdict(Interval.of(*control)) for control in ([[5, 6, 5]], [[8, 9, 8]], [[14], True], [[5]])]
    assert verdicts == ["higher", "within the intervals", "lower", "needs more seeds"]


def test_a_tasks_headline_score_is_shown_however_many_come_before_it():
    scores = dict.fromkeys(["BLEU-1", "BLEU-2", "BLEU-3", "BLEU-4", "METEOR", "ROUGE-L", "CIDEr"], 0.5)
    outcomes = [Outcome("univl", "captioning", 0, "ok", scores, {}, None, {}, {}, None)]
    assert "CIDEr" in shown_scores(outcomes, "captioning") and plotted_score(outcomes, "captioning") == "CIDEr"


def test_models_with_the_same_towers_share_their_baselines(tmp_path):
    models = {"a": "univl/modern", "b": "vlm/modern", "c": "hero/small", "d": "vatt/small"}
    tasks = {"retrieval": {}, "captioning": {"recipe": "finetune/captioning"}}
    plan = load_plan(str(write_plan(tmp_path, models=models, tasks=tasks, controls=ALL, seeds=[0, 1])), DATA)
    rows = {entry.name: entry for entry in plan.entries}
    assert list(rows["b"].controls) == ["b+no-pretraining", "zero-shot", "dual-encoder"]
    assert list(rows["c"].controls) == ["c+no-pretraining", "dual-encoder+c"] and len(rows["d"].controls) == 1
    assert [(t.task, t.tuning) for t in rows["zero-shot"].trials] == [("retrieval", None)] and rows[
        "zero-shot"
    ].seeds == [0]
    assert [trial.task for trial in rows["a+no-pretraining"].trials] == ["captioning"]
    assert rows["dual-encoder+c"].pretraining.resolved.model.text_layers == 2
    with pytest.raises(UserError, match="did you mean zero_shot"):
        load_plan(str(write_plan(tmp_path, models=models, controls=["zeroshot"])), DATA)


@pytest.mark.slow
def test_the_report_sets_a_model_beside_its_controls_and_plots_size_and_speed(features, tmp_path, capfd):
    short = {"stages.all.global_batch_size": 8, "stages.all.group_size": 4, "trainer.workers": 0}
    tasks = {"retrieval": {"recipe": "finetune/retrieval", "overrides": short}}
    controls = {"no_pretraining": None, "dual_encoder": {"overrides": short | {"wandb.mode": "disabled"}}}
    plan = write_plan(tmp_path, models={"univl": UNIVL}, tasks=tasks, controls=controls)
    command = [*arguments(plan, features, out := tmp_path / "out"), "--steps", 2, "--jobs", 2]
    status, printed, _ = cli(capfd, *command)
    rows = {row["model"]: row for row in results(out)}
    assert status == 0 and [row["pretraining"]["steps"] for row in rows.values()] == [2, 0, 2]
    assert rows["univl"]["controls"] == {"univl+no-pretraining": "no_pretraining", "dual-encoder": "dual_encoder"}
    assert rows["univl"]["protocol"]["parameters"] == rows["univl+no-pretraining"]["protocol"]["parameters"]
    assert printed.count("needs more seeds") == 6 and "needs more seeds" in Page(out / "report.html").texts
    assert all("dual-encoder" in (out / f"retrieval-{cost}.svg").read_text() for cost in ("parameters", "speed"))
    assert cli(capfd, *command, "--dry_run")[1] == ""


def test_a_subset_has_its_share_of_the_videos_with_their_features(features, tmp_path, capfd):
    status, printed, warnings = cli(capfd, "subset", features, "--share", 0.1, "--out", tmp_path / "tenth")
    pipeline.subset(features, tmp_path / "half", 0.5)
    pipeline.subset(features, tmp_path / "other", 0.1, seed=1)
    whole, tenth, half, other = (
        {stored.key: stored for stored in ShardSet(folder)}
        for folder in (features, *(tmp_path / name for name in ("tenth", "half", "other")))
    )
    assert (status, warnings.count("warning")) == (0, 0) and printed.startswith("Wrote 6 videos")
    assert tenth.keys() < half.keys() and len(half) == 30 and other.keys() != tenth.keys()
    for key, stored in tenth.items():
        assert stored.record == whole[key].record
        assert np.array_equal(stored.features("toy").read(0, 1), whole[key].features("toy").read(0, 1))
    with pytest.raises(UserError, match="that keeps one"):
        pipeline.subset(features, tmp_path / "none", 0.001)
