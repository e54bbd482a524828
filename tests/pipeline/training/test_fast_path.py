"""Choosing a path, checking it and falling back, where values are real. Graphs are those of `tests.replaying`."""

import json
import logging
import os
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.utils import counters

from datamodules.core.errors import UserError
from pipeline.layers.kernels.dropout import drawing_as_if_compiled
from pipeline.layers.runtime import graphs
from pipeline.layers.transformer import FeedForward
from pipeline.runs.state import TrainingError
from pipeline.training.assembly import trials_for
from pipeline.training.performance import choosing
from pipeline.training.performance.fast_path import FastPath
from pipeline.training.performance.self_check import TOLERANCE, check_stacks
from pipeline.training.performance.trials import Trials
from tests.every_model import MODELS, Bench, ShortRun
from tests.ranks import ACCUMULATE, NO_DROPOUT, STRATEGIES, Case, Poison, SignalDuring, launch
from tests.replaying import Replayed, replaying
from tests.support import assert_close_curves, assert_identical_runs, curve, saved_tensors, train_toy

CPU = torch.device("cpu")
GRAPHS = FastPath(cuda_graphs=True)
SHORT = {"trainer.steps": 6}


def trials_of(model, shards, overrides=None):
    bench = Bench.new(model, shards, {"trainer.workers": 0} | (overrides or {}))
    return trials_for(bench.saved, bench.recipe, bench.stage, bench.shards, bench.reader, CPU, 1)


def halving_one_gradient():
    """A fault that leaves the loss and all other gradients right."""
    add = torch._foreach_add_
    return patch.object(torch, "_foreach_add_", lambda sums, new: add(sums, [*new[:-1], new[-1] / 2]))


# The others use no kind of stack that these do not.
@pytest.mark.parametrize(
    "model",
    [
        m if m in ("univl", "decembert", "vatt", "victor") else pytest.param(m, marks=pytest.mark.acceptance)
        for m in MODELS
    ],
)
def test_every_model_trains_replayed_as_it_does_plainly_with_dropout_on(model, narrated, tmp_path):
    settings = {"trainer.steps": 3, "model.dropout": 0.1, "stages.all.groups_per_micro_batch": 2}
    with drawing_as_if_compiled():
        ShortRun(model, narrated, tmp_path / "plain", settings)()
        Replayed(ShortRun(model, narrated, tmp_path / "replayed", settings | {"trainer.cuda_graphs": True}))()
    torch.testing.assert_close(curve(tmp_path / "replayed"), curve(tmp_path / "plain"), rtol=1e-4, atol=1e-4)
    tensors = (saved_tensors(tmp_path / name) for name in ("replayed", "plain"))
    torch.testing.assert_close(*tensors, rtol=1e-3, atol=2e-4)


@pytest.mark.acceptance
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("model", MODELS)
def test_rounding_in_half_precision_raises_no_false_alarm(model, narrated, precision):
    trials = trials_of(model, narrated, {"trainer.precision": precision, "model.dropout": 0.1})
    with replaying():
        assert trials.disagreement(GRAPHS)[0] < TOLERANCE[precision] / 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_check_names_a_single_wrong_gradient(features, precision):
    trials = trials_of("vlm", features, {"trainer.precision": precision, "model.dropout": 0.1})
    with replaying():
        assert max(trials.disagreement(GRAPHS)[0], check_stacks(CPU, precision, False, True)) < TOLERANCE[precision]
        with halving_one_gradient():
            error, where = trials.disagreement(GRAPHS)
            assert min(error, check_stacks(CPU, precision, False, True)) > 0.15
    assert where.endswith("feedforward.norm.bias")


def test_the_check_sees_a_graph_that_keeps_the_batch_it_was_captured_with(features):
    def stale(self, parts):
        self._forward()
        return [output[: parts.output_rows].clone() for output in self._outputs]

    with replaying(), patch.object(graphs._Captured, "forward", stale):
        assert trials_of("vlm", features).disagreement(GRAPHS)[0] > 0.3


def test_attention_dropout_raises_no_false_alarm(features):
    trials = trials_of("vlm", features, {"model.dropout": 0.1, "model.attention_dropout": 0.3})
    with replaying():
        assert trials.disagreement(GRAPHS)[0] < TOLERANCE["fp32"]


def keeping_gradients(case):
    """As a GPU does even without graphs, which changes how their norm is rounded."""
    with replaying():
        case()


@dataclass
class FaultyOnRank1:
    case: Case
    log: Path

    def __call__(self):
        rank = os.environ["RANK"]
        logging.getLogger("vidlang").addHandler(handler := logging.FileHandler(f"{self.log}-{rank}"))
        logging.getLogger("vidlang").setLevel(logging.INFO)
        with replaying() as recorder, halving_one_gradient() if rank == "1" else patch.dict({}):
            self.case()
        logging.getLogger("vidlang").removeHandler(handler)
        assert recorder.captures > 0


@pytest.mark.slow
def test_two_ranks_replay_resume_exactly_and_fall_back_together(features, narrated, tmp_path):
    plain = SHORT | NO_DROPOUT | ACCUMULATE
    launch(
        2,
        partial(keeping_gradients, Case(features, tmp_path / "plain", plain | {"trainer.cuda_graphs": False})),
        Replayed(Case(features, tmp_path / "replayed", plain)),
        FaultyOnRank1(Case(features, tmp_path / "fallen", plain), tmp_path / "log"),
        Replayed(Case(features, tmp_path / "unbroken", SHORT)),
        Replayed(Case(features, tmp_path / "stopped", SHORT, [SignalDuring(3, rank=1)])),
        Replayed(Case(features, tmp_path / "stopped", SHORT)),
        Replayed(ShortRun("hero", narrated, tmp_path / "idle heads", NO_DROPOUT)),
    )
    ShortRun("hero", narrated, tmp_path / "one", NO_DROPOUT)()
    torch.testing.assert_close(curve(tmp_path / "idle heads"), curve(tmp_path / "one"), rtol=1e-4, atol=1e-4)
    assert_close_curves(tmp_path / "replayed", tmp_path / "plain")
    assert_identical_runs(tmp_path / "stopped", tmp_path / "unbroken")
    assert_identical_runs(tmp_path / "fallen", tmp_path / "plain")
    log = (tmp_path / "log-0").read_text()
    assert "NOT USING" in log and "on rank 1, ArithmeticError: the gradient of" in log
    assert "trainer.cuda_graphs: false, BECAUSE THE FASTER PATH FAILED" in log


def test_a_path_that_a_key_asks_for_is_never_given_up_in_silence(features, tmp_path):
    with replaying(), halving_one_gradient(), pytest.raises(TrainingError, match="differs from the plain path"):
        train_toy(features, tmp_path, {"trainer.cuda_graphs": True})
    assert not curve(tmp_path)


@pytest.mark.parametrize("model", ["victor", "vatt"])
def test_a_skipped_step_leaves_the_memory_as_it_was(model, narrated, tmp_path):
    class Overflow(Poison):
        def on_before_backward(self, trainer, module, loss):
            if module.state.step + 1 in self.steps:
                loss.register_hook(lambda gradient: gradient * torch.inf)

        def on_train_batch_start(self, *_):
            pass

    ShortRun(model, narrated, tmp_path, {"trainer.steps": 3, "checkpoint.every": 1}, [Overflow((2,))])()
    memories = [{k: v for k, v in saved_tensors(tmp_path, step).items() if "memory." in k} for step in (1, 2, 3)]
    torch.testing.assert_close(memories[0], memories[1], rtol=0, atol=0)
    assert any(not torch.equal(memories[1][key], memories[2][key]) for key in memories[1])


@pytest.mark.parametrize(
    ("room", "most", "chosen"), [(0, 9, 0), (1, 9, 1), (7, 9, 5), (9, 9, 9), (31, 64, 22), (3, 1, 1)]
)
def test_trials_find_the_fewest_micro_batches_that_fit_and_try_the_largest_first(features, room, most, chosen):
    tried = []
    with patch.object(Trials, "fits", lambda _, path, groups: tried.append(groups) or groups <= room):
        assert trials_of("vlm", features).largest_micro_batch(FastPath(), most) == chosen
    assert tried[0] == most and len(tried) <= 5


@pytest.fixture
def timing(monkeypatch):
    """Stages count as long, a micro-batch takes the seconds that the test says, and nothing is really compiled."""
    seconds, timed = {False: 2000.0}, []
    monkeypatch.setattr(choosing, "FEWEST_COMPILED_MICRO_BATCHES", 3)
    monkeypatch.setattr(
        Trials, "micro_batch_seconds", lambda _, path, groups: timed.append(path) or seconds[path.compile]
    )
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    return seconds, timed


@pytest.mark.parametrize(("plain", "compiled", "chosen"), [(2000, 1500, True), (2000, 1990, False), (1, None, False)])
def test_a_cpu_compiles_where_that_measures_faster_and_keeps_the_choice(
    features, tmp_path, timing, plain, compiled, chosen
):
    (seconds, timed), seen = timing, []
    seconds.update({False: plain, True: compiled})

    class Noting(SignalDuring):
        def on_train_start(self, trainer, module):
            seen.append("forward" in vars(module.network.text_encoder.encoder.layers[0]))

    settings = {"stages.encoders.steps": 4, "stages.joint.steps": 0}
    train_toy(features, tmp_path, settings, callbacks=[Noting(2)])
    assert any(path.compile for path in timed) == (compiled is not None)
    timed.clear()
    train_toy(features, tmp_path, settings, callbacks=[Noting(99)])
    assert seen == [chosen, chosen] and not timed


def test_a_stage_that_began_without_a_trial_goes_on_without_one(features, tmp_path, timing):
    train_toy(features, tmp_path, {"trainer.compile": False}, callbacks=[SignalDuring(2)])
    train_toy(features, tmp_path, callbacks=[SignalDuring(4)])
    assert not timing[1] and len(curve(tmp_path)) == 4


@pytest.mark.parametrize("version", [1, 2])
def test_stored_choices_open_and_altered_or_newer_ones_are_refused(features, tmp_path, timing, version):
    stored = Path(__file__).parents[2] / f"compatibility/choices-version-{version}.json"
    shutil.copy(stored, file := tmp_path / "choices.json")
    timing[0][False] = 1
    train_toy(features, tmp_path, {"trainer.steps": 3, "stages.joint.steps": 0})
    before, after = (list(json.loads(one.read_text())["choices"].items()) for one in (stored, file))
    assert after[:-1] == before
    for change, message in (({"choices": {}}, "choices.json has changed"), ({"version": 3}, "format version 3")):
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
        with pytest.raises(UserError, match=message):
            train_toy(features, tmp_path, {"trainer.steps": 4, "stages.joint.steps": 0}, extend=True)


@pytest.mark.slow
@pytest.mark.acceptance
@pytest.mark.timeout(3000)
def test_layers_compiled_by_inductor_drop_and_learn_alike_under_every_strategy(features, tmp_path):
    """With dropout on, and with gradient caching, whose two rounds are compiled apart."""
    settings = ACCUMULATE | {"trainer.steps": 4}
    compiled = settings | {"trainer.compile": True}
    ways = {name: STRATEGIES[name] for name in ("ddp", "fsdp", "zero2", "zero3")}
    ways["recomputed"] = STRATEGIES["fsdp"] | {"trainer.activation_checkpointing": True}
    cases = [Hashed(Case(features, tmp_path / name, compiled | way), True) for name, way in ways.items()]
    launch(2, Hashed(Case(features, tmp_path / "plain", settings), False), *cases)
    for name in ways:
        assert_close_curves(tmp_path / name, tmp_path / "plain", 1e-3)


@dataclass
class Traced:
    """Compiled into one node of autograd's graph, as by Inductor, but with torch's own kernels."""

    case: ShortRun

    def __call__(self):
        compile = torch.compile
        with patch.object(torch, "compile", lambda function, **_: compile(function, backend="aot_eager", dynamic=True)):
            self.case()
        assert counters["stats"]["unique_graphs"] and not counters["graph_break"], dict(counters["graph_break"])


@pytest.mark.slow
@pytest.mark.acceptance
@pytest.mark.parametrize("model", ["vlm", "hero"])
def test_compiled_layers_that_run_twice_in_a_forward_pass_are_gathered_and_reduced_rightly(model, narrated, tmp_path):
    settings = NO_DROPOUT | {"trainer.steps": 3, "stages.all.tasks": {}}
    ShortRun(model, narrated, tmp_path / "one", settings)()
    compiled = settings | ACCUMULATE | {"trainer.compile": True}
    names = ["zero3"] if model == "vlm" else ["fsdp", "zero3"]
    launch(2, *(Traced(ShortRun(model, narrated, tmp_path / name, compiled | STRATEGIES[name])) for name in names))
    for name in names:
        torch.testing.assert_close(curve(tmp_path / name), curve(tmp_path / "one"), rtol=1e-4, atol=1e-4)


@dataclass
class Hashed:
    case: Case
    compiles: bool

    def __call__(self):
        calls, forward = [], FeedForward.forward

        def noted(self, states):
            if not torch.compiler.is_compiling() and self.training:
                calls.append(torch.is_grad_enabled())
            return forward(self, states)

        with drawing_as_if_compiled(), patch.object(FeedForward, "forward", noted):
            self.case()
        assert not counters["graph_break"] and bool(counters["stats"]["unique_graphs"]) == self.compiles
        assert all(calls) == self.compiles  # The start-up check runs layers uncompiled, and the caching round must not.
