"""CBT (Sun, Baradel, Murphy and Schmid, 2019): BERT, a transformer over continuous features, and one across both.

Where VideoBERT quantises frames and takes a softmax, CBT keeps the features and contrasts them.
"""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor, nn

from pipeline.layers.embeddings import PositionEmbeddings, TextEncoder
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.pretrained import TextWeights
from pipeline.layers.transformer import Encoder, Subset
from pipeline.models.cbt.batch import CBTBatch
from pipeline.models.cbt.config import CBTConfig
from pipeline.models.common.base import Losses, Work
from pipeline.models.common.pairs import Pairs, PairStates
from pipeline.models.common.scoring import RanksByMatch
from pipeline.objectives.completion import classification_loss, masked_frame_nce


class VisualTransformer(nn.Module):
    def __init__(self, config: CBTConfig, feature_width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(feature_width, config.width)
        self.placement = PositionEmbeddings(config, config.video_positions)
        self.encoder = Encoder(replace(config, heads=config.video_heads), config.video_layers)

    def forward(self, features: Tensor, mask: AttentionMask) -> Tensor:
        return self.encoder(self.placement(self.projection(features), mask.queries.position), mask)


class CBT(RanksByMatch):
    architecture = "cbt"
    config: CBTConfig

    def __init__(self, config: CBTConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, vocabulary_size, feature_width)
        self.text_encoder = TextEncoder(config, vocabulary_size, config.text_positions, config.text_layers)
        self.video_encoder = VisualTransformer(config, feature_width)
        self.cross_encoder = Encoder(replace(config, heads=config.video_heads), config.cross_layers)
        self.frame_head = nn.Linear(config.width, feature_width)
        self.pair_scorer = nn.Sequential(nn.Linear(config.width, config.width), nn.GELU(), nn.Linear(config.width, 1))
        self.rotation_head = nn.Linear(feature_width, 4)
        self.draw_weights(self)

    def losses(self, batch: CBTBatch, objectives: Collection[str]) -> Losses:
        losses, pairs = Losses({}, {}), batch.pairs
        if batch.turned is not None:
            logits = self.rotation_head(self.features(batch.turned))
            losses.by_group["rotation"] = classification_loss(logits, batch.quarter_turns)
        if set(objectives) == {"rotation"}:
            return losses

        features = self.features(batch.video)
        frames = self.video_encoder(features.masked_fill(pairs.hidden, 0), pairs.frames)
        if "mfm_nce" in objectives:
            predictions = self.frame_head(batch.masked_frames.select(frames))
            losses.by_group["mfm_nce"] = masked_frame_nce(predictions, features, batch.frame_group, batch.masked_frames)
        if "align" in objectives:
            groups, _, size = batch.has_text.shape
            scores = self.pair_scores(pairs, frames).view(groups, size, size).masked_fill(~batch.has_text, -torch.inf)
            rows = batch.own_texts.select(scores.flatten(0, 1))
            losses.by_group["align"] = classification_loss(rows, batch.own_texts)
        return losses

    def encode_pairs(self, pairs: Pairs, features: Tensor) -> PairStates:
        frames = self.video_encoder(features.masked_fill(pairs.hidden, 0), pairs.frames)
        return PairStates.of(self._cross(pairs, frames), pairs.joint)

    def pair_flops(self, pairs: Pairs) -> int:
        return self._video_flops(pairs) + self._text_flops(pairs) + self.cross_encoder.flops(pairs.joint.mask)

    def encoder_parts(self) -> list[nn.Module]:
        return [self.text_encoder, self.video_encoder, self.cross_encoder]

    def word_table(self) -> Tensor:
        return self.text_encoder.words.weight

    def parts_trained_by(self, objectives: Collection[str]) -> list[nn.Module]:
        parts: dict[str, list[nn.Module]] = {
            "rotation": [self.rotation_head],
            "mfm_nce": [self.video_encoder, self.frame_head],
            "align": [*self.encoder_parts(), self.pair_scorer],
        }
        return [part for objective in objectives for part in parts[objective]]

    def load_text_weights(self, weights: TextWeights) -> None:
        weights.initialise(self.text_encoder)

    def work(self, batch: CBTBatch, objectives: Collection[str]) -> Work:
        pairs, width = batch.pairs, self.config.width
        flops = 0 if batch.turned is None else self.backbone_flops(batch.turned)
        tokens = len(batch.video)
        if set(objectives) != {"rotation"}:
            flops += self.backbone_flops(batch.video) + 3 * self._video_flops(pairs)
        if "mfm_nce" in objectives:
            flops += 6 * len(batch.masked_frames) * self.feature_width * (width + len(batch.video))
        if "align" in objectives:
            tokens += len(pairs.ids)
            flops += self._text_flops(pairs) * (3 if self.word_table().requires_grad else 1)
            flops += 3 * self.cross_encoder.flops(pairs.joint.mask, tokens, pairs.joint.firsts)
            flops += 6 * len(pairs.text_of) * width**2
        return Work(tokens, flops)

    def _cross(self, pairs: Pairs, frames: Tensor, keep: Subset | None = None) -> Tensor:
        states = torch.cat([self.text_encoder(pairs.ids, pairs.text), frames])
        return self.cross_encoder(states, pairs.joint.mask, pairs.joint.rows, keep)

    def pair_scores(self, pairs: Pairs, frames: Tensor) -> Tensor:
        return self.pair_scorer(self._cross(pairs, frames, pairs.joint.firsts)).squeeze(1).float()

    def _text_flops(self, pairs: Pairs) -> int:
        return self.text_encoder.encoder.flops(pairs.text)

    def _video_flops(self, pairs: Pairs) -> int:
        projection = 2 * pairs.frames.queries.tokens * self.feature_width * self.config.width
        return projection + self.video_encoder.encoder.flops(pairs.frames)
