"""How well a text fits a clip: by embeddings or as a pair, with the model's own parts or a retrieval head's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.core.errors import UserError
from datamodules.workers.loading import to_device
from pipeline.models.common.added.matching import COSINE_TEMPERATURE as COSINE_TEMPERATURE
from pipeline.models.common.added.matching import HARD_ALIGN, STATE_NCE, own_clip_states, with_features
from pipeline.models.common.base import Network
from pipeline.models.common.downstream import Downstream, Inputs, Members, Seen, Texts, spelled
from pipeline.models.common.pairs import DualEncoder, PairRanker
from pipeline.models.common.registry import find_architecture
from pipeline.models.common.scoring import score_listed, score_matrix
from pipeline.objectives.matching import ranking_loss as ranking_loss
from pipeline.tasks.common.examples import in_batches
from pipeline.tasks.common.heads import Classifier, Projection

if TYPE_CHECKING:
    from pipeline.models.common.saved_model import ModelSpec

EMBEDDINGS, PAIRS, RERANK = "embeddings", "pairs", "rerank"
DISTIL = "distil"
_PAIR_WEIGHT = 0.125
_TEXTS_AT_ONCE = 512


@dataclass(frozen=True)
class Matcher:
    spec: ModelSpec
    downstream: Downstream
    task: str = "retrieval"
    """A head that was fine-tuned for this task serves, as does one for retrieval."""

    @property
    def trained(self) -> list[str]:
        """The ways of matching that fine-tuning trained."""
        tuning = self.spec.task
        objectives = tuning.objectives if tuning and tuning.config.name in ("retrieval", self.task) else []
        return list(dict.fromkeys(EMBEDDINGS if name == DISTIL else name for name in objectives))

    @property
    def own_embeddings(self) -> bool:
        return issubclass(self._network_class, DualEncoder)

    @property
    def own_pairs(self) -> bool:
        return bool(self.downstream.match_parts)

    @property
    def temperature(self) -> float:
        if self.spec.tower:
            return self.spec.model.tower_temperature
        return self.downstream.embedding_temperature if self.own_embeddings else COSINE_TEMPERATURE

    def rerank_weights(self, pair_weight: float | None) -> tuple[float, float]:
        """Of the embeddings' product and of the pair's score. `hard_align` teaches a score to refine a ranking."""
        if pair_weight is None and HARD_ALIGN not in self.spec.added:
            return 0.0, 1.0
        weight = _PAIR_WEIGHT if pair_weight is None else pair_weight
        return 1 / self.temperature, weight / self.downstream.match_temperature

    def method(self, asked: str) -> str:
        """`auto` takes what fine-tuning trained, and embeddings where there is a choice."""
        embeds = self.own_embeddings or self.spec.tower or STATE_NCE in self.spec.added
        can = {EMBEDDINGS: embeds, PAIRS: self.own_pairs or issubclass(self._network_class, PairRanker)}
        ways = [*self.trained, *(way for way, able in can.items() if able)]
        if asked == "auto" and ways:
            return ways[0]
        for way in (EMBEDDINGS, PAIRS) if asked == RERANK else [asked]:
            if way not in ways:
                what = "does not score pairs" if way == PAIRS else "does not embed texts and videos apart"
                raise UserError(
                    f"this {self.spec.architecture} {what}; teach it with `vidlang train finetune/retrieval"
                    f"{'_pairs' if way == PAIRS else ''} --init MODEL --shards SHARDS --out RUN`"
                )
        return asked

    def direct_method(self, asked: str) -> str:
        """For where there is no list to re-rank."""
        if asked not in ("auto", EMBEDDINGS, PAIRS):
            raise UserError(f"the method {asked!r} does not apply here; use auto, {EMBEDDINGS} or {PAIRS}")
        return self.method(asked)

    def new_head(self, network: Network) -> dict[str, nn.Module]:
        downstream, head = self.downstream, dict[str, nn.Module]()
        if EMBEDDINGS in self.trained and not (self.own_embeddings or self.spec.tower):
            head["text"] = Projection(downstream.width(network, "text"), self.spec.model.width)
            head["video"] = Projection(downstream.width(network, "frames"), self.spec.model.width)
        if PAIRS in self.trained and not self.own_pairs:
            head["pair"] = Classifier(
                network, downstream.width(network, "pairs"), 1, downstream.pair_pooling, deep=True
            )
        return head

    def embed_texts(self, network: Any, texts: Texts, spelled: Sequence[str] = ()) -> Tensor:
        """A text tower needs the texts `spelled`, as they were written."""
        if towers := network.towers:
            own = self.downstream.text_states(network, texts) if towers.reads_own_states else None
            return towers.embed_texts(spelled, own, texts.ids.device)
        if self.own_embeddings:
            return self._scaled(network.embed_text(*texts))
        return self._projected(network, "text", self.downstream.text_states(network, texts))

    def embed_clips(self, network: Any, inputs: Inputs) -> Tensor:
        if towers := network.towers:
            inputs = with_features(network, inputs)
            own = own_clip_states(network, self.downstream, inputs) if towers.reads_own_states else None
            return towers.embed_clips(inputs.video.float(), inputs.frames.queries, own)
        if self.own_embeddings:
            return self._scaled(network.embed_video(inputs.video, inputs.frames))
        return self._projected(network, "video", own_clip_states(network, self.downstream, inputs))

    def score(self, network: Any, inputs: Inputs) -> Tensor:
        if self.own_pairs:
            return self.downstream.match(network, inputs).float()
        return network.head["pair"](self.downstream.pair_views(network, inputs)).squeeze(1)

    def text_embeddings(self, network: Network, texts: Sequence[np.ndarray]) -> Tensor:
        def embed(some: Sequence[np.ndarray]) -> Tensor:
            return self.embed_texts(network, to_device(Texts.of(some), network.device), [*map(spelled, some)]).cpu()

        return torch.cat([embed(some) for some in in_batches(texts, _TEXTS_AT_ONCE)])

    def clip_embeddings(self, network: Network, seen: Sequence[Seen]) -> Tensor:
        return self.embed_clips(network, to_device(self.downstream.clips(seen), network.device)).cpu()

    def matrix(self, network: Network, method: str, texts: Sequence[np.ndarray], seen: Sequence[Seen]) -> Tensor:
        """`(texts, clips)` on the CPU."""
        if method == EMBEDDINGS:
            sides = self.text_embeddings(network, texts).double(), self.clip_embeddings(network, seen).double()
            return (sides[0] @ sides[1].T).float()
        if isinstance(network, PairRanker) and not self._has_new_scorer and not any(one.speech for one in seen):
            return network.score_pairs(texts, [one.clip for one in seen]).float().cpu()
        if not (self.own_pairs or self._has_new_scorer):
            raise UserError(f"this {self.spec.architecture} scores pairs without subtitles; use --task.subtitles false")
        return score_matrix(network, self.downstream, texts, seen, None if self.own_pairs else self.score).cpu()

    def zero_shot(
        self, network: Network, asked: str, texts: Sequence[np.ndarray], seen: Sequence[Seen], at_once: int
    ) -> Tensor:
        """`(clips, texts)`, for a task that has no head and words its candidates instead."""
        method = self.direct_method(asked)
        return torch.cat([self.matrix(network, method, texts, some).T for some in in_batches(seen, at_once)])

    def listed(self, network: Network, texts: Sequence[np.ndarray], seen: Sequence[Seen], members: Members) -> Tensor:
        """`(pairs,)` on the CPU, for the pairs listed."""
        if self.own_pairs or self._has_new_scorer:
            score = None if self.own_pairs else self.score
            return score_listed(network, self.downstream, texts, seen, members, score).cpu()
        scores = torch.empty(len(members[0]))  # The network has only `score_pairs`.
        for clip in np.unique(members[1]):
            (own,) = (members[1] == clip).nonzero()
            scores[own] = self.matrix(network, PAIRS, [texts[n] for n in members[0][own]], [seen[clip]])[:, 0]
        return scores

    @property
    def _has_new_scorer(self) -> bool:
        return PAIRS in self.trained and not self.own_pairs

    @property
    def _network_class(self) -> type[Network]:
        return find_architecture(self.spec.architecture).network_class

    def _projected(self, network: Any, side: str, states: Tensor) -> Tensor:
        return network.head[side](states) if EMBEDDINGS in self.trained else F.normalize(states.float(), dim=-1)

    def _scaled(self, embeddings: Tensor) -> Tensor:
        """A hinge trains cosines."""
        by_hinge = self.spec.task and EMBEDDINGS in self.trained and self.spec.task.config.margin is not None
        return F.normalize(embeddings.float(), dim=-1) if by_hinge else embeddings.float()
