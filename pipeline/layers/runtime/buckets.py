"""Rounding a batch's sizes up to a few values, as a CUDA graph's fixed shapes need.

A bucket depends on the batch alone, never on earlier ones, so a continued run computes what an unbroken one does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.layers.kernels.masks import AttentionMask, Subset
from pipeline.layers.kernels.packing import Packing
from pipeline.layers.runtime.stacks import Memory, StackInputs

_TOKEN_STEPS_IN_AN_OCTAVE, _SEQUENCE_STEPS_IN_AN_OCTAVE = 16, 4
_FEWEST_TOKENS, _FEWEST_SEQUENCES, _SHORT, _LENGTH_STEP = 256, 32, 64, 128


class Bucket(NamedTuple):
    """Room for some sequences and for fillers after them, which take up the tokens that are left."""

    tokens: int
    sequences: int
    longest: int

    def fill(self, offsets: Tensor, packing: Packing) -> None:
        """Write where `packing`'s sequences and the fillers start into `offsets`. It reads no value back."""
        fillers, spare = self.sequences - packing.sequences, self.tokens - packing.tokens
        scaled = torch.arange(packing.tokens * fillers, self.tokens * fillers + 1, spare, device=offsets.device)
        offsets[: packing.sequences + 1].copy_(packing.offsets)
        torch.div(scaled, fillers, rounding_mode="trunc", out=offsets[packing.sequences :])

    def packing(self, offsets: Tensor) -> Packing:
        return Packing.on_device(offsets.diff(), self.tokens, self.longest)


class Parts(NamedTuple):
    """All of a stack's inputs that differ from batch to batch."""

    tensors: dict[str, Tensor]
    packings: dict[str, Packing]

    @classmethod
    def of(cls, inputs: StackInputs) -> Parts:
        tensors, packings = {"states": inputs.states}, {"own": inputs.mask.queries}
        if inputs.rows is not None:
            tensors["rows"] = inputs.rows
        if inputs.keep is not None:
            tensors["kept"], packings["kept"] = inputs.keep.rows, inputs.keep.mask.queries
        if inputs.memory is not None:
            tensors["memory"], packings["memory"] = inputs.memory.states, inputs.memory.mask.keys
        return cls(tensors, packings)

    @property
    def output_rows(self) -> int:
        return self.packings.get("kept", self.packings["own"]).tokens

    def shape(self) -> Shape:
        buckets = dict(zip(self.packings, buckets_for(list(self.packings.values())), strict=True))
        rows = {name: buckets.get(name, buckets["own"]).tokens for name in self.tensors}
        if "rows" in self.tensors:
            shared, largest = len(self.tensors["states"]), buckets["own"].tokens
            rows["states"] = _rounded_up(shared, _token_step(shared, largest))
        return Shape(tuple(rows.items()), tuple(buckets.items()))


class Shape(NamedTuple):
    """The rounded sizes of some Parts, under the same names.

    Rows are added as zeros, so a filler token that is an index stands for the first row. No gradient reaches a filler,
    and no real token attends to one.
    """

    rows: tuple[tuple[str, int], ...]
    buckets: tuple[tuple[str, Bucket], ...]

    def buffers(self, like: Parts) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Room for the tensors, and for each packing's offsets."""
        tensors = {name: like.tensors[name].new_empty(rows, *like.tensors[name].shape[1:]) for name, rows in self.rows}
        return tensors, {name: like.packings[name].offsets.new_empty(one.sequences + 1) for name, one in self.buckets}

    def load(self, parts: Parts, tensors: dict[str, Tensor], offsets: dict[str, Tensor]) -> None:
        for name, fixed in tensors.items():
            copy_rows(fixed, parts.tensors[name])
        for name, bucket in self.buckets:
            bucket.fill(offsets[name], parts.packings[name])

    def inputs(self, like: StackInputs, tensors: dict[str, Tensor], offsets: dict[str, Tensor]) -> StackInputs:
        """From buffers that have been loaded."""
        packings = {name: bucket.packing(offsets[name]) for name, bucket in self.buckets}
        own, keep, memory = packings["own"], None, None
        if "kept" in packings:
            keep = Subset(tensors["kept"], AttentionMask.on_device(packings["kept"], own, "full"))
        if "memory" in packings:
            memory = Memory(tensors["memory"], AttentionMask.on_device(own, packings["memory"], "full"))
        mask = AttentionMask.on_device(own, own, like.mask.kind)
        return StackInputs(tensors["states"], mask, tensors.get("rows"), keep, memory, like.watch)


def in_buckets(inputs: StackInputs) -> StackInputs:
    parts = Parts.of(inputs)
    buffers = (shape := parts.shape()).buffers(parts)
    shape.load(parts, *buffers)
    return shape.inputs(inputs, *buffers)


def copy_rows(fixed: Tensor, rows: Tensor) -> None:
    """Fillers get zeros each time: what a diverged step left there would turn their zero gradients into NaN."""
    count = rows.shape[0]
    fixed[:count].copy_(rows)
    fixed[count:].zero_()


def buckets_for(packings: Sequence[Packing]) -> tuple[Bucket, ...]:
    """For packings of equally many sequences, which get equally many fillers."""
    lengths = [_SHORT if one.longest <= _SHORT else _rounded_up(one.longest, _LENGTH_STEP) for one in packings]
    steps = [_token_step(one.tokens, max(other.tokens for other in packings)) for one in packings]
    # Enough fillers to hold the most that rounding can add, and each gets at least one token.
    real = packings[0].sequences
    least = real + max(-(-step // (longest - 1)) for step, longest in zip(steps, lengths, strict=True))
    sequences = _rounded_up(least, _step(least, _SEQUENCE_STEPS_IN_AN_OCTAVE, _FEWEST_SEQUENCES))
    return tuple(
        Bucket(_rounded_up(one.tokens + sequences - real, step), sequences, longest)
        for one, step, longest in zip(packings, steps, lengths, strict=True)
    )


def _token_step(tokens: int, largest: int) -> int:
    """A stack's smaller sizes take the steps of its largest, which wastes little and leaves few combinations."""
    return min(_step(largest, _TOKEN_STEPS_IN_AN_OCTAVE, _FEWEST_TOKENS), _step(tokens, 1, _FEWEST_TOKENS))


def _step(size: int, steps_in_an_octave: int, least: int) -> int:
    return max(least, (1 << size.bit_length() - 1) // steps_in_an_octave)


def _rounded_up(size: int, step: int) -> int:
    return size + -size % step
