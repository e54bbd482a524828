"""BERT's output heads, and the pooling that comes before or after a head."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.layers.kernels.packing import Packing
from pipeline.layers.transformer import LayerNorm, TransformerConfig
from pipeline.layers.vocabulary import word_scores

_FUSIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "mean": torch.mean,
    "max": torch.amax,
    "logsumexp": torch.logsumexp,
}


def fuse_clips(logits: Tensor, fusion: str) -> Tensor:
    """`(videos, clips, classes)` to `(videos, classes)`, by `mean`, `max` or `logsumexp`."""
    return _FUSIONS[fusion](logits, 1)


def fuse_logits(logits: Tensor, clips: Packing, fusion: str) -> Tensor:
    """The same from flat logits, for videos with different numbers of clips."""
    return clips.mean(logits) if fusion == "mean" else fuse_clips(_padded_scores(logits, clips), fusion)


def attention_pool(states: Tensor, scores: Tensor, packing: Packing) -> Tensor:
    """fp32 `(sequences, width)`: each sequence's states, weighted by the softmax of their `(tokens, 1)` scores."""
    return (_padded_scores(scores, packing).softmax(1) * packing.pad(states)).sum(1)


def _padded_scores(scores: Tensor, packing: Packing) -> Tensor:
    return packing.pad(scores.float()).masked_fill(~packing.real[:, :, None], -torch.inf)


class TiedHead(nn.Module):
    """BERT's head transform, then a projection back through the input weights that it shares.

    `weight` is a word table `(vocabulary, width)` or, if `transposed`, an input projection `(width, features)`.
    """

    def __init__(self, config: TransformerConfig, weight: Tensor, transposed: bool = False) -> None:
        super().__init__()
        self.dense = nn.Linear(config.width, config.width)
        self.norm = LayerNorm(config.width, config.norm_eps)
        self.weight = weight
        self.transposed = transposed
        outputs = weight.shape[1 if transposed else 0]
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.flops_per_row = 2 * config.width * (config.width + outputs)

    def forward(self, states: Tensor, labels: Tensor | None = None, label_smoothing: float = 0.0) -> Tensor:
        """The outputs or, given `labels`, each row's cross-entropy, for which they are never all held."""
        queries, weight = self.norm(F.gelu(self.dense(states))), self.weight.T if self.transposed else self.weight
        if labels is None:
            return F.linear(queries, weight, self.bias)
        return word_scores(queries, weight, self.bias, labels, label_smoothing).cross_entropy


class TransformHead(nn.Module):
    """BERT's head transform, then a projection of its own."""

    def __init__(self, config: TransformerConfig, outputs: int, inner_width: int | None = None) -> None:
        super().__init__()
        inner_width = inner_width or config.width
        self.dense = nn.Linear(config.width, inner_width)
        self.norm = LayerNorm(inner_width, config.norm_eps)
        self.output = nn.Linear(inner_width, outputs)
        self.flops_per_row = 2 * inner_width * (config.width + outputs)

    def forward(self, states: Tensor) -> Tensor:
        return self.output(self.norm(F.gelu(self.dense(states))))


class PairScorer(nn.Module):
    """BERT's pooler and a linear score, on the first state of each sequence."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.pooler = nn.Linear(width, width)
        self.score = nn.Linear(width, 1)

    def forward(self, first_states: Tensor) -> Tensor:
        return self.score(torch.tanh(self.pooler(first_states))).squeeze(-1).float()
