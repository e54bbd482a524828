"""The added objectives that match texts with clips. They use a network as tasks do, through its Downstream."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.models.common.downstream import Downstream, Inputs, Members, Seen, Texts
from pipeline.objectives.matching import last_candidate_loss

STATE_NCE, TOWER_NCE, HARD_ALIGN = MATCHING = ("state_nce", "tower_nce", "hard_align")
COSINE_TEMPERATURE = 0.07


@dataclass(frozen=True)
class MatchingView:
    texts: Texts
    spelled: tuple[str, ...]
    """The same texts, for a tower's own tokeniser."""
    clips: Inputs | None
    candidates: Inputs | None
    """For `hard_align`: each text with its negatives, and last with its own clip."""
    groups: int

    @classmethod
    def of(
        cls,
        downstream: Downstream,
        objectives: Collection[str],
        spelled: Sequence[str],
        seen: Sequence[Seen],
        groups: int,
        negatives: int,
    ) -> MatchingView:
        sentences = [downstream.sentence(text) for text in spelled]
        clips = downstream.clips(seen) if {STATE_NCE, TOWER_NCE} & set(objectives) else None
        members = hardest_clips(seen, groups, negatives) if HARD_ALIGN in objectives else None
        candidates = members and downstream.matches(sentences, seen, members)
        return cls(Texts.of(sentences), tuple(spelled), clips, candidates, groups)


def hardest_clips(seen: Sequence[Seen], groups: int, negatives: int) -> Members:
    """For each text, the clips of its group that look most like its own, by their mean row. Its own comes last."""
    looks = np.stack([one.video.mean(0, dtype=np.float32).ravel() for one in seen]).reshape(
        groups, len(seen) // groups, -1
    )
    looks -= looks.mean(1, keepdims=True)
    looks /= np.linalg.norm(looks, axis=2, keepdims=True) + 1e-12
    likeness, size = np.einsum("giw,gjw->gij", looks, looks), looks.shape[1]
    likeness[:, range(size), range(size)] = np.inf
    nearest = likeness.argsort(2, kind="stable")[:, :, -(negatives + 1) :]
    clip_of = nearest + size * np.arange(groups)[:, None, None]
    return np.repeat(np.arange(len(seen)), nearest.shape[2]), clip_of.ravel()


def with_features(network: Any, inputs: Inputs) -> Inputs:
    """So that a backbone runs once for all that read the clips."""
    return inputs if network.backbone is None else replace(inputs, video=network.features(inputs.video))


def own_clip_states(network: Any, downstream: Downstream, inputs: Inputs) -> Tensor:
    return inputs.frames.queries.mean(downstream.frame_states(network, inputs))


def embeddings_of(network: Any, view: MatchingView, objectives: Collection[str]) -> dict[str, tuple[Tensor, ...]]:
    """Unit vectors of the texts and of the clips, for each contrastive objective."""
    if view.clips is None:
        return {}
    clips, towers, found = with_features(network, view.clips), network.towers, {}
    texts = videos = None
    if STATE_NCE in objectives or towers.reads_own_states:
        texts, videos = (
            network.downstream.text_states(network, view.texts),
            own_clip_states(network, network.downstream, clips),
        )
        if STATE_NCE in objectives:
            found[STATE_NCE] = F.normalize(texts.float(), dim=-1), F.normalize(videos.float(), dim=-1)
    if TOWER_NCE in objectives:
        found[TOWER_NCE] = (
            towers.embed_texts(view.spelled, texts, clips.video.device),
            towers.embed_clips(clips.video.float(), clips.frames.queries, videos),
        )
    return dict(found)


def hard_align_loss(network: Any, view: MatchingView) -> Tensor:
    scores = network.downstream.match(network, view.candidates).float() / network.downstream.match_temperature
    return last_candidate_loss(scores.view(view.groups, len(view.spelled) // view.groups, -1))


def parts_matched_by(network: Any, objectives: Collection[str]) -> list[torch.nn.Module]:
    downstream, towers = network.downstream, network.towers if TOWER_NCE in objectives else None
    uses = ["text", "frames"] if STATE_NCE in objectives or (towers and towers.reads_own_states) else []
    uses += ["match"] * (HARD_ALIGN in objectives)
    return [*(part for use in uses for part in downstream.parts(network, use)), *filter(None, [towers])]
