"""A run that diverges goes back to its last good checkpoint, and ends with an error if that does not help."""

import math
import re
import shlex
import shutil
import signal
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback

import pipeline
from pipeline import TrainingError
from pipeline.config.sections import TrainerConfig
from pipeline.runs.state import LoopState
from pipeline.training.callbacks.divergence import HealthCheck
from tests.ranks import NO_DROPOUT, STRATEGIES, BadRecords, Case, KillAfter, Poison, SignalDuring, launch
from tests.support import (
    assert_close_curves,
    assert_identical_runs,
    cli,
    curve,
    events,
    files_in,
    saved_steps,
    saved_tensors,
    toy_arguments,
    train_toy,
)

SETTINGS = {"trainer.max_bad_steps": 3, "checkpoint.every": 4, "stages.joint.steps": 2}
STEPS_8_TO_10 = range(70, 100)


@pytest.fixture(scope="module")
def recovered(features, tmp_path_factory):
    train_toy(features, out := tmp_path_factory.mktemp("recovered"), SETTINGS, callbacks=[BadRecords(STEPS_8_TO_10)])
    return out


def test_a_streak_is_undone_and_its_records_are_passed_over(recovered, unbroken):
    rows = curve(recovered)
    assert rows[:6] == curve(unbroken)[:6] and all(row["loss"] is not None for row in rows)
    # Step 7 still looked healthy, but its update is the last that can have done the harm.
    assert [row["records"] for row in rows] == [*range(10, 70, 10), *range(110, 190, 10)]
    (rollback,) = events(recovered, "rollback")
    assert (rollback["step"], rollback["checkpoint"]) == (10, 4) and "steps 7 to 10" in rollback["message"]
    assert (recovered / "checkpoints" / "set-aside" / "step-00000008.1" / "state.json").is_file()


@pytest.mark.parametrize(
    "other", [{"checkpoint.every": None, "trainer.log_every": 1}, {"checkpoint.every": 1, "checkpoint.keep_last": 1}]
)
def test_the_result_does_not_depend_on_when_checkpoints_were_saved(features, tmp_path, recovered, other):
    train_toy(features, tmp_path, SETTINGS | other, callbacks=[BadRecords(STEPS_8_TO_10)])
    assert_identical_runs(tmp_path, recovered)


def test_the_result_does_not_depend_on_how_late_a_step_is_read(features, tmp_path, recovered):
    train_toy(features, tmp_path, SETTINGS | {"trainer.log_every": 100}, callbacks=[BadRecords(STEPS_8_TO_10)])
    torch.testing.assert_close(saved_tensors(tmp_path), saved_tensors(recovered), rtol=0, atol=0)


class CrashAfterRollback(Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if module.state.rollbacks:
            raise MemoryError


def test_a_rollback_is_replayed_on_resume_even_if_the_records_have_healed(features, tmp_path, recovered):
    train_toy(features, tmp_path, SETTINGS, callbacks=[BadRecords(STEPS_8_TO_10), SignalDuring(9)])
    with pytest.raises(MemoryError):
        train_toy(features, tmp_path, SETTINGS, callbacks=[BadRecords(STEPS_8_TO_10), CrashAfterRollback()])
    assert saved_steps(tmp_path) == [4]
    train_toy(features, tmp_path, SETTINGS)
    assert_identical_runs(tmp_path, recovered)
    assert len(events(tmp_path, "rollback")) == 1


@pytest.mark.slow
@pytest.mark.acceptance
@pytest.mark.parametrize("names", ["ddp", "fsdp zero1 zero2 zero3"])
def test_two_ranks_roll_back_as_one_does(features, tmp_path, names):
    settings, bad = SETTINGS | NO_DROPOUT, BadRecords(STEPS_8_TO_10)
    train_toy(features, tmp_path / "one", settings, callbacks=[BadRecords(STEPS_8_TO_10)])
    launch(2, *(Case(features, tmp_path / name, settings | STRATEGIES[name], [bad]) for name in names.split()))
    for name in names.split():
        assert_close_curves(tmp_path / name, tmp_path / "one")


@pytest.mark.acceptance
@pytest.mark.parametrize("name", STRATEGIES)
def test_a_kill_between_the_rollback_and_its_skip_ends_bit_identical(features, tmp_path, name):
    settings, bad, run = SETTINGS | STRATEGIES[name], BadRecords(STEPS_8_TO_10), tmp_path / "killed"
    launch(2, Case(features, run, settings, [bad, KillOnceRolledBack(5, run=run, saved=4)]), expect=-signal.SIGKILL)
    launch(2, Case(features, run, settings), Case(features, tmp_path / "unbroken", settings, [bad]))
    assert_identical_runs(run, tmp_path / "unbroken")


class KillOnceRolledBack(KillAfter):
    def act(self, module):
        if module.state.rollbacks:
            super().act(module)


@dataclass(eq=False)
class Ruin(Callback):
    """The step that ends at this position leaves weights that are finite, and far too large."""

    position: int

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if module.state.position == self.position:
            module.network.word_head.bias.data[::2] += 1000


def test_a_spike_that_lasts_is_undone_and_without_the_bound_it_is_not(features, tmp_path):
    settings = {"stages.encoders.steps": 0, "stages.joint.steps": 15, "trainer.max_bad_steps": 3, "checkpoint.every": 2}
    for name, factor in (("guarded", 3), ("control", None)):
        train_toy(features, tmp_path / name, settings | {"trainer.spike_factor": factor}, callbacks=[Ruin(110)])
    guarded, control = ([row["loss"] for row in curve(tmp_path / name)] for name in ("guarded", "control"))
    assert max(guarded) < 2 * guarded[0] < min(control[11:]) and not events(tmp_path / "control", "rollback")
    assert "the loss rose from about" in events(tmp_path / "guarded", "rollback")[0]["message"]


def test_a_second_divergence_in_the_same_place_goes_further_back(features, tmp_path):
    train_toy(features, tmp_path, SETTINGS | {"checkpoint.every": 2}, callbacks=[BadRecords(range(70, 130))])
    assert [event["checkpoint"] for event in events(tmp_path, "rollback")] == [6, 4]
    assert [row["records"] for row in curve(tmp_path)][3:5] == [40, 140]


def advice_in(message):
    return shlex.split(re.search(r"add `(.*)` to the same command", message)[1])


def test_a_ruinous_rate_leaves_the_last_good_checkpoint_and_advice_that_works(features, tmp_path, unbroken, capfd):
    run = shutil.copytree(unbroken, tmp_path / "run")
    good = files_in(run / "checkpoints" / "step-00000020")
    settings = {"trainer.steps": 60, "checkpoint.every": 2, "checkpoint.keep_last": 1, "trainer.max_bad_steps": 5}
    command = ["train", *toy_arguments(features, run, settings | {"stages.joint.learning_rate": 1e9})]
    status, _, errors = cli(capfd, *command, "--extend", "--allow_changes")
    assert status == 3 and files_in(run / "checkpoints" / "step-00000020") == good
    assert saved_steps(run)[-1] == 20 and len(events(run, "rollback")) == 3

    assert cli(capfd, *command, "--extend", *advice_in(errors), "--steps", 26)[0] == 0
    assert all(row["loss"] is not None for row in curve(run)) and curve(run)[-1]["records"] == 260


def test_a_run_that_ends_inside_a_streak_fails_and_has_nothing_to_export(features, tmp_path, capfd):
    settings = {"stages.joint.steps": 0, "trainer.steps": 4, "stages.encoders.learning_rate": 1e9}
    status, output, errors = cli(capfd, "train", *toy_arguments(features, tmp_path / "run", settings))
    assert status == 3 and "Finished" not in output and "has diverged" in errors
    assert cli(capfd, "export", tmp_path / "run", "--out", tmp_path / "export")[0] == 2
    assert cli(capfd, "train", *toy_arguments(features, tmp_path / "run", settings), *advice_in(errors))[0] == 0


def test_a_last_step_that_is_never_finite_is_not_taken_for_the_end(features, tmp_path):
    settings = {"stages.joint.steps": 0, "trainer.steps": 4, "checkpoint.every": 1, "trainer.max_rollbacks": 1}
    with pytest.raises(TrainingError, match="last step was not finite"):
        train_toy(features, tmp_path, settings, callbacks=[Poison((4,))])
    assert pipeline.status(tmp_path).state == "failed" and saved_steps(tmp_path)[-1] == 2


def verdicts(losses, kinds=None, **settings):
    check = HealthCheck(LoopState({"only": len(losses)}), TrainerConfig(**settings), scales_loss=False)
    return [
        check.judge(step, kinds[step - 1] if kinds else "", loss, 0 * loss + 1, step == len(losses))
        for step, loss in enumerate(losses, 1)
    ]


@given(st.lists(st.floats(1, 2.9), min_size=1, max_size=200), st.floats(0.01, 1000))
def test_noise_within_the_bound_never_counts(losses, scale):
    assert not any(verdicts([scale * loss for loss in losses], max_bad_steps=1))


@given(st.integers(10, 60), st.integers(1, 9), st.sampled_from([math.nan, math.inf, 50.0]))
def test_trouble_counts_exactly_when_it_has_lasted_long_enough(before, length, bad):
    found = verdicts([2.0] * before + [bad] * length + [2.0], max_bad_steps=5)
    assert next((step for step, reason in enumerate(found, 1) if reason), None) == (before + 5 if length >= 5 else None)


def test_tasks_of_other_scales_and_a_loss_that_settles_upwards_are_no_spike():
    assert not any(verdicts([1.0] * 20 + [40.0] * 20, ["words"] * 20 + ["frames"] * 20, max_bad_steps=2))
    assert not any(verdicts([0.0, *[9.0] * 40], max_bad_steps=2))
