import re
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
import yaml
from lightning.pytorch import Callback

from launch.processes.local import vidlang_command
from tests.ranks import SignalDuring
from tests.support import (
    assert_identical_runs,
    cli,
    curve,
    lines,
    toy_arguments,
    train_toy,
    wandb_history,
    wandb_ids,
    wandb_records,
)

pytestmark = pytest.mark.slow

TRACKED = {"wandb.mode": "auto"}


def test_wandb_gets_every_metric_under_one_id_and_each_step_once(features, tmp_path):
    class Crash(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if module.state.step == 5:
                raise ZeroDivisionError

    settings = TRACKED | {"checkpoint.every": 3, "wandb.log_checkpoints": True, "trainer.steps": 10}
    with pytest.raises(ZeroDivisionError):
        train_toy(features, tmp_path, settings, callbacks=[Crash()])
    train_toy(features, tmp_path, settings)

    history = wandb_history(tmp_path)
    assert [row["trainer/global_step"] for row in history] == list(range(1, 11))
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


def test_without_a_key_it_logs_offline_and_says_so(features, tmp_path, wandb_server, monkeypatch, caplog):
    monkeypatch.delenv("WANDB_API_KEY")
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


def losses(run):
    return [(row["step"], row["loss"]) for row in curve(run)]


def test_a_stopped_run_continues_one_online_run_and_trains_as_without_it(features, tmp_path, unbroken, wandb_server):
    out, settings = tmp_path / "run", TRACKED | {"wandb.log_checkpoints": True}
    train_toy(features, out, settings, callbacks=[SignalDuring(5)])
    train_toy(features, out, settings)
    (run,) = wandb_server.runs.values()
    assert (run.curve, run.state, run.config["model"]["width"]) == (losses(unbroken), "finished", 16)
    last = wandb_server.artifacts[-1]
    saved = Path(last["metadata"]["location"])
    files = {str(path.relative_to(saved)): path.read_bytes() for path in saved.rglob("*") if path.is_file()}
    assert "step-20" in last["aliases"] and files and files.items() <= last["files"].items()
    assert_identical_runs(out, unbroken)


def test_a_trial_has_its_own_folders_and_stays_in_its_sweep_when_continued_by_hand(
    features, tmp_path, wandb_server, monkeypatch, capfd
):
    short = TRACKED | {"trainer.steps": 2, "wandb.project": "other", "checkpoint.folder": str(tmp_path / "saves")}
    with monkeypatch.context() as agent:
        for name, value in {"SWEEP_ID": "sweep1", "RUN_ID": "trial1", "PROJECT": "swept"}.items():
            agent.setenv(f"WANDB_{name}", value)
        arguments = toy_arguments(features, tmp_path / "runs", short)
        assert cli(capfd, "train", *arguments, "--checkpoint.every=None")[0] == 0
    wandb.teardown()
    out = tmp_path / "runs/trial1"
    longer = TRACKED | {"trainer.steps": 4, "checkpoint.folder": str(tmp_path / "saves/trial1")}
    train_toy(features, out, longer, extend=True)
    (run,) = wandb_server.runs.values()
    assert (run.id, run.project, run.fields["sweep"], run.curve) == ("trial1", "swept", "sweep1", losses(out))


@pytest.mark.acceptance
def test_the_documented_sweep_runs_under_a_real_agent(features, tmp_path, wandb_server):
    page = (Path(__file__).parents[3] / "docs/tracking.md").read_text()
    sweep = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert sweep["command"][:2] == ["vidlang", "train"] and sweep["command"][-3:] == ["--out", "runs/sweep", "${args}"]
    toy = toy_arguments(features, tmp_path / "runs", TRACKED | {"trainer.steps": 4})
    trials = {
        f"trial{number}": {key: choice["values"][number] for key, choice in sweep["parameters"].items()}
        for number in range(2)
    }
    path = wandb_server.sweep([*vidlang_command(), "train", *toy, "${args}"], trials)
    subprocess.run([sys.executable, "-m", "wandb", "agent", "--count", "2", path], check=True, cwd=tmp_path)
    for name, parameters in trials.items():
        run, out = wandb_server.runs[name], tmp_path / "runs" / name
        assert (run.project, run.fields["sweep"], run.state, run.curve) == ("swept", "sweep1", "finished", losses(out))
        assert parameters.items() <= run.config.items()
        recipe = yaml.safe_load((out / "config.yaml").read_text())
        assert recipe["model"]["dropout"] == parameters["model.dropout"]
        assert recipe["stages"]["joint"]["learning_rate"] == parameters["stages.all.learning_rate"]
