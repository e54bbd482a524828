"""VICTOR (Lei et al., 2021): a joint encoder trained against its own momentum copy, with a decoder for sentences.

No code was released. docs/models/victor.md says which details are our choice.
"""

import copy
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.layers.decoder import TextDecoder
from pipeline.layers.embeddings import TextEncoder
from pipeline.layers.heads import TiedHead
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from pipeline.layers.pretrained import TextWeights
from pipeline.layers.transformer import LayerNorm
from pipeline.models.common.base import ExactWeights, Losses, Network, Work
from pipeline.models.common.pairs import Pairs, PairStates
from pipeline.models.victor.batch import VICTORBatch
from pipeline.models.victor.config import VICTORConfig
from pipeline.objectives.completion import classification_loss, intra_video_nce, word_loss
from pipeline.objectives.corruption import SEGMENT_ORDERS
from pipeline.objectives.queues import Queue, queue_nce
from pipeline.objectives.targets import group_means

_QUEUED = frozenset({"dual_vsa", "inter_mfm"})


class JointTransformer(nn.Module):
    """BERT over `[CLS] text [SEP] frames`. Frames have type 1 and count their positions from 0."""

    def __init__(self, config: VICTORConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__()
        self.bert = TextEncoder(config, vocabulary_size, config.text_positions, config.text_layers)
        self.frame_input = nn.Sequential(
            nn.Linear(feature_width, config.width), LayerNorm(config.width, config.norm_eps)
        )
        self.text_projection = nn.Linear(config.width, config.embedding_width)
        self.video_projection = nn.Linear(config.width, config.embedding_width)

    def forward(self, pairs: Pairs, features: Tensor) -> Tensor:
        words = self.bert.placement(self.bert.words(pairs.ids), pairs.text.queries.position)
        frames = self._place_frames(features.masked_fill(pairs.hidden, 0), pairs.frames)
        return self.bert.encoder(torch.cat([words, frames]), pairs.joint.mask, pairs.joint.rows)

    def pool_text(self, states: Tensor, tokens: Packing) -> Tensor:
        return _unit(self.text_projection(tokens.mean(states)))

    def pool_video(self, states: Tensor, frames: Packing) -> Tensor:
        return _unit(self.video_projection(frames.mean(states)))

    def text_alone(self, ids: Tensor, mask: AttentionMask) -> Tensor:
        return self.pool_text(self.bert(ids, mask), mask.queries)

    def video_alone(self, features: Tensor, mask: AttentionMask) -> Tensor:
        return self.pool_video(self.bert.encoder(self._place_frames(features, mask), mask), mask.queries)

    def _place_frames(self, features: Tensor, frames: AttentionMask) -> Tensor:
        positions = frames.queries.position
        return self.bert.placement(self.frame_input(features), positions, torch.ones_like(positions))


class KeyMemory(nn.Module):
    """The key network, and the keys that it gave in earlier steps."""

    def __init__(self, config: VICTORConfig, encoder: JointTransformer) -> None:
        super().__init__()
        self.encoder = copy.deepcopy(encoder)
        self.texts = Queue(config.queue_size, config.embedding_width)
        self.videos = Queue(config.queue_size, config.embedding_width)
        self.frames = Queue(config.queue_size, config.width)


class VICTOR(Network):
    config: VICTORConfig
    memory: KeyMemory

    def __init__(self, config: VICTORConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, vocabulary_size, feature_width)
        self.encoder = JointTransformer(config, vocabulary_size, feature_width)
        words, positions = self.word_table(), self.encoder.bert.placement.positions
        self.text_decoder = TextDecoder(config, config.decoder_layers, words, positions)
        self.word_head = TiedHead(config, words)
        self.sentence_order_head = nn.Linear(config.width, len(SEGMENT_ORDERS))
        self.frame_order_head = nn.Linear(config.width, config.frame_slots)
        self.intra_head = nn.Linear(config.width, config.width) if config.intra_head else None
        self.draw_weights(self)
        self.keep_in_memory(KeyMemory(config, self.encoder))

    def embed_text(self, ids: Tensor, mask: AttentionMask) -> Tensor:
        return self.encoder.text_alone(ids, mask) * self.config.temperature**-0.5

    def embed_video(self, video: Tensor, mask: AttentionMask) -> Tensor:
        return self.encoder.video_alone(self.features(video), mask) * self.config.temperature**-0.5

    def losses(self, batch: VICTORBatch, objectives: Collection[str]) -> Losses:
        losses, pairs, temperature = {}, batch.corrupted, self.config.temperature
        features = self.features(batch.video)
        # Shuffled before positions are added, or the positions would tell the order.
        states = self.encoder(pairs, features.index_select(0, batch.frame_order))
        words, frames = pairs.joint.split(states)
        masked = batch.masked_frames
        if "mlm" in objectives:
            losses["mlm"] = word_loss(self.word_head, words, batch.words)
        if "lr" in objectives:
            decoded = self.text_decoder(batch.decoder_ids, batch.decoder_mask, states, batch.decoder_to_memory)
            losses["lr"] = word_loss(self.text_decoder.head, decoded, batch.decoder_words)
        if "som" in objectives:
            chosen = batch.segment_orders.select(states.index_select(0, pairs.joint.firsts.rows))
            losses["som"] = classification_loss(self.sentence_order_head(chosen), batch.segment_orders)
        if "fom" in objectives:
            logits = self.frame_order_head(batch.shuffled_frames.select(frames))
            losses["fom"] = classification_loss(logits, batch.shuffled_frames)
        if "intra_mfm" in objectives:
            hidden = masked.select(frames) if self.intra_head is None else self.intra_head(masked.select(frames))
            queries, inputs = _unit(hidden) / temperature, _unit(self.encoder.frame_input(features))
            losses["intra_mfm"] = intra_video_nce(queries, inputs, pairs.frames.queries.sequence, masked)
        if _QUEUED.isdisjoint(objectives):
            return Losses(losses, {})

        memory, numbers, clips = self.memory, batch.video_numbers, batch.clean.frames.queries
        with torch.no_grad():
            key_words, key_frames = batch.clean.joint.split(memory.encoder(batch.clean, features))
            text_keys, video_keys = self._pooled(memory.encoder, batch.clean, features, key_words, key_frames)
            frame_keys = _unit(key_frames)
        if "dual_vsa" in objectives:
            texts, videos = self._pooled(self.encoder, batch.clean, features, words, frames)
            both = queue_nce(videos, text_keys, numbers, memory.texts, temperature)
            both = both + queue_nce(texts, video_keys, numbers, memory.videos, temperature)
            losses["dual_vsa"] = group_means(both, batch.groups)
        if "inter_mfm" in objectives:
            queries, owners = _unit(masked.select(frames)), numbers.index_select(0, masked.select(clips.sequence))
            each = queue_nce(queries, masked.select(frame_keys), owners, memory.frames, temperature)
            losses["inter_mfm"] = masked.group_means(each)
        frame_keys = F.pad(clips.pad(frame_keys), (0, 0, 0, self.config.frame_slots - clips.longest))
        keys = {"texts": text_keys, "videos": video_keys, "frames": frame_keys}
        return Losses(losses, {}, keys | {"numbers": numbers, "lengths": clips.lengths})

    def after_step(self, remembered: dict[str, Tensor], weights: ExactWeights) -> None:
        self.after_step_if(torch.ones((), dtype=torch.bool, device=self.memory.texts.keys.device), remembered, weights)

    def after_step_if(self, taken: Tensor, remembered: dict[str, Tensor], weights: ExactWeights) -> None:
        memory = self.memory
        keys: dict[str, Tensor] = dict(memory.encoder.named_parameters("encoder"))
        moves = torch._foreach_sub([weight for _, weight in weights(keys)], list(keys.values()))
        torch._foreach_mul_(moves, taken * (1 - self.config.momentum))
        torch._foreach_add_(list(keys.values()), moves)
        if remembered:
            numbers, lengths, slots = remembered["numbers"], remembered["lengths"], self.config.frame_slots
            memory.texts.push(remembered["texts"], numbers, taken.expand(len(numbers)))
            memory.videos.push(remembered["videos"], numbers, taken.expand(len(numbers)))
            real = (torch.arange(slots, device=lengths.device) < lengths[:, None]) & taken
            memory.frames.push(remembered["frames"].flatten(0, 1), numbers.repeat_interleave(slots), real.flatten())

    def encode_pairs(self, pairs: Pairs, features: Tensor) -> PairStates:
        return PairStates.of(self.encoder(pairs, features), pairs.joint)

    def pair_flops(self, pairs: Pairs) -> int:
        return self.encoder.bert.encoder.flops(pairs.joint.mask) + self._input_flops(pairs)

    def encoder_parts(self) -> list[nn.Module]:
        pooling = [self.encoder.text_projection, self.encoder.video_projection]
        return [self.encoder.bert, self.encoder.frame_input, *pooling]

    def word_table(self) -> Tensor:
        return self.encoder.bert.words.weight

    def parts_trained_by(self, objectives: Collection[str]) -> list[nn.Module]:
        encoder = self.encoder
        heads: dict[str, list[nn.Module]] = {
            "mlm": [self.word_head],
            "lr": [self.text_decoder],
            "som": [self.sentence_order_head],
            "fom": [self.frame_order_head],
            "intra_mfm": [] if self.intra_head is None else [self.intra_head],
            "dual_vsa": [encoder.text_projection, encoder.video_projection],
        }
        return [encoder.bert, encoder.frame_input, *(head for name in objectives for head in heads.get(name, []))]

    def load_text_weights(self, weights: TextWeights) -> None:
        weights.initialise(self.encoder.bert, self.word_head)
        self.memory.encoder.load_state_dict(self.encoder.state_dict())

    def work(self, batch: VICTORBatch, objectives: Collection[str]) -> Work:
        config, pairs, layers = self.config, batch.clean, self.encoder.bert.encoder
        apart = layers.flops(pairs.text) + layers.flops(pairs.frames) + self._input_flops(pairs)
        apart *= config.vsa_attention == "separate"
        # A queue takes no gradient, so its product has one backward product and not two.
        queued = 4 * config.queue_size
        costs = {
            "mlm": 3 * len(batch.words) * self.word_head.flops_per_row,
            "lr": 3 * self.text_decoder.flops(batch.decoder_mask, batch.decoder_to_memory),
            "dual_vsa": 3 * apart + 2 * len(batch.video_numbers) * queued * config.embedding_width,
            "intra_mfm": 6 * len(batch.masked_frames) * config.width**2 * config.intra_head,
            "inter_mfm": len(batch.masked_frames) * queued * config.width,
        }
        flops = 3 * self.pair_flops(pairs) + sum(costs.get(name, 0) for name in objectives)
        flops += 0 if _QUEUED.isdisjoint(objectives) else self.pair_flops(pairs) + apart
        return Work(pairs.joint.mask.keys.tokens, flops + self.backbone_flops(batch.video))

    def _pooled(
        self, encoder: JointTransformer, clean: Pairs, features: Tensor, words: Tensor, frames: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.config.vsa_attention == "separate":
            return encoder.text_alone(clean.ids, clean.text), encoder.video_alone(features, clean.frames)
        return encoder.pool_text(words, clean.text.queries), encoder.pool_video(frames, clean.frames.queries)

    def _input_flops(self, pairs: Pairs) -> int:
        return 2 * pairs.frames.queries.tokens * self.feature_width * self.config.width


def _unit(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.float(), dim=-1)
