"""What a cross-entropy over a vocabulary needs, a slice of the words at a time.

The logits of a large batch would be its largest tensor: 10,000 predictions over BERT's words are 1.2 GB.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.core import chance
from pipeline.layers.runtime.execution import by_rows, count_flops, current

LOGITS_AT_ONCE = {"cpu": 2**22, "cuda": 2**26}
"""A CPU is fastest while they fit its cache, and a GPU when there are few kernels to launch."""
_FUSED_LOGITS_AT_ONCE = 2**30
_TILE = 128


class WordScores(NamedTuple):
    """fp32 `(predictions,)`."""

    log_partition: Tensor
    own: Tensor
    """The logit of each prediction's label."""

    @property
    def cross_entropy(self) -> Tensor:
        return self.log_partition - self.own


def word_scores(
    queries: Tensor, table: Tensor, bias: Tensor | None, labels: Tensor, label_smoothing: float = 0.0
) -> WordScores:
    """From the logits `queries @ table.T + bias`."""
    if label_smoothing:
        log_partition, own = word_scores(queries, table, bias, labels)
        mean_logit = (queries.float() * table.float().mean(0)).sum(1) + (0 if bias is None else bias.float().mean())
        return WordScores(log_partition, own.lerp(mean_logit, label_smoothing))
    scores = by_rows(lambda some, own: _scores(some, table, bias, own), queries, labels)
    count_flops(lambda: 2 * len(queries) * table.numel(), scores)
    chance.note(lambda: _likeliest_words(queries, table, bias, labels))
    return WordScores(*scores.unbind(1))


def _likeliest_words(queries: Tensor, table: Tensor, bias: Tensor | None, labels: Tensor) -> chance.Guesses:
    rows = max(1, LOGITS_AT_ONCE.get(queries.device.type, LOGITS_AT_ONCE["cuda"]) // len(table))
    found = [F.linear(some, table, bias).max(1) for some in queries.split(rows)]
    logits, words = torch.cat([best.values for best in found]).float(), torch.cat([best.indices for best in found])
    count = torch.full_like(logits, len(table))
    return chance.Guesses(count.log(), words == labels, 1 / count, (words, labels), logits)


def unsliced_scores(queries: Tensor, table: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    """`(predictions, 2)`, for compiling: only the half-precision logits are then ever written, and only once."""
    spare = -len(table) % _TILE  # Tensor cores need aligned sizes, which BERT's 30,522 words are not.
    logits = F.linear(
        queries, F.pad(table, (0, 0, 0, spare)), None if bias is None else F.pad(bias, (0, spare))
    ).float()
    words = torch.arange(logits.shape[1], device=logits.device)
    # A sum and not a gather, whose gradient would be a second tensor of the logits' size.
    own = logits.where(words == labels[:, None], 0).sum(1)
    return torch.stack([logits.masked_fill(words >= len(table), -torch.inf).logsumexp(1), own], 1)


def _scores(queries: Tensor, table: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    # Sizes below 2 would each be compiled apart.
    if (compiled := current().word_scores) and 2 <= len(queries) <= _FUSED_LOGITS_AT_ONCE // len(table):
        return compiled(queries, table, bias, labels)
    return torch.stack(_sliced_scores(queries, table, bias, labels), 1)


def _sliced_scores(queries: Tensor, table: Tensor, bias: Tensor | None, labels: Tensor) -> WordScores:
    most, device = LOGITS_AT_ONCE.get(queries.device.type, LOGITS_AT_ONCE["cuda"]), queries.device.type
    if len(queries) * len(table) <= most:
        logits = F.linear(queries, table, bias).float()
        return WordScores(logits.logsumexp(1), logits.gather(1, labels[:, None])[:, 0])
    compute = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else table.dtype
    bias = table.new_zeros(len(table)) if bias is None else bias
    words = max(1, most // len(queries) // _TILE) * _TILE
    return WordScores(*_Sliced.apply(queries.to(compute), table.to(compute), bias.to(compute), labels, words))


class _Sliced(torch.autograd.Function):
    """The backward pass computes each slice's logits again."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, table: Tensor, bias: Tensor, labels: Tensor, words: int) -> Any:
        partitions, own = [], queries.new_zeros(len(queries), dtype=torch.float32)
        for first in range(0, len(table), words):
            logits = F.linear(queries, table[first : first + words], bias[first : first + words]).float()
            columns, inside = _within(labels, first, logits.shape[1])
            own += logits.gather(1, columns)[:, 0].where(inside, 0)
            largest = logits.amax(1)
            partitions.append(logits.sub_(largest[:, None]).exp_().sum(1).log_() + largest)
        log_partition = torch.stack(partitions).logsumexp(0)
        ctx.save_for_backward(queries, table, bias, labels, log_partition)
        ctx.words = words
        return log_partition, own

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        queries, table, bias, labels, log_partition = ctx.saved_tensors
        of_partition, of_own = upstream
        of_queries = torch.zeros_like(queries, dtype=torch.float32)
        of_table, of_bias = torch.empty_like(table), torch.empty_like(bias)
        for first in range(0, len(table), ctx.words):
            some = slice(first, first + ctx.words)
            logits = F.linear(queries, table[some], bias[some]).float()
            columns, inside = _within(labels, first, logits.shape[1])
            of_logits = logits.sub_(log_partition[:, None]).exp_().mul_(of_partition[:, None])
            of_logits = of_logits.scatter_add_(1, columns, of_own.where(inside, 0)[:, None]).to(queries.dtype)
            of_queries += of_logits @ table[some]
            of_table[some], of_bias[some] = of_logits.T @ queries, of_logits.sum(0)
        return of_queries.to(queries.dtype), of_table, of_bias, None, None


def _within(labels: Tensor, first: int, words: int) -> tuple[Tensor, Tensor]:
    """Each label's column in a slice, and whether it really lies there."""
    columns = (labels - first).clamp(0, words - 1)
    return columns[:, None], columns == labels - first
