"""The one attention entry point against attention written out for each sequence."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from datamodules.workers.loading import to_device
from pipeline.layers.decoder import Decoder
from pipeline.layers.kernels.attention import KeyValueCache, attend, attention_probabilities
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from pipeline.layers.transformer import Encoder, TransformerConfig

lengths = st.lists(st.integers(1, 7), min_size=1, max_size=4)


def inputs(queries, keys, head_width=4):
    torch.manual_seed(0)
    return [torch.randn(sum(some), 2, head_width, requires_grad=True) for some in (queries, keys, keys)]


def plainly(query, key, value, queries, keys, sees=lambda s, i, j: True, bias=None):
    outputs = []
    for s, (q, k, v) in enumerate(zip(query.split(queries), key.split(keys), value.split(keys), strict=True)):
        scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        scores = scores if bias is None else scores + bias[:, : len(q), : len(k)]
        visible = torch.tensor([[bool(sees(s, i, j)) for j in range(len(k))] for i in range(len(q))])
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v))
    return torch.cat(outputs)


def assert_same_with_gradients(ours, expected, tensors):
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.sin().sum(), tensors) for output in (ours, expected)))


@given(st.lists(st.tuples(st.integers(1, 7), st.integers(1, 7)), min_size=1, max_size=4))
def test_cross_attention_with_a_bias(pairs):
    queries, keys = map(list, zip(*pairs, strict=True))
    tensors, mask = inputs(queries, keys), AttentionMask.full(Packing.of(queries), Packing.of(keys))
    assert_same_with_gradients(attend(*tensors, mask), plainly(*tensors, queries, keys), tensors)
    bias = torch.randn(2, max(queries), max(keys), requires_grad=True)
    ours, expected = attend(*tensors, mask, bias=bias), plainly(*tensors, queries, keys, bias=bias)
    assert_same_with_gradients(ours, expected, [*tensors, bias])


@given(lengths, st.integers(0, 8))
def test_causal_attention_with_a_prefix(some, prefix):
    tensors = inputs(some, some)
    mask = AttentionMask.causal(Packing.of(some), torch.full((len(some),), prefix) if prefix else None)
    expected = plainly(*tensors, some, some, lambda s, i, j: j <= i or j < prefix)
    assert_same_with_gradients(attend(*tensors, mask), expected, tensors)


@given(lengths)
def test_segments_see_only_themselves(some):
    tensors = inputs(some, some)
    segments = torch.randint(1, 4, (sum(some),))
    split = segments.split(some)
    expected = plainly(*tensors, some, some, lambda s, i, j: split[s][i] == split[s][j])
    assert_same_with_gradients(attend(*tensors, AttentionMask.segmented(Packing.of(some), segments)), expected, tensors)


@given(lengths)
def test_chosen_probabilities_are_those_that_attention_uses(some):
    query, key, value = inputs(some, some)
    tokens = Packing.of(some)
    last = tokens.offsets[1:].long() - 1
    probabilities = attention_probabilities(query[last], key, AttentionMask.full(Packing.of([1] * len(some)), tokens))
    mixed = torch.einsum("shk,skhd->shd", probabilities, tokens.pad(value))
    torch.testing.assert_close(mixed, attend(query, key, value, AttentionMask.full(tokens))[last])


def test_decoding_with_a_cache_equals_decoding_at_once():
    torch.manual_seed(0)
    decoder = Decoder(TransformerConfig(width=8, heads=2, feedforward_width=12), layers=2).eval()
    memory, remembered = torch.randn(7, 8), Packing.of([3, 4])
    states, whole, single = torch.randn(2, 5, 8), Packing.of([5, 5]), Packing.of([1, 1])
    at_once = decoder(states.flatten(0, 1), AttentionMask.causal(whole), memory, AttentionMask.full(whole, remembered))
    caches = [KeyValueCache(), KeyValueCache()]
    steps = [
        decoder(states[:, t], AttentionMask.causal(single), memory, AttentionMask.full(single, remembered), caches)
        for t in range(5)
    ]
    torch.testing.assert_close(torch.stack(steps, 1).flatten(0, 1), at_once)


@pytest.mark.parametrize(("dropout", "random"), [(0, False), (1e-9, True)])
def test_a_dropout_of_zero_turns_off_attention_dropout_too(dropout, random):
    encoder = Encoder(TransformerConfig(8, 2, 12, dropout=dropout, attention_dropout=0.5), layers=1).train()
    states, mask = torch.randn(9, 8), AttentionMask.full(Packing.of([4, 5]))
    assert torch.equal(encoder(states, mask), encoder(states, mask)) != random


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["self", "causal", "cross"])
def test_the_flash_kernel_matches_sdpa(kind, dtype):
    queries = [5, 1, 40, 17]
    keys = [9, 30, 2, 17] if kind == "cross" else queries
    mask = (
        AttentionMask.causal(Packing.of(queries))
        if kind == "causal"
        else AttentionMask.full(Packing.of(queries), Packing.of(keys))
    )
    mask = to_device(mask, torch.device("cuda"))
    tensors = [tensor.to("cuda", dtype) for tensor in inputs(queries, keys, head_width=64)]
    outputs = [attend(*tensors, mask, kernel=kernel) for kernel in ("flash", "sdpa")]
    torch.testing.assert_close(*outputs, rtol=0.02, atol=0.02)
    torch.testing.assert_close(
        *(torch.autograd.grad(o.float().sin().sum(), tensors) for o in outputs), rtol=0.05, atol=0.05
    )
