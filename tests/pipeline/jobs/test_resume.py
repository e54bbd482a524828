"""A run that is stopped, killed or moved goes on as if nothing had happened."""

import itertools
import shutil
import signal

import pytest

import pipeline
from datamodules import UserError
from pipeline.models.univl.batch import UniVLCollator
from tests.ranks import NO_DROPOUT, STRATEGIES, Case, KillAfter, KillWhileSaving, RecordKeys, SignalDuring, launch
from tests.support import (
    assert_close_curves,
    assert_identical_runs,
    curve,
    lines,
    saved_steps,
    saved_tensors,
    train_toy,
    write_feature_shards,
)

KILLED = -signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize(("first_stage", "killed_after"), [(12, 7), (12, 10), (7, 7)], ids=["7", "replay", "boundary"])
def test_20_steps_equal_7_steps_a_kill_and_13_more(features, tmp_path, first_stage, killed_after):
    settings = {"stages.encoders.steps": first_stage, "stages.joint.steps": 20 - first_stage, "checkpoint.every": 7}
    run = tmp_path / "killed"
    launch(1, Case(features, run, settings, [KillAfter(killed_after, run=run, saved=7)]), expect=KILLED)
    assert saved_steps(run) == [7]
    launch(1, Case(features, run, settings), Case(features, tmp_path / "unbroken", settings))
    assert_identical_runs(run, tmp_path / "unbroken")


def test_losses_do_not_depend_on_loader_workers(features, tmp_path, unbroken):
    train_toy(features, tmp_path, {"trainer.workers": 2})
    assert_identical_runs(tmp_path, unbroken)


def test_dropout_and_the_seed_do_change_the_losses(features, tmp_path, unbroken):
    for name, change in (("dropout", NO_DROPOUT), ("seed", {"trainer.seed": 1})):
        train_toy(features, tmp_path / name, change, callbacks=[SignalDuring(1)])
        assert curve(tmp_path / name)[0]["loss"] != curve(unbroken)[0]["loss"]


def test_a_signal_saves_and_resuming_reads_no_consumed_record(features, tmp_path, unbroken, monkeypatch):
    stopped = train_toy(features, tmp_path, callbacks=[SignalDuring(15, number=signal.SIGUSR1)])
    assert (stopped.step, stopped.finished, saved_steps(tmp_path)) == (15, False, [12, 15])
    reads, sample = [], UniVLCollator.sample
    monkeypatch.setattr(UniVLCollator, "sample", lambda *arguments: reads.append(1) or sample(*arguments))
    assert train_toy(features, tmp_path).finished
    assert len(reads) == 5 * 10
    assert_identical_runs(tmp_path, unbroken)


def test_fp16_resumes_with_its_loss_scale(features, tmp_path):
    settings = {"trainer.precision": "fp16", "stages.joint.steps": 0}
    train_toy(features, tmp_path / "unbroken", settings)
    assert lines(tmp_path / "unbroken" / "skipped.jsonl"), "the first scale should overflow"
    train_toy(features, tmp_path / "stopped", settings, callbacks=[SignalDuring(7)])
    train_toy(features, tmp_path / "stopped", settings)
    assert_identical_runs(tmp_path / "stopped", tmp_path / "unbroken")


def test_recorded_skips_are_replayed_even_if_the_record_has_healed(tmp_path):
    counts, settings = [30, 30], {"checkpoint.every": 3, "checkpoint.keep_last": 9, "stages.joint.steps": 0}
    spoiled = write_feature_shards(tmp_path / "spoiled", counts, spoil=("v3", "v40"))
    train_toy(spoiled, tmp_path / "unbroken", settings)
    skips = lines(tmp_path / "unbroken" / "skipped.jsonl")
    assert {skip["key"] for skip in skips} == {"v3", "v40"} and "not finite" in skips[0]["reason"]

    run = shutil.copytree(tmp_path / "unbroken", tmp_path / "resumed")
    for step in (6, 9, 12):
        shutil.rmtree(run / "checkpoints" / f"step-{step:08d}")
    train_toy(write_feature_shards(tmp_path / "healed", counts), run, settings)
    assert_identical_runs(run, tmp_path / "unbroken")
    assert lines(run / "skipped.jsonl") == skips


def survives_kills(features, folder, ranks, extra):
    settings, run = extra | {"checkpoint.every": 5}, folder / "killed"
    launch(
        ranks, Case(features, run, settings, [KillAfter(7, ranks - 1, run, saved=5)]), expect=KILLED, grace_seconds=0
    )
    launch(ranks, Case(features, run, settings, [KillWhileSaving(15, ranks - 1)]), expect=KILLED, grace_seconds=0)
    assert saved_steps(run) == [5, 10, 12] and any((run / "checkpoints" / "step-00000015").iterdir())
    launch(ranks, Case(features, run, settings), Case(features, folder / "unbroken", settings))
    assert_identical_runs(run, folder / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["fsdp", *(pytest.param(n, marks=pytest.mark.acceptance) for n in ("ddp", "zero1", "zero2", "zero3"))]
)
def test_sigkill_even_during_a_save_ends_bit_identical(features, tmp_path, name):
    survives_kills(features, tmp_path, 2, STRATEGIES[name])


@pytest.mark.acceptance
@pytest.mark.parametrize(("ranks", "precision"), [(3, "fp32"), (2, "bf16"), (2, "fp16")])
@pytest.mark.parametrize("name", STRATEGIES)
def test_sigkill_ends_bit_identical_on_three_ranks_and_in_half_precision(features, tmp_path, name, ranks, precision):
    if (name, precision) == ("fsdp", "fp16"):
        pytest.skip("FSDP has no fp16")
    survives_kills(features, tmp_path, ranks, STRATEGIES[name] | {"trainer.precision": precision})


def moves(features, folder, routes):
    """Stop on 2 ranks at step 7 by a signal to one of them, then go on under each (source, ranks, target)."""
    whole = RecordKeys(folder / "keys")
    train_toy(features, folder / "unbroken", NO_DROPOUT, callbacks=[whole])
    sources = sorted({source for source, _, _ in routes})
    launch(2, *(Case(features, folder / s, NO_DROPOUT | STRATEGIES[s], [SignalDuring(7, rank=1)]) for s in sources))
    for ranks in sorted({ranks for _, ranks, _ in routes}):
        cases = []
        for source, target in [(source, target) for source, count, target in routes if count == ranks]:
            assert saved_steps(folder / source) == [7]
            run = shutil.copytree(folder / source, folder / f"{source}-{ranks}-{target}")
            cases.append(Case(features, run, NO_DROPOUT | STRATEGIES[target], [RecordKeys(run / "keys")]))
        launch(ranks, *cases)
        for case in cases:
            assert case.callbacks[0].by_step() == {step: keys for step, keys in whole.by_step().items() if step > 7}
            assert_close_curves(case.out, folder / "unbroken")


@pytest.mark.slow
def test_a_run_moves_between_strategies_and_rank_counts(features, tmp_path):
    moves(features, tmp_path, [("fsdp", 1, "zero3"), ("zero3", 1, "fsdp"), ("zero3", 3, "ddp")])


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_a_run_moves_across_every_pair_of_strategies_and_from_each_to_1_3_and_4_ranks(features, tmp_path):
    every_pair = [(source, 1, target) for source, target in itertools.product(STRATEGIES, repeat=2)]
    onwards = zip(STRATEGIES, [*list(STRATEGIES)[1:], "ddp"], strict=True)
    more_ranks = [(name, 3, name) for name in STRATEGIES] + [(source, 4, target) for source, target in onwards]
    moves(features, tmp_path, every_pair + more_ranks)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"trainer.seed": 3}, "trainer.seed was 0 and is now 3"),
        ({"model.width": 32}, "model.width was 16 and is now 32"),
        ({"stages.joint.learning_rate": 0.1}, "stages.joint.learning_rate was"),
        ({}, r"shards were .*\(60 records\).*\(40\)"),
    ],
)
def test_continuing_with_a_difference_is_refused_unless_allowed(features, tmp_path, change, named):
    run = tmp_path / "run"
    train_toy(features, run, {"trainer.steps": 4}, callbacks=[SignalDuring(1)])
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"}
    shards = features if change else write_feature_shards(tmp_path / "other", [40], seed=1)
    with pytest.raises(UserError, match=f"{named}.*--allow_changes"):
        train_toy(shards, run, {"trainer.steps": 4} | change)
    assert all(path.read_bytes() == content for path, content in before.items())
    assert train_toy(shards, run, {"trainer.steps": 4} | change, allow_changes=True).finished
    assert [row["step"] for row in curve(run)] == [1, 2, 3, 4]
    assert saved_tensors(run)["weights/word_head.dense.bias"].shape == (change.get("model.width", 16),)


def test_a_run_whose_shipped_recipe_has_changed_continues_with_its_own_config(features, tmp_path, unbroken):
    train_toy(features, tmp_path, callbacks=[SignalDuring(15)])
    with pytest.raises(UserError, match=r"own config\.yaml as the recipe"):
        train_toy(features, tmp_path, {"stages.joint.warmup": 0.5})
    assert pipeline.train(tmp_path / "config.yaml", features, tmp_path).finished
    assert_identical_runs(tmp_path, unbroken)


def test_a_finished_run_is_left_alone_or_extended_on_request(features, tmp_path, unbroken):
    run = shutil.copytree(unbroken, tmp_path / "run")
    assert train_toy(features, run).finished
    assert_identical_runs(run, unbroken)
    with pytest.raises(UserError, match="--extend"):
        train_toy(features, run, {"trainer.steps": 26})
    with pytest.raises(UserError, match="has taken 20 steps"):
        train_toy(features, run, {"trainer.steps": 10}, allow_changes=True)

    train_toy(features, run, {"trainer.steps": 26}, extend=True, callbacks=[SignalDuring(23)])
    assert train_toy(features, run, {"trainer.steps": 26}, extend=True).step == 26
    assert curve(run)[:20] == curve(unbroken)
    assert [line["stage"] for line in lines(run / "metrics.jsonl")] == ["encoders"] * 12 + ["joint"] * 14
