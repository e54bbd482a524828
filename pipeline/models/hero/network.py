"""HERO (Li et al., 2020): a cross-modal encoder fuses each subtitle with its frames, and a temporal encoder then
reads the fused frames of the whole clip.

Departures from the authors' code are listed in docs/models/hero.md.
"""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.core import chance
from pipeline.layers.heads import TiedHead, TransformHead
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from pipeline.layers.pretrained import TextWeights
from pipeline.models.common.base import Losses, Work
from pipeline.models.common.pairs import Pairs, PairStates
from pipeline.models.common.scoring import RanksByMatch
from pipeline.models.hero.batch import (
    FRAME_OBJECTIVES,
    FrameView,
    HEROBatch,
    Subtitles,
)
from pipeline.models.hero.config import HEROConfig
from pipeline.models.hero.encoders import (
    CrossModalEncoder,
    FrameEmbedding,
    FrameMasks,
    Projection,
    QueryEncoder,
    SpanHead,
    TemporalEncoder,
)
from pipeline.objectives.completion import classification_loss, frame_regression, masked_frame_nce, word_loss
from pipeline.objectives.hinge import HardNegatives, best_frame_cosine, ranking_hinges


class HERO(RanksByMatch):
    architecture = "hero"
    config: HEROConfig

    def __init__(self, config: HEROConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, vocabulary_size, feature_width)
        self.cross_modal_encoder = CrossModalEncoder(config, vocabulary_size)
        self.frame_embedding = FrameEmbedding(config, feature_width)
        self.frame_residual = Projection(config, feature_width)
        self.frame_masks = FrameMasks(feature_width)
        self.temporal_encoder = TemporalEncoder(config)
        self.query_encoder = QueryEncoder(config)
        self.word_head = TiedHead(config.outer, self.cross_modal_encoder.words.weight)
        self.frame_head = TransformHead(config.outer, feature_width)
        self.order_head = TransformHead(config.outer, config.order_classes, inner_width=2 * config.width)
        self.span_head = SpanHead(config)
        self.draw_weights(self)

    def read_subtitles(self, subtitles: Subtitles, features: Tensor) -> Tensor:
        """The cross-modal states that `subtitles` keeps. All subtitles of all clips go through at once."""
        encoder = self.cross_modal_encoder
        frames = self._embed_frames(features.index_select(0, subtitles.frame_rows), subtitles.frame_positions)
        words = encoder.embed(subtitles.ids, subtitles.word_positions)
        return encoder.fuse([frames, words], subtitles.joint, subtitles.kept)

    def fuse(self, subtitles: Subtitles, features: Tensor, hidden: Tensor | None = None) -> Tensor:
        """`(frames, width)`: the temporal encoder's input. A frame that no subtitle owns has only its residual."""
        read, residual = (features, features) if hidden is None else self.frame_masks(features, hidden)
        return self.frame_residual(residual).index_add(0, subtitles.frame_rows, self.read_subtitles(subtitles, read))

    def embed_queries(self, ids: Tensor, mask: AttentionMask) -> Tensor:
        return self.query_encoder(self.cross_modal_encoder(ids, mask), mask)

    def losses(self, batch: HEROBatch, objectives: Collection[str]) -> Losses:
        losses, features, timeline = Losses({}, {}), self.features(batch.video), batch.timeline
        if words := batch.words:
            states = self.read_subtitles(words.subtitles, features)
            losses.by_group["mlm"] = word_loss(self.word_head, states, words.targets)
        if frames := batch.frames:
            states = self.temporal_encoder(self.fuse(frames.subtitles, features, frames.hidden), timeline)
            # Detached, or a backbone that trains would learn to give features that are easy to predict.
            losses.by_group.update(self._frame_losses(states, features.detach(), frames, objectives))
        if order := batch.order:
            shuffled = self.fuse(order.subtitles, features).index_select(0, order.rows)
            states = order.targets.select(self.temporal_encoder(shuffled, timeline))
            losses.by_group["fom"] = classification_loss(self.order_head(states), order.targets)
        if matching := batch.matching:
            states = self.temporal_encoder(self.fuse(matching.subtitles, features), timeline)
            queries = _take(self.embed_queries(matching.query_ids, matching.query_mask), matching.query_rows)
            if "span" in objectives:
                edges = self.span_head(queries, states, timeline.queries).unbind(1)
                start, end = (
                    classification_loss(targets.select(logits), targets)
                    for logits, targets in zip(edges, (matching.starts, matching.ends), strict=True)
                )
                losses.by_group["span"] = chance.added_up(start, end)
            if "hinge" in objectives:
                losses.embeddings["hinge"] = queries, _take(states, matching.frame_rows), matching.has_queries.float()
        return losses

    @property
    def loss_phase(self) -> int:
        """1 once hard negatives count for more."""
        first = self.config.hard_negatives_from_step
        return int(first is not None and self.step >= first)

    def contrast(self, objective: str, *embeddings: Tensor) -> Tensor:
        if objective != "hinge":
            return super().contrast(objective, *embeddings)
        config, (queries, frames, has_queries) = self.config, embeddings
        hard = None
        if self.loss_phase:
            hard = HardNegatives(config.hard_negatives, config.hard_negative_weight, config.easy_negative_weight)
        scores = best_frame_cosine(queries.flatten(1, 2), frames).unflatten(1, queries.shape[1:3])
        other_videos, other_queries = ranking_hinges(scores, has_queries > 0, config.margin, hard)
        return chance.added_up(other_videos, other_queries)

    def encode_pairs(self, pairs: Pairs, features: Tensor) -> PairStates:
        """Each pair is a clip with one subtitle. Its summary is the mean of its timeline."""
        encoder, (read, residual) = self.cross_modal_encoder, self.frame_masks(features, pairs.hidden)
        words = encoder.embed(pairs.ids, pairs.text.queries.position)
        frames = self._embed_frames(read, pairs.frames.queries.position)
        words, frames = pairs.joint.split(encoder.fuse([words, frames], pairs.joint))
        rows, timeline = _timelines(pairs)
        frames = self.temporal_encoder(frames + self.frame_residual(residual).index_select(0, rows), timeline)
        return PairStates(words, frames, timeline.queries.mean(frames))

    def encoder_parts(self) -> list[nn.Module]:
        parts = [self.frame_residual, self.frame_masks, self.temporal_encoder]
        return [self.cross_modal_encoder, self.frame_embedding, *parts]

    def word_table(self) -> Tensor:
        return self.cross_modal_encoder.words.weight

    def parts_trained_by(self, objectives: Collection[str]) -> list[nn.Module]:
        timeline: list[nn.Module] = [self.frame_residual, self.temporal_encoder]
        parts: dict[str, list[nn.Module]] = {
            "mlm": [self.word_head],
            **{name: [*timeline, self.frame_masks, self.frame_head] for name in FRAME_OBJECTIVES},
            "fom": [*timeline, self.order_head],
            "span": [*timeline, self.query_encoder, self.span_head],
            "hinge": [*timeline, self.query_encoder],
        }
        used = dict.fromkeys(part for objective in objectives for part in parts[objective])
        return [self.cross_modal_encoder, self.frame_embedding, *used]

    def load_text_weights(self, weights: TextWeights) -> None:
        """Evenly spaced layers: of RoBERTa's twelve, the paper's six are 1, 3, ..., 11."""
        if stride := weights.layers // self.config.text_layers:
            weights = weights.with_layers([stride * (number + 1) - 1 for number in range(self.config.text_layers)])
        weights.initialise(self.cross_modal_encoder, self.word_head)

    def work(self, batch: HEROBatch, objectives: Collection[str]) -> Work:
        """The hinge's scores are counted as if its pool were this batch."""
        width, frames, encoder = self.config.width, len(batch.video), self.cross_modal_encoder.encoder
        on_timeline = [view.subtitles for view in (batch.frames, batch.order, batch.matching) if view]
        subtitles = [*on_timeline, *([batch.words.subtitles] if batch.words else [])]
        tokens = frames + sum(len(one.ids) for one in subtitles)
        flops = len(on_timeline) * (
            self._projection_flops(frames) + self.temporal_encoder.encoder.flops(batch.timeline)
        )
        for one in subtitles:
            flops += self._projection_flops(len(one.frame_rows)) + encoder.flops(one.joint.mask, keep=one.kept)
        if batch.words:
            flops += len(batch.words.targets) * self.word_head.flops_per_row
        if batch.frames:
            hidden, contrasted = len(batch.frames.targets), "mfm_nce" in objectives
            flops += (frames if contrasted else hidden) * self.frame_head.flops_per_row
            flops += 2 * hidden * frames * self.feature_width if contrasted else 0
        if batch.order:
            flops += len(batch.order.targets) * self.order_head.flops_per_row
        if matching := batch.matching:
            queries, tokens = matching.query_rows.numel(), tokens + len(matching.query_ids)
            flops += encoder.flops(matching.query_mask) + self.query_encoder.flops(matching.query_mask)
            flops += 2 * queries * width * (width + batch.timeline.queries.longest) if "span" in objectives else 0
            flops += 2 * queries * width * frames if "hinge" in objectives else 0
        return Work(tokens, 3 * flops + self.backbone_flops(batch.video))

    def pair_flops(self, pairs: Pairs) -> int:
        frames = pairs.frames.queries
        temporal = self.temporal_encoder.encoder.flops(pairs.frames) * len(pairs.clip_of) // frames.sequences
        fused = self.cross_modal_encoder.encoder.flops(pairs.joint.mask, len(pairs.ids) + frames.tokens)
        return 2 * self._projection_flops(frames.tokens) + fused + temporal

    def _frame_losses(
        self, states: Tensor, features: Tensor, view: FrameView, objectives: Collection[str]
    ) -> dict[str, Tensor]:
        losses, targets = {}, view.targets
        if "mfm_nce" in objectives:
            everywhere = self.frame_head(states).float()
            predictions = targets.select(everywhere)
            # A frame that was not hidden is a negative through its prediction, not through its feature.
            candidates = torch.where(view.hidden, features, everywhere)
            losses["mfm_nce"] = masked_frame_nce(predictions, candidates, view.frame_group, targets)
        else:
            predictions = self.frame_head(targets.select(states))
        if "mfm_regression" in objectives:
            losses["mfm_regression"] = frame_regression(predictions, features, targets)
        return losses

    def _embed_frames(self, features: Tensor, positions: Tensor) -> Tensor:
        return self.frame_embedding(features, positions, self.cross_modal_encoder.type_vector(features.device))

    def _projection_flops(self, frames: int) -> int:
        return 2 * frames * self.feature_width * self.config.width


def _take(states: Tensor, rows: Tensor) -> Tensor:
    return states.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _timelines(pairs: Pairs) -> tuple[Tensor, AttentionMask]:
    """A timeline for each pair, and the row of the clips' frames in each of its slots, without leaving the device."""
    joint, clips = pairs.joint, pairs.frames.queries
    rows = joint.rows.index_select(0, joint.part_rows[1]) - len(pairs.ids)
    pair, position = joint.mask.queries.sequence.index_select(0, joint.part_rows[1]), clips.position[rows]
    real = clips.real.index_select(0, pairs.clip_of)
    offsets = F.pad(real.sum(1).cumsum(0), (1, 0)).int()
    slots = Packing(offsets, pair, position, pair * clips.longest + position, real)
    products = pairs.frames.pairs * len(real) // clips.sequences
    return rows, AttentionMask(slots, slots, real[:, None, None, :], "full", products)
