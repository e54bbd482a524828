"""Whole stacks of layers as CUDA graphs: one launch for the forward pass, and one for the backward pass.

A graph reads and writes fixed addresses. So inputs are copied in, and outputs are copied out, and the backward graph
adds to the parameters' `.grad` itself. Those gradients must be zeroed in place. If one is replaced, or a weight moves,
the stack is captured again. Autograd still visits each parameter afterwards, which is how DDP learns that it is ready.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.layers.attention import Pattern
from pipeline.layers.buckets import Bucket, buckets_for
from pipeline.layers.packing import Packing
from pipeline.layers.stacks import Memory, StackInputs

T = TypeVar("T")

MOST_SHAPES = 32
"""Of one use of one stack. Any further shape runs the same kernels, launched one by one."""


class Recorder:
    """Captures graphs that share their memory, and so must take turns."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, _capture_stream(device), torch.cuda.graph_pool_handle()

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """For warming up and recording, neither of which may use up the pass's random numbers."""
        main, collects = torch.cuda.current_stream(self._device), gc.isenabled()
        self._stream.wait_stream(main)
        gc.disable()  # Freeing an old graph would spoil the capture that is under way.
        try:
            with torch.cuda.stream(self._stream), torch.random.fork_rng([self._device]):
                yield
        finally:
            if collects:
                gc.enable()
            main.wait_stream(self._stream)

    def record(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """What runs `function`'s kernels again, and the tensors that they write."""
        graph = torch.cuda.CUDAGraph()
        try:
            # Only this thread is held to the rules of a capture: the loader's goes on pinning memory.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                results = function()
        except RuntimeError:
            # A capture that fails leaves the random generator waiting for its end, and one that succeeds frees it.
            with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), None, self._stream, "thread_local"):
                torch.zeros(1, device=self._device)
            raise
        return graph.replay, results


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, as cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


class Graphs:
    """The graphs of one network, captured as their shapes turn up."""

    def __init__(self) -> None:
        self._stacks: dict[tuple[nn.Module, ...], _Stack] = {}

    def run(self, layers: Sequence[nn.Module], inputs: StackInputs) -> list[Tensor]:
        if (key := tuple(layers)) not in self._stacks:
            self._stacks[key] = _Stack(layers)
        return self._stacks[key].run(inputs)


class _Stack:
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._layers = layers
        self._weights = [parameter for layer in layers for parameter in layer.parameters()]
        self._trained = [parameter for parameter in self._weights if parameter.requires_grad]
        self._addresses: list[int] = []
        self._uses: dict[bool, list[_Use]] = {}

    def run(self, inputs: StackInputs) -> list[Tensor]:
        tensors, packings = _sides_of(inputs)
        wanted = tuple(tensor.requires_grad and torch.is_grad_enabled() for tensor in tensors)
        trains = torch.is_grad_enabled() and (bool(self._trained) or any(wanted))
        buckets, use = buckets_for(packings), self._free_use(trains)
        kinds = tuple((tensor.dtype, tensor.shape[1:]) for tensor in tensors)
        key = buckets, kinds, wanted, inputs.pattern.kind, inputs.watch, self._layers[0].training
        if key not in use.shapes:
            if not use.make_room(sum(bucket.tokens for bucket in buckets), inputs.states.device):
                return self._without_a_graph(inputs, buckets)
            use.shapes[key] = _Captured(self._layers, inputs, buckets, wanted, trains, use.recorder)
        if not trains:
            return use.shapes[key].forward(tensors, packings)
        replay = _Replay(use.shapes[key], packings)
        use.taken_by = weakref.ref(replay)
        return list(_Replayed.apply(replay, *tensors, *self._trained))

    def _free_use(self, trains: bool) -> _Use:
        for parameter in self._trained:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        fixed: list[Any] = [*self._weights, *(parameter.grad for parameter in self._trained)]
        if (addresses := [tensor.data_ptr() for tensor in fixed]) != self._addresses:
            self._addresses, self._uses = addresses, {}  # DDP moves gradients into its buckets in the first step.
        uses = self._uses.setdefault(trains, [])
        if all(use.taken for use in uses):
            uses.append(_Use())
        return next(use for use in uses if not use.taken)

    def _without_a_graph(self, inputs: StackInputs, buckets: Sequence[Bucket]) -> list[Tensor]:
        padded, offsets = [], []
        for tensor, packing, bucket in zip(*_sides_of(inputs), buckets, strict=True):
            padded.append(F.pad(tensor, (0, 0, 0, bucket.tokens - len(tensor))))
            offsets.append(packing.offsets.new_empty(bucket.sequences + 1))
            bucket.fill(offsets[-1], packing)
        outputs = _in_buckets(inputs, buckets, padded, offsets).through_all(self._layers)
        return [output[: len(inputs.states)] for output in outputs]


class _Use:
    """A pass may use a stack several times, and each use keeps its own activations until its backward pass."""

    recorder: Recorder

    def __init__(self) -> None:
        self.shapes: dict[Any, _Captured] = {}
        self.taken_by: Callable[[], _Replay | None] = lambda: None
        self._most_tokens = 0

    @property
    def taken(self) -> bool:
        return (replay := self.taken_by()) is not None and not replay.done

    def make_room(self, tokens: int, device: torch.device) -> bool:
        """Smaller shapes fit in the memory of the largest, if that is captured first. So a larger one starts anew."""
        if tokens > self._most_tokens or not self.shapes:
            self.shapes, self.recorder, self._most_tokens = {}, Recorder(device), tokens
        return len(self.shapes) < MOST_SHAPES


class _StandIn:
    """A layer with aliases for its parameters, which keep DDP's hooks and the main stream out of a capture."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._aliases = {name: nn.Parameter(p.detach(), p.requires_grad) for name, p in layer.named_parameters()}
        self.trained = [alias for alias in self._aliases.values() if alias.requires_grad]

    def run(self, *inputs: Any) -> Any:
        return torch.func.functional_call(self._layer, self._aliases, inputs)


class _Captured:
    """One stack at one shape."""

    def __init__(
        self,
        layers: Sequence[nn.Module],
        like: StackInputs,
        buckets: Sequence[Bucket],
        wanted: Sequence[bool],
        trains: bool,
        recorder: Recorder,
    ) -> None:
        tensors, packings = _sides_of(like)
        self._buckets, self._wanted = buckets, wanted
        self._inputs = [t.new_empty(bucket.tokens, t.shape[1]) for t, bucket in zip(tensors, buckets, strict=True)]
        self._offsets = [packings[0].offsets.new_empty(bucket.sequences + 1) for bucket in buckets]
        self._load(tensors, packings)
        self._parameters = [p for layer in layers for p in layer.parameters() if p.requires_grad]
        self._sums: list[Any] = [parameter.grad for parameter in self._parameters]
        stand_ins = [_StandIn(layer) for layer in layers]
        leaves = [tensor.detach().requires_grad_(needs) for tensor, needs in zip(self._inputs, wanted, strict=True)]
        sources = [leaf for leaf in leaves if leaf.requires_grad]

        def bucketed() -> StackInputs:
            return _in_buckets(like, buckets, leaves, self._offsets)

        def backward(outputs: list[Tensor]) -> Sequence[Tensor]:
            aliases = [alias for layer in stand_ins for alias in layer.trained]
            gradients = _gradients(outputs, [*sources, *aliases], self._upstream)
            if aliases:
                torch._foreach_add_(self._sums, gradients[len(sources) :])
            return gradients[: len(sources)]

        with recorder.preparing():
            _warm_up(stand_ins, bucketed())
            self._forward, outputs = recorder.record(lambda: bucketed().through_all(stand_ins))
        self._outputs = [output.detach() for output in outputs]
        if trains:
            self._upstream = [torch.empty_like(output) for output in self._outputs]
            with recorder.preparing():
                self._backward, self._downstream = recorder.record(lambda: backward(outputs))

    def forward(self, tensors: Sequence[Tensor], packings: Sequence[Packing]) -> list[Tensor]:
        self._load(tensors, packings)
        self._forward()
        return [output[: len(tensors[0])].clone() for output in self._outputs]

    def backward(self, upstream: Sequence[Tensor], packings: Sequence[Packing]) -> list[Tensor | None]:
        """The gradients of the inputs, and None for each parameter."""
        if any(parameter.grad is not total for parameter, total in zip(self._parameters, self._sums, strict=True)):
            raise RuntimeError(
                "a gradient was replaced between a forward and a backward pass that are CUDA graphs; "
                "zero gradients in place, or use --trainer.cuda_graphs false"
            )
        for fixed, gradient in zip(self._upstream, upstream, strict=True):
            _copy_rows(fixed, gradient)
        self._backward()
        downstream = iter(self._downstream)
        sides = zip(self._wanted, packings, strict=True)
        gradients = [next(downstream)[: packing.tokens].clone() if needs else None for needs, packing in sides]
        return [*gradients, *[None] * len(self._parameters)]

    @torch.no_grad()
    def _load(self, tensors: Sequence[Tensor], packings: Sequence[Packing]) -> None:
        for number, bucket in enumerate(self._buckets):
            _copy_rows(self._inputs[number], tensors[number])
            bucket.fill(self._offsets[number], packings[number])


@dataclass
class _Replay:
    captured: _Captured
    packings: Sequence[Packing]
    done: bool = False


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: _Replay, *tensors_and_parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.replay = replay
        return tuple(replay.captured.forward(tensors_and_parameters[: len(replay.packings)], replay.packings))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        replay = ctx.replay
        if replay.done:
            raise RuntimeError("a CUDA graph's backward pass runs only once; use --trainer.cuda_graphs false")
        replay.done = True
        return None, *replay.captured.backward(upstream, replay.packings)


def _sides_of(inputs: StackInputs) -> tuple[list[Tensor], list[Packing]]:
    if inputs.memory is None:
        return [inputs.states], [inputs.pattern.queries]
    return [inputs.states, inputs.memory.states], [inputs.pattern.queries, inputs.memory.pattern.keys]


def _in_buckets(
    like: StackInputs, buckets: Sequence[Bucket], tensors: Sequence[Tensor], offsets: Sequence[Tensor]
) -> StackInputs:
    own, *other = (bucket.packing(starts) for bucket, starts in zip(buckets, offsets, strict=True))
    memory = Memory(tensors[1], Pattern.on_device(own, other[0], "full")) if other else None
    return StackInputs(tensors[0], Pattern.on_device(own, own, like.pattern.kind), memory=memory, watch=like.watch)


def _copy_rows(fixed: Tensor, rows: Tensor) -> None:
    """Fillers get zeros each time: what a diverged pass left there would turn their zero gradients into NaN."""
    fixed[: len(rows)].copy_(rows)
    fixed[len(rows) :].zero_()


def _warm_up(layers: Sequence[_StandIn], inputs: StackInputs) -> None:
    """Compiling and tuning cannot be captured. They happen here, a layer at a time so as to need little memory."""
    for layer in layers:
        outputs = inputs.through(layer)
        if outputs[0].requires_grad:
            sources = [tensor for tensor in _sides_of(inputs)[0] if tensor.requires_grad]
            _gradients(outputs, [*sources, *layer.trained], [torch.zeros_like(output) for output in outputs])
        inputs = replace(inputs, states=outputs[0].detach().requires_grad_(outputs[0].requires_grad))


def _gradients(outputs: Sequence[Tensor], sources: Sequence[Tensor], upstream: Sequence[Tensor]) -> Sequence[Tensor]:
    with torch.autocast(outputs[0].device.type, enabled=False):  # As in any other backward pass.
        return torch.autograd.grad(outputs, sources, upstream)
