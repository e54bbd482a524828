"""A user's callbacks and loggers through `vidlang train`."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch import callbacks as stock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import pipeline
from datamodules import UserError
from pipeline.checkpoint.format import WEIGHTS
from pipeline.checkpoint.store import CheckpointStore
from pipeline.core.weights import named_tensors
from tests.ranks import AtStep, BadRecords, Case, SignalDuring, launch
from tests.support import (
    assert_identical_runs,
    cli,
    curve,
    events,
    lines,
    saved_steps,
    toy_arguments,
    train_toy,
    wandb_history,
)

EMA = {"trainer.callbacks": [{"class_path": "EMAWeightAveraging", "init_args": {"decay": 0.8}}]}
# No score can improve by so much, so the third check stops the run.
IMPATIENT = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/R@1", "patience": 2, "min_delta": 1000}}


def newest(run):
    return CheckpointStore(str(run / "checkpoints")).newest_whole()


def test_tensorboard_logs_beside_wandb_with_what_callbacks_log(features, unbroken, tmp_path, capfd):
    monitor = ["--trainer.callbacks+=LearningRateMonitor", "--trainer.callbacks.logging_interval=step"]
    arguments = toy_arguments(features, tmp_path, {"wandb.mode": "offline"})
    assert cli(capfd, "train", *arguments, "--trainer.logger=TensorBoardLogger", *monitor)[0] == 0
    assert_identical_runs(tmp_path, unbroken)
    board = EventAccumulator(str(tmp_path / "lightning_logs/version_0")).Reload()
    losses = {row["step"]: row["loss"] for row in curve(tmp_path)}
    assert {event.step: event.value for event in board.Scalars("loss")} == pytest.approx(losses)
    history = wandb_history(tmp_path)
    assert {row["trainer/global_step"]: row["loss"] for row in history if "loss" in row} == losses
    rates = {row["step"]: row["lr-Adam/pg1"] for row in lines(tmp_path / "metrics.jsonl") if "lr-Adam/pg1" in row}
    assert list(rates) == list(range(1, 21)) and len(board.Scalars("lr-Adam/pg1")) == 20
    assert {row["trainer/global_step"]: row["lr-Adam/pg1"] for row in history if "lr-Adam/pg1" in row} == rates
    assert pipeline.status(tmp_path).loss == losses[20]


def test_global_step_and_callback_metrics_are_the_runs_over_stages_and_restarts(features, tmp_path):
    seen = {}

    class Watch(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            seen[trainer.global_step] = trainer.callback_metrics["loss"].item()

    train_toy(features, tmp_path, callbacks=[Watch(), SignalDuring(15)])
    train_toy(features, tmp_path, callbacks=[Watch()])
    assert seen == pytest.approx({row["step"]: row["loss"] for row in curve(tmp_path)}) and len(seen) == 20


def test_early_stopping_leaves_a_checkpoint_and_exit_0_also_across_a_restart(features, tmp_path, capfd):
    settings = {"trainer.validate_every": 2, "trainer.callbacks": json.dumps([IMPATIENT])}
    command = ["train", *toy_arguments(features, run := tmp_path / "run", settings), "--val_shards", features]
    assert cli(capfd, *command)[0] == 0
    status = pipeline.status(run)
    assert (status.state, status.step, saved_steps(run)[-1]) == ("finished", 6, 6) and "EarlyStopping" in status.reason
    assert cli(capfd, *command)[0] == 0 and saved_steps(run)[-1] == 6
    assert cli(capfd, "export", run, "--out", tmp_path / "export")[0] == 0

    train_toy(features, tmp_path / "broken", settings, val_shards=features, callbacks=[SignalDuring(5)])
    assert train_toy(features, tmp_path / "broken", settings, val_shards=features).finished
    assert_identical_runs(tmp_path / "broken", run)

    del settings["trainer.callbacks"]
    assert train_toy(features, run, settings, extend=True).step == 20


def test_early_stopping_on_the_loss_acts_between_epochs_and_starts_anew_in_each_stage(features, tmp_path):
    def stop_of(name, patience):
        stopping = stock.EarlyStopping("loss", patience=patience, min_delta=1000)
        settings = {"stages.joint.steps": 24, "trainer.log_every": 100}
        return train_toy(features, tmp_path / name, settings, callbacks=[stopping]).step

    assert stop_of("run", patience=2) == 12 + 3 * 6
    assert [row["step"] for row in curve(tmp_path / "run")] == [12, 30]


def test_a_callback_cannot_finish_a_run_on_a_step_that_is_not_finite(features, tmp_path):
    callbacks = [BadRecords(range(50, 60)), stock.EarlyStopping("loss", patience=99)]
    assert train_toy(features, tmp_path, callbacks=callbacks).step == 20 and len(events(tmp_path, "rollback")) == 1


@dataclass(eq=False)
class AskToStop(AtStep):
    def act(self, module):
        module.trainer.should_stop = True


@pytest.mark.slow
def test_should_stop_on_one_rank_within_a_step_finishes_that_step_on_all(features, tmp_path):
    launch(2, Case(features, tmp_path, {"stages.all.groups_per_micro_batch": 1}, [AskToStop(3, rank=1)]))
    assert saved_steps(tmp_path) == [4] and pipeline.status(tmp_path).state == "finished"


class OwnAverage(Callback):
    def __init__(self):
        self.weights = None

    def on_train_batch_end(self, trainer, module, *_):
        now = {name: tensor.detach().clone() for name, tensor in named_tensors(module.network).items()}
        self.weights = {name: (self.weights or now)[name].lerp(tensor, 0.2) for name, tensor in now.items()}


def test_weight_averaging_changes_the_export_and_survives_a_restart(features, unbroken, tmp_path):
    train_toy(features, tmp_path / "whole", EMA, callbacks=[own := OwnAverage()])
    assert_identical_runs(tmp_path / "whole", unbroken)
    averaged = pipeline.export(tmp_path / "whole", tmp_path / "export").weights
    torch.testing.assert_close(averaged, own.weights, rtol=0, atol=1e-6)
    last = newest(unbroken).tensors(WEIGHTS)
    assert max((averaged[name] - last[name]).abs().max() for name in last) > 1e-4

    for step in (5, 12, 17, 99):
        train_toy(features, tmp_path / "broken", EMA, callbacks=[SignalDuring(step)])
    torch.testing.assert_close(newest(tmp_path / "broken").model().weights, averaged, rtol=0, atol=0)


def test_validation_scores_the_average_and_leaves_training_as_it_was(features, unbroken, tmp_path):
    scores = train_toy(features, tmp_path, EMA | {"trainer.validate_every": 5}, val_shards=features).scores
    assert_identical_runs(tmp_path, unbroken)
    assert scores == pipeline.evaluate("retrieval", tmp_path, features, device="cpu", workers=0).scores


def test_a_rollback_takes_the_average_back_too(features, tmp_path):
    for name, every in (("to-the-start", None), ("to-a-checkpoint", 2)):
        settings = EMA | {"trainer.max_bad_steps": 2, "checkpoint.every": every}
        train_toy(features, tmp_path / name, settings, callbacks=[BadRecords(range(70, 90))])
        assert len(events(tmp_path / name, "rollback")) == 1
    first, second = (newest(tmp_path / name).model().weights for name in ("to-the-start", "to-a-checkpoint"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.slow
def test_callbacks_and_loggers_work_on_two_ranks_under_every_strategy(features, tmp_path):
    listed = [
        IMPATIENT,
        "LearningRateMonitor",
        {"class_path": "ModelCheckpoint", "init_args": {"every_n_train_steps": 4}},
    ]
    shared = {"trainer.validate_every": 2, "trainer.logger": "CSVLogger"}
    cases = [
        Case(features, tmp_path / name, shared | own, options={"val_shards": features})
        for name, own in {
            "ddp": {"trainer.callbacks": [*listed, *EMA["trainer.callbacks"]]},
            "fsdp": {"trainer.callbacks": listed, "trainer.strategy": "fsdp"},
            "zero": {"trainer.callbacks": listed, "trainer.strategy": "deepspeed", "trainer.zero_stage": 3},
        }.items()
    ]
    launch(2, *cases)
    for case in cases:
        assert saved_steps(case.out)[-1] == 6 and pipeline.status(case.out).state == "finished"
        assert [path.name for path in case.out.rglob("*.ckpt")] == ["epoch=0-step=4.ckpt"]
        assert "lr-Adam" in next(case.out.rglob("metrics.csv")).read_text()
    saved = newest(cases[0].out)
    assert saved.tensors("averaged").keys() == saved.tensors(WEIGHTS).keys()


class Unstorable(Callback):
    def state_dict(self):
        return {"where": Path()}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (EMA | {"trainer.strategy": "fsdp"}, "EMAWeightAveraging needs the whole model"),
        ({"trainer.callbacks": [IMPATIENT]}, "EarlyStopping monitors val/R@1.*val_shards"),
        ({"trainer.callbacks": "EarlyStoping"}, "did you mean EarlyStopping"),
        ({"trainer.callbacks": "EarlyStopping"}, "EarlyStopping cannot take its arguments.*monitor"),
        ({"trainer.callbacks": "Timer", "trainer.callbacks.speed": 2}, "Timer cannot take its arguments.*speed"),
        ({"trainer.callbacks": "subprocess.Popen"}, "no subclass of lightning.pytorch's Callback"),
        ({"trainer.callbacks": "nowhere.Callback"}, "cannot be imported"),
        ({"trainer.callbacks": "LambdaCallback", "trainer.callbacks.setup": "builtins.print"}, "names a function"),
        ({"trainer.callbacks": "pipeline.GracefulStop"}, "has a GracefulStop already"),
        ({"trainer.callbacks": ["Timer", "Timer"]}, "Timer is given twice"),
        ({"trainer.callbacks": "BatchSizeFinder"}, "BatchSizeFinder cannot be used"),
        ({"trainer.logger": "WandbLogger", "wandb.mode": "offline"}, "logs to W&B already"),
        ({"trainer.logger": "MLFlowLogger"}, "MLFlowLogger could not be made.*mlflow"),
    ],
)
def test_what_cannot_work_is_refused_by_name_before_anything_is_written(features, tmp_path, settings, named):
    with pytest.raises(UserError, match=named):
        train_toy(features, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def test_a_state_that_no_checkpoint_could_load_is_refused_before_the_first_step(features, tmp_path):
    with pytest.raises(UserError, match="state of Unstorable"):
        train_toy(features, tmp_path, callbacks=[Unstorable()])
    assert not curve(tmp_path)
