"""Steps that are not finite, stuck ranks, and shards that do not divide."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from datamodules import UserError
from pipeline import TrainingError
from pipeline.checkpoint import store as checkpoint_store
from tests.ranks import NO_DROPOUT, STRATEGIES, Case, Failing, Hang, Poison, RecordKeys, launch
from tests.support import curve, lines, saved_steps, saved_tensors, train_toy, write_feature_shards


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", ["ddp fsdp zero2", pytest.param("ddp zero1 zero3 zero2_bf16", marks=pytest.mark.acceptance)]
)
def test_a_loss_that_is_not_finite_on_one_rank_makes_all_skip_the_step(features, tmp_path, names):
    settings = NO_DROPOUT | {
        "stages.encoders.steps": 0,
        "trainer.steps": 4,
        "checkpoint.every": 1,
        "checkpoint.keep_last": 9,
    }
    variants = STRATEGIES | {"zero2_bf16": STRATEGIES["zero2"] | {"trainer.precision": "bf16"}}
    cases = [
        Case(features, tmp_path / name, settings | extra, [Poison((3,), rank=1), RecordKeys(tmp_path / f"{name}-keys")])
        for name, extra in variants.items()
        if name in names.split()
    ]
    launch(2, *cases)
    for case in cases:
        torch.testing.assert_close(saved_tensors(case.out, 3), saved_tensors(case.out, 2), rtol=0, atol=0)
        assert [row["loss"] is None for row in curve(case.out)] == [False, False, True, False]
        assert curve(case.out)[3]["gradient_norm"] == pytest.approx(curve(cases[0].out)[3]["gradient_norm"], rel=0.1)
        keys = lines(case.callbacks[1].folder / "1.jsonl")[2]["keys"]
        assert lines(case.out / "skipped.jsonl") == [
            {"step": 3, "reason": "the loss is not finite on rank 1", "keys": keys}
        ]


@pytest.mark.slow
def test_bad_steps_in_a_row_stop_every_rank(features, tmp_path):
    settings = {"trainer.max_bad_steps": 3, "trainer.log_every": 100, "trainer.max_rollbacks": 0}
    case = Case(features, tmp_path / "run", settings, [Poison((2, 3, 5, 6, 7, 8), rank=1)])
    launch(2, Failing(case, TrainingError, tmp_path / "error"))
    assert all(
        "3 steps in a row were not finite, up to step 7" in (tmp_path / f"error-{r}").read_text() for r in (0, 1)
    )
    assert [line["step"] for line in lines(tmp_path / "run" / "skipped.jsonl")] == [2, 3, 5, 6, 7]
    assert saved_steps(tmp_path / "run") == []


def test_a_gradient_that_is_not_finite_is_skipped_though_the_loss_is_finite(features, tmp_path):
    class Spoil(Poison):
        def on_after_backward(self, trainer, module):
            if module.state.step == 1:
                module.network.video_encoder.projection.bias.grad[0] = torch.nan

    train_toy(
        features, tmp_path, {"stages.joint.steps": 0, "trainer.steps": 2, "checkpoint.every": 1}, callbacks=[Spoil(())]
    )
    torch.testing.assert_close(saved_tensors(tmp_path, 2), saved_tensors(tmp_path, 1), rtol=0, atol=0)
    (skipped,) = lines(tmp_path / "skipped.jsonl")
    assert (skipped["step"], skipped["reason"], len(skipped["keys"])) == (2, "the gradient is not finite", 10)


@dataclass
class ByRank:
    cases: list

    def __call__(self):
        checkpoint_store.SHARING_DELAY_SECONDS = 0.5
        self.cases[int(os.environ["RANK"])]()


@pytest.mark.slow
def test_ranks_that_do_not_share_one_run_are_refused_before_the_first_step(features, tmp_path):
    first, other_shards = Case(features, tmp_path / "run"), write_feature_shards(tmp_path / "stale", [60], seed=1)
    seconds = {
        "does not see rank 0's files": Case(features, tmp_path / "a disk of its own"),
        "differ in shards": Case(other_shards, tmp_path / "run"),
        "differ in trainer.seed": Case(features, tmp_path / "run", {"trainer.seed": 1}),
    }
    launch(2, *(Failing(ByRank([first, second]), UserError, tmp_path / named) for named, second in seconds.items()))
    assert all(named in (tmp_path / f"{named}-{rank}").read_text() for named in seconds for rank in (0, 1))
    assert not curve(tmp_path / "run") and not list((tmp_path / "run" / "checkpoints").iterdir())


@dataclass
class ErrorsTo:
    folder: Path

    def __call__(self):
        os.dup2(os.open(self.folder / f"errors-{os.environ['RANK']}", os.O_CREAT | os.O_WRONLY), 2)


@pytest.mark.slow
def test_a_stuck_rank_ends_in_a_timeout_that_shows_its_stack(features, tmp_path):
    case = Case(features, tmp_path / "run", {"trainer.timeout_seconds": 8}, [Hang(2, rank=1)])
    launch(2, ErrorsTo(tmp_path), case, expect=1, grace_seconds=10)
    stack = (tmp_path / "errors-1").read_text()
    assert "Timeout (0:00:08)" in stack and "in act" in stack


@pytest.mark.slow
@pytest.mark.parametrize(("counts", "ranks", "workers"), [([3, 14, 7, 1, 20, 6, 9], 3, 1), ([60], 2, 2)])
def test_awkward_shards_give_each_key_once_an_epoch_in_other_company(tmp_path, counts, ranks, workers):
    shards, keys = write_feature_shards(tmp_path / "shards", counts), RecordKeys(tmp_path / "keys")
    launch(ranks, Case(shards, tmp_path / "run", {"stages.joint.steps": 0, "trainer.workers": workers}, [keys]))
    batches = [batch for _, batch in sorted(keys.by_step().items())]
    for epoch in (batches[:6], batches[6:]):
        assert Counter(key for batch in epoch for key in batch) == {f"v{number}": 1 for number in range(60)}
    assert not {frozenset(batch) for batch in batches[:6]} & {frozenset(batch) for batch in batches[6:]}
