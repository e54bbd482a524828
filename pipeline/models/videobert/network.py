"""VideoBERT (Sun et al., 2019): BERT, with a word table that goes on into visual words.

A pair reads `[CLS] text [>] visual words [SEP]`. Departures from the paper are listed in docs/models/videobert.md.
"""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor, nn

from pipeline.layers.embeddings import TextEncoder
from pipeline.layers.heads import TiedHead
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.pretrained import TextWeights
from pipeline.layers.transformer import Subset
from pipeline.models.common.base import Losses, Work
from pipeline.models.common.pairs import Pairs, PairStates
from pipeline.models.common.scoring import RanksByMatch
from pipeline.models.videobert.batch import OWN_FRAME, SEPARATOR, VideoBERTBatch
from pipeline.models.videobert.config import VideoBERTConfig
from pipeline.models.videobert.tree import WordTree
from pipeline.objectives.completion import classification_loss, word_loss


class VideoBERT(RanksByMatch):
    architecture = "videobert"
    """The word table holds the tokeniser's words, then `[>]`, then the visual words."""

    config: VideoBERTConfig
    memory: WordTree

    def __init__(self, config: VideoBERTConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, vocabulary_size, feature_width)
        self.separator, self.first_visual_word = vocabulary_size, vocabulary_size + 1
        words = self.first_visual_word + config.visual_words
        self.text_encoder = TextEncoder(config, words, config.text_positions, config.text_layers)
        self.word_head = TiedHead(config, self.word_table())
        self.match_head = nn.Sequential(nn.Linear(config.width, config.width), nn.Tanh(), nn.Linear(config.width, 2))
        self.draw_weights(self)
        self.keep_in_memory(WordTree(config.tree_levels, config.tree_branches, feature_width))

    def visual_ids(self, features: Tensor) -> Tensor:
        return self.first_visual_word + self.memory(features)

    @torch.no_grad()
    def start_from_centroids(self) -> None:
        """Set each visual word's row to its centroid, centred and scaled like the words' rows."""
        leaves, table = self.memory.leaves(), self.word_table()
        rows = leaves - leaves.mean(0)
        if min(rows.shape) > self.config.width:
            rows = rows @ torch.linalg.svd(rows, full_matrices=False).Vh[: self.config.width].T
        elif self.feature_width != self.config.width:
            rows = rows @ torch.randn(self.feature_width, self.config.width)
        if rows.std() > 0:
            table[self.first_visual_word :] = rows * table[: self.separator].std() / rows.std()

    def losses(self, batch: VideoBERTBatch, objectives: Collection[str]) -> Losses:
        clean, ids = self.visual_ids(self.features(batch.video)), batch.ids
        ids = torch.where(ids < OWN_FRAME, self.first_visual_word + OWN_FRAME - 1 - ids, ids)
        ids = torch.where(ids == OWN_FRAME, clean.index_select(0, batch.frame_rows), ids)
        states = self._encode(ids.masked_fill(ids == SEPARATOR, self.separator), batch.types, batch.mask, batch.kept)
        frames = replace(batch.frames, labels=clean.index_select(0, batch.frames.labels))
        masked = {"mlm": batch.words, "mfm_ce": frames}
        losses = {name: word_loss(self.word_head, states, masked[name]) for name in masked if name in objectives}
        if "match" in objectives:
            losses["match"] = classification_loss(self.match_head(batch.matches.select(states)), batch.matches)
        return Losses(losses, {})

    def encode_pairs(self, pairs: Pairs, features: Tensor) -> PairStates:
        """A hidden frame is `[>]`, as only the tokeniser knows the id of `[MASK]`."""
        return self.encode_words(pairs, self.visual_ids(features).masked_fill(pairs.hidden[:, 0], self.separator))

    def pair_flops(self, pairs: Pairs) -> int:
        return self.text_encoder.encoder.flops(pairs.joint.mask)

    def encoder_parts(self) -> list[nn.Module]:
        return [self.text_encoder]

    def word_table(self) -> Tensor:
        return self.text_encoder.words.weight

    def parts_trained_by(self, objectives: Collection[str]) -> list[nn.Module]:
        return [self.text_encoder, *(self.match_head if name == "match" else self.word_head for name in objectives)]

    def load_text_weights(self, weights: TextWeights) -> None:
        own = {"embeddings.word_embeddings.weight": self.word_table(), "cls.predictions.bias": self.word_head.bias}
        longer = {
            name: torch.cat([weights.tensors[name], tensor.detach()[self.separator :]])
            for name, tensor in own.items()
            if name in weights.tensors
        }
        replace(weights, tensors=weights.tensors | longer).initialise(self.text_encoder, self.word_head)

    def work(self, batch: VideoBERTBatch, objectives: Collection[str]) -> Work:
        flops = self.text_encoder.encoder.flops(batch.mask, keep=batch.kept)
        flops += (len(batch.words) + len(batch.frames)) * self.word_head.flops_per_row
        flops += 2 * len(batch.matches) * self.config.width**2
        return Work(len(batch.ids), 3 * flops + self.backbone_flops(batch.video))

    def _encode(self, ids: Tensor, types: Tensor, mask: AttentionMask, keep: Subset | None = None) -> Tensor:
        bert = self.text_encoder
        return bert.encoder(bert.placement(bert.words(ids), mask.queries.position, types), mask, keep=keep)

    def encode_words(self, pairs: Pairs, visual_ids: Tensor) -> PairStates:
        """Each text's `[SEP]` becomes `[>]`, and one more closes the pair."""
        joint, short = pairs.joint, pairs.joint.mask.queries
        tokens = short.one_longer()
        places = torch.arange(short.tokens, device=visual_ids.device) + short.sequence
        text_ids = pairs.ids.index_fill(0, pairs.text.queries.offsets[1:].long() - 1, self.separator)
        ids = pairs.ids[-1:].repeat(tokens.tokens)
        ids.index_copy_(0, places, torch.cat([text_ids, visual_ids]).index_select(0, joint.rows))
        types = torch.ones_like(ids).index_fill_(0, places.index_select(0, joint.part_rows[0]), 0)
        mask = replace(joint.mask, queries=tokens, keys=tokens, visible=tokens.real[:, None, None, :])
        return PairStates.of(self._encode(ids, types, mask).index_select(0, places), joint)
