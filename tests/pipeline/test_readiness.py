"""Using weights that are unfinished, diverging or partly untrained gets a warning that says so."""

import json
import os
import signal

import pytest
from lightning.pytorch import Callback

import pipeline
from tests.support import cli, toy_arguments, train_toy

UNFINISHED = "was saved at step 5 of 20, before its run had finished"
DECODER = "this model's text_decoder has never been trained"


class StopInStep(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, module, batch, index):
        if module.state.step == self.step - 1:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture(scope="module")
def stopped(features, tmp_path_factory):
    """Within the first stage, which trains only the two encoders."""
    run = tmp_path_factory.mktemp("stopped")
    assert train_toy(features, run, callbacks=[StopInStep(5)]).step == 5
    return run


def warnings_of(capfd, *command):
    status, _, errors = cli(capfd, *command)
    assert status == 0, errors
    return [line for line in errors.splitlines() if line.startswith("warning: ")]


def having(text, lines):
    return sum(text in line for line in lines)


def test_an_unfinished_run_and_its_export_warn_wherever_they_are_used(stopped, features, tmp_path, capfd):
    exported = warnings_of(capfd, "export", stopped, "--out", tmp_path / "export")
    assert having(UNFINISHED, exported) == having("text_decoder", exported) == 1
    card = (tmp_path / "export" / "README.md").read_text()
    assert UNFINISHED in card and "text_decoder" in card
    for number, model in enumerate((stopped, tmp_path / "export")):
        (scored,) = warnings_of(capfd, "evaluate", "retrieval", model, "--shards", features, "--workers", 0)
        assert UNFINISHED in scored
        by_pairs = warnings_of(capfd, "search", model, "salt", features, "--workers", 0, "--method", "pairs")
        assert [having(text, by_pairs) for text in (UNFINISHED, "pair_scorer has never", DECODER)] == [1, 1, 0]
        captioned = warnings_of(capfd, "caption", model, features, "--workers", 0, "--task.beams", 1)
        assert having(UNFINISHED, captioned) == having(DECODER, captioned) == 1
        arguments = toy_arguments(features, tmp_path / str(number))
        started = warnings_of(capfd, "train", *arguments, "--init", model, "--steps", 1)
        assert having(UNFINISHED, started) == having("text_decoder", started) == 1


def test_loading_in_python_warns_and_an_export_that_does_not_say_still_opens(stopped, tmp_path, caplog):
    pipeline.export(stopped, tmp_path)
    caplog.clear()
    pipeline.load(tmp_path)
    assert having(UNFINISHED, caplog.messages) == 1
    config = json.loads((tmp_path / "config.json").read_text())
    del config["progress"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    caplog.clear()
    assert pipeline.load(tmp_path).spec.architecture == "univl" and not caplog.messages


def test_a_finished_run_gets_no_warning_and_passes_its_training_on(unbroken, features, tmp_path, capfd):
    assert not warnings_of(capfd, "export", unbroken, "--out", tmp_path / "export")
    assert not warnings_of(capfd, "caption", tmp_path / "export", features, "--workers", 0, "--task.beams", 1)
    # This run never trains the decoder itself, and its best checkpoint is its first.
    settings = {"stages.joint.steps": 0, "trainer.steps": 2, "trainer.validate_every": 1, "stages.all.learning_rate": 0}
    train_toy(features, tmp_path / "next", settings, init=unbroken, val_shards=features)
    assert not warnings_of(capfd, "caption", tmp_path / "next", features, "--best", "--workers", 0, "--task.beams", 1)
    first = tmp_path / "next" / "checkpoints" / "step-00000001"
    assert having("step 1 of 2", warnings_of(capfd, "export", first, "--out", tmp_path / "first")) == 1


def test_a_finished_run_whose_recipe_never_trained_the_decoder_warns_when_it_writes(features, tmp_path, capfd):
    train_toy(features, tmp_path, {"stages.joint.objectives.lr": 0, "trainer.steps": 4})
    assert not warnings_of(capfd, "search", tmp_path, "salt", features, "--workers", 0, "--method", "pairs")
    (warning,) = warnings_of(capfd, "caption", tmp_path, features, "--workers", 0, "--task.beams", 1)
    assert DECODER in warning


def test_a_checkpoint_from_a_streak_of_non_finite_steps_warns_and_so_does_its_export(features, tmp_path, capfd):
    class Diverge(StopInStep):
        def on_before_backward(self, trainer, module, loss):
            if module.state.step >= 2:
                loss.register_hook(lambda gradient: gradient * float("nan"))

    train_toy(features, tmp_path / "run", callbacks=[Diverge(5)])
    checkpoint, streak = tmp_path / "run" / "checkpoints" / "step-00000005", "3 steps in a row that were not finite"
    assert having(streak, warnings_of(capfd, "export", checkpoint, "--out", tmp_path / "export")) == 1
    scored = warnings_of(capfd, "evaluate", "retrieval", tmp_path / "export", "--shards", features, "--workers", 0)
    assert having(streak, scored) == 1
