"""Each faster way of computing something against the plain one."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from datamodules.workers.loading import to_device
from pipeline.layers import vocabulary
from pipeline.layers.joining import Joint
from pipeline.layers.kernels.attention import attend
from pipeline.layers.kernels.dropout import dropout
from pipeline.layers.kernels.flex import BLOCK, block_mask, flex
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from pipeline.layers.runtime.execution import Execution
from pipeline.layers.transformer import Encoder, EncoderLayer, TransformerConfig

KINDS = ["full", "cross", "causal", "prefix", "segments"]


def mask_of(kind, lengths=(5, 1, 140, 17, 200, 60, 3)):
    tokens = Packing.of(lengths)
    if kind in ("full", "cross"):
        return AttentionMask.full(tokens, Packing.of(lengths[::-1]) if kind == "cross" else None)
    if kind == "segments":
        return AttentionMask.segmented(tokens, tokens.position % 3 + 1)
    return AttentionMask.causal(tokens, tokens.lengths // 2 if kind == "prefix" else None)


def sides_for(mask, **options):
    torch.manual_seed(0)
    return [torch.randn(side.tokens, 2, 16, **options) for side in (mask.queries, mask.keys, mask.keys)]


def with_gradients(output, inputs):
    return output.float(), [g.float() for g in torch.autograd.grad(output.float().sin().sum(), inputs)]


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.999])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate, dtype):
    torch.manual_seed(0)
    states = torch.ones(1001, 999, dtype=dtype, requires_grad=True)
    output = dropout(states, rate, True)
    dropped = (output == 0).flatten().float()
    assert dropped.mean() == pytest.approx(rate, abs=2e-3) and output.dtype == dtype
    assert (dropped[1:] * dropped[:-1]).mean() == pytest.approx(rate**2, abs=2e-3)
    assert output.max().item() == pytest.approx(1 / (1 - rate), rel=0.01)
    assert torch.equal(torch.autograd.grad(output.sum(), states)[0], output)
    assert dropout(states, rate, False) is states


def test_a_dropout_rate_too_small_to_draw_drops_nothing():
    torch.manual_seed(0)
    states = torch.ones(1000)
    assert torch.equal(dropout(states, 1e-6, True), states)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("biased", [True, False])
@pytest.mark.parametrize("half", [False, True])
def test_the_sliced_vocabulary_loss_is_the_cross_entropy_and_holds_one_slice(monkeypatch, smoothing, biased, half):
    monkeypatch.setitem(vocabulary.LOGITS_AT_ONCE, "cpu", 50 * 128)
    torch.manual_seed(0)
    queries, table, bias = (torch.randn(shape, requires_grad=True) for shape in ((50, 4), (1000, 4), (1000,)))
    inputs, bias = [queries, table, bias][: 2 + biased], bias if biased else None
    labels, weights = torch.tensor([0, 127, 128, 999, *torch.randint(1000, (46,))]), torch.rand(50)

    def results(losses):
        return losses, torch.autograd.grad((losses * weights).sum(), inputs)

    expected = results(
        F.cross_entropy(F.linear(queries, table, bias), labels, reduction="none", label_smoothing=smoothing)
    )
    with LargestTensor() as largest:
        with torch.autocast("cpu", enabled=half):
            losses = vocabulary.word_scores(queries, table, bias, labels, smoothing).cross_entropy
        ours = results(losses)
    torch.testing.assert_close(ours, expected, **({"rtol": 0.03, "atol": 0.05} if half else {}))
    assert largest.elements == 50 * 128


@pytest.mark.parametrize("biased", [True, False])
def test_the_vocabulary_loss_that_is_compiled_ignores_its_padding(biased):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((50, 4), (1000, 4), (1000,))][: 2 + biased]
    sides, labels = [*inputs, None][:3], torch.tensor([0, 999, *torch.randint(1000, (48,))])
    with Execution(word_scores=(noted := Mock(side_effect=vocabulary.unsliced_scores))).active():
        ours = with_gradients(vocabulary.word_scores(*sides, labels).cross_entropy, inputs)
    torch.testing.assert_close(
        ours, with_gradients(F.cross_entropy(F.linear(*sides), labels, reduction="none"), inputs)
    )
    noted.assert_called_once()


@pytest.mark.parametrize("kind", KINDS)
def test_attention_in_bf16_on_a_cpu_follows_fp32(kind):
    mask = mask_of(kind, (5, 1, 40, 17))
    sides = sides_for(mask, requires_grad=True)
    output, gradients = with_gradients(attend(*(side.bfloat16() for side in sides), mask), sides)
    exact_output, exact_gradients = with_gradients(attend(*sides, mask), sides)
    for ours, exact in zip([output, *gradients], [exact_output, *exact_gradients], strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kind", KINDS)
def test_flex_attention_matches_sdpa_and_skips_only_blocks_that_hold_no_pair(kind):
    mask = mask_of(kind)
    sides = sides_for(mask)
    with torch.no_grad():
        torch.testing.assert_close(flex(*sides, mask), attend(*sides, mask))
    rows, columns = (mask.queries.sequence[:, None] == mask.keys.sequence).nonzero().T // BLOCK
    visited = block_mask(mask).to_dense()[0, 0].bool()
    needed = torch.zeros_like(visited).index_put((rows, columns), torch.tensor(True))
    assert torch.equal(visited, needed) and not visited.all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_the_flex_kernel_matches_sdpa_with_gradients(kind, dtype):
    mask = to_device(mask_of(kind), torch.device("cuda"))
    sides = sides_for(mask, device="cuda", dtype=dtype, requires_grad=True)
    results = (with_gradients(attend(*sides, mask, kernel=kernel), sides) for kernel in ("flex", "sdpa"))
    torch.testing.assert_close(*results, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("joins", [False, True])
def test_an_encoder_in_buckets_gives_the_same_states_and_gradients(joins, keeps):
    torch.manual_seed(0)
    encoder, shapes = Encoder(TransformerConfig(8, 2, 12, dropout=0), 3), []
    joint, states = Joint.of([3, 5, 1], [2, 2, 4]), torch.randn(17, 8, requires_grad=True)

    def results():
        output = encoder(states, joint.mask, joint.rows if joins else None, joint.firsts if keeps else None)
        return with_gradients(output, [states, *encoder.parameters()])

    expected = results()
    encoder.in_buckets = lambda *call: shapes.append(len(call[1])) or EncoderLayer.on_all_tokens(*call)
    torch.testing.assert_close(results(), expected)
    assert shapes == [256] * (3 - joins - keeps)


@pytest.mark.parametrize("kind", KINDS)
def test_a_mask_twice_is_that_of_the_repeated_sequences(kind):
    mask = mask_of(kind, (5, 1, 4))
    sides = sides_for(mask)
    twice = attend(*(torch.cat([side, -side]) for side in sides), mask.twice())
    torch.testing.assert_close(twice, torch.cat([attend(*sides, mask), attend(*(-side for side in sides), mask)]))
