"""Stacks replayed from fixed buffers and in buckets, against the plain path. `tests.replaying` gives the method."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipeline.layers.decoder import Decoder
from pipeline.layers.joining import Joint, all_pairs
from pipeline.layers.kernels.dropout import drawing_as_if_compiled, dropout
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from pipeline.layers.runtime import graphs
from pipeline.layers.runtime.buckets import buckets_for
from pipeline.layers.runtime.execution import Execution
from pipeline.layers.sharing import share_layers
from pipeline.layers.transformer import Encoder, TransformerConfig
from tests.replaying import replaying

CONFIG = TransformerConfig(8, 2, 12, dropout=0.2)


@pytest.fixture(autouse=True)
def recorder():
    with replaying() as recorder, drawing_as_if_compiled():
        yield recorder


def encoder_call(rng, sequences=4, joins=False, keeps=False):
    texts, frames = rng.integers(1, 9, (2, sequences))
    joint = Joint.of(texts, frames, members=all_pairs(1, sequences) if joins == "shared" else None)
    states = torch.tensor(rng.normal(size=(texts.sum() + frames.sum(), 8)), dtype=torch.float32, requires_grad=True)
    return states, joint.mask, joint.rows if joins else None, joint.firsts if keeps else None


def decoder_call(rng, sequences=4):
    own, seen = (Packing.of(lengths) for lengths in rng.integers(1, 9, (2, sequences)))
    states, memory = (torch.randn(side.tokens, 8, requires_grad=True) for side in (own, seen))
    return states, AttentionMask.causal(own), memory, AttentionMask.full(own, seen)


class Twins:
    """One stack, run plainly and replayed."""

    def __init__(self, stack):
        self.plain, self.replayed, self.execution = stack, copy.deepcopy(stack), Execution(graphs.Graphs())

    def assert_equal_on(self, *calls, seed=0):
        """All the forward passes come before one backward pass. The weights' gradients add up over these checks."""
        results = []
        for stack, execution in ((self.plain, Execution()), (self.replayed, self.execution)):
            inputs = [value for call in calls for value in call if getattr(value, "requires_grad", False)]
            for tensor in inputs:
                tensor.grad = None
            torch.manual_seed(seed)
            with execution.active():
                outputs = [stack(*call) for call in calls]
            sum((output * torch.arange(8.0)).sin().sum() for output in outputs).backward()
            trained = [parameter for parameter in stack.parameters() if parameter.requires_grad]
            results.append([outputs, [tensor.grad for tensor in (*inputs, *trained)], torch.rand(1)])
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 70)), min_size=1, max_size=400))
def test_a_bucket_is_the_sequences_and_then_fillers_that_fit(pairs):
    packings = [Packing.of(lengths) for lengths in zip(*pairs, strict=True)]
    largest = max(packing.tokens for packing in packings)
    for packing, bucket in zip(packings, buckets_for(packings), strict=True):
        bucket.fill(offsets := torch.full((bucket.sequences + 1,), -1, dtype=torch.int32), packing)
        lengths = bucket.packing(offsets).lengths
        assert lengths[: len(pairs)].tolist() == packing.lengths.tolist() and len(lengths) > len(pairs)
        assert 1 <= lengths.min() <= lengths.max() <= bucket.longest
        assert lengths.sum() == bucket.tokens <= packing.tokens + 0.07 * largest + len(pairs) / 4 + 320


def test_a_thousand_batches_fall_into_a_few_buckets():
    rng = np.random.default_rng(0)
    batches = [Packing.of(rng.normal(22, 8, 720).round().clip(4, 48)) for _ in range(1000)]
    assert len({batch.tokens for batch in batches}) > 400 and len({buckets_for([one]) for one in batches}) <= 6


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("joins", [False, "once", "shared"])
def test_an_encoder_replays_new_batches_with_new_dropout(recorder, joins, keeps):
    twins, rng = Twins(Encoder(CONFIG, 3)), np.random.default_rng(0)
    for seed in range(3):
        twins.assert_equal_on(encoder_call(rng, 4, joins, keeps), seed=seed)
    assert (recorder.captures, recorder.replays) == (2, 6)


def test_a_layer_that_a_stack_repeats_gets_one_addition_to_each_gradient(monkeypatch):
    stack, add, targets = Encoder(CONFIG, 3), torch._foreach_add_, []
    share_layers(stack, across_layers=True, across_modalities=False)
    monkeypatch.setattr(torch, "_foreach_add_", lambda sums, terms: (targets.append(sums), add(sums, terms)))
    Twins(stack).assert_equal_on(encoder_call(np.random.default_rng(0)))
    assert targets and all(len(set(map(id, sums))) == len(sums) for sums in targets)


def test_a_decoder_replays_with_its_memory(recorder):
    twins, rng = Twins(Decoder(CONFIG, 2)), np.random.default_rng(0)
    for seed in range(3):
        twins.assert_equal_on(decoder_call(rng), seed=seed)
    assert (recorder.captures, recorder.replays) == (2, 6)


def test_a_stack_used_twice_in_a_forward_pass_keeps_both_sets_of_activations(recorder):
    twins, rng = Twins(Encoder(CONFIG, 2)), np.random.default_rng(0)
    for _ in range(2):
        twins.assert_equal_on(encoder_call(rng), encoder_call(rng))
    assert recorder.captures == 4


@pytest.mark.parametrize("most", [1, 32])
def test_shapes_may_come_in_any_order_and_outnumber_the_graphs(recorder, monkeypatch, most):
    monkeypatch.setattr(graphs, "MOST_SHAPES", most)
    twins, rng = Twins(Encoder(CONFIG, 2)), np.random.default_rng(0)
    for sequences in (4, 40, 4, 40, 4):
        twins.assert_equal_on(encoder_call(rng, sequences, "once", keeps=True))
    assert recorder.captures == (4 if most == 1 else 6)


@pytest.mark.parametrize("frozen", [1, 2])
@pytest.mark.parametrize("input_trains", [False, True])
def test_frozen_layers_get_no_gradient_and_pass_it_on(frozen, input_trains):
    encoder, rng = Encoder(CONFIG, 3), np.random.default_rng(0)
    encoder.layers[: frozen + input_trains].requires_grad_(False)
    twins, (states, *rest) = Twins(encoder), encoder_call(rng)
    twins.assert_equal_on((states.requires_grad_(input_trains), *rest))
    assert all(parameter.grad is None for parameter in twins.replayed.layers[0].parameters())


def test_updates_are_seen_and_moved_weights_or_gradients_are_captured_again(recorder):
    twins, rng = Twins(Encoder(CONFIG, 2)), np.random.default_rng(0)
    changes = [
        lambda weight: weight.data.mul_(2),
        lambda weight: setattr(weight, "data", weight.data * 2),
        lambda weight: setattr(weight, "grad", None),
    ]
    twins.assert_equal_on(encoder_call(rng))
    for captures, change in zip((2, 4, 6), changes, strict=True):
        for stack in (twins.plain, twins.replayed):
            change(stack.layers[1].feedforward.expand.weight)
        twins.assert_equal_on(encoder_call(rng))
        assert recorder.captures == captures


def test_a_micro_batch_that_is_not_finite_leaves_nothing_in_the_buffers():
    twins, rng = Twins(Encoder(CONFIG, 2)), np.random.default_rng(0)
    states, *rest = encoder_call(rng, 12)
    with twins.execution.active():
        (twins.replayed(states * torch.nan, *rest) * torch.nan).sum().backward()
    twins.replayed.zero_grad(set_to_none=False)
    twins.assert_equal_on(encoder_call(rng, 2))


def test_a_forward_pass_without_gradients_drops_the_same_elements():
    twins, call, outputs = Twins(Encoder(CONFIG, 2)), encoder_call(np.random.default_rng(0)), []
    for enabled in (False, True, False):
        torch.manual_seed(0)
        with twins.execution.active(), torch.set_grad_enabled(enabled):
            outputs.append(twins.replayed(*call))
    assert torch.equal(outputs[0], outputs[1]) and torch.equal(outputs[0], outputs[2])


def test_what_would_give_a_wrong_gradient_is_refused():
    twins, call = Twins(Encoder(CONFIG, 2)), encoder_call(np.random.default_rng(0))
    with twins.execution.active():
        (loss := twins.replayed(*call).sum()).backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="only once"):
            loss.backward()
        loss = twins.replayed(*call).sum()
    twins.replayed.zero_grad()
    with pytest.raises(RuntimeError, match="zero gradients in place"):
        loss.backward()


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_hashed_dropout_is_independent_across_elements_and_calls(rate):
    torch.manual_seed(0)
    first, second = (dropout(torch.ones(1024, 768), rate, True) for _ in range(2))
    assert first.max().item() == pytest.approx(1 / (1 - rate))
    first, second = (first == 0).float(), (second == 0).float()
    assert first.mean() == pytest.approx(rate, abs=2e-3)
    shifted = [first.flatten().roll(lag).view_as(first) for lag in (1, 2, 3, 64, 768, 2**15, 2**16)]
    assert all((first * other).mean() == pytest.approx(rate**2, abs=2e-3) for other in (second, *shifted))
    for axis, draws in enumerate(first.shape):
        assert first.mean(axis).std() == pytest.approx((rate * (1 - rate) / draws) ** 0.5, rel=0.1)
