"""`vidlang bench`, the bare loop behind it, and the profiler trace."""

import gzip
import json

import pytest
import torch
from lightning.pytorch import Callback

import pipeline
from datamodules import ShardSet
from datamodules.core.errors import UserError
from pipeline.measuring import memory
from pipeline.measuring.synthetic_shards import write_synthetic_shards
from pipeline.training.performance.bare_loop import BareLoop
from tests.support import TOY, assert_identical_runs, cli, curve, train_toy

QUICK = ["--seconds", "0.05", "--trainer.accelerator", "cpu", "--trainer.workers", "0"]


def test_bench_reports_each_stage_consistently(capfd, features):
    status, out, _ = cli(capfd, "bench", "univl/tiny", "--shards", features, "--ranks", 2, "--json", *QUICK)
    report = json.loads(out)
    assert status == 0 and [stage["stage"] for stage in report["stages"]] == ["encoders", "joint"]
    for stage, records in zip(report["stages"], (16, 8), strict=True):
        rates = {name: stage[f"{name}_records_per_second"] for name in ("loader", "model")}
        assert stage["limited_by"] == min(rates, key=rates.get)
        assert rates["model"] * stage["step_seconds"] == pytest.approx(records)
        assert stage["groups_per_micro_batch"] == stage["largest_groups_per_micro_batch"] == 2
        assert stage["mfu"] > 0 and stage["peak_memory_bytes"] > 1e8


def test_bench_without_shards_draws_video_and_prints_a_table(capfd):
    status, out, _ = cli(capfd, "bench", "vatt/tiny", *QUICK, "--stages.all.global_batch_size", 8)
    assert (
        status == 0
        and "frames from synthetic shards" in out
        and "limited by" in out
        and "groups_per_micro_batch" in out
    )


@pytest.mark.parametrize(
    ("model", "kinds"), [("actbert", {"regions", "actions"}), ("decembert", {"dense_captions"}), ("hero", set())]
)
def test_synthetic_shards_hold_the_streams_that_a_recipe_reads(tmp_path, model, kinds):
    overrides = {"model.text_weights": None, "video.feature_width": 8, "trainer.workers": 0}
    overrides |= {"stages.all.global_batch_size": 2, "stages.all.group_size": 2, "trainer.accelerator": "cpu"}
    shards = write_synthetic_shards(pipeline.load_recipe(f"{model}/small", overrides), tmp_path, records=3)
    assert {extractor.kind for extractor in ShardSet(shards).streams.values()} == {"features", *kinds}
    stages = pipeline.bench(f"{model}/small", shards, overrides, seconds=0.01).stages
    assert min(stage.tokens_per_second for stage in stages) > 0


def test_bench_refuses_what_it_cannot_measure(features, monkeypatch):
    with pytest.raises(UserError, match="above zero"):
        pipeline.bench("univl/tiny", features, seconds=0)
    monkeypatch.setattr(memory, "_host_bytes", lambda: 1)
    with pytest.raises(UserError, match=r"does not fit.*activation_checkpointing"):
        pipeline.bench("univl/tiny", features, TOY, seconds=0.01)


def test_the_estimate_counts_weights_moments_and_what_autograd_keeps(monkeypatch):
    network = torch.nn.Linear(100, 100, bias=False)
    state, each = 4 * 100 * 100 * 4, 2 * 1000 * 100 * 4  # The layer's input and the sine's.
    monkeypatch.setattr(memory, "_host_bytes", lambda: (state + 7.5 * each) / memory._HEADROOM)
    assert memory.largest_by_estimate(network, lambda size: network(torch.ones(1000 * size, 100)).sin(), 99) == 7


def test_the_bare_loop_computes_the_loss_that_train_logs(features, tmp_path):
    losses = []

    class Beside(Callback):
        def on_train_batch_start(self, trainer, module, batch, number):
            loop = BareLoop(module.network, module.settings.stage, module.settings.optimizer, "fp32")
            losses.append(loop.forward(batch.batch, module.weights).item())

    settings = {"model.dropout": 0, "trainer.steps": 4, "stages.encoders.global_negatives": []}
    train_toy(features, tmp_path, settings, callbacks=[Beside()])
    assert losses == pytest.approx([row["loss"] for row in curve(tmp_path)], rel=1e-5)


@pytest.mark.parametrize(("step", "updates"), [(2, 3), (11, 2)])
def test_a_trace_holds_three_steps_or_ends_with_its_stage_and_changes_nothing(
    features, unbroken, tmp_path, step, updates
):
    train_toy(features, tmp_path, {"trainer.profile_step": step})
    events = json.loads(gzip.decompress((tmp_path / f"trace-step-{step}.json.gz").read_bytes()))["traceEvents"]
    assert sum(event.get("name") == "Optimizer.step#Adam.step" for event in events) == updates
    assert_identical_runs(tmp_path, unbroken)
