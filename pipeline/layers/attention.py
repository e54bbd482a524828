"""The one entry point for attention. SDPA is the reference that any other kernel must match."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipeline.config.model import Kernel
from pipeline.layers.flex import flex
from pipeline.layers.packing import Packing

Kind = Literal["full", "causal", "custom"]

_SHORT_KEYS = 256
_NARROWEST_FLEX_HEAD = 16
_WIDEST_FLASH_HEAD, _FLASH_HEAD_STEP, _FLASH_BLOCK = 256, 8, 128
_OLDEST_FLASH_GPU = 8
# Not cuDNN's, which builds a plan for each new shape, and padded batches seldom repeat one.
_SDPA_ON_A_GPU = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Pattern:
    """Which keys each query sees. Sequence i of the queries attends to sequence i of the keys."""

    queries: Packing
    keys: Packing
    visible: Tensor
    """bool, broadcasting to `(sequences, 1, longest query, longest key)`."""
    kind: Kind
    pairs: int
    """Query and key pairs among real tokens, for counting FLOPs."""

    @classmethod
    def full(cls, queries: Packing, keys: Packing | None = None) -> Pattern:
        keys = keys or queries
        ours, theirs = queries.host_offsets, keys.host_offsets
        if ours is None or theirs is None:
            pairs = int((queries.lengths * keys.lengths).sum())
        else:  # NumPy is several times quicker on such small arrays.
            pairs = int(np.matmul(ours[1:] - ours[:-1], theirs[1:] - theirs[:-1], dtype=np.int64))
        return cls(queries, keys, keys.real.view(keys.sequences, 1, 1, keys.longest), "full", pairs)

    @classmethod
    def causal(cls, tokens: Packing, prefix_lengths: Tensor | None = None) -> Pattern:
        """A token sees itself, earlier tokens, and the first `prefix_lengths[i]` tokens of its sequence."""
        if prefix_lengths is None and tokens.host_offsets is not None and tokens.real.is_cpu:
            lengths = np.diff(tokens.host_offsets).astype(np.int64)
            mask = np.tri(tokens.longest, dtype=bool) | ~tokens.real.numpy()[:, None, :, None]
            return cls(tokens, tokens, torch.from_numpy(mask), "causal", int(lengths @ (lengths + 1)) // 2)
        slots = torch.arange(tokens.longest)
        visible = (slots[None, :] <= slots[:, None])[None]
        if prefix_lengths is not None:
            visible = visible | (slots < prefix_lengths[:, None])[:, None, :]
        return cls._masked(tokens, visible, "causal" if prefix_lengths is None else "custom")

    @classmethod
    def segmented(cls, tokens: Packing, segments: Tensor) -> Pattern:
        """A token sees the tokens of its sequence that have its number in `segments`, which is `(tokens,)`."""
        padded = tokens.pad(segments)
        return cls._masked(tokens, padded[:, :, None] == padded[:, None, :], "custom")

    @classmethod
    def on_device(cls, queries: Packing, keys: Packing, kind: Kind) -> Pattern:
        """A full or causal pattern that reads no value, and so counts no pairs."""
        visible = keys.real[:, None, None, :]
        if kind == "causal":
            slots = torch.arange(keys.longest, device=visible.device)
            visible = visible & (slots <= slots[:, None])
        return cls(queries, keys, visible, kind, 0)

    def part(self, sequences: range) -> Pattern:
        """For some neighbouring sequences. Its pairs are not counted."""
        queries = self.queries.part(sequences)
        keys = queries if self.keys.offsets is self.queries.offsets else self.keys.part(sequences)
        return Pattern(queries, keys, self.visible[sequences.start : sequences.stop].clone(), self.kind, 0)

    def twice(self) -> Pattern:
        """For two versions of the same sequences, one after the other."""
        queries = self.queries.twice()
        keys = queries if self.keys.offsets is self.queries.offsets else self.keys.twice()
        return Pattern(queries, keys, torch.cat([self.visible] * 2), self.kind, 2 * self.pairs)

    @classmethod
    def _masked(cls, tokens: Packing, visible: Tensor, kind: Literal["causal", "custom"]) -> Pattern:
        visible = visible & tokens.real[:, None, :]
        real_queries = tokens.real[:, :, None]
        # Rows of padding see everything: some kernels give NaN gradients for a row that sees nothing.
        return cls(tokens, tokens, (visible | ~real_queries)[:, None], kind, int((visible & real_queries).sum()))


@dataclass(frozen=True)
class Subset:
    """The rows whose final states are wanted, with the pattern from them to all tokens."""

    rows: Tensor
    pattern: Pattern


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
    pattern: Pattern,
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
    or causal pattern, and what `flash_obstacle` asks.
    """
    if query.is_cuda and not dropout and bias is None and cache is None:
        flash = kernel in ("auto", "flash") and pattern.kind != "custom"
        if flash and not flash_obstacle(query.device, query.dtype, query.shape[-1]):
            return _flash(query, key, value, pattern)
        if kernel == "flex" and query.shape[-1] >= _NARROWEST_FLEX_HEAD:
            return flex(query, key, value, pattern)

    key, value = pattern.keys.pad(key), pattern.keys.pad(value)
    mask: Tensor | None = pattern.visible
    if cache is not None:
        if pattern.keys.longest != 1:
            raise ValueError("a key-value cache takes one token of each sequence at a time")
        key, value = cache.append(key, value)
        mask = cache.visible
    if bias is not None:
        mask = bias.to(query.dtype) if mask is None else torch.where(mask, bias.to(query.dtype), -torch.inf)
    query, key, value = (tensor.transpose(1, 2) for tensor in (pattern.queries.pad(query), key, value))
    if query.is_cpu and query.dtype == torch.bfloat16 and not dropout and key.shape[2] <= _SHORT_KEYS:
        mixed = _written_out(query, key, value, mask)
    else:
        with sdpa_kernel(_SDPA_ON_A_GPU) if query.is_cuda else nullcontext():
            mixed = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=dropout)
    return pattern.queries.unpad(mixed.transpose(1, 2))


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


def attention_probabilities(query: Tensor, key: Tensor, pattern: Pattern) -> Tensor:
    """fp32 `(queries, heads, longest key)`, normalised over all visible keys.

    To read only some rows of the attention matrix, pass those queries with a pattern from them to all the keys.
    """
    scores = torch.einsum("sqhd,skhd->shqk", pattern.queries.pad(query), pattern.keys.pad(key)).float()
    scores = (scores * query.shape[-1] ** -0.5).masked_fill(~pattern.visible, -torch.inf)
    return pattern.queries.unpad(scores.softmax(-1).transpose(1, 2))


def _written_out(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """On short sequences in bf16, two batched products are up to six times as fast as SDPA's CPU kernel."""
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if mask is not None:
        scores += mask if mask.is_floating_point() else torch.where(mask, 0, -torch.inf).to(scores.dtype)
    return scores.softmax(-1) @ value


def _flash(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    queries, keys = pattern.queries, pattern.keys
    window = (-1, 0) if pattern.kind == "causal" else (-1, -1)
    # Bounds serve as well as the lengths, and spare cuDNN, to which torch may hand the call, a plan for each length.
    bounds = [(side.longest + _FLASH_BLOCK - 1) // _FLASH_BLOCK * _FLASH_BLOCK for side in (queries, keys)]
    mixed = varlen_attn(query, key, value, queries.offsets, keys.offsets, bounds[0], bounds[1], window_size=window)
    assert isinstance(mixed, Tensor)
    return mixed
