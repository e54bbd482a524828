"""With more ranks than groups, teams of ranks split each group and still compute one process's update."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback

from datamodules.batches.batching import BatchPlan
from pipeline.layers.runtime.teams import Team
from pipeline.layers.transformer import FeedForward
from tests.every_model import MODELS, ShortRun
from tests.ranks import NO_DROPOUT, STRATEGIES, Case, RecordKeys, SignalDuring, launch
from tests.replaying import Replayed
from tests.support import assert_close_curves, assert_identical_runs, curve, saved_tensors, train_toy

ONE_GROUP = {"stages.all.global_batch_size": 4, "stages.all.group_size": 4}
# On three ranks, one team has two and the other one.
TWO_GROUPS = {"stages.all.global_batch_size": 6, "stages.all.group_size": 3}
EVERY_TASK = NO_DROPOUT | {"trainer.steps": 3, "stages.all.tasks": {}}


@given(st.integers(1, 40), st.integers(1, 70))
def test_teams_cover_the_ranks_and_each_group_once(groups, ranks):
    plan = BatchPlan(2 * groups, 2, 3, ranks)
    teams = list(dict.fromkeys(plan.team_of(rank) for rank in range(ranks)))
    assert [rank for team in teams for rank in team] == list(range(ranks))
    assert max(map(len, teams)) - min(map(len, teams)) <= 1
    taken = [[[*plan.groups_of(rank, index)] for index in range(plan.micro_batches)] for rank in range(ranks)]
    assert all(taken[rank] == taken[team.start] for team in teams for rank in team)
    assert [group for team in teams for one in taken[team.start] for group in one] == list(range(groups))


@given(st.lists(st.integers(1, 50), min_size=1, max_size=60), st.integers(2, 16))
def test_shares_cover_the_sequences_with_about_equally_many_tokens(lengths, size):
    shares = [Team(None, member, size).share_of(np.cumsum([0, *lengths])) for member in range(size)]
    assert [number for share in shares for number in share] == list(range(len(lengths)))
    assert all(sum(lengths[number] for number in share) <= sum(lengths) / size + max(lengths) for share in shares)


def assert_same_run(run, other):
    torch.testing.assert_close(curve(run), curve(other), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(saved_tensors(run), saved_tensors(other), rtol=1e-3, atol=2e-4)


@dataclass(eq=False)
class CountRows(Callback):
    """The rows that go through this rank's feed-forward layers."""

    folder: Path
    rows: int = 0

    def on_train_start(self, trainer, module):
        for part in module.network.modules():
            if isinstance(part, FeedForward):
                part.expand.register_forward_hook(lambda _, inputs, __: setattr(self, "rows", self.rows + len(*inputs)))

    def on_train_end(self, trainer, module):
        (self.folder / f"rows-{trainer.global_rank}-of-{trainer.world_size}").write_text(str(self.rows))


@pytest.mark.slow
def test_every_model_on_two_ranks_with_one_group_agrees_with_one_process_and_shares_the_work(narrated, tmp_path):
    def run(model, name):
        return ShortRun(model, narrated, tmp_path / model / name, EVERY_TASK | ONE_GROUP, [CountRows(tmp_path / model)])

    launch(2, *(run(model, "two") for model in MODELS))
    for model in MODELS:
        run(model, "one")()
        assert_same_run(tmp_path / model / "two", tmp_path / model / "one")
        whole, *shares = (int((tmp_path / model / f"rows-{n}").read_text()) for n in ("0-of-1", "0-of-2", "1-of-2"))
        assert sum(shares) >= whole and max(shares) < 0.8 * whole, model


@pytest.mark.slow
@pytest.mark.acceptance
def test_uneven_teams_agree_under_every_strategy_resume_exactly_and_report_each_record_once(features, tmp_path):
    short = TWO_GROUPS | {"trainer.steps": 4}
    plain, keys = short | NO_DROPOUT, [RecordKeys(tmp_path / f"keys-{ranks}") for ranks in (1, 3)]
    train_toy(features, tmp_path / "one", plain, callbacks=keys[:1])
    cases = [Case(features, tmp_path / name, plain | STRATEGIES[name]) for name in ("fsdp", "zero3")]
    cases.append(Case(features, tmp_path / "ddp", plain, keys[1:]))
    launch(
        3,
        *cases,
        Replayed(Case(features, tmp_path / "replayed", plain)),
        Case(features, tmp_path / "unbroken", short),
        Case(features, tmp_path / "stopped", short, [SignalDuring(3, rank=1)]),
        Case(features, tmp_path / "stopped", short),
    )
    for name in ("ddp", "fsdp", "zero3", "replayed"):
        assert_close_curves(tmp_path / name, tmp_path / "one")
    assert_identical_runs(tmp_path / "stopped", tmp_path / "unbroken")
    assert keys[0].by_step() == keys[1].by_step()


@pytest.mark.slow
@pytest.mark.acceptance
@pytest.mark.parametrize(("ranks", "sizes"), [(3, TWO_GROUPS), (5, ONE_GROUP)], ids=["uneven", "more than records"])
@pytest.mark.parametrize("model", MODELS)
def test_every_model_agrees_under_every_strategy(model, narrated, tmp_path, ranks, sizes):
    ShortRun(model, narrated, tmp_path / "one", EVERY_TASK | sizes)()
    names = ("ddp", "fsdp", "zero3")
    launch(
        ranks, *(ShortRun(model, narrated, tmp_path / name, EVERY_TASK | sizes | STRATEGIES[name]) for name in names)
    )
    for name in names:
        assert_same_run(tmp_path / name, tmp_path / "one")
