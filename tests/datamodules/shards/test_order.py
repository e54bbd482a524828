import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from datamodules import BatchPlan
from datamodules.shards.ordering.order import WINDOW_SHARDS, RecordOrder

counts = st.lists(st.integers(0, 12), min_size=1, max_size=40).filter(any)


def epoch_of(order, epoch):
    return [order.locate(epoch * order.records + offset)[1:] for offset in range(order.records)]


@given(counts, st.integers(0, 2**40), st.integers(0, 10**6))
def test_an_epoch_visits_each_record_once(counts, seed, epoch):
    visited = epoch_of(RecordOrder(counts, seed), epoch)
    assert sorted(visited) == [(shard, record) for shard, count in enumerate(counts) for record in range(count)]


@given(counts, st.lists(st.integers(0, 5000), max_size=20))
def test_a_position_does_not_depend_on_what_was_asked_before(counts, positions):
    order = RecordOrder(counts, 1)
    assert [order.locate(p) for p in positions] == [RecordOrder(counts, 1).locate(p) for p in positions]
    assert [order.locate(p).lane for p in positions] == order.lane_of(np.array(positions, int)).tolist()


def test_epochs_and_seeds_differ():
    orders = [epoch_of(RecordOrder([40], seed), epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert len(set(map(tuple, orders))) == 4


def test_the_order_is_the_one_that_saved_runs_rely_on():
    order = RecordOrder([5, 9, 2, 7, 7, 3, 8, 4, 6], 7)
    assert [tuple(order.locate(position)) for position in (0, 1, 50, 51, 1000)] == [
        (0, 1, 3),
        (1, 4, 6),
        (0, 8, 2),
        (0, 4, 4),
        (1, 8, 1),
    ]


def test_a_rank_keeps_to_its_own_shards_and_to_a_few_at_a_time():
    order, plan = RecordOrder([16] * 1024, 0), BatchPlan(256, 4, groups_per_micro_batch=8, world_size=8)
    by_step = [
        {order.locate(int(p)).shard for p in plan.grouped_positions(order, step * 256)[list(plan.groups_of(3, 0))].flat}
        for step in range(64)
    ]
    assert len(set().union(*by_step)) == 1024 // 8
    assert len(set().union(*by_step[:16])) == order.lanes // 8 * WINDOW_SHARDS


@given(st.integers(1, 40), st.integers(1, 8), st.integers(1, 6))
def test_ranks_and_micro_batches_share_out_every_group_once(groups, ranks, per_micro_batch):
    plan = BatchPlan(3 * groups, 3, per_micro_batch, min(ranks, groups))
    shares = [[plan.groups_of(rank, index) for index in range(plan.micro_batches)] for rank in range(plan.world_size)]
    assert [group for share in shares for passed in share for group in passed] == list(range(groups))
    assert all(share[0] and max(map(len, share)) <= per_micro_batch for share in shares)
