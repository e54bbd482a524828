"""Fine-tuning is a run like any other: the same under every strategy, and after a kill."""

import shutil

import numpy as np
import pytest

import pipeline
from datamodules import ShardSet, UserError
from pipeline.hub.exporting import find_model
from pipeline.models.common.video_input import open_reader
from pipeline.tasks.common.base import TaskCollator
from pipeline.tasks.tuning import task_on
from tests.downstream import CORE_TASKS, FineTune, score
from tests.every_model import MODELS, forget_steps_after
from tests.ranks import ACCUMULATE, NO_DROPOUT, STRATEGIES, launch
from tests.support import assert_close_curves, assert_identical_runs, cli, lines, saved_steps


def agree_on_ranks(pairs, shards, untrained, folder):
    runs = []
    for model, task, strategy in pairs:
        both_ways = {"stages.all.objectives.pairs": 1} if task == "retrieval" else {}
        settings = NO_DROPOUT | both_ways | {"trainer.steps": 3}
        alone = FineTune(task, untrained(model, shards), shards, folder / f"{model}-{task}", settings)
        shared = alone.into(folder / f"{model}-{task}-{strategy}", STRATEGIES[strategy] | ACCUMULATE)
        runs.append((alone(), shared))
    launch(2, *(shared for _, shared in runs))
    for alone, shared in runs:
        assert_close_curves(shared.out, alone, 1e-3)


@pytest.mark.slow
def test_two_ranks_agree_with_one_process(held_out, untrained, tmp_path):
    pairs = [
        ("cbt", "retrieval", "fsdp"),
        ("hero", "captioning", "zero3"),
        ("victor", "qa", "ddp"),
        ("vlm", "linear_probe", "zero2"),
    ]
    agree_on_ranks(pairs, held_out, untrained, tmp_path)


@pytest.mark.acceptance
@pytest.mark.parametrize("model", MODELS)
def test_every_core_task_agrees_under_sharding(model, stories, untrained, tmp_path):
    pairs = [(model, task, strategy) for task in CORE_TASKS for strategy in ("fsdp", "zero3")]
    agree_on_ranks(pairs, stories, untrained, tmp_path)


def test_a_run_continues_exactly_without_its_init_and_keeps_its_best(coded, held_out, untrained, tmp_path):
    init = shutil.copytree(untrained("univl", coded), tmp_path / "init")
    settings = {
        "trainer.steps": 6,
        "trainer.validate_every": 2,
        "stages.all.learning_rate": 0.01,
        "wandb.mode": "offline",
    }
    whole = FineTune("regression", init, coded, tmp_path / "whole", settings, {"val_shards": held_out})
    parts = whole.into(shutil.copytree(whole(), tmp_path / "parts"))
    forget_steps_after(parts.out, 2)
    shutil.rmtree(init)
    assert saved_steps(parts.out) == [2]
    assert_identical_runs(parts(), whole.out)
    errors = [line["val/MAE"] for line in lines(whole.out / "metrics.jsonl") if "val/MAE" in line]
    assert len(set(errors)) == 3 and score("regression", whole.out, held_out, best=True).scores["MAE"] == min(errors)
    assert len(list(whole.out.glob("wandb/offline-run-*/files/media/table/val/*.json"))) == 3


def test_a_head_is_kept_for_the_same_classes_and_dropped_otherwise(coded, untrained, tmp_path):
    first = FineTune("classification", untrained("univl", coded), coded, tmp_path / "first")()
    still, name = {"stages.all.learning_rate": 0, "trainer.seed": 1}, "head.classifier.layers.1.weight"
    same = FineTune("classification", first, coded, tmp_path / "same", still)()
    other = FineTune("classification", first, coded, tmp_path / "other", still | {"task.kinds": ["shade"]})()
    heads = [pipeline.load(run).weights[name] for run in (first, same, other)]
    assert heads[0].equal(heads[1]) and len(heads[2]) == 2
    overrides = {"trainer.steps": 2, "trainer.workers": 0, "wandb.mode": "disabled"}
    pipeline.train("univl/tiny", coded, tmp_path / "again", overrides, init=first)
    assert name not in (again := pipeline.load(tmp_path / "again")).weights and again.spec.task is None


@pytest.mark.parametrize(
    ("recipe", "model", "overrides", "message"),
    [
        ("moments", "univl", {}, "needs HERO's span head"),
        ("audio", "univl", {}, "a model that hears"),
        ("captioning", "vlm", {"task.subtitles": True}, "where it would read speech"),
        ("captioning", "univl", {"task.frozen": True}, "leaves nothing to train"),
        ("qa", "univl", {"stages.all.objectives.mlm": 1}, "unknown objective"),
        ("qa", "univl", {"data.max_tokens": 200}, "use --data.max_tokens 48"),
    ],
)
def test_an_impossible_recipe_is_refused(recipe, model, overrides, message, held_out, untrained, tmp_path):
    with pytest.raises(UserError, match=message):
        FineTune(recipe, untrained(model, held_out), held_out, tmp_path, overrides)()
    assert not lines(tmp_path / "metrics.jsonl")


def test_the_command_needs_init_and_runs_a_published_recipe(held_out, untrained, tmp_path, capfd):
    arguments = "train", "univl/msrvtt_retrieval", "--shards", held_out, "--out", tmp_path, "--steps", 1
    status, _, errors = cli(capfd, *arguments)
    assert status == 2 and "name one with --init" in errors
    status, _, errors = cli(capfd, *arguments, "--init", untrained("vlm", held_out))
    assert status == 2 and "are a vlm and the recipe is for univl" in errors
    status, _, errors = cli(capfd, *arguments, "--init", untrained("univl", held_out), "--wandb.mode", "disabled")
    assert status == 0 and lines(tmp_path / "metrics.jsonl")[0]["loss/embeddings"] > 0, errors
    embeddings = pipeline.load(tmp_path).embed_texts(["a red circle"])
    assert embeddings.norm().item() == pytest.approx(1)


def test_a_preview_shows_the_examples_of_a_task(stories, untrained, tmp_path, capfd):
    page = tmp_path / "page.html"
    flags = "--shards", stories, "--init", untrained("univl", stories), "--out", page, "--task.kinds", "[blank]"
    status, _, errors = cli(capfd, "preview", "finetune/qa", *flags, "--samples", 2)
    assert status == 0 and page.read_text().count("on ___") == 2, errors


def test_a_model_that_listens_is_still_scored_on_frames_elsewhere(stories, untrained, tmp_path):
    run = FineTune("audio", untrained("vatt", stories), stories, tmp_path, {"task.kinds": ["step"]})()
    inputs = [score(task, run, stories).protocol["inputs"] for task in ("classification", "retrieval")]
    assert inputs == [["sound"], ["frames"]]


def test_retrieval_can_train_on_short_clips_and_still_scores_whole_ones(features, unbroken):
    shards, model = ShardSet(features), find_model(unbroken).model()
    seen = {}
    for seconds in (None, 0.5):
        task = task_on(model, "retrieval", shards, {"clip_seconds": seconds}, 0)
        collator = TaskCollator(task, task.viewer(open_reader(model.spec, shards)))
        seen[seconds] = {len(collator.sample(stored, np.random.default_rng(0)).seen[0].video) for stored in shards}
    assert seen[0.5] == {1, 2} and max(seen[None]) > 4
    scores = [pipeline.evaluate("retrieval", unbroken, features, {"clip_seconds": s}, workers=0).scores for s in seen]
    assert scores[0] == scores[1]
