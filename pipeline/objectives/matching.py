"""Losses for telling which text goes with which video."""

import math

import torch
from torch import Tensor

from pipeline.core import chance


def mil_nce(videos: Tensor, others: Tensor, present: Tensor | None = None) -> Tensor:
    """The original MIL-NCE, for `(pools, records, width)` videos with `(pools, records, candidates, width)` others.

    A video must pick any of its candidates, against all candidates and against its own paired with every video.
    Positives count twice among those, so the floor is ln 2. `present` is bool `(pools, records, candidates)`: an
    absent candidate is no negative, and a video without any is no anchor but stays a negative.
    """
    with torch.autocast(videos.device.type, enabled=False):
        scores = torch.einsum("giw,gjkw->gijk", videos.float(), others.float())
    present = torch.ones_like(scores[:, 0], dtype=torch.bool) if present is None else present
    anchors = present.any(2)

    def guesses() -> chance.Guesses:
        best = scores.masked_fill(~present[:, None], -torch.inf).amax(3).argmax(2)
        shares = present.sum(2) / present.sum((1, 2)).clamp(min=1)[:, None]
        return chance.Guesses(_mil_nce(torch.zeros_like(scores), present), best == _places(best), shares)

    chance.note(guesses)
    return chance.averaged(
        _mil_nce(scores, present), lambda rows: torch.where(anchors, rows, 0).sum(1) / anchors.sum(1).clamp(min=1)
    )


def _mil_nce(scores: Tensor, present: Tensor) -> Tensor:
    # Finite, because a log-sum-exp of nothing but minus infinity has a gradient that is not a number.
    scores = scores.masked_fill(~present[:, None], torch.finfo(scores.dtype).min)
    candidates = torch.cat([scores, scores.transpose(1, 2)], 2).flatten(2).logsumexp(2)
    return candidates - scores.diagonal(dim1=1, dim2=2).logsumexp(1)


def bag_mil_nce(texts: Tensor, videos: Tensor) -> Tensor:
    """UniVL's MIL-NCE for `(groups, bags, pairs, width)` embeddings.

    A bag's middle clip must pick any of the bag's captions, against all other captions and against the bag's
    middle caption paired with each clip outside the bag.
    """
    _, bags, pairs, _ = texts.shape
    middle = pairs // 2
    with torch.autocast(texts.device.type, enabled=False):
        texts, videos = texts.float(), videos.float()
        clip_to_captions = torch.einsum("gaw,gbpw->gabp", videos[:, :, middle], texts)
        caption_to_clips = torch.einsum("gaw,gbpw->gabp", texts[:, :, middle], videos)
    own_bag = torch.eye(bags, dtype=torch.bool, device=texts.device)[:, :, None]
    candidates = torch.cat([clip_to_captions, caption_to_clips.masked_fill(own_bag, -torch.inf)], 2).flatten(2)
    positives = clip_to_captions.diagonal(dim1=1, dim2=2)
    chance.note(lambda: _on_the_diagonal(clip_to_captions.amax(3), math.log(2 * bags - 1)))
    return _pool_means(candidates.logsumexp(2) - positives.logsumexp(1))


def diagonal_cross_entropy(scores: Tensor) -> Tensor:
    """Each row of `(groups, n, n)` scores must pick the column of its own number."""
    chance.note(lambda: _on_the_diagonal(scores))
    return _pool_means(-scores.float().log_softmax(2).diagonal(dim1=1, dim2=2))


def last_candidate_loss(scores: Tensor) -> Tensor:
    """Each row of `(groups, rows, candidates)` scores must pick its last candidate."""
    last = scores.shape[2] - 1
    chance.note(lambda: chance.Guesses.among(scores, torch.full_like(scores[..., 0], last), are_classes=False))
    return _pool_means(-scores.float().log_softmax(2)[..., last])


def ranking_loss(scores: Tensor, temperature: float, margin: float | None = None) -> Tensor:
    """`(pools,)` from `(pools, n, n)` scores whose diagonal is matched: both ways, by a softmax or by a hinge."""
    matched = scores.diagonal(dim1=1, dim2=2)
    chance.note(lambda: _on_the_diagonal(scores, None if margin is None else 2 * margin))
    if margin is None:
        logits = scores / temperature
        return _pool_means((logits.logsumexp(1) + logits.logsumexp(2)) / 2 - matched / temperature)
    hinges = (margin + scores - matched[:, :, None]).relu() + (margin + scores - matched[:, None, :]).relu()
    return _pool_means(hinges.mean(2))


def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """`(pools,)` from `(pools, n, n)` logits: KL(teacher's ranking ‖ student's), averaged over both directions."""

    def divergence(logits: Tensor) -> Tensor:
        both = ((teacher.log_softmax(axis), logits.log_softmax(axis), axis) for axis in (1, 2))
        return torch.stack([(taught.exp() * (taught - own)).sum(axis) for taught, own, axis in both]).mean(0)

    def guesses() -> chance.Guesses:
        agreement = chance.Guesses.among(student, teacher.argmax(2), are_classes=False)
        return agreement._replace(chance_loss=divergence(torch.zeros_like(student)))

    chance.note(guesses)
    return _pool_means(divergence(student))


def _pool_means(losses: Tensor) -> Tensor:
    return chance.averaged(losses, lambda rows: rows.mean(1))


def _places(rows: Tensor) -> Tensor:
    return torch.arange(rows.shape[1], device=rows.device)


def _on_the_diagonal(scores: Tensor, chance_loss: float | None = None) -> chance.Guesses:
    found = chance.Guesses.among(scores, _places(scores), are_classes=False)
    return found if chance_loss is None else found._replace(chance_loss=torch.full_like(found.chance_loss, chance_loss))
