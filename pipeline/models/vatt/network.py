"""VATT (Akbari et al., 2021): transformers over raw video, audio and text that meet only in two common spaces.

Departures from the authors' code are listed in docs/models/vatt.md.
"""

import math
from collections.abc import Collection

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.core.errors import UserError
from datamodules.workers.loading import to_device
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.pre_norm import PreNormEncoder
from pipeline.layers.pretrained import TextWeights
from pipeline.models.common.base import ExactWeights, Losses, Network, Work
from pipeline.models.vatt.batch import VATTBatch
from pipeline.models.vatt.colour import recolour
from pipeline.models.vatt.config import VATTConfig
from pipeline.models.vatt.encoder import ModalityEncoder
from pipeline.models.vatt.initialisation import as_convolution, as_in_keras, glorot
from pipeline.models.vatt.tokens import Tokens, video_patches, zero_centred
from pipeline.models.vatt.video_head import NormedProjection, RunningStatistics, project_and_norm
from pipeline.objectives.matching import mil_nce

_HEAD_DEPTH = {"audio_nce": 2, "mil_nce": 3}
"""How many of the video head's projections lead to each objective's space. ReLUs lie between them."""


class VATT(Network):
    config: VATTConfig

    def __init__(self, config: VATTConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, vocabulary_size, feature_width)
        video_positions = config.time_positions, config.space_positions, config.space_positions
        patch_width = config.patch_frames * config.patch_size**2 * 3
        self.video_encoder = ModalityEncoder(config, "video", patch_width, video_positions)
        self.audio_encoder = ModalityEncoder(config, "audio", config.patch_samples, (config.audio_positions,))
        self.words = nn.Embedding(vocabulary_size, config.word_width)
        self.text_encoder = ModalityEncoder(config, "text", config.word_width, (config.text_positions,))
        self.shared_transformer = (
            PreNormEncoder(config, config.video_layers, inner_dropout=config.inner_dropout) if config.agnostic else None
        )

        fine, coarse = config.audio_space_width, config.text_space_width
        self._projections = [NormedProjection(*pair) for pair in ((config.width, fine), (fine, fine), (fine, coarse))]
        self.video_head = nn.ModuleList(self._projections)
        self.audio_head = nn.Linear(self.audio_encoder.width, fine)
        self.text_head = nn.Linear(self.text_encoder.width, coarse)
        self._running = [RunningStatistics(width) for width in (fine, fine, coarse)]
        self.keep_in_memory(nn.ModuleList(self._running))
        self.apply(glorot)
        if config.initialisation == "keras":
            self.apply(as_in_keras)
            as_convolution(self.video_encoder.embedding.projection, patch_width // 3)
            as_convolution(self.audio_encoder.embedding.projection, config.patch_samples)

    def losses(self, batch: VATTBatch, objectives: Collection[str]) -> Losses:
        """The video's side is its encoder's state: its head needs the whole pool, and so waits for `contrast`."""
        videos = self._encode_video(recolour(zero_centred(batch.video.values), batch.colour_maps), batch.video)
        others = {}
        if "audio_nce" in objectives:
            others["audio_nce"] = self._embed_audio(batch.audio), batch.audio.present.float()
        if "mil_nce" in objectives:
            others["mil_nce"] = self._embed_words(batch.text), batch.text.present.float()
        embeddings = {
            name: (videos, *(tensor.unflatten(0, (len(videos), -1)) for tensor in side))
            for name, side in others.items()
        }
        return Losses({}, embeddings, {"videos": videos.detach()})

    def contrast(self, objective: str, *embeddings: Tensor) -> Tensor:
        videos, candidates, present = embeddings
        return mil_nce(self._in_space_of(objective, videos) / self.config.temperature, candidates, present > 0)

    def after_step(self, remembered: dict[str, Tensor], weights: ExactWeights) -> None:
        self.after_step_if(torch.ones((), dtype=torch.bool, device=self.device), remembered, weights)

    def after_step_if(self, taken: Tensor, remembered: dict[str, Tensor], weights: ExactWeights) -> None:
        if (inputs := remembered.get("videos")) is None:  # The step trained only added objectives.
            return
        for number, running in enumerate(self._running):
            names = [f"video_head.{number}.{name}" for name in ("weight", "scale", "shift")]
            weight, scale, shift = (tensor for _, tensor in weights(names))
            outputs, statistics = project_and_norm(inputs, weight, scale, shift)
            running.update(*statistics, taken)
            inputs = outputs.relu()

    def embed_text(self, ids: Tensor, mask: AttentionMask) -> Tensor:
        text = mask.queries
        is_word = (text.position > 0) & (text.position < text.lengths[text.sequence] - 1)
        lengths = text.lengths.cpu().numpy() if text.host_offsets is None else np.diff(text.host_offsets)
        words = torch.nonzero_static(is_word, size=text.tokens - 2 * text.sequences)[:, 0]
        tokens = Tokens.of_words(ids.index_select(0, words), (lengths - 2).tolist(), self.config)
        return self._embed_words(to_device(tokens, ids.device))

    def embed_video(self, video: Tensor, mask: AttentionMask) -> Tensor:
        """Each row of `video` is one clip, with all its tokens. A span's embedding is the mean of its clips'."""
        project = self._in_space_of if self.config.normalise_clips else self._through_head
        return F.normalize(mask.queries.mean(project("mil_nce", self.encode_clips(video))), dim=-1)

    def encode_clips(self, video: Tensor) -> Tensor:
        tokens = self._all_tokens(video)
        return self._encode_video(zero_centred(tokens.values), to_device(tokens, video.device))

    def clip_states(self, video: Tensor, mask: AttentionMask) -> Tensor:
        return mask.queries.mean(self.encode_clips(video))

    def clip_flops(self, video: Tensor) -> int:
        one_row = torch.zeros(1, *video.shape[1:], dtype=video.dtype)
        return len(video) * self.video_encoder.flops(self._all_tokens(one_row), self.shared_transformer)

    def encoder_parts(self) -> list[nn.Module]:
        return [part for part in (self.video_encoder, self.shared_transformer) if part is not None]

    def _all_tokens(self, video: Tensor) -> Tokens:
        patches, grid = video_patches(video, self.config)
        return Tokens.of(patches.flatten(0, 1), [np.arange(math.prod(grid))] * len(video), grid)

    def parts_trained_by(self, objectives: Collection[str]) -> list[nn.Module]:
        parts = [self.video_encoder, *self._projections[: max(_HEAD_DEPTH[name] for name in objectives)]]
        if self.shared_transformer is not None:
            parts.append(self.shared_transformer)
        if "audio_nce" in objectives:
            parts += [self.audio_encoder, self.audio_head]
        if "mil_nce" in objectives:
            parts += [self.text_encoder, self.text_head]
            if not (self.config.word_vectors or self.config.text_weights or self.config.freeze_words):
                parts.append(self.words)
        return parts

    @torch.no_grad()
    def load_text_weights(self, weights: TextWeights) -> None:
        """Only the word table, in place of word2vec's. BERT's post-norm layers do not fit."""
        table = weights.tensors["embeddings.word_embeddings.weight"]
        if (width := table.shape[1]) != self.config.word_width:
            raise UserError(f"the word vectors of {weights.name} are {width} wide; add --model.word_width {width}")
        self.words.weight.copy_(table)

    def work(self, batch: VATTBatch, objectives: Collection[str]) -> Work:
        shared = self.shared_transformer
        tokens, flops = len(batch.video.values), self.video_encoder.flops(batch.video, shared)
        for name, encoder, head, side, learned in (
            ("audio_nce", self.audio_encoder, self.audio_head, batch.audio, False),
            ("mil_nce", self.text_encoder, self.text_head, batch.text, self.words.weight.requires_grad),
        ):
            if name in objectives:
                heads = len(batch.colour_maps) * sum(p.flops_per_row for p in self._projections[: _HEAD_DEPTH[name]])
                heads += 2 * side.joint.mask.keys.sequences * head.in_features * head.out_features
                tokens += len(side.values)
                flops += encoder.flops(side, shared, learned) + 3 * heads
        return Work(tokens, flops)

    def _encode_video(self, pixels: Tensor, tokens: Tokens) -> Tensor:
        return self.video_encoder.encode(pixels.flatten(1), tokens, self.shared_transformer)

    def _embed_audio(self, tokens: Tokens) -> Tensor:
        states = self.audio_encoder.encode(tokens.values, tokens, self.shared_transformer)
        return F.normalize(self.audio_head(states).float(), dim=-1)

    def _embed_words(self, tokens: Tokens) -> Tensor:
        states = self.text_encoder.encode(self.words(tokens.values), tokens, self.shared_transformer)
        return F.normalize(self.text_head(states).float(), dim=-1)

    def _in_space_of(self, objective: str, videos: Tensor) -> Tensor:
        return F.normalize(self._through_head(objective, videos), dim=-1)

    def _through_head(self, objective: str, videos: Tensor) -> Tensor:
        # Fine-tuning keeps the running statistics, as a micro-batch's own would depend on the cluster.
        pretrains = self.training and self.task is None
        for number in range(_HEAD_DEPTH[objective]):
            running = None if pretrains else (self._running[number].mean, self._running[number].variance)
            videos = self._projections[number](videos.relu() if number else videos, running)
        return videos
