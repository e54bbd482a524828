"""Every strategy, rank count and accumulation computes the same update."""

import pytest
import torch

from tests.ranks import ACCUMULATE, NO_DROPOUT, STRATEGIES, Case, launch
from tests.support import assert_close_curves, curve, lines, saved_tensors, train_toy

pytestmark = pytest.mark.slow

SETTINGS = NO_DROPOUT | {
    "stages.encoders.learning_rate_scales": {"text_encoder": 0.5},
    "stages.joint.learning_rate_scales": {"cross_encoder": 0},
}
VARIANTS = STRATEGIES | {
    "zero2_offload": STRATEGIES["zero2"] | {"trainer.offload": True},
    "zero3_offload": STRATEGIES["zero3"] | {"trainer.offload": True},
    "fsdp_recompute": STRATEGIES["fsdp"] | {"trainer.activation_checkpointing": True},
    "zero3_recompute": STRATEGIES["zero3"] | {"trainer.activation_checkpointing": True},
}


@pytest.fixture(scope="module")
def reference(features, tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    train_toy(features, out, SETTINGS, val_shards=features)
    return out


def agree(features, folder, reference, ranks, variants):
    cases = {
        name: Case(features, folder / name, SETTINGS | extra, options={"val_shards": features})
        for name, extra in variants.items()
    }
    launch(ranks, *cases.values())
    for case in cases.values():
        assert_close_curves(case.out, reference)
        torch.testing.assert_close(saved_tensors(case.out), saved_tensors(reference), rtol=0, atol=1e-4)
        assert lines(case.out / "metrics.jsonl")[-1] == pytest.approx(lines(reference / "metrics.jsonl")[-1])


def test_two_ranks_with_accumulation_agree_with_one_process(features, tmp_path, reference):
    assert max(row["gradient_norm"] for row in curve(reference)) > 1
    agree(
        features,
        tmp_path,
        reference,
        2,
        {name: VARIANTS[name] | ACCUMULATE for name in ("ddp", "fsdp", "zero3")},
    )


@pytest.mark.acceptance
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("accumulation", [{}, ACCUMULATE], ids=["whole", "accumulated"])
def test_the_full_matrix_agrees(features, tmp_path, reference, ranks, accumulation):
    agree(features, tmp_path, reference, ranks, {name: extra | accumulation for name, extra in VARIANTS.items()})


@pytest.mark.acceptance
def test_hybrid_sharding_agrees(features, tmp_path, reference):
    agree(features, tmp_path, reference, 4, {"hybrid": STRATEGIES["fsdp"] | {"trainer.shard_size": 2}})


@pytest.mark.acceptance
def test_a_backbone_trains_alike_under_sharding(videos, tmp_path):
    short = NO_DROPOUT | {"trainer.steps": 3}
    train_toy(videos, tmp_path / "one", short)
    cases = [Case(videos, tmp_path / name, short | STRATEGIES[name]) for name in ("ddp", "fsdp", "zero3")]
    launch(2, *cases)
    for case in cases:
        assert_close_curves(case.out, tmp_path / "one")


@pytest.mark.acceptance
def test_half_precision_keeps_exact_fp32_masters_under_every_strategy(features, tmp_path):
    """At a learning rate of zero, any rounding of trained or of frozen weights would show in the checkpoint."""
    still = NO_DROPOUT | {"trainer.steps": 2, "stages.all.learning_rate": 0}
    train_toy(features, tmp_path / "fp32", still)
    mixes = [(name, "bf16") for name in ("ddp", "fsdp", "zero2", "zero3")] + [("ddp", "fp16"), ("zero2", "fp16")]
    cases = [Case(features, tmp_path / f"{n}-{p}", still | STRATEGIES[n] | {"trainer.precision": p}) for n, p in mixes]
    launch(2, *cases)
    exact = saved_tensors(tmp_path / "fp32")
    for case in cases:
        saved = saved_tensors(case.out)
        assert saved.keys() == exact.keys() and {tensor.dtype for tensor in saved.values()} == {torch.float32}
        assert all(torch.equal(saved[key], exact[key]) for key in exact if key.startswith("weights/"))
        for ours, theirs in zip(curve(case.out), curve(tmp_path / "fp32"), strict=True):
            assert ours["loss"] != theirs["loss"] and ours["loss"] == pytest.approx(theirs["loss"], rel=0.02)
