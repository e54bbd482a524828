"""The baseline: UniVL and its losses from stock `transformers` layers, on padded tensors.

It is what a careful engineer would write with those parts. The matched pairs' cross states are reused from the
all-pairs pass, and there is no loop over pairs. The vocabulary heads give logits at every position, as stock heads do.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BertConfig, BertLMHeadModel, BertModel
from transformers.models.bert.modeling_bert import BertOnlyMLMHead, BertPredictionHeadTransform

from pipeline.models.univl.batch import Bag
from pipeline.models.univl.config import UniVLConfig
from pipeline.objectives.matching import bag_mil_nce

IGNORED = -100


@dataclass(frozen=True)
class PaddedBatch:
    """Each tensor is `(pairs, slots, ...)`, group after group."""

    groups: int
    bag_size: int
    ids: Tensor
    text_mask: Tensor
    video: Tensor
    video_mask: Tensor
    corrupted: dict[str, Tensor]


def pad_groups(groups: list[list[Bag]], slots: tuple[int, int] | None) -> PaddedBatch:
    """Pad to (text, video) `slots`, or to the longest of each."""
    pairs = [pair for bags in groups for bag in bags for pair in bag]
    text_slots, video_slots = slots or (0, 0)

    def padded(arrays: list[np.ndarray], length: int, fill: int = 0) -> Tensor:
        length = length or max(map(len, arrays))
        widths = [[(0, length - len(array))] + [(0, 0)] * (array.ndim - 1) for array in arrays]
        return torch.from_numpy(
            np.stack([np.pad(a, w, constant_values=fill) for a, w in zip(arrays, widths, strict=True)])
        )

    corrupted = {}
    if changes := [pair.corruption for pair in pairs if pair.corruption]:
        labels = [np.where(c.selected_words, pair.ids, IGNORED) for c, pair in zip(changes, pairs, strict=True)]
        corrupted = {
            "ids": padded([c.masked_ids for c in changes], text_slots),
            "labels": padded(labels, text_slots, IGNORED),
            "frames": padded([c.selected_frames for c in changes], video_slots),
            "decoder_ids": padded([c.decoder_ids for c in changes], text_slots),
            "decoder_labels": padded([c.decoder_labels for c in changes], text_slots, IGNORED),
        }
    return PaddedBatch(
        len(groups),
        len(groups[0][0]),
        padded([pair.ids for pair in pairs], text_slots),
        padded([np.ones(len(pair.ids), np.int64) for pair in pairs], text_slots),
        padded([pair.video for pair in pairs], video_slots).float(),
        padded([np.ones(len(pair.video), np.int64) for pair in pairs], video_slots),
        corrupted,
    )


class StockUniVL(nn.Module):
    def __init__(self, config: UniVLConfig, vocabulary_size: int, feature_width: int, attention: str = "sdpa") -> None:
        super().__init__()

        def bert(layers: int, positions: int, vocabulary: int = 1, decoder: bool = False) -> BertConfig:
            return BertConfig(
                vocab_size=vocabulary,
                hidden_size=config.width,
                num_attention_heads=config.heads,
                intermediate_size=config.feedforward_width,
                num_hidden_layers=layers,
                max_position_embeddings=positions,
                hidden_dropout_prob=config.dropout,
                attention_probs_dropout_prob=config.attention_dropout,
                is_decoder=decoder,
                add_cross_attention=decoder,
                use_cache=False,
                pad_token_id=None,
                attn_implementation=attention,
            )

        self.video_offset = config.cross_video_offset
        text = bert(config.text_layers, config.text_positions, vocabulary_size)
        self.text = BertModel(text, add_pooling_layer=False)
        self.input_norm = nn.LayerNorm(feature_width, eps=config.norm_eps)
        self.projection = nn.Linear(feature_width, config.width)
        self.video = BertModel(bert(config.video_layers, config.video_positions), add_pooling_layer=False)
        self.cross = BertModel(bert(config.cross_layers, config.cross_positions))
        self.score = nn.Linear(config.width, 1)
        self.decoder = BertLMHeadModel(bert(config.decoder_layers, config.text_positions, vocabulary_size, True))
        self.word_head = BertOnlyMLMHead(text)
        self.frame_transform = BertPredictionHeadTransform(text)
        self.frame_bias = nn.Parameter(torch.zeros(feature_width))
        embeddings = self.text.embeddings
        self.decoder.bert.embeddings.word_embeddings = embeddings.word_embeddings
        self.decoder.bert.embeddings.position_embeddings = embeddings.position_embeddings
        for head in (self.word_head, self.decoder.cls):
            head.predictions.decoder.weight = embeddings.word_embeddings.weight

    def forward(self, batch: PaddedBatch) -> dict[str, Tensor]:
        text_mask, video_mask, groups = batch.text_mask, batch.video_mask, batch.groups
        clean = self.input_norm(batch.video)
        text, video = self._encode(batch.ids, clean, batch)
        pooled = _mean(text[:, 1:], text_mask[:, 1:]), _mean(video, video_mask)
        losses = {"mil_nce": bag_mil_nce(*(side.unflatten(0, (groups, -1, batch.bag_size)) for side in pooled)).mean()}
        if not (corrupted := batch.corrupted):
            return losses

        hidden = corrupted["frames"]
        text, video = self._encode(corrupted["ids"], self.input_norm(batch.video * ~hidden[..., None]), batch)
        pairs, text_slots = len(text_mask) // groups, text_mask.shape[1]
        text_places, video_places = (torch.arange(m.shape[1], device=m.device) for m in (text_mask, video_mask))
        mask = _all_pairs(text_mask, video_mask, groups)
        crossed = self.cross(
            inputs_embeds=_all_pairs(text, video, groups),
            attention_mask=mask,
            token_type_ids=_all_pairs(torch.zeros_like(text_mask), torch.ones_like(video_mask), groups),
            position_ids=torch.cat([text_places, video_places + self.video_offset])[None],
        )
        scores = self.score(crossed.pooler_output).view(-1, pairs).float()
        losses["align"] = F.cross_entropy(scores, torch.arange(pairs, device=scores.device).repeat(groups))

        states, mask = (
            t.unflatten(0, (groups, -1))[:, :: pairs + 1].flatten(0, 1) for t in (crossed.last_hidden_state, mask)
        )
        losses["mlm"] = _token_loss(self.word_head(states[:, :text_slots]), corrupted["labels"], groups)
        predictions = F.linear(self.frame_transform(states[:, text_slots:]), self.projection.weight.T, self.frame_bias)
        predictions, clean = (side.reshape(groups, -1, side.shape[-1]) for side in (predictions, clean))
        logits = (predictions @ clean.mT).masked_fill(video_mask.view(groups, 1, -1) == 0, -torch.inf)
        own_frame = torch.arange(logits.shape[1], device=hidden.device)
        losses["mfm_nce"] = _token_loss(logits, own_frame.where(hidden.view(groups, -1), IGNORED), groups)
        decoded = self.decoder(corrupted["decoder_ids"], encoder_hidden_states=states, encoder_attention_mask=mask)
        losses["lr"] = _token_loss(decoded.logits, corrupted["decoder_labels"], groups)
        return losses

    def _encode(self, ids: Tensor, features: Tensor, batch: PaddedBatch) -> tuple[Tensor, Tensor]:
        text = self.text(ids, attention_mask=batch.text_mask)
        video = self.video(inputs_embeds=self.projection(features), attention_mask=batch.video_mask)
        return text.last_hidden_state, video.last_hidden_state


def _mean(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _all_pairs(texts: Tensor, videos: Tensor, groups: int) -> Tensor:
    size = len(texts) // groups
    repeated = videos.unflatten(0, (groups, size)).repeat_interleave(size, 0).flatten(0, 1)
    return torch.cat([texts.repeat_interleave(size, 0), repeated], 1)


def _token_loss(logits: Tensor, labels: Tensor, groups: int) -> Tensor:
    each = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), ignore_index=IGNORED, reduction="none")
    return (each.view(groups, -1).sum(1) / (labels != IGNORED).view(groups, -1).sum(1).clamp(min=1)).mean()
