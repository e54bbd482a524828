"""The new modules that fine-tuning adds."""

import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.layers.heads import attention_pool, fuse_logits
from pipeline.layers.kernels.dropout import Dropout
from pipeline.layers.transformer import LayerNorm
from pipeline.models.common.base import Network
from pipeline.models.common.downstream import Pooling, Views


class Classifier(nn.Module):
    """fp32 `(items, outputs)`: a linear map or, if `deep`, ClipBERT's and HERO's two layers."""

    def __init__(self, network: Network, width: int, outputs: int, pooling: Pooling, deep: bool = False) -> None:
        super().__init__()
        config, self.pooling = network.config, pooling
        self.fusion = getattr(config, "clip_fusion", "mean")
        self.attention = nn.Linear(width, 1, bias=False) if pooling == "attention" else None
        hidden = [nn.Linear(width, 2 * width), nn.GELU(), LayerNorm(2 * width, config.norm_eps)] if deep else []
        self.layers = nn.Sequential(Dropout(config.dropout), *hidden, nn.Linear(width * (1 + deep), outputs))
        network.draw_weights(self)

    def forward(self, views: Views) -> Tensor:
        states, packing = views
        if packing is None:
            return self.layers(states).float()
        if self.pooling == "logits":
            return fuse_logits(self.layers(states), packing, self.fusion)
        if self.attention is None:
            return self.layers(packing.mean(states)).float()
        return self.layers(attention_pool(states, self.attention(states), packing)).float()


class Projection(nn.Module):
    """To unit vectors. It starts as the identity, which keeps any likeness that pre-training gave two spaces."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, outputs)
        nn.init.eye_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, states: Tensor) -> Tensor:
        return F.normalize(self.linear(states).float(), dim=-1)
