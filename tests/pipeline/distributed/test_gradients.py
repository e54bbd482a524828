"""Averaging gradients over real ranks, against one process's own sums. Graphs are those of `tests.replaying`."""

import copy
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from pipeline.config.sections import OptimizerConfig
from pipeline.distributed import gradients
from pipeline.distributed.gradients import FlatGradients, Reducer
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from pipeline.layers.runtime import graphs
from pipeline.layers.runtime.execution import Execution
from pipeline.layers.transformer import Encoder, TransformerConfig
from pipeline.training.optimizer import Adam
from tests.ranks import launch
from tests.replaying import replaying

RANKS, WIDTH = 3, 8


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        config = TransformerConfig(WIDTH, 2, 12, dropout=0)
        self.entry, self.lower, self.upper = nn.Linear(WIDTH, WIDTH), Encoder(config, 2), Encoder(config, 2)
        self.head, self.idle = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.upper.layers[0].feedforward.norm = self.lower.layers[0].feedforward.norm
        self.lower.layers[1].attention.query.requires_grad_(False)

    def forward(self, route, seed):
        """A capital letter runs its stack without a graph."""
        rng = np.random.default_rng(seed)
        mask = AttentionMask.full(Packing.of(rng.integers(1, 9, 4)))
        states = self.entry(torch.tensor(rng.normal(size=(mask.queries.tokens, WIDTH)), dtype=torch.float32))
        for letter in route:
            stack = {"l": self.lower, "u": self.upper}.get(letter.lower())
            with Execution().active() if letter.isupper() else nullcontext():
                states = self.head(states) if stack is None else stack(states, mask)
        return (states * torch.arange(WIDTH)).sin().sum()


def trained(network):
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


class Averaging:
    def __init__(self):
        torch.manual_seed(0)
        self.plain = Network()
        self.network, self.execution = copy.deepcopy(self.plain), Execution(graphs.Graphs())
        self.reducer = Reducer(self.network)

    def backward(self, route, seed):
        with self.execution.active():
            self.network(route, seed).backward()
        self.reducer.keep_step()

    def assert_mean_of(self, micro_batches):
        for parameter in trained(self.plain):
            parameter.grad = torch.zeros_like(parameter)
        (sum(self.plain(*one) for one in micro_batches) / RANKS).backward()
        found, expected = ([parameter.grad for parameter in trained(one)] for one in (self.network, self.plain))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
        everyones = [torch.empty_like(self.reducer.gradients.flat) for _ in range(RANKS)]
        dist.all_gather(everyones, self.reducer.gradients.flat)
        assert all(torch.equal(one, everyones[0]) for one in everyones)
        self.network.zero_grad(set_to_none=False)


def ranks_may_take_different_routes(averaging):
    for routes in (["luh"] * 3, ["lulh", "ul", ""], ["Lul", "lUL", "hu"], ["l", "l", "l"]):
        micro_batches = list(zip(routes, range(RANKS), strict=True))
        averaging.backward(*micro_batches[dist.get_rank()])
        averaging.assert_mean_of(micro_batches)


def earlier_micro_batches_of_a_step_send_nothing(averaging):
    with patch.object(dist, "all_reduce", None), averaging.reducer.accumulating():
        averaging.backward("uh", dist.get_rank())
    averaging.backward("l", 10 + dist.get_rank())
    averaging.assert_mean_of([one for rank in range(RANKS) for one in (("uh", rank), ("l", 10 + rank))])


def a_rank_that_reaches_no_parameter_keeps_step(averaging):
    if dist.get_rank():
        averaging.backward("lu", dist.get_rank())
    else:
        torch.ones((), requires_grad=True).backward()
        averaging.reducer.keep_step()
    averaging.assert_mean_of([("lu", 1), ("lu", 2)])


def gradients_that_were_dropped_are_still_averaged(averaging):
    averaging.reducer.gradients.flat.fill_(7)
    averaging.network.zero_grad()
    averaging.backward("LUh", dist.get_rank())
    averaging.assert_mean_of([("luh", rank) for rank in range(RANKS)])


def buckets_start_while_the_backward_pass_goes_on_and_are_never_written_again(averaging):
    sent, before_entry = [], []

    def note(bucket, async_op):
        sent.append((bucket, bucket.clone()))
        return dist.barrier(async_op=async_op)

    hook = averaging.network.entry.bias.register_hook(lambda _: before_entry.append(len(sent)))
    with patch.object(dist, "all_reduce", note):
        averaging.backward("Luluh", 0)
    hook.remove()
    assert all(torch.equal(*both) for both in sent)
    assert sum(len(bucket) for bucket, _ in sent) == len(averaging.reducer.gradients.flat)
    assert len(sent) > 8 and before_entry[0] >= len(sent) - 1


def a_backward_pass_inside_another_is_refused(averaging):
    network = averaging.network
    states = checkpoint(network.head, torch.ones(WIDTH, requires_grad=True), use_reentrant=True)
    with patch.object(dist, "all_reduce"), pytest.raises(RuntimeError, match="use_reentrant=False"):
        network.idle(states).backward()


def on_each_rank():
    dist.init_process_group("gloo")
    with replaying() as recorder, patch.object(gradients, "BUCKET_BYTES", 600):
        averaging = Averaging()
        ranks_may_take_different_routes(averaging)
        earlier_micro_batches_of_a_step_send_nothing(averaging)
        a_rank_that_reaches_no_parameter_keeps_step(averaging)
        gradients_that_were_dropped_are_still_averaged(averaging)
        buckets_start_while_the_backward_pass_goes_on_and_are_never_written_again(averaging)
        a_backward_pass_inside_another_is_refused(averaging)
    assert recorder.replays
    dist.barrier()


@pytest.mark.slow
def test_three_ranks_average_their_gradients():
    launch(RANKS, on_each_rank)


def test_flat_gradients_are_aligned_and_laid_out_like_their_parameters():
    weights = [torch.ones(3), torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.ones(())]
    flat = FlatGradients([weight.requires_grad_() for weight in weights]).flat
    sum(weight.sum() for weight in weights).backward()
    assert flat.sum() == 124
    assert all(weight.grad.stride() == weight.stride() and weight.grad.data_ptr() % 16 == 0 for weight in weights)


def test_the_norm_and_zeroing_see_a_gradient_that_a_callback_replaced():
    first, second = weights = [torch.ones(size, requires_grad=True) for size in (9, 4)]
    flat = FlatGradients(weights)
    adam = Adam([{"params": weights, "scale": 1.0, "weight_decay": 0.0}], OptimizerConfig(), flat)
    first.grad.fill_(1)
    assert adam.gradient_norm() == 3
    second.grad = torch.full((4,), 2.0)
    assert adam.gradient_norm() == 5
    flat.take_back()
    assert flat.holds_all and adam.gradient_norm() == 5
    adam.zero_grad(set_to_none=False)
    assert flat.holds_all and not first.grad.any() and not second.grad.any()
