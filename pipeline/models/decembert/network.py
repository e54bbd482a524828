"""DeCEMBERT (Tang et al., 2021): one BERT over frames, dense captions and narration, with a loss on its attention.

Departures from the authors' code are listed in docs/models/decembert.md.
"""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor, nn

from pipeline.layers.embeddings import PositionEmbeddings, TextEncoder
from pipeline.layers.heads import TiedHead
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.pretrained import TextWeights, module_keys, translate
from pipeline.layers.runtime.execution import count_flops
from pipeline.layers.runtime.stacks import StackInputs, run_stack
from pipeline.layers.transformer import Attention, Encoder, FeedForward, Layer, LayerNorm
from pipeline.models.common.base import Losses, Work
from pipeline.models.common.pairs import Pairs, PairStates
from pipeline.models.common.scoring import RanksByMatch
from pipeline.models.decembert.batch import NARRATION_TYPE, DeCEMBERTBatch, Sequences
from pipeline.models.decembert.config import DeCEMBERTConfig
from pipeline.objectives.constrained_attention import AttentionBlocks, caption_attention, constrained_attention_loss
from pipeline.objectives.one_hot import one_hot_loss


class VideoEncoder(nn.Module):
    def __init__(self, config: DeCEMBERTConfig, feature_width: int) -> None:
        super().__init__()
        self.projection = nn.Sequential(
            LayerNorm(feature_width, config.norm_eps),
            nn.Linear(feature_width, config.projection_width),
            nn.Linear(config.projection_width, config.width),
        )
        embedding = config if config.frame_dropout else replace(config, dropout=0.0)
        self.placement = PositionEmbeddings(embedding, config.video_positions, types=1)
        self.encoder = Encoder(config, config.video_layers)

    def forward(self, features: Tensor, frames: AttentionMask) -> Tensor:
        return self.encoder(self.placement(self.projection(features), frames.queries.position), frames)


class WatchedLayer(Layer):
    """A BERT layer that also gives its queries and keys, from which the loss on its attention is made."""

    def __init__(self, config: DeCEMBERTConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.feedforward = FeedForward(config)

    def forward(self, states: Tensor, mask: AttentionMask) -> tuple[Tensor, Tensor, Tensor]:
        attention = self.attention
        query, key_value = attention.project(states, states)
        states = self.feedforward(attention.norm(states + attention.branch(query, key_value, mask)))
        return states, query, key_value[:, : query.shape[1]]


class DeCEMBERT(RanksByMatch):
    architecture = "decembert"
    config: DeCEMBERTConfig

    def __init__(self, config: DeCEMBERTConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, vocabulary_size, feature_width)
        width = config.width
        self.video_encoder = VideoEncoder(config, feature_width)
        self.bert = TextEncoder(config, vocabulary_size, config.text_positions, layers=0)
        self.bert.encoder.layers.extend(WatchedLayer(config) for _ in range(config.text_layers))
        self.text_projection = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
        self.word_head = TiedHead(config, self.bert.words.weight)
        self.match_head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))
        self.draw_weights(self)
        for linear in self.text_projection:
            nn.init.eye_(linear.get_parameter("weight"))  # BERT's layers first see the embeddings that they know.

    def encode(
        self, frame_states: Tensor, sequences: Sequences, blocks: AttentionBlocks | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """The states of the sequences and, given `blocks`, the layers' attention between frames and captions."""
        text = self.embed_words(sequences.ids, sequences.positions, sequences.types)
        states = torch.cat([frame_states, text]).index_select(0, sequences.joint.rows)
        return self.run_layers(states, sequences.joint.mask, blocks)

    def losses(self, batch: DeCEMBERTBatch, objectives: Collection[str]) -> Losses:
        frame_states = self.video_encoder(self.features(batch.video), batch.frames)
        blocks = batch.blocks if "constrained_attention" in objectives else None
        states, attention = self.encode(frame_states, batch.sequences, blocks)
        losses = {}
        if "mlm" in objectives:
            words, smoothing = batch.words, self.config.label_smoothing
            losses["mlm"] = words.group_means(self.word_head(words.select(states), words.labels, smoothing))
        if "match" in objectives:
            logits = self.match_head(batch.sequences.joint.mask.queries.mean(states)).float()
            losses["match"] = one_hot_loss(logits, batch.matches)
        if blocks is not None:
            normalisation = self.config.attention_normalisation
            losses["constrained_attention"] = constrained_attention_loss(attention, blocks, normalisation)
        return Losses(losses, {})

    def encode_pairs(self, pairs: Pairs, features: Tensor) -> PairStates:
        """Without dense captions. A word's position depends on its clip, so it is embedded for each of its pairs."""
        joint, tokens = pairs.joint, pairs.joint.mask.queries
        word_rows = joint.part_rows[0]
        frame_counts = pairs.frames.queries.lengths.index_select(0, pairs.clip_of)
        positions = (tokens.position + frame_counts.index_select(0, tokens.sequence)).index_select(0, word_rows)
        ids = pairs.ids.index_select(0, joint.rows.index_select(0, word_rows))
        words = self.embed_words(ids, positions, torch.full_like(ids, NARRATION_TYPE))
        frames = self.video_encoder(features.masked_fill(pairs.hidden, 0), pairs.frames)
        word_sources = len(frames) + torch.arange(len(ids), device=ids.device)
        rows = (joint.rows - len(pairs.ids)).index_copy(0, word_rows, word_sources)
        states, _ = self.run_layers(torch.cat([frames, words]).index_select(0, rows), joint.mask, None)
        word_states, frame_states = joint.split(states)
        return PairStates(word_states, frame_states, tokens.mean(states))

    def pair_flops(self, pairs: Pairs) -> int:
        return self._encoder_flops(pairs.frames, len(pairs.joint.part_rows[0]), pairs.joint.mask)

    def encoder_parts(self) -> list[nn.Module]:
        return [self.video_encoder, self.text_projection, self.bert]

    def word_table(self) -> Tensor:
        return self.bert.words.weight

    def parts_trained_by(self, objectives: Collection[str]) -> list[nn.Module]:
        heads: dict[str, nn.Module] = {"mlm": self.word_head, "match": self.match_head}
        return [*self.encoder_parts(), *(head for objective, head in heads.items() if objective in objectives)]

    def load_text_weights(self, weights: TextWeights) -> None:
        weights.initialise(self.bert, self.word_head)
        if self.config.pretrained_match_head:  # Not strict: only the BERT family has these, and not every file.
            keys = module_keys("0", "pooler.dense") | module_keys("2", "cls.seq_relationship")
            self.match_head.load_state_dict(translate(weights.tensors, keys), strict=False)

    def work(self, batch: DeCEMBERTBatch, objectives: Collection[str]) -> Work:
        config, mask = self.config, batch.sequences.joint.mask
        heads = {
            "mlm": len(batch.words) * self.word_head.flops_per_row,
            "match": 2 * len(batch.matches) * config.width**2,
            "constrained_attention": 2 * config.text_layers * config.width * batch.blocks.mask.pairs
            if batch.blocks
            else 0,
        }
        flops = self._encoder_flops(batch.frames, len(batch.sequences.ids), mask)
        flops += sum(cost for objective, cost in heads.items() if objective in objectives)
        return Work(mask.queries.tokens, 3 * flops + self.backbone_flops(batch.video))

    def embed_words(self, ids: Tensor, positions: Tensor, types: Tensor) -> Tensor:
        return self.text_projection(self.bert.placement(self.bert.words(ids), positions, types)).float()

    def run_layers(
        self, states: Tensor, mask: AttentionMask, blocks: AttentionBlocks | None
    ) -> tuple[Tensor, list[Tensor]]:
        encoder = self.bert.encoder
        states, *watched = run_stack(encoder.layers, StackInputs(states, mask, watch=blocks is not None))
        count_flops(lambda: encoder.flops(mask), states)
        if blocks is None:
            return states, []
        # A GPU reads the heads of all layers in one go. A CPU is faster while one layer's fit its cache.
        parts = len(encoder.layers) if states.is_cpu else 1
        queries, keys = (side.unflatten(1, (parts, -1, self.config.width // self.config.heads)) for side in watched)
        return states, [
            caption_attention(*sides, blocks) for sides in zip(queries.unbind(1), keys.unbind(1), strict=True)
        ]

    def _encoder_flops(self, frames: AttentionMask, words: int, joint: AttentionMask) -> int:
        config = self.config
        projections = frames.queries.tokens * config.projection_width * (self.feature_width + config.width)
        projections += 2 * words * config.width**2
        return 2 * projections + self.video_encoder.encoder.flops(frames) + self.bert.encoder.flops(joint)
