"""The weights that a new VATT starts from."""

import math

import torch
from torch import Tensor, nn

from pipeline.layers.pre_norm import RelativeBias
from pipeline.layers.transformer import Attention
from pipeline.models.vatt.encoder import T5Embedding, TokenEmbedding
from pipeline.models.vatt.positions import GridPositions

_STD_WITHIN_TWO = 0.87962566
"""Of a standard normal that is cut off at ±2."""


def glorot(module: nn.Module) -> None:
    """Glorot's scale, not BERT's, under which a projected patch would be faint beside its normalised position."""
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
    if isinstance(module, nn.Embedding):
        nn.init.normal_(module.weight, std=0.1)


@torch.no_grad()
def as_in_keras(module: nn.Module) -> None:
    """Where the authors' layers start otherwise than `glorot` has left ours."""
    if isinstance(module, Attention):
        for half in module.key_value.weight.chunk(2):
            nn.init.xavier_uniform_(half)
    if isinstance(module, GridPositions):
        _truncated_normal(module.tables, module.tables.shape[1] ** -0.5)
    if isinstance(module, TokenEmbedding | T5Embedding):
        _truncated_normal(module.aggregation, len(module.aggregation) ** -0.5 / _STD_WITHIN_TWO)
    if isinstance(module, RelativeBias):
        nn.init.uniform_(module.table, -0.05, 0.05)


def as_convolution(projection: nn.Linear, kernel_size: int) -> None:
    """Glorot's rule for the convolution that this Linear stands for, whose fan-out counts its kernel's size."""
    bound = math.sqrt(6 / (projection.in_features + kernel_size * projection.out_features))
    nn.init.uniform_(projection.weight, -bound, bound)


def _truncated_normal(tensor: Tensor, std: float) -> None:
    nn.init.trunc_normal_(tensor, std=std, a=-2 * std, b=2 * std)
