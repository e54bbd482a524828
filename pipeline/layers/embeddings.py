"""BERT's embeddings and the text encoder built on them."""

from torch import Tensor, nn

from datamodules.core.renaming import former_keywords
from pipeline.layers.kernels.dropout import Dropout
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.transformer import Encoder, LayerNorm, TransformerConfig


class PositionEmbeddings(nn.Module):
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
        self.placement = PositionEmbeddings(config, positions, types=2)
        self.encoder = Encoder(config, layers)

    @former_keywords(pattern="mask")
    def forward(self, ids: Tensor, mask: AttentionMask) -> Tensor:
        return self.encoder(self.placement(self.words(ids), mask.queries.position), mask)


Placement = PositionEmbeddings
"""Its former name. Stored weights still call each one `placement`."""
