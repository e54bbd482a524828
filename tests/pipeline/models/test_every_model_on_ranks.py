"""Every architecture computes the same update on two ranks as in one process."""

import math

import pytest
import torch

from tests.every_model import MODELS, ShortRun
from tests.ranks import ACCUMULATE, NO_DROPOUT, STRATEGIES, launch
from tests.support import curve, saved_tensors

pytestmark = pytest.mark.slow

SHARDED = ("fsdp", "zero3")


# HERO has idle heads in each step, and VICTOR state that no gradient trains.
@pytest.mark.parametrize(
    "model", [m if m in ("hero", "victor") else pytest.param(m, marks=pytest.mark.acceptance) for m in MODELS]
)
def test_two_ranks_agree_with_one_process(model, narrated, tmp_path):
    ShortRun(model, narrated, tmp_path / "one", NO_DROPOUT)()
    cases = [
        ShortRun(model, narrated, tmp_path / name, NO_DROPOUT | STRATEGIES[name] | ACCUMULATE)
        for name in ("ddp", *SHARDED)
    ]
    launch(2, *cases)
    for case in cases:
        torch.testing.assert_close(curve(case.out), curve(tmp_path / "one"), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(saved_tensors(case.out), saved_tensors(tmp_path / "one"), rtol=1e-3, atol=2e-4)


@pytest.mark.acceptance
@pytest.mark.parametrize("model", MODELS)
def test_sharded_half_precision_with_recomputation_stays_near_fp32(model, narrated, tmp_path):
    short = NO_DROPOUT | {"trainer.steps": 2, "stages.all.tasks": {}, "stages.all.learning_rate": 1e-6}
    ShortRun(model, narrated, tmp_path / "one", short)()
    half = short | {"trainer.precision": "bf16", "trainer.activation_checkpointing": True}
    cases = [ShortRun(model, narrated, tmp_path / name, half | STRATEGIES[name]) for name in SHARDED]
    launch(2, *cases)
    for case in cases:
        for ours, theirs in zip(curve(case.out), curve(tmp_path / "one"), strict=True):
            assert math.isfinite(ours["gradient_norm"]) and ours["loss"] == pytest.approx(theirs["loss"], rel=0.05)
