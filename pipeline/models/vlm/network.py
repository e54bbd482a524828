"""VLM (Xu et al., 2021): one BERT over `[CLS] frames [SEP] text [SEP]`, whose attention mask decides the task.

Full attention pre-trains it, isolated attention embeds each side alone, and causal attention writes captions.
Departures from the authors' code are listed in docs/models/vlm.md.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.core.errors import UserError
from pipeline.layers.appending import append_rows
from pipeline.layers.embeddings import TextEncoder
from pipeline.layers.joining import Joint
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from pipeline.layers.pretrained import TextWeights, head_keys, translate
from pipeline.layers.transformer import LayerNorm
from pipeline.layers.vocabulary import word_scores
from pipeline.models.common.base import Losses, Network, Work
from pipeline.models.common.pairs import Pairs, PairStates
from pipeline.models.vlm.batch import VLMBatch
from pipeline.models.vlm.config import VLMConfig
from pipeline.objectives.completion import dot_products
from pipeline.objectives.masked_tokens import masked_token_loss

_VIDEO_NORM_EPS = 1e-5


class VideoMLP(nn.Module):
    """Turns a frame's features into a token in the space of the word table."""

    def __init__(self, feature_width: int, width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(feature_width, width)
        self.norm = LayerNorm(width, _VIDEO_NORM_EPS)
        self.output = nn.Linear(width, width)
        self.flops_per_row = 2 * width * (feature_width + width)

    def forward(self, features: Tensor) -> Tensor:
        return self.output(self.norm(F.gelu(self.dense(features)))).float()


class TokenHead(nn.Module):
    """BERT's head transform, for words and frames alike. Gives the queries, and their logits over the word table."""

    def __init__(self, config: VLMConfig, word_table: Tensor) -> None:
        super().__init__()
        self.dense = nn.Linear(config.width, config.width)
        self.norm = LayerNorm(config.width, config.norm_eps)
        self.weight = word_table
        self.flops_per_row = 2 * config.width * (config.width + len(word_table))

    def forward(self, states: Tensor, labels: Tensor | None = None, label_smoothing: float = 0.0) -> tuple[Tensor, Any]:
        """Given `labels`, their WordScores stand in for the logits."""
        queries = self.norm(F.gelu(self.dense(states)))
        if labels is None:
            return queries, F.linear(queries, self.weight)
        return queries, word_scores(queries, self.weight, None, labels, label_smoothing)


class VLM(Network):
    config: VLMConfig

    def __init__(self, config: VLMConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, vocabulary_size, feature_width)
        if (config.separator_id or 0) >= vocabulary_size:
            raise UserError(
                f"model.separator_id {config.separator_id} is outside the vocabulary of {vocabulary_size} tokens; "
                "give the id of [SEP], which for an import is sep_token_id in a config.json beside the file"
            )
        self.bert = TextEncoder(config, vocabulary_size, config.text_positions, config.text_layers)
        self.video_mlp = VideoMLP(feature_width, config.width)
        self.token_head = TokenHead(config, self.bert.words.weight)
        self.draw_weights(self)

    def losses(self, batch: VLMBatch, objectives: Collection[str]) -> Losses:
        clean, seen = self._frame_tokens(self.features(batch.video), batch.frame_selected[:, None])
        inputs = [self.placed_text(batch.masked_ids, batch.text.position), self.placed_frames(seen, batch.frames)]
        states = self.bert.encoder(torch.cat(inputs), batch.joint.mask, batch.joint.rows)
        targets, predicts_frame = batch.targets, batch.predicts_frame
        queries, words = self.token_head(targets.select(states), targets.labels.masked_fill(predicts_frame, 0))
        frame_logits = dot_products(queries, clean)
        loss = masked_token_loss(words, frame_logits, batch.frame_group, batch.frame_selected, predicts_frame, targets)
        return Losses({"mtm": loss}, {})

    def embed_text(self, ids: Tensor, mask: AttentionMask) -> Tensor:
        """Isolated attention: the words and their `[SEP]` see each other, and nothing sees `[CLS]`."""
        text = mask.queries
        past_first = torch.arange(text.longest, device=ids.device) > 0
        isolated = replace(mask, visible=mask.visible & past_first, kind="custom")
        return text.mean(self.bert.encoder(self.placed_text(ids, text.position), isolated), skip_first=True)

    def embed_video(self, video: Tensor, mask: AttentionMask) -> Tensor:
        states, joint = self.encode_video(video, mask.queries)
        return joint.mask.queries.mean(states)

    def encode_video(self, video: Tensor, frames: Packing) -> tuple[Tensor, Joint]:
        """Isolated attention: the frames and their `[SEP]`, which are the layout's two parts, see each other."""
        numbers = torch.arange(frames.tokens + frames.sequences, device=video.device)
        joint = append_rows(numbers[: frames.tokens], frames.lengths, frames.longest, numbers[frames.tokens :, None])
        inputs = self.placed_frames(self.video_mlp(self.features(video)), frames)
        return self.bert.encoder(inputs, joint.mask, joint.rows), joint

    def encode_pairs(self, pairs: Pairs, features: Tensor) -> PairStates:
        _, seen = self._frame_tokens(features, pairs.hidden)
        inputs = [
            self.placed_text(pairs.ids, pairs.text.queries.position),
            self.placed_frames(seen, pairs.frames.queries),
        ]
        joint = _with_separators(pairs)
        states = self.bert.encoder(torch.cat(inputs), joint.mask, joint.rows)
        words, frames = pairs.joint.split(states.index_select(0, joint.part_rows[0]))
        return PairStates(words, frames, states.index_select(0, joint.firsts.rows))

    def pair_flops(self, pairs: Pairs) -> int:
        frames = pairs.frames.queries
        embedded = len(pairs.ids) + frames.tokens + frames.sequences
        encoder = self.bert.encoder.flops(_with_separators(pairs).mask, embedded)
        return encoder + frames.tokens * self.video_mlp.flops_per_row

    def encoder_parts(self) -> list[nn.Module]:
        return [self.bert, self.video_mlp]

    def word_table(self) -> Tensor:
        return self.bert.words.weight

    def parts_trained_by(self, objectives: Collection[str]) -> list[nn.Module]:
        return [*self.encoder_parts(), self.token_head]

    def load_text_weights(self, weights: TextWeights) -> None:
        weights.initialise(self.bert)
        # Not strict: this head has no bias, and some text models come without a head.
        self.token_head.load_state_dict(translate(weights.tensors, head_keys("", "cls.predictions")), strict=False)

    def work(self, batch: VLMBatch, objectives: Collection[str]) -> Work:
        frames = batch.frames.tokens
        flops = self.bert.encoder.flops(batch.joint.mask) + frames * self.video_mlp.flops_per_row
        flops += len(batch.targets) * (self.token_head.flops_per_row + 2 * self.config.width * frames)
        return Work(batch.joint.mask.queries.tokens, 3 * flops + self.backbone_flops(batch.video))

    def _frame_tokens(self, features: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The clean tokens, and those that the encoder sees. One row of zeros stands for all the hidden frames."""
        clean, zeroed = self.video_mlp(F.pad(features, (0, 0, 0, 1))).split([len(features), 1])
        return clean, torch.where(hidden, zeroed, clean)

    def placed_text(self, ids: Tensor, places: Tensor) -> Tensor:
        """`[CLS]` has position 0 and the video's type. The rest follow the frames' slots and their `[SEP]`."""
        is_text = (places > 0).long()
        positions = places + is_text * (self.config.frame_slots + 1)
        return self.bert.placement(self.bert.words(ids), positions, is_text)

    def placed_frames(self, tokens: Tensor, frames: Packing) -> Tensor:
        """All the frames, and then a `[SEP]` for each clip."""
        assert self.config.separator_id is not None
        ones = frames.position.new_ones(frames.sequences)
        separators = self.bert.words(ones * self.config.separator_id).float()
        positions = torch.cat([frames.position + 1, ones + self.config.frame_slots])
        return self.bert.placement(torch.cat([tokens, separators]), positions)


def _with_separators(pairs: Pairs) -> Joint:
    sequences = pairs.joint.mask.queries
    separators = len(pairs.ids) + pairs.frames.queries.tokens + pairs.clip_of[:, None]
    return append_rows(pairs.joint.rows, sequences.lengths, sequences.longest, separators)
