"""UniVL (Luo et al., 2020): a text encoder, a video encoder, a cross encoder over both, and a text decoder.

Departures from the authors' code are listed in docs/models/univl.md.
"""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.layers.decoder import TextDecoder
from pipeline.layers.embeddings import PositionEmbeddings, TextEncoder
from pipeline.layers.heads import PairScorer, TiedHead
from pipeline.layers.joining import Joint
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.pretrained import TextWeights
from pipeline.layers.transformer import Encoder, LayerNorm, Subset
from pipeline.models.common.base import Losses, Network, Work
from pipeline.models.common.pairs import Pairs, PairStates
from pipeline.models.univl.batch import CrossInputs, UniVLBatch
from pipeline.models.univl.config import UniVLConfig
from pipeline.objectives.completion import masked_frame_nce, word_loss
from pipeline.objectives.matching import bag_mil_nce, diagonal_cross_entropy


class VideoEncoder(nn.Module):
    def __init__(self, config: UniVLConfig, feature_width: int) -> None:
        super().__init__()
        self.input_norm = LayerNorm(feature_width, config.norm_eps)
        self.projection = nn.Linear(feature_width, config.width)
        self.placement = PositionEmbeddings(config, config.video_positions)
        self.encoder = Encoder(config, config.video_layers)

    def forward(self, features: Tensor, mask: AttentionMask, hidden: Tensor | None = None) -> Tensor:
        """`hidden` is bool `(frames, 1)`: frames to replace by zeros before the input norm."""
        if hidden is not None:
            features = features.masked_fill(hidden, 0)
        projected = self.projection(self.input_norm(features))
        return self.encoder(self.placement(projected, mask.queries.position), mask)


class CrossEncoder(nn.Module):
    def __init__(self, config: UniVLConfig) -> None:
        super().__init__()
        self.video_offset = config.cross_video_offset
        self.placement = PositionEmbeddings(config, config.cross_positions, types=2)
        self.encoder = Encoder(config, config.cross_layers)

    def forward(
        self,
        text_states: Tensor,
        video_states: Tensor,
        sides: UniVLBatch | Pairs,
        layout: CrossInputs | Joint,
        keep: Subset | None = None,
    ) -> Tensor:
        # A token's position does not depend on its partner, so each is embedded once for all its pairs.
        words, frames = sides.text.queries.position, sides.frames.queries.position
        positions = torch.cat([words, frames + self.video_offset])
        types = torch.cat([torch.zeros_like(words), torch.ones_like(frames)])
        states = self.placement(torch.cat([text_states, video_states]), positions, types)
        return self.encoder(states, layout.mask, layout.rows, keep)


class UniVL(Network):
    config: UniVLConfig

    def __init__(self, config: UniVLConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__(config, vocabulary_size, feature_width)
        self.text_encoder = TextEncoder(config, vocabulary_size, config.text_positions, config.text_layers)
        self.video_encoder = VideoEncoder(config, feature_width)
        self.cross_encoder = CrossEncoder(config)
        self.text_decoder = TextDecoder(
            config, config.decoder_layers, self.word_table(), self.text_encoder.placement.positions
        )
        self.word_head = TiedHead(config, self.text_encoder.words.weight)
        self.frame_head = TiedHead(config, self.video_encoder.projection.weight, transposed=True)
        self.pair_scorer = PairScorer(config.width)
        self.draw_weights(self)

    def embed_text(self, ids: Tensor, mask: AttentionMask) -> Tensor:
        return self._scaled(mask.queries.mean(self.text_encoder(ids, mask), skip_first=True))

    def embed_video(self, video: Tensor, mask: AttentionMask) -> Tensor:
        return self._scaled(mask.queries.mean(self.video_encoder(self.features(video), mask)))

    def losses(self, batch: UniVLBatch, objectives: Collection[str]) -> Losses:
        losses = Losses({}, {})
        features = self.features(batch.video)
        texts, videos = self._encode_versions(batch, features, clean="mil_nce" in objectives)
        if "mil_nce" in objectives:
            sides = batch.text.queries.mean(texts[0], skip_first=True), batch.frames.queries.mean(videos[0])
            losses.embeddings["mil_nce"] = tuple(self._scaled(s).unflatten(0, (-1, batch.bag_size)) for s in sides)
        if (cross := batch.cross) is None:
            return losses

        states = self.cross_encoder(texts[-1], videos[-1], batch, cross, cross.kept)
        if "mlm" in objectives:
            losses.by_group["mlm"] = word_loss(self.word_head, states, cross.words)
        if "mfm_nce" in objectives:
            predictions, clean = self.frame_head(cross.frames.select(states)), self.video_encoder.input_norm(features)
            losses.by_group["mfm_nce"] = masked_frame_nce(predictions, clean, cross.frame_group, cross.frames)
        if "lr" in objectives:
            memory = states[: cross.matched_tokens]
            decoded = self.text_decoder(cross.decoder_ids, cross.decoder_mask, memory, cross.decoder_to_memory)
            losses.by_group["lr"] = word_loss(self.text_decoder.head, decoded, cross.decoder_words)
        if "align" in objectives:
            scores = self.pair_scorer(states.index_select(0, cross.score_rows.flatten()))
            losses.by_group["align"] = diagonal_cross_entropy(scores.view(cross.score_rows.shape))
        return losses

    def encode_pairs(self, pairs: Pairs, features: Tensor) -> PairStates:
        text_states = self.text_encoder(pairs.ids, pairs.text)
        video_states = self.video_encoder(features, pairs.frames, pairs.hidden)
        return PairStates.of(self.cross_encoder(text_states, video_states, pairs, pairs.joint), pairs.joint)

    def pair_flops(self, pairs: Pairs) -> int:
        return self._encoder_flops(pairs.text, pairs.frames) + self.cross_encoder.encoder.flops(pairs.joint.mask)

    def encoder_parts(self) -> list[nn.Module]:
        return [self.text_encoder, self.video_encoder, self.cross_encoder]

    def word_table(self) -> Tensor:
        return self.text_encoder.words.weight

    def contrast(self, objective: str, *embeddings: Tensor) -> Tensor:
        return bag_mil_nce(*embeddings)

    def parts_trained_by(self, objectives: Collection[str]) -> list[nn.Module]:
        heads = {"mlm": self.word_head, "mfm_nce": self.frame_head, "lr": self.text_decoder, "align": self.pair_scorer}
        used = [head for objective, head in heads.items() if objective in objectives]
        return [self.text_encoder, self.video_encoder, *([self.cross_encoder] if used else []), *used]

    def load_text_weights(self, weights: TextWeights) -> None:
        weights.initialise(self.text_encoder, self.word_head)
        if self.config.cross_from_text:
            stacks = self.cross_encoder.encoder.layers, self.text_encoder.encoder.layers
            for layer, source in zip(*(list(stack)[::-1] for stack in stacks), strict=False):
                layer.load_state_dict(source.state_dict())

    def work(self, batch: UniVLBatch, objectives: Collection[str]) -> Work:
        cross, tokens = batch.cross, batch.text.queries.tokens + batch.frames.queries.tokens
        encoders = self._encoder_flops(batch.text, batch.frames)
        flops = encoders if "mil_nce" in objectives else 0
        if cross is not None:
            heads = {
                "mlm": len(cross.words) * self.word_head.flops_per_row,
                "mfm_nce": len(cross.frames) * self.frame_head.flops_per_row,
                "lr": self.text_decoder.flops(cross.decoder_mask, cross.decoder_to_memory),
                "align": 2 * cross.score_rows.numel() * self.config.width**2,
            }
            flops += encoders + self.cross_encoder.encoder.flops(cross.mask, tokens, cross.kept)
            flops += sum(cost for objective, cost in heads.items() if objective in objectives)
        return Work(tokens, 3 * flops + self.backbone_flops(batch.video))

    def _encoder_flops(self, text: AttentionMask, frames: AttentionMask) -> int:
        projection = 2 * frames.queries.tokens * self.feature_width * self.config.width
        return self.text_encoder.encoder.flops(text) + self.video_encoder.encoder.flops(frames) + projection

    def _encode_versions(self, batch: UniVLBatch, features: Tensor, clean: bool) -> tuple[Tensor, Tensor]:
        """`(versions, rows, width)` of each side: clean if asked for, then corrupted if the batch has that.

        Both versions share one forward pass, so each weight is read once and gets one gradient.
        """
        ids, text, frames, hidden = batch.ids, batch.text, batch.frames, None
        if (cross := batch.cross) is not None:
            ids, hidden = cross.masked_ids, cross.frame_selected
            if clean:
                ids, hidden = torch.cat([batch.ids, ids]), torch.cat([torch.zeros_like(hidden), hidden])
                text, frames, features = text.twice(), frames.twice(), features.repeat(2, 1)
        texts, videos = self.text_encoder(ids, text), self.video_encoder(features, frames, hidden)
        return texts.unflatten(0, (-1, len(batch.ids))), videos.unflatten(0, (-1, len(batch.video)))

    def _scaled(self, pooled: Tensor) -> Tensor:
        temperature = self.config.temperature
        return pooled if temperature is None else F.normalize(pooled, dim=-1) * temperature**-0.5
