"""HERO's three encoders and the small parts around them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.layers.embeddings import PositionEmbeddings, TextEncoder
from pipeline.layers.heads import attention_pool
from pipeline.layers.joining import Joint
from pipeline.layers.kernels.dropout import Dropout
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from pipeline.layers.transformer import Attention, Encoder, LayerNorm, Subset, attention_flops
from pipeline.models.hero.config import HEROConfig
from pipeline.objectives.completion import dot_products


class CrossModalEncoder(TextEncoder):
    """RoBERTa. Called as it is, it reads text alone; `fuse` reads each subtitle with its frames."""

    def __init__(self, config: HEROConfig, vocabulary_size: int) -> None:
        super().__init__(config, vocabulary_size, config.text_positions, config.text_layers)
        self.placement.norm.eps = config.outer_norm_eps

    def type_vector(self, device: torch.device) -> Tensor:
        """`(1, width)`. Words and frames have the same type."""
        assert self.placement.types is not None
        return self.placement.types(torch.zeros(1, dtype=torch.long, device=device))

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.placement(self.words(ids), positions)

    def fuse(self, parts: list[Tensor], joint: Joint, keep: Subset | None = None) -> Tensor:
        return self.encoder(torch.cat(parts), joint.mask, joint.rows, keep)


class FrameEmbedding(nn.Module):
    def __init__(self, config: HEROConfig, feature_width: int) -> None:
        super().__init__()
        self.input_norm = LayerNorm(feature_width, config.outer_norm_eps)
        self.projection = nn.Linear(feature_width, config.width)
        self.placement = PositionEmbeddings(config.outer, config.subtitle_frame_positions)

    def forward(self, features: Tensor, positions: Tensor, type_vector: Tensor) -> Tensor:
        return self.placement(self.projection(self.input_norm(features)).float() + type_vector, positions)


class FrameMasks(nn.Module):
    """The learned vectors that stand for a hidden frame: one for each of its two paths to the timeline."""

    def __init__(self, feature_width: int) -> None:
        super().__init__()
        self.cross_modal = nn.Parameter(0.02 * torch.randn(1, feature_width))
        self.residual = nn.Parameter(0.02 * torch.randn(1, feature_width))

    def forward(self, features: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return torch.where(hidden, self.cross_modal, features), torch.where(hidden, self.residual, features)


class Projection(nn.Module):
    def __init__(self, config: HEROConfig, inputs: int) -> None:
        super().__init__()
        self.norm = LayerNorm(inputs, config.outer_norm_eps)
        self.dropout = Dropout(config.dropout)
        self.linear = nn.Linear(inputs, config.width)

    def forward(self, vectors: Tensor) -> Tensor:
        return F.relu(self.linear(self.dropout(self.norm(vectors)))).float()


class TemporalEncoder(nn.Module):
    def __init__(self, config: HEROConfig) -> None:
        super().__init__()
        self.placement = PositionEmbeddings(config.outer, config.temporal_positions)
        self.encoder = Encoder(config, config.temporal_layers)

    def forward(self, fused: Tensor, timeline: AttentionMask) -> Tensor:
        return self.encoder(self.placement(fused, timeline.queries.position), timeline)


class QueryEncoder(nn.Module):
    """Makes one vector of a query's word states: self-attention without a feed-forward, then a weighted mean."""

    def __init__(self, config: HEROConfig) -> None:
        super().__init__()
        self.config = config
        self.projection = Projection(config, config.width)
        self.placement = PositionEmbeddings(config.outer, config.query_positions)
        self.attention = Attention(config)
        self.score = nn.Linear(config.width, 1, bias=False)

    def forward(self, states: Tensor, mask: AttentionMask) -> Tensor:
        """fp32 `(queries, width)`."""
        tokens = mask.queries
        states = self.placement(self.projection(states), tokens.position)
        states = self.attention(states, states, mask)
        return attention_pool(states, self.score(states), tokens)

    def flops(self, mask: AttentionMask) -> int:
        tokens = mask.queries.tokens
        return 2 * tokens * self.config.width**2 + attention_flops(self.config, mask, tokens, tokens)


class SpanHead(nn.Module):
    """Finds where a query's likeness to the frames rises and falls, with one convolution for each edge."""

    def __init__(self, config: HEROConfig) -> None:
        super().__init__()
        self.query = nn.Linear(config.width, config.width)
        self.edges = nn.Conv1d(1, 2, config.span_kernel, padding=config.span_kernel // 2, bias=False)

    def forward(self, queries: Tensor, frames: Tensor, timeline: Packing) -> Tensor:
        """`(clips * queries, 2, longest)` start and end logits, from `(clips, queries, width)` and flat frames."""
        scores = dot_products(self.query(queries), timeline.pad(frames))
        logits = self.edges(scores.flatten(0, 1)[:, None]).float().unflatten(0, scores.shape[:2])
        return logits.masked_fill(~timeline.real[:, None, None], -torch.inf).flatten(0, 1)
