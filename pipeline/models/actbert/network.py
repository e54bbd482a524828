"""ActBERT (Zhu and Yang, 2020): streams of words, actions and regions, which meet only in tangled blocks.

Departures from the paper and from PaddleVideo's implementation are listed in docs/models/actbert.md.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.layers.embeddings import TextEncoder
from pipeline.layers.heads import TiedHead, TransformHead
from pipeline.layers.kernels.dropout import Dropout
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from pipeline.layers.pretrained import TextWeights
from pipeline.layers.runtime.execution import count_flops
from pipeline.layers.runtime.stacks import StackInputs, run_stack
from pipeline.layers.transformer import Encoder, LayerNorm, layer_flops
from pipeline.models.actbert.batch import WHOLE_FRAME, ActBERTBatch
from pipeline.models.actbert.config import PUBLISHED_REGION_CLASSES, PUBLISHED_REGION_FEATURE_WIDTH, ActBERTConfig
from pipeline.models.actbert.layout import Tangle, one_token_each
from pipeline.models.actbert.tangled import TangledBlock
from pipeline.models.common.base import Losses, Work
from pipeline.models.common.pairs import Pairs, PairStates
from pipeline.models.common.scoring import RanksByMatch
from pipeline.objectives.completion import classification_loss, word_loss
from pipeline.objectives.masked_objects import masked_object_loss


class States(NamedTuple):
    """Flat states of the three streams."""

    text: Tensor
    actions: Tensor
    regions: Tensor


class ActionEncoder(nn.Module):
    """The stream's embedding and its layers, which ActBERT runs between tangled blocks. Likewise RegionEncoder."""

    def __init__(self, config: ActBERTConfig, feature_width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(feature_width, config.width)
        self.positions = nn.Embedding(config.action_positions, config.width) if config.action_positions else None
        self.norm = LayerNorm(config.width, config.norm_eps)
        self.dropout = Dropout(config.dropout)
        self.encoder = Encoder(config, config.action_layers)

    def embed(self, features: Tensor, frames: Packing) -> Tensor:
        vectors = self.projection(features)
        if self.positions is not None:
            vectors = vectors.float() + self.positions(frames.position)
        return self.dropout(self.norm(vectors))


class RegionEncoder(nn.Module):
    def __init__(self, config: ActBERTConfig) -> None:
        super().__init__()
        self.projection = nn.Linear(config.region_feature_width or PUBLISHED_REGION_FEATURE_WIDTH, config.region_width)
        self.box = nn.Linear(len(WHOLE_FRAME), config.region_width)
        self.norm = LayerNorm(config.region_width, config.norm_eps)
        self.dropout = Dropout(config.dropout)
        self.encoder = Encoder(config.region_stream, config.region_layers)

    def embed(self, features: Tensor, boxes: Tensor) -> Tensor:
        return self.dropout(self.norm(self.projection(features).float() + self.box(boxes)))


class MatchHead(nn.Module):
    """Classifies `text * region + action`, from each stream's first state."""

    def __init__(self, config: ActBERTConfig) -> None:
        super().__init__()
        widths = config.width, config.width, config.region_width
        self.poolers = nn.ModuleList(nn.Linear(width, config.tangled_width) for width in widths)
        self.dropout = Dropout(config.dropout)
        self.classifier = nn.Linear(config.tangled_width, 2)
        self.flops_per_row = 2 * sum(widths) * config.tangled_width

    def forward(self, states: States, tangle: Tangle) -> Tensor:
        text, action, region = (
            F.relu(pooler(side.index_select(0, stream.firsts)))
            for pooler, side, stream in zip(self.poolers, states, tangle.streams, strict=True)
        )
        return self.classifier(self.dropout(text * region + action)).float()


class ActBERT(RanksByMatch):
    architecture = "actbert"
    config: ActBERTConfig

    def __init__(self, config: ActBERTConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, vocabulary_size, feature_width)
        self.text_encoder = TextEncoder(config, vocabulary_size, config.text_positions, config.text_layers)
        self.action_encoder = ActionEncoder(config, feature_width)
        self.region_encoder = RegionEncoder(config)
        self.tangled_blocks = nn.ModuleList(TangledBlock(config) for _ in range(config.tangled_blocks))
        self.word_head = TiedHead(config, self.text_encoder.words.weight)
        self.action_head = TransformHead(config, config.action_classes)
        self.object_head = TransformHead(config.region_stream, config.region_classes or PUBLISHED_REGION_CLASSES)
        self.match_head = MatchHead(config)
        self.draw_weights(self)
        self._text_only_layers = config.text_layers - config.tangled_blocks

    def read_text(self, ids: Tensor, text: AttentionMask) -> Tensor:
        """The layers before the first tangled block, which a text needs only once for all its pairs."""
        encoder = self.text_encoder
        embedded = encoder.placement(encoder.words(ids), text.queries.position)
        return _run(list(encoder.encoder.layers)[: self._text_only_layers], embedded, text)

    def entangle(self, apart: States, tangle: Tangle) -> States:
        """One layer of each stream follows each tangled block, and all remaining layers follow the last."""
        states = [side.index_select(0, stream.rows) for side, stream in zip(apart, tangle.streams, strict=True)]
        layers = (
            list(self.text_encoder.encoder.layers)[self._text_only_layers :],
            list(self.action_encoder.encoder.layers),
            list(self.region_encoder.encoder.layers),
        )
        for number, block in enumerate(self.tangled_blocks):
            assert isinstance(block, TangledBlock)
            following = slice(number, None if number == len(self.tangled_blocks) - 1 else number + 1)
            sides = zip(layers, block.run(*states, tangle), tangle.streams, strict=True)
            states = [_run(own[following], side, stream.own) for own, side, stream in sides]
            count_flops(partial(block.flops, tangle), states[0])
        return States(*states)

    def encode(self, batch: ActBERTBatch) -> States:
        apart = States(
            self.read_text(batch.ids, batch.text),
            self.action_encoder.embed(self.features(batch.video).masked_fill(batch.hidden_actions, 0), batch.frames),
            self.region_encoder.embed(batch.regions.features, batch.regions.boxes),
        )
        return self.entangle(apart, batch.tangle)

    def losses(self, batch: ActBERTBatch, objectives: Collection[str]) -> Losses:
        states, losses = self.encode(batch), {}
        if "mlm" in objectives:
            losses["mlm"] = word_loss(self.word_head, states.text, batch.words)
        if "mam" in objectives:
            losses["mam"] = classification_loss(self.action_head(batch.actions.select(states.actions)), batch.actions)
        if "mom" in objectives:
            logits = self.object_head(batch.objects.select(states.regions))
            losses["mom"] = masked_object_loss(logits, batch.detected, batch.objects)
        if "match" in objectives:
            losses["match"] = classification_loss(self.match_head(states, batch.tangle), batch.matches)
        return Losses(losses, {})

    def encode_pairs(self, pairs: Pairs, features: Tensor) -> PairStates:
        """Plain pairs have no regions, so each clip gets a blank global one. The actions stand for the frames."""
        clips, tangle = pairs.frames.queries.sequences, _tangle_of(pairs)
        blank = features.new_zeros(clips, self.region_encoder.projection.in_features)
        whole_frame = F.pad(features.new_ones(clips, 3), (2, 0))
        apart = States(
            self.read_text(pairs.ids, pairs.text),
            self.action_encoder.embed(features.masked_fill(pairs.hidden, 0), pairs.frames.queries),
            self.region_encoder.embed(blank, whole_frame),
        )
        text, actions, _ = self.entangle(apart, tangle)
        summary = text.index_select(0, tangle.text.firsts) + actions.index_select(0, tangle.actions.firsts)
        return PairStates(text, actions, summary)

    def pair_flops(self, pairs: Pairs) -> int:
        return self._encoder_flops(pairs.text, _tangle_of(pairs))

    def encoder_parts(self) -> list[nn.Module]:
        return [self.text_encoder, self.action_encoder, self.region_encoder, self.tangled_blocks]

    def word_table(self) -> Tensor:
        return self.text_encoder.words.weight

    def parts_trained_by(self, objectives: Collection[str]) -> list[nn.Module]:
        heads = {"mlm": self.word_head, "mam": self.action_head, "mom": self.object_head, "match": self.match_head}
        return [*self.encoder_parts(), *(head for objective, head in heads.items() if objective in objectives)]

    def load_text_weights(self, weights: TextWeights) -> None:
        weights.initialise(self.text_encoder, self.word_head)

    def work(self, batch: ActBERTBatch, objectives: Collection[str]) -> Work:
        heads = {
            "mlm": len(batch.words) * self.word_head.flops_per_row,
            "mam": len(batch.actions) * self.action_head.flops_per_row,
            "mom": len(batch.objects) * self.object_head.flops_per_row,
            "match": len(batch.matches) * self.match_head.flops_per_row,
        }
        flops = self._encoder_flops(batch.text, batch.tangle)
        flops += sum(cost for objective, cost in heads.items() if objective in objectives)
        tokens = sum(len(stream.rows) for stream in batch.tangle.streams)
        return Work(tokens, 3 * flops + self.backbone_flops(batch.video))

    def _encoder_flops(self, text: AttentionMask, tangle: Tangle) -> int:
        config, flops = self.config, 0
        for mask, layers in ((text, self._text_only_layers), (tangle.text.own, config.tangled_blocks)):
            flops += layers * layer_flops(config, mask)
        for visual, stream in ((self.action_encoder, tangle.actions), (self.region_encoder, tangle.regions)):
            projection = visual.projection
            flops += visual.encoder.flops(stream.own)
            flops += 2 * len(stream.rows) * projection.in_features * projection.out_features
        return flops + sum(block.flops(tangle) for block in self.tangled_blocks if isinstance(block, TangledBlock))


def _run(layers: Sequence[Any], states: Tensor, mask: AttentionMask) -> Tensor:
    (output,) = run_stack(layers, StackInputs(states, mask))
    count_flops(lambda: sum(layer_flops(layer.attention.config, mask) for layer in layers), output)
    return output


def _tangle_of(pairs: Pairs) -> Tangle:
    (words, frames), clips = pairs.joint.part_rows, pairs.frames.queries
    return Tangle.sized(
        (pairs.text.queries, pairs.text_of, len(words)),
        (clips, pairs.clip_of, len(frames)),
        (one_token_each(clips.sequences, pairs.ids.device), pairs.clip_of, len(pairs.clip_of)),
    )
