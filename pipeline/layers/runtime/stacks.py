"""Running transformer layers one after another. Every model's stacks come through here, to be split or replayed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeline.layers.kernels.masks import AttentionMask, Subset
from pipeline.layers.runtime import execution
from pipeline.layers.runtime.teams import Team


class Layer(nn.Module):
    """The unit that is compiled, recomputed in the backward pass, and sharded."""

    recompute = False

    def run(self, *inputs: Any, **options: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self, *inputs, use_reentrant=False, **options)
        return self(*inputs, **options)


class Memory(NamedTuple):
    """The flat states that a decoder attends to."""

    states: Tensor
    mask: AttentionMask


@dataclass(frozen=True)
class StackInputs:
    states: Tensor
    """Flat, `(tokens, width)`."""
    mask: AttentionMask
    rows: Tensor | None = None
    """If given, the sequences are made of these rows of `states`. The first layer projects each row only once."""
    keep: Subset | None = None
    """If given, the last layer computes and returns only this subset."""
    memory: Memory | None = None
    watch: bool = False
    """Whether to return what the layers give beside their states, which also has a row for each token."""

    def through(self, layer: Any) -> list[Tensor]:
        """One layer's outputs, its states first."""
        options = {name: value for name, value in (("rows", self.rows), ("keep", self.keep)) if value is not None}
        outputs = layer.run(self.states, self.mask, *self.memory or (), **options)
        return [outputs] if isinstance(outputs, Tensor) else list(outputs[: None if self.watch else 1])

    def through_all(self, layers: Sequence[Any]) -> list[Tensor]:
        """The last states and then, if watching, each further output of the layers, joined along its last axis."""
        states, watched = self.states, []
        for number, layer in enumerate(layers):
            states, *others = self.at(number, len(layers), states).through(layer)
            watched.append(others)
        return [states, *(torch.cat(side, -1) for side in zip(*watched, strict=True))]

    def at(self, number: int, layers: int, states: Tensor) -> StackInputs:
        """For the layer of this number, counted from 0."""
        rows, keep = None if number else self.rows, self.keep if number == layers - 1 else None
        return StackInputs(states, self.mask, rows, keep, self.memory, self.watch)

    def joined(self) -> StackInputs:
        return self if self.rows is None else replace(self, states=self.states.index_select(0, self.rows), rows=None)

    def of_sequences(self, share: range) -> StackInputs:
        tokens, keep, memory = self.mask.queries.rows_of(share), self.keep, self.memory
        states = self.states[tokens] if self.rows is None else self.states.index_select(0, self.rows[tokens])
        if keep is not None:
            keep = Subset(keep.rows[keep.mask.queries.rows_of(share)] - tokens.start, keep.mask.part(share))
        if memory is not None:
            memory = Memory(memory.states[memory.mask.keys.rows_of(share)], memory.mask.part(share))
        return StackInputs(states, self.mask.part(share), None, keep, memory, self.watch)

    @property
    def can_be_split(self) -> bool:
        masks = [self.mask, *(side.mask for side in (self.keep, self.memory) if side is not None)]
        return all(side.host_offsets is not None for mask in masks for side in (mask.queries, mask.keys))


def run_stack(layers: Iterable[nn.Module], inputs: StackInputs) -> list[Tensor]:
    """What `inputs.through_all(layers)` gives, computed as the current Execution says."""
    stack, how = list(layers), execution.current()
    if how.team is not None and inputs.can_be_split:
        return _split(stack, inputs, how.team)
    return _on_this_rank(stack, inputs)


def _split(layers: list[Any], inputs: StackInputs, team: Team) -> list[Tensor]:
    offsets = inputs.mask.queries.host_offsets
    assert offsets is not None
    share, results = team.share_of(offsets), (inputs.keep or inputs).mask.queries
    # A member without a share still runs a sequence, because sharded layers gather their weights on all ranks at once.
    outputs, own = _on_this_rank(layers, inputs.of_sequences(share or range(1))), results.rows_of(share)
    return [team.gather(output[: own.stop - own.start], own.start, results.tokens) for output in outputs]


def _on_this_rank(layers: list[Any], inputs: StackInputs) -> list[Tensor]:
    if (graphs := execution.current().graphs) is None or inputs.mask.kind == "custom" or not layers:
        return inputs.through_all(layers)
    if inputs.rows is not None and len(inputs.rows) <= len(inputs.states):
        inputs = inputs.joined()  # No row is shared, so the first layer can be like the rest.
    return graphs.run(layers, inputs)
