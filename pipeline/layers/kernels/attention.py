"""The one entry point for attention. SDPA is the reference that any other kernel must match."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipeline.config.model import Kernel
from pipeline.layers.kernels.flex import flex
from pipeline.layers.kernels.masks import AttentionMask

_SHORT_KEYS = 256
_NARROWEST_FLEX_HEAD = 16
_WIDEST_FLASH_HEAD, _FLASH_HEAD_STEP, _FLASH_BLOCK = 256, 8, 128
_OLDEST_FLASH_GPU = 8
# Not cuDNN's, which builds a plan for each new shape, and padded batches seldom repeat one.
_SDPA_ON_A_GPU = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class KeyValueCache:
    """The keys and values of the tokens decoded so far, as `(sequences, tokens, heads, head width)`."""

    def __init__(self, key: Tensor | None = None, value: Tensor | None = None, real: Tensor | None = None) -> None:
        """It may start from a padded prefix, whose tokens `real` marks."""
        self.key, self.value, self._real = key, value, real

    @property
    def visible(self) -> Tensor | None:
        if self._real is None or self.key is None:
            return None
        return F.pad(self._real, (0, self.key.shape[1] - self._real.shape[1]), value=True)[:, None, None, :]

    def follow(self, sequences: Tensor) -> None:
        """Make each sequence a copy of the one named."""
        held = self.key, self.value, self._real
        self.key, self.value, self._real = (None if part is None else part.index_select(0, sequences) for part in held)

    def append(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        self.key = key if self.key is None else torch.cat([self.key, key], 1)
        self.value = value if self.value is None else torch.cat([self.value, value], 1)
        return self.key, self.value


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: AttentionMask,
    *,
    dropout: float = 0.0,
    bias: Tensor | None = None,
    cache: KeyValueCache | None = None,
    kernel: Kernel = "sdpa",
) -> Tensor:
    """Attention over flat `(tokens, heads, head width)` tensors; the result has the shape of `query`.

    `bias` is added to the scores and broadcasts to `(sequences, heads, longest query, longest key)`. With a
    `cache`, each sequence holds one new token, which sees itself and all cached ones. SDPA serves the calls that
    the chosen kernel cannot. Both others need CUDA, and take no dropout, bias or cache. Flash also needs a full
    or causal mask, and what `flash_obstacle` asks.
    """
    if query.is_cuda and not dropout and bias is None and cache is None:
        flash = kernel in ("auto", "flash") and mask.kind != "custom"
        if flash and not flash_obstacle(query.device, query.dtype, query.shape[-1]):
            return _flash(query, key, value, mask)
        if kernel == "flex" and query.shape[-1] >= _NARROWEST_FLEX_HEAD:
            return flex(query, key, value, mask)

    key, value = mask.keys.pad(key), mask.keys.pad(value)
    visible: Tensor | None = mask.visible
    if cache is not None:
        if mask.keys.longest != 1:
            raise ValueError("a key-value cache takes one token of each sequence at a time")
        key, value = cache.append(key, value)
        visible = cache.visible
    if bias is not None:
        visible = bias.to(query.dtype) if visible is None else torch.where(visible, bias.to(query.dtype), -torch.inf)
    query, key, value = (tensor.transpose(1, 2) for tensor in (mask.queries.pad(query), key, value))
    if query.is_cpu and query.dtype == torch.bfloat16 and not dropout and key.shape[2] <= _SHORT_KEYS:
        mixed = _written_out(query, key, value, visible)
    else:
        with sdpa_kernel(_SDPA_ON_A_GPU) if query.is_cuda else nullcontext():
            mixed = F.scaled_dot_product_attention(query, key, value, attn_mask=visible, dropout_p=dropout)
    return mask.queries.unpad(mixed.transpose(1, 2))


def flash_obstacle(device: torch.device, dtype: torch.dtype, head_width: int) -> str | None:
    """Why the flash kernel cannot serve, or None if it can."""
    if device.type != "cuda" or not _has_flash(device):
        return "it needs an NVIDIA GPU from Ampere on"
    if dtype == torch.float32:
        return "it needs half precision"
    if head_width % _FLASH_HEAD_STEP or head_width > _WIDEST_FLASH_HEAD:
        return "it needs heads whose width divides by 8 and is at most 256"
    return None


def modules_with_memory(network: nn.Module) -> list[nn.Module]:
    """With those of the network's memory, which lies outside the tree that `modules` walks."""
    roots = [root for root in (network, getattr(network, "memory", None)) if root is not None]
    return [module for root in roots for module in root.modules()]


def attending_parts(network: nn.Module) -> list[Any]:
    """The modules that have an `attention_kernel` and a `head_width`."""
    return [module for module in modules_with_memory(network) if hasattr(module, "attention_kernel")]


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device) -> bool:
    return torch.cuda.get_device_properties(device).major >= _OLDEST_FLASH_GPU


def attention_probabilities(query: Tensor, key: Tensor, mask: AttentionMask) -> Tensor:
    """fp32 `(queries, heads, longest key)`, normalised over all visible keys.

    To read only some rows of the attention matrix, pass those queries with a mask from them to all the keys.
    """
    scores = torch.einsum("sqhd,skhd->shqk", mask.queries.pad(query), mask.keys.pad(key)).float()
    scores = (scores * query.shape[-1] ** -0.5).masked_fill(~mask.visible, -torch.inf)
    return mask.queries.unpad(scores.softmax(-1).transpose(1, 2))


def _written_out(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """On short sequences in bf16, two batched products are up to six times as fast as SDPA's CPU kernel."""
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if mask is not None:
        scores += mask if mask.is_floating_point() else torch.where(mask, 0, -torch.inf).to(scores.dtype)
    return scores.softmax(-1) @ value


def _flash(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    queries, keys = mask.queries, mask.keys
    window = (-1, 0) if mask.kind == "causal" else (-1, -1)
    # Bounds serve as well as the lengths, and spare cuDNN, to which torch may hand the call, a plan for each length.
    bounds = [(side.longest + _FLASH_BLOCK - 1) // _FLASH_BLOCK * _FLASH_BLOCK for side in (queries, keys)]
    mixed = varlen_attn(query, key, value, queries.offsets, keys.offsets, bounds[0], bounds[1], window_size=window)
    assert isinstance(mixed, Tensor)
    return mixed
