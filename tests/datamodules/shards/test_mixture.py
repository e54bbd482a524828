import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import BatchPlan, ShardSet, UserError
from datamodules.shards.naming import datasets_in
from datamodules.shards.ordering.mixture import CYCLE, MixedOrder
from tests.ranks import SignalDuring
from tests.support import assert_identical_runs, train_toy, write_feature_shards


@settings(max_examples=15)
@given(weights=st.lists(st.floats(0.05, 20), min_size=2, max_size=4), first=st.integers(0, 50 * CYCLE))
def test_every_stretch_of_positions_follows_the_weights(weights, first):
    order = MixedOrder([np.array([5])] * len(weights), weights, 0)
    drawn = np.bincount([order.locate(first + n).shard for n in range(200)], minlength=len(weights))
    assert np.abs(drawn - 200 * np.array(weights) / sum(weights)).max() <= len(weights)


def test_each_dataset_goes_through_whole_epochs_of_its_own_across_cycles():
    order = MixedOrder([np.array([3, 4]), np.array([6, 2, 3])], [1, 3], 1)
    first = 7 * 11 * CYCLE - 7 * 11 * 4
    places = [order.locate(first + n)[1:] for n in range(7 * 11 * 8)]
    for own, size in (([p for p in places if p[0] < 2], 7), ([p for p in places if p[0] >= 2], 11)):
        epochs = [own[start : start + size] for start in range(0, len(own), size)]
        assert {len(set(epoch)) for epoch in epochs} == {size} and epochs[0] != epochs[1]
    assert all((order.substitute(n, 9).shard < 2) == (order.locate(n).shard < 2) for n in range(50))


def test_ranks_get_some_of_each_dataset_and_keep_to_their_shards():
    order, plan = MixedOrder([np.full(256, 64), np.array([50])], [3, 1], 0), BatchPlan(256, 32, world_size=8)
    steps = [plan.grouped_positions(order, 256 * step) for step in range(10)]
    for rank in range(8):
        shards = [order.locate(int(position)).shard for step in steps for position in step[rank]]
        assert 0.15 < shards.count(256) / len(shards) < 0.35 and len(set(shards)) < 256 / 4


def test_the_grammar():
    assert datasets_in(" 3 * a b :: 1e-1*http://[::1]:80/b") == [("a b", 3), ("http://[::1]:80/b", 0.1)]
    for location, cause in {
        "3*a::b": "only some",
        "0*a::1*b": "above zero",
        "1.2.3*a": "above zero",
        "a::": "empty",
    }.items():
        with pytest.raises(UserError, match=cause):
            datasets_in(location)


def test_a_mixed_run_resumes_exactly_and_knows_its_weights(features, tmp_path):
    other = write_feature_shards(tmp_path / "other", [4, 3], seed=1)
    mixed, short = f"1*{features}::2*{other}", {"trainer.steps": 6}
    train_toy(mixed, tmp_path / "whole", short)
    train_toy(mixed, tmp_path / "parts", short, callbacks=[SignalDuring(2)])
    with pytest.raises(UserError, match="the shards were"):
        train_toy(f"1*{features}::3*{other}", tmp_path / "parts", short)
    train_toy(f"0.5*{features}::1*{other}", tmp_path / "parts", short | {"trainer.workers": 1})
    assert_identical_runs(tmp_path / "parts", tmp_path / "whole")
    assert ShardSet(f"{features}::{other}").order(0).records == 67
