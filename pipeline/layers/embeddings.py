"""BERT's embeddings and the text encoder built on them."""

from torch import Tensor, nn

from pipeline.layers.attention import Pattern
from pipeline.layers.dropout import Dropout
from pipeline.layers.transformer import Encoder, LayerNorm, TransformerConfig


class Placement(nn.Module):
    """Adds a learned position and, if it has any, a type to each vector, then normalises."""

    def __init__(self, config: TransformerConfig, positions: int, types: int = 0) -> None:
        super().__init__()
        self.positions = nn.Embedding(positions, config.width)
        self.types = nn.Embedding(types, config.width) if types else None
        self.norm = LayerNorm(config.width, config.norm_eps)
        self.dropout = Dropout(config.dropout)

    def forward(self, vectors: Tensor, positions: Tensor, types: Tensor | None = None) -> Tensor:
        """Without `types`, every vector has type 0."""
        vectors = vectors.float() + self.positions(positions)
        if self.types is not None:
            vectors = vectors + self.types(positions.new_zeros(1) if types is None else types)
        return self.dropout(self.norm(vectors))


class TextEncoder(nn.Module):
    """BERT, without its pooler."""

    def __init__(self, config: TransformerConfig, vocabulary_size: int, positions: int, layers: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, config.width)
        self.placement = Placement(config, positions, types=2)
        self.encoder = Encoder(config, layers)

    def forward(self, ids: Tensor, pattern: Pattern) -> Tensor:
        return self.encoder(self.placement(self.words(ids), pattern.queries.position), pattern)
