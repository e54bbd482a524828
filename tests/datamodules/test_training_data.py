"""What each rank gets of a step."""

from contextlib import closing

import pytest

from datamodules import BatchPlan, ShardSet, VideoTextDataModule
from tests.datamodules.samples import Plain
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
