import logging

import pytest
import wandb
from lightning.pytorch import Callback

from tests.ranks import SignalDuring
from tests.support import assert_identical_runs, curve, lines, train_toy, wandb_history, wandb_ids, wandb_records

pytestmark = pytest.mark.slow

TRACKED = {"wandb.mode": "auto"}


def test_wandb_gets_every_metric_under_one_id_with_replayed_steps_kept(features, tmp_path):
    class Crash(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if module.state.step == 5:
                raise ZeroDivisionError

    settings = TRACKED | {"checkpoint.every": 3, "wandb.log_checkpoints": True, "trainer.steps": 10}
    with pytest.raises(ZeroDivisionError):
        train_toy(features, tmp_path, settings, callbacks=[Crash()])
    train_toy(features, tmp_path, settings)

    history = wandb_history(tmp_path)
    assert [row["trainer/global_step"] for row in history] == [1, 2, 3, 4, 5, *range(4, 11)]
    assert set(wandb_ids(tmp_path)) == {(tmp_path / "wandb_id").read_text().strip()}
    last = lines(tmp_path / "metrics.jsonl")[-1]
    assert last.pop("step") == 10 and last.items() <= history[-1].items()
    for name in (
        "loss/lr",
        "learning_rate",
        "gradient_norm",
        "samples_per_second",
        "tokens_per_second",
        "mfu",
        "data_wait_seconds",
    ):
        assert last[name] > 0
    records = list(wandb_records(tmp_path))
    assert any((r.metric.glob_name, r.metric.step_metric) == ("*", "trainer/global_step") for r in records)
    artifacts = [record.artifact for record in records if record.HasField("artifact")]
    assert [alias for a in artifacts for alias in a.aliases if alias != "latest"] == [
        "step-3",
        "step-6",
        "step-9",
        "step-10",
    ]


def test_without_a_key_it_logs_offline_and_says_so(features, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    with caplog.at_level(logging.INFO, "vidlang"):
        train_toy(features, tmp_path / "run", TRACKED, callbacks=[SignalDuring(2)])
    assert "No W&B key was found. W&B logs offline" in caplog.text
    assert [row["loss"] for row in wandb_history(tmp_path / "run")] == [row["loss"] for row in curve(tmp_path / "run")]


def test_a_wandb_failure_does_not_stop_training(features, tmp_path, unbroken, monkeypatch, caplog):
    def broken(*arguments):
        raise BrokenPipeError

    monkeypatch.setattr(wandb.Run, "log", broken)
    train_toy(features, tmp_path, TRACKED)
    assert caplog.text.count("W&B failed") == 1
    assert_identical_runs(tmp_path, unbroken)
