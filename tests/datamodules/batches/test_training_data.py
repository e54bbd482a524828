"""What each rank gets of a step, and how its samples are drawn."""

import pickle
from contextlib import closing
from functools import wraps

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamodules import BatchPlan, ShardSet, VideoTextDataModule
from datamodules.batches.phases import in_phases
from datamodules.batches.seeding import generators_at
from tests.datamodules.samples import Plain, sampled_from
from tests.support import write_feature_shards


def first_step(shards, plan, rank=0):
    data = VideoTextDataModule(ShardSet(shards), Plain(), plan, steps=1, rank=rank)
    with closing(data.train_dataloader()) as loader:
        return list(loader)


@pytest.mark.parametrize("world_size", [3, 4, 7])
def test_ranks_that_share_a_group_get_the_same_batch_and_report_each_record_once(tmp_path, world_size):
    shards = write_feature_shards(tmp_path, [12], spoil={"v1", "v4", "v7", "v10"})
    alone, plan = first_step(shards, BatchPlan(12, 4)), BatchPlan(12, 4, 1, world_size)
    shared = [one for rank in range(world_size) for one in first_step(shards, plan, rank)]
    assert [one.batch for one in shared] == [alone[plan.groups_of(rank, 0)[0]].batch for rank in range(world_size)]
    assert not any(one.filler for one in shared) and any(one.skips for one in alone)
    reported = [(one.keys, one.skips) for one in shared if one.keys or one.skips]
    assert reported == [(one.keys, one.skips) for one in alone]


def numbers_of(most_bits):
    return st.integers(0, most_bits).flatmap(lambda bits: st.integers(2**bits // 2, 2**bits))


@given(numbers_of(70), st.lists(numbers_of(62), min_size=5, max_size=12))
def test_generators_seeded_together_are_numpys_own(seed, positions):
    for position, ours in zip(positions, generators_at(seed, positions), strict=True):
        theirs = np.random.default_rng([seed, position])
        assert pickle.loads(pickle.dumps(ours)).bit_generator.state == theirs.bit_generator.state
        assert [ours.spawn(1)[0].random() for _ in range(2)] == [theirs.spawn(1)[0].random() for _ in range(2)]


class Phased(Plain):
    def __init__(self):
        self.phases = []

    @in_phases
    def sample(self, stored, rng):
        self.phases.append("first")
        draw = rng.random()
        yield
        self.phases.append("second")
        return draw, rng.random(), super().sample(stored, rng)


class Wrapped(Phased):
    @wraps(Phased.sample)
    def sample(self, stored, rng):
        return "wrapped", super().sample(stored, rng)


def test_phases_take_turns_and_change_no_sample_or_skip_and_a_subclass_is_not_passed_over(tmp_path):
    shards = write_feature_shards(tmp_path, [40], spoil={"v1", "v4", "v7", "v10"})
    together, apart = Phased(), Wrapped()
    ((keys, (samples,), skips),) = sampled_from(shards, 1, 40, together)
    assert skips and sampled_from(shards, 1, 40, apart) == [(keys, [[("wrapped", one) for one in samples]], skips)]
    assert together.phases[:4] == ["first"] * 4 and apart.phases[:4] == ["first", "second"] * 2
