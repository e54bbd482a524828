"""Every path that only CUDA takes. `make test-gpu` runs these, and the flash kernel's tests beside them."""

import pytest
import torch
from lightning.pytorch import Callback

import pipeline
from datamodules import ShardSet
from pipeline.layers.kernels.dropout import drawing_as_if_compiled
from tests.every_model import MODELS, ShortRun
from tests.ranks import ACCUMULATE, NO_DROPOUT, STRATEGIES, SignalDuring
from tests.support import assert_close_curves, assert_identical_runs, curve, lines, toy_arguments, train_toy, vidlang

pytestmark = pytest.mark.gpu

CUDA = {"trainer.accelerator": "cuda", "trainer.workers": 1}
EAGER = {"trainer.compile": False, "trainer.cuda_graphs": False}
FP32 = NO_DROPOUT | CUDA | EAGER | {"trainer.precision": "fp32"}
GRAPHS = {"trainer.cuda_graphs": True}


@pytest.fixture(scope="module")
def on_cpu(features, tmp_path_factory):
    out = tmp_path_factory.mktemp("on_cpu")
    train_toy(features, out, NO_DROPOUT)
    return out


def losses(run):
    return [row["loss"] for row in curve(run)]


@pytest.mark.parametrize(
    "extra",
    [{}, ACCUMULATE, {"trainer.compile": True}, GRAPHS, GRAPHS | ACCUMULATE | {"trainer.compile": True}],
    ids=["eager", "cached", "compiled", "graphs", "graphs-cached"],
)
def test_a_gpu_follows_the_cpus_curve(features, tmp_path, on_cpu, extra):
    train_toy(features, tmp_path, FP32 | extra, val_shards=features)
    assert_close_curves(tmp_path, on_cpu, 1e-2)
    assert 0 < lines(tmp_path / "metrics.jsonl")[0]["mfu"] < 1


@pytest.mark.parametrize("model", MODELS)
def test_the_default_path_passes_its_check_and_trains_as_the_plain_one_does(model, narrated, tmp_path, caplog):
    """With dropout on, over enough steps to meet several shapes. Three are compiled, to keep the suite short."""
    settings = CUDA | {"trainer.steps": 12, "model.dropout": 0.1, "stages.all.groups_per_micro_batch": None}
    compiles = {} if model in ("univl", "vlm", "vatt") else {"trainer.compile": False}
    with drawing_as_if_compiled(), caplog.at_level("INFO", "vidlang"):
        ShortRun(model, narrated, tmp_path / "fast", settings | compiles)()
        assert "replayed as CUDA graphs;" in caplog.text and "NOT USING" not in caplog.text
        ShortRun(model, narrated, tmp_path / "plain", settings | EAGER | {"model.attention_kernel": "sdpa"})()
    assert losses(tmp_path / "fast") == pytest.approx(losses(tmp_path / "plain"), rel=0.05)


def test_graphs_under_ddp_reduce_whole_gradients(features, tmp_path, on_cpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    vidlang("train", *toy_arguments(features, tmp_path, FP32 | GRAPHS), "--devices", 2)
    assert_close_curves(tmp_path, on_cpu, 1e-2)


def test_doctor_finds_nothing_wrong(tmp_path):
    assert "failed" not in vidlang("doctor", cwd=tmp_path)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_each_kernel_trains_as_sdpa_does(features, tmp_path, precision):
    settings = FP32 | {"trainer.precision": precision, "model.width": 32}
    for kernel in ("sdpa", "flash", "flex"):
        train_toy(features, tmp_path / kernel, settings | {"model.attention_kernel": kernel})
        assert losses(tmp_path / kernel) == pytest.approx(losses(tmp_path / "sdpa"), rel=0.05)


def test_a_step_that_neither_logs_nor_saves_never_waits_for_the_device(features, tmp_path):
    class Forbidding(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            torch.cuda.set_sync_debug_mode("error" if module.state.step in (4, 5, 15, 16) else "default")

    one_shape = {"stages.all.global_batch_size": 2}
    try:
        assert train_toy(
            features, tmp_path, CUDA | one_shape | {"trainer.log_every": 100}, callbacks=[Forbidding()]
        ).finished
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_bench_tries_micro_batches_on_the_device(features):
    report = pipeline.bench("univl/tiny", features, CUDA, seconds=0.2)
    assert all(stage.largest_groups_per_micro_batch == 4 and 0 < stage.mfu < 1 for stage in report.stages)


def test_deterministic_kernels_resume_bit_for_bit_with_dropout(features, tmp_path):
    settings = CUDA | {"trainer.deterministic": True}
    train_toy(features, tmp_path / "unbroken", settings)
    train_toy(features, tmp_path / "stopped", settings, callbacks=[SignalDuring(7)])
    train_toy(features, tmp_path / "stopped", settings)
    assert_identical_runs(tmp_path / "stopped", tmp_path / "unbroken")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", [*STRATEGIES, "offload"])
def test_each_strategy_on_nccl_follows_the_cpus_curve(features, tmp_path, on_cpu, name, precision):
    strategy = STRATEGIES.get(name, STRATEGIES["zero3"] | {"trainer.offload": True})
    settings = FP32 | ACCUMULATE | strategy | {"trainer.precision": precision}
    vidlang("train", *toy_arguments(features, tmp_path, settings), "--devices", min(2, torch.cuda.device_count()))
    assert losses(tmp_path) == pytest.approx(losses(on_cpu), rel=1e-3 if precision == "fp32" else 0.05)


def test_extraction_and_retrieval_on_a_gpu_match_the_cpu(videos, features, unbroken, tmp_path):
    rows, scores = [], []
    for device in ("cuda", "cpu"):
        pipeline.extract(videos, "tiny", tmp_path / device, weights="random", device=device)
        rows.append(ShardSet(tmp_path / device)[0].features("tiny").read(0, 3))
        scores.append(pipeline.evaluate_retrieval(unbroken, features, device=device).scores)
    torch.testing.assert_close(*rows, rtol=0.02, atol=0.02)
    assert scores[0] == pytest.approx(scores[1], rel=0.1, abs=2)
