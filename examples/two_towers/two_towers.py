"""A whole model outside vidlang: a text and a video transformer that meet only in a contrastive loss."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

import pipeline
from datamodules import draw_bag
from pipeline import AttentionMask, Encoder, Losses, PositionEmbeddings, Targets, TextEncoder, TiedHead, Work, pack


@dataclass(frozen=True)
class Config(pipeline.ModelConfig):
    """The recipe's `model` section."""

    text_layers: int = 2
    video_layers: int = 2
    text_positions: int = 512
    temperature: float = 0.1


@dataclass(frozen=True)
class Data:
    """The recipe's `data` section."""

    max_tokens: int = 32
    word_mask_rate: float = 0.15


@dataclass(frozen=True)
class Sample:
    ids: np.ndarray
    masked_ids: np.ndarray
    selected: np.ndarray
    video: np.ndarray


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    masked_ids: Tensor
    text: AttentionMask
    video: Tensor
    frames: AttentionMask
    words: Targets


class Collator(pipeline.Collator):
    """Runs in loader workers, and draws only from `rng`."""

    def sample(self, stored: Any, rng: np.random.Generator) -> Sample:
        (clip,) = draw_bag(stored.record, size=1, min_seconds=5, rng=rng)
        (video,) = self.reader.read(stored, [(clip.start, clip.end)], rng)
        ids = self.tokenizer.sentence(clip.text, self.data.max_tokens)
        return Sample(ids, *pipeline.mask_words(ids, self.data.word_mask_rate, self.tokenizer, rng), video)

    def collate(self, groups: list[list[Sample]]) -> Batch:
        samples = [sample for group in groups for sample in group]
        (ids, tokens), (video, frames) = pack([s.ids for s in samples]), pack([s.video for s in samples])
        masked_ids, _ = pack([s.masked_ids for s in samples])
        words = Targets.at([s.selected for s in samples], [s.ids for s in samples], len(groups))
        return Batch(ids, masked_ids, AttentionMask.full(tokens), video, AttentionMask.full(frames), words)


class TwoTowers(pipeline.Network):
    def __init__(self, config: Config, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, vocabulary_size, feature_width)
        self.text_encoder = TextEncoder(config, vocabulary_size, config.text_positions, config.text_layers)
        self.projection = nn.Linear(feature_width, config.width)
        self.positions = PositionEmbeddings(config, positions=512)
        self.video_encoder = Encoder(config, config.video_layers)
        self.word_head = TiedHead(config, self.text_encoder.words.weight)
        self.apply(pipeline.initialise_like_bert)

    # With these two methods, validation and `vidlang evaluate retrieval` work.
    def embed_text(self, ids: Tensor, mask: AttentionMask) -> Tensor:
        return self._pool(self.text_encoder(ids, mask), mask)

    def embed_video(self, video: Tensor, mask: AttentionMask) -> Tensor:
        frames = self.positions(self.projection(self.features(video)), mask.queries.position)
        return self._pool(self.video_encoder(frames, mask), mask)

    def losses(self, batch: Batch, objectives: Collection[str]) -> Losses:
        losses = Losses({}, {})
        if "mil_nce" in objectives:  # The recipe decides the pool of negatives, so this returns only embeddings.
            sides = self.embed_text(batch.ids, batch.text), self.embed_video(batch.video, batch.frames)
            losses.embeddings["mil_nce"] = sides
        if "mlm" in objectives:
            states = self.text_encoder(batch.masked_ids, batch.text)
            losses.by_group["mlm"] = pipeline.word_loss(self.word_head, states, batch.words)
        return losses

    def parts_trained_by(self, objectives: Collection[str]) -> list[nn.Module]:
        parts = {"mil_nce": [self.projection, self.positions, self.video_encoder], "mlm": [self.word_head]}
        return [self.text_encoder, *(part for name in objectives for part in parts[name])]

    def load_text_weights(self, weights: Any) -> None:
        weights.initialise(self.text_encoder, self.word_head)

    def work(self, batch: Batch, objectives: Collection[str]) -> Work:
        flops = len(objectives) * self.text_encoder.encoder.flops(batch.text)
        flops += self.video_encoder.flops(batch.frames) if "mil_nce" in objectives else 0
        return Work(len(batch.ids) + len(batch.video), 3 * flops + self.backbone_flops(batch.video))

    def _pool(self, states: Tensor, mask: AttentionMask) -> Tensor:
        return F.normalize(mask.queries.mean(states), dim=1) * self.config.temperature**-0.5


class TwoTowersArchitecture(pipeline.Architecture):
    network_class = TwoTowers
    config_class = Config
    data_class = Data
    collator_class = Collator
    objectives = ("mil_nce", "mlm")
    contrastive = ("mil_nce",)
