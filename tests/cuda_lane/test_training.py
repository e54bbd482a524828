"""`train` on the lane, with default settings. This shows that the CUDA branches run, and nothing about their values."""

import json
import logging
import logging.handlers
import os
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import Callback

import pipeline
from datamodules.workers.parallel import available_cores
from pipeline.layers.runtime import graphs
from pipeline.measuring.synthetic_shards import write_synthetic_shards
from tests import cuda_lane
from tests.cuda_lane.steps import WatchSteps
from tests.downstream import BRIEF, CORE_TASKS, KINDS, export_new, write_coded, write_synthetic
from tests.every_model import MODELS
from tests.ranks import STRATEGIES, SignalDuring
from tests.support import curve, lines, saved_steps

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(cuda_lane.unavailable()), reason=str(cuda_lane.unavailable()))]

QUIET = {"trainer.workers": 0, "trainer.log_every": 100, "wandb.mode": "disabled"}
SMALL_BATCH = {"stages.all.global_batch_size": 8, "stages.all.group_size": 2, "stages.all.groups_per_micro_batch": None}
UNCOMPILED = {"trainer.compile": False}
WARM_STEPS = 2
# Launches in a step of each tiny recipe on one GPU, whose layers outside graphs are not fused here. About 10% is spare.
LAUNCHES = {
    **{"videobert": 1160, "hero": 700, "clipbert": 1040, "decembert": 1300, "vlm": 1220},
    **{"vatt": 1030, "victor": 1250, "cbt": 390, "actbert": 2200, "univl": 880},
}


@dataclass
class Report:
    steps: list
    log: str
    contexts: frozenset
    collectives: int
    kernels: int

    @property
    def steady(self):
        """The steps after warm-up, but for those that save, or are the first of their task."""
        seen, steady = set(), []
        for step in self.steps:
            if step.stage_step == 1 or not seen:
                seen = set()
            if step.stage_step > WARM_STEPS and step.objectives in seen and not step.ends_stage:
                steady.append(step)
            if step.stage_step >= WARM_STEPS:
                seen.add(step.objectives)
        return steady


@dataclass
class Train:
    recipe: str
    shards: Path
    out: Path
    overrides: dict = field(default_factory=dict)
    callbacks: tuple = ()
    inductor: bool = False
    """Otherwise layers are traced, with all of Dynamo's guards, and no kernel is built. That is ten times as quick."""
    options: dict = field(default_factory=dict)

    def __call__(self):
        log, watch = logging.getLogger("vidlang"), WatchSteps()
        log.addHandler(handler := logging.handlers.BufferingHandler(10**6))
        log.setLevel(logging.INFO)
        traced = partial(
            lambda compile, function, **keys: compile(function, backend="eager", dynamic=True), torch.compile
        )
        with nullcontext() if self.inductor else patch.object(torch, "compile", traced), warnings.catch_warnings():
            warnings.filterwarnings("error", ".*AccumulateGrad node's stream")
            callbacks = [*self.callbacks, watch]
            pipeline.train(
                self.recipe, self.shards, self.out, QUIET | self.overrides, callbacks=callbacks, **self.options
            )
        log.removeHandler(handler)
        text = "\n".join(record.getMessage() for record in handler.buffer)
        return Report(
            watch.steps,
            text,
            cuda_lane.counts().contexts,
            cuda_lane.collective_digest(),
            cuda_lane.counts().modules_loaded,
        )


def stopped_and_resumed(model, shards, out, overrides=None, inductor=False):
    steps = {"hero": 16, "univl": 16}.get(model, 8)
    settings = SMALL_BATCH | {"trainer.steps": steps} | (overrides or {})
    return [
        Train(f"{model}/tiny", shards, out, settings, callbacks, inductor) for callbacks in ([SignalDuring(1)], [])
    ], steps


def waited(step):
    """One event may be waited for: that of the step before, whose loss and gradient norm are then read."""
    return step.counts.waits or step.counts.pageable_uploads or step.counts.event_waits > 1


def assert_trained(outcomes, out, steps, replays=True, waits=False):
    stopped, resumed = (outcome.values for outcome in outcomes)
    assert saved_steps(out)[0] == 1 and saved_steps(out)[-1] == steps == 1 + len(resumed[0].steps)
    assert [report.contexts for report in resumed] == [{rank} for rank in range(len(resumed))]
    assert len({report.collectives for report in resumed}) == 1
    for log in (stopped[0].log, resumed[0].log):
        # The heads of ClipBERT's tiny recipe are 12 wide.
        attention = "padded SDPA" if log.startswith("clipbert") else "variable-length flash attention"
        assert "NOT USING" not in log and f"bf16 with {attention}, compiled layers" in log
        assert ("replayed as CUDA graphs" in log) == replays
    for report in resumed:
        assert report.steady and not any(step.compilations for step in report.steady)
        # A step that meets a new shape captures it, and only that may wait.
        usual = [step for step in report.steady if not step.counts.captures]
        assert usual and all(bool(step.counts.replays) == replays for step in usual)
        assert waits or not [step for step in usual if waited(step)]
    return resumed[0]


@pytest.fixture(scope="module")
def on_one_gpu(narrated, tmp_path_factory):
    """Each stops after its first step, and is then continued."""
    folder, settings = tmp_path_factory.mktemp("lane"), {"trainer.workers": 1}
    runs = {model: stopped_and_resumed(model, narrated, folder / model, settings) for model in MODELS}
    outcomes = iter(cuda_lane.attempt(*(case for cases, _ in runs.values() for case in cases)))
    return {model: ([next(outcomes), next(outcomes)], folder / model, steps) for model, (_, steps) in runs.items()}


@pytest.mark.parametrize("model", MODELS)
def test_a_tiny_recipe_trains_saves_and_resumes_with_no_wait_no_recompilation_and_few_launches(on_one_gpu, model):
    report = assert_trained(*on_one_gpu[model])
    launches = max(step.counts.launches for step in report.steady if not step.counts.captures)
    assert launches <= LAUNCHES[model]
    assert "groups_per_micro_batch: 4, a rank's whole share" in on_one_gpu[model][0][0].value.log


@pytest.mark.parametrize(
    ("model", "names", "inductor"),
    [
        ("cbt", ["ddp"], False),
        *(pytest.param(model, list(STRATEGIES), False, marks=pytest.mark.acceptance) for model in MODELS),
        pytest.param("vlm", ["ddp", "fsdp", "zero3"], True, marks=pytest.mark.acceptance),
    ],
    ids=lambda value: value if isinstance(value, str) else str(len(value) if isinstance(value, list) else value),
)
def test_two_ranks_under_each_strategy(narrated, tmp_path, model, names, inductor):
    settings = {name: STRATEGIES[name] | {"trainer.workers": 1} for name in names}
    runs = {name: stopped_and_resumed(model, narrated, tmp_path / name, settings[name], inductor) for name in names}
    outcomes = iter(cuda_lane.attempt(*(case for cases, _ in runs.values() for case in cases), ranks=2))
    for name, (_, steps) in runs.items():
        # DeepSpeed's engine reads the gradient's norm back in every step.
        pair = [next(outcomes), next(outcomes)]
        assert_trained(pair, tmp_path / name, steps, replays=name == "ddp", waits=name.startswith("zero"))


@pytest.mark.acceptance
def test_inductor_builds_kernels_for_an_h100_that_a_graph_captures(features, tmp_path):
    own = {"trainer.workers": 1, "stages.all.objectives": {"mtm": 1}, "stages.all.global_negatives": []}
    cases, steps = stopped_and_resumed("vlm", features, tmp_path, own, inductor=True)
    report = assert_trained(cuda_lane.attempt(*cases), tmp_path, steps)
    assert report.kernels and not any(step.counts.modules_loaded for step in report.steady)


class Meddling(Callback):
    def __init__(self, fault):
        self.fault = fault

    def on_before_backward(self, trainer, module, loss):
        if self.fault == "wait":
            loss.item()
        elif self.fault == "device":
            loss.expand(2) + torch.ones(2)
        else:
            torch.compile(lambda tensor: tensor + 1, backend="eager")(loss.detach())
            torch._dynamo.reset()


@pytest.mark.parametrize("fault", ["wait", "device", "recompilation"])
def test_these_checks_can_fail(features, tmp_path, fault):
    cases, _ = stopped_and_resumed("vlm", features, tmp_path, UNCOMPILED | {"trainer.workers": 1})
    plain, meddled = cuda_lane.attempt(cases[1], replace(cases[1], out=tmp_path / "other", callbacks=[Meddling(fault)]))
    if fault == "device":
        assert "Expected all tensors to be on the same device" in meddled.error
    else:
        seen = waited if fault == "wait" else lambda step: step.compilations
        assert all(map(seen, meddled.value.steady)) and not all(map(seen, plain.value.steady))


def as_first_of_eight(case):
    class Enough(Exception):
        pass

    class Stopping(WatchSteps):
        def on_train_batch_start(self, trainer, module, batch, index):
            if len(self.steps) == WARM_STEPS + 8:
                raise Enough
            super().on_train_batch_start(trainer, module, batch, index)

    cuda_lane.pose_as_first_rank(8)
    case.callbacks = [watch := Stopping()]
    with pytest.raises(Enough):
        case()
    return watch.steps


@pytest.mark.parametrize(
    ("model", "skipped", "most"),
    [("univl", "joint", 276), ("univl", "encoders", 778), ("vlm", None, 371), ("actbert", None, 1470)],
)
def test_a_paper_recipe_on_eight_gpus_is_one_micro_batch_of_few_launches(tmp_path, model, skipped, most):
    """At the paper's depth and batch, which decide the launches, and narrow. ActBERT's groups are split."""
    narrow = {"model.width": 64, "model.heads": 4, "model.feedforward_width": 64, "model.text_weights": None}
    narrow |= {"video.feature_width": 8, "trainer.workers": 1} | ({f"stages.{skipped}.steps": 0} if skipped else {})
    shards = write_synthetic_shards(pipeline.load_recipe(f"{model}/paper", narrow), tmp_path)
    case = Train(f"{model}/paper", shards, tmp_path / "run", narrow | UNCOMPILED)
    steps = cuda_lane.run(partial(as_first_of_eight, case), devices=8)
    usual = [step for step in steps[WARM_STEPS:] if not step.counts.captures]
    assert usual and all(step.micro_batches == 1 and step.counts.replays >= 2 and not waited(step) for step in usual)
    assert max(step.counts.launches for step in usual) <= most


def with_no_thread_count(case):
    del os.environ["OMP_NUM_THREADS"]  # As under `srun`.
    torch.set_num_threads(available_cores() + 1)
    return as_first_of_eight(case), torch.get_num_threads()


def test_ranks_share_the_cores_before_they_compile_and_so_train_with_the_layers_that_were_checked(features, tmp_path):
    own = {"stages.all.objectives": {"mtm": 1}, "stages.all.global_negatives": [], "stages.all.global_batch_size": 32}
    case = Train("vlm/tiny", features, tmp_path, SMALL_BATCH | own)
    steps, threads = cuda_lane.run(partial(with_no_thread_count, case), devices=8)
    assert threads == max(1, available_cores() // 8) and not any(step.compilations for step in steps)


def test_a_micro_batch_is_as_large_as_memory_holds_and_stays_so_for_the_run(features, tmp_path):
    wide = {
        "model.width": 512,
        "model.feedforward_width": 8192,
        "trainer.steps": 3,
        "stages.all.global_batch_size": 512,
    }
    case = partial(Train, "vlm/tiny", features, tmp_path, SMALL_BATCH | UNCOMPILED | wide)
    first = cuda_lane.run(case([SignalDuring(1)]), memory_gb=2)
    (kept,) = json.loads((tmp_path / "choices.json").read_text())["choices"].values()
    assert 1 < kept["groups_per_pass"] < 256 and first.steps[0].micro_batches == -(-256 // kept["groups_per_pass"])
    assert "the most that memory holds" in first.log
    second = cuda_lane.run(case([SignalDuring(2)]), memory_gb=2)
    assert (
        second.steps[0].micro_batches == first.steps[0].micro_batches and "as chosen earlier in this run" in second.log
    )
    assert cuda_lane.run(case(), memory_gb=80).steps[0].micro_batches == 1


def with_a_broken(part, case):
    def refuse(*_, **__):
        raise RuntimeError("no C compiler was found")

    def waiting(outputs, *rest, gradients=graphs._gradients):
        outputs[0].sum().item()  # Which a capture forbids.
        return gradients(outputs, *rest)

    broken = {
        "compiler": patch.object(torch, "compile", lambda *_, **__: refuse),
        "capture": patch.object(graphs, "_gradients", waiting),
        "flash": patch("torch.nn.attention.varlen.varlen_attn", refuse),
    }
    case.inductor = part == "compiler"
    with broken[part]:
        return case()


def test_a_run_gives_up_only_what_fails_and_explicit_keys_win(features, tmp_path):
    def case(name, overrides=None):
        return Train("vlm/tiny", features, tmp_path / name, SMALL_BATCH | {"trainer.steps": 2} | (overrides or {}))

    expected = {
        "compiler": "variable-length flash attention, uncompiled layers, stacks replayed as CUDA graphs;",
        "capture": "variable-length flash attention, compiled layers;",
        "flash": "padded SDPA, uncompiled layers;",
    }
    plain = {"model.attention_kernel": "sdpa", "trainer.cuda_graphs": False, "stages.all.groups_per_micro_batch": 1}
    asked, *fallen = cuda_lane.attempt(
        case("asked", plain | UNCOMPILED), *(partial(with_a_broken, part, case(part)) for part in expected)
    )
    assert "bf16 with padded SDPA, uncompiled layers; micro-batches a step: 4" in asked.value.log
    assert not any(step.counts.replays or step.counts.cudnn_plans for step in asked.value.steps)
    for outcome, path in zip(fallen, expected.values(), strict=True):
        assert "NOT USING" in outcome.value.log and f"bf16 with {path}" in outcome.value.log
        assert len(outcome.value.steps) == 2


def test_heads_that_flash_cannot_take_are_found_before_the_first_step(features, tmp_path):
    odd = SMALL_BATCH | UNCOMPILED | {"model.width": 24, "model.heads": 2, "trainer.steps": 2}
    automatic, asked = cuda_lane.attempt(
        Train("vlm/tiny", features, tmp_path / "automatic", odd),
        Train("vlm/tiny", features, tmp_path / "asked", odd | {"model.attention_kernel": "flash"}),
    )
    assert "sdpa, because flash cannot serve: it needs heads whose width divides by 8" in automatic.value.log
    assert "UserError" in asked.error and "a head is 12 wide" in asked.error and not curve(tmp_path / "asked")


@pytest.mark.parametrize(
    "extra",
    [
        {"trainer.precision": "fp16"},
        {"trainer.precision": "fp32"},
        {"trainer.deterministic": True},
        {"trainer.activation_checkpointing": True},
        {"model.attention_dropout": 0.1, "model.dropout": 0.1},
        {"stages.all.groups_per_micro_batch": 1},
    ],
    ids=lambda extra: "-".join(map(str, next(iter(extra.items())))),
)
def test_other_settings_keep_their_fast_path_and_validate(features, tmp_path, extra):
    settings = SMALL_BATCH | UNCOMPILED | {"trainer.steps": 4} | extra
    report = cuda_lane.run(Train("univl/tiny", features, tmp_path, settings, options={"val_shards": features}))
    assert len(report.steps) == 4 and "NOT USING" not in report.log
    assert all(bool(step.counts.replays) != ("trainer.activation_checkpointing" in extra) for step in report.steps)
    assert sum("val/R@1" in line for line in lines(tmp_path / "metrics.jsonl")) == 2


@pytest.mark.parametrize(
    "model", [m if m == "univl" else pytest.param(m, marks=pytest.mark.acceptance) for m in MODELS]
)
def test_fine_tuning_takes_the_fast_path_and_never_waits(model, tmp_path):
    shards = (write_coded if model == "univl" else write_synthetic)(tmp_path / "shards", 12, 0)
    init = export_new(model, shards, tmp_path / "init", {"model.attention_kernel": "sdpa"})
    settings = BRIEF | UNCOMPILED | {"trainer.steps": 5, "trainer.log_every": 100}
    cases = [
        Train(
            f"finetune/{task}",
            shards,
            tmp_path / task,
            settings | ({"task.kinds": KINDS[task]} if task in KINDS else {}),
            options={"init": init},
        )
        for task in CORE_TASKS
    ]
    for task, outcome in zip(CORE_TASKS, cuda_lane.attempt(*cases), strict=True):
        report = outcome.value
        assert "NOT USING" not in report.log and ("flash attention" in report.log) == (model != "clipbert")
        assert not any(step.counts.waits for step in report.steady if not step.counts.captures), task
