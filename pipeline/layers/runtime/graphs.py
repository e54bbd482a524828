"""Whole stacks of layers as CUDA graphs: one launch for the forward pass, and one for the backward pass.

A graph reads and writes fixed addresses. So inputs are copied in, and outputs are copied out, and the backward graph
adds to the parameters' `.grad` itself. Those gradients must be zeroed in place. If one is replaced, or a weight moves,
the stack is captured again. Autograd visits one parameter of each layer afterwards, which tells a Reducer that all of
the layer's gradients are ready. Torch's DDP would not know that, and must not be given a network that has graphs.
"""

from __future__ import annotations

import gc
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pipeline.layers.runtime.buckets import Parts, Shape, copy_rows, in_buckets
from pipeline.layers.runtime.stacks import StackInputs

T = TypeVar("T")

MOST_SHAPES = 32
"""Of one use of one stack. Any further shape runs the same kernels, launched one by one."""
_gradient_of, _requires_grad = operator.attrgetter("grad"), operator.attrgetter("requires_grad")


class Recorder:
    """Captures graphs that share their memory, and so must take turns."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, _capture_stream(device), torch.cuda.graph_pool_handle()

    @staticmethod
    def serves(device: torch.device) -> bool:
        return device.type == "cuda"

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """For warming up and recording, neither of which may use up the forward pass's random numbers."""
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
        # So that cuBLAS takes its workspace from the pool. One that graphs share is freed with the first to go.
        torch._C._cuda_clearCublasWorkspaces()
        try:
            # Only this thread is held to the rules of a capture: the loader's goes on pinning memory.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                results = function()
        except RuntimeError:
            # A capture that fails leaves the random generator waiting for its end, and one that succeeds frees it.
            with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), None, self._stream, "thread_local"):
                torch.zeros(1, device=self._device)
            raise
        finally:
            torch._C._cuda_clearCublasWorkspaces()
        return graph.replay, results


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, as the allocator reuses a block only on its own stream."""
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
        self._by_layer = [list(layer.parameters()) for layer in layers]
        self._addresses: list[int] = []
        self._uses: dict[bool, list[_Use]] = {}

    def run(self, inputs: StackInputs) -> list[Tensor]:
        parts, tracks = Parts.of(inputs), torch.is_grad_enabled()
        wanted = tuple(name for name, tensor in parts.tensors.items() if tracks and tensor.requires_grad)
        trains = tracks and bool(self._trained or wanted)
        shape, use = parts.shape(), self._free_use(trains)
        kinds = tuple((tensor.dtype, tensor.shape[1:]) for tensor in parts.tensors.values())
        key = shape, kinds, wanted, inputs.mask.kind, inputs.watch, self._layers[0].training
        if (captured := use.shapes.get(key)) is None:
            if not use.make_room(sum(rows for _, rows in shape.rows), inputs.states.device):
                return [output[: parts.output_rows] for output in in_buckets(inputs).through_all(self._layers)]
            captured = use.shapes[key] = _Captured(self._layers, inputs, shape, wanted, trains, use.recorder)
        if not trains:
            return captured.forward(parts)
        visited = [first for own in self._by_layer for first in islice(filter(_requires_grad, own), 1)]
        replay = _Replay(captured, [parts.tensors[name].shape[0] for name in wanted], len(visited))
        use.taken_by = weakref.ref(replay)
        return list(_Replayed.apply(replay, parts, *(parts.tensors[name] for name in wanted), *visited))

    def _free_use(self, trains: bool) -> _Use:
        for parameter in self._trained:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        addresses = list(map(Tensor.data_ptr, chain(self._weights, map(_gradient_of, self._trained))))
        if addresses != self._addresses:
            self._addresses, self._uses = addresses, {}
        uses = self._uses.setdefault(trains, [])
        if all(use.taken for use in uses):
            uses.append(_Use())
        return next(use for use in uses if not use.taken)


class _Use:
    """A forward pass may use a stack several times, and each use keeps its own activations until its backward pass."""

    recorder: Recorder

    def __init__(self) -> None:
        self.shapes: dict[Any, _Captured] = {}
        self.taken_by: Callable[[], _Replay | None] = lambda: None
        self._most_tokens = 0

    @property
    def taken(self) -> bool:
        return (replay := self.taken_by()) is not None and replay.captured is not None

    def make_room(self, tokens: int, device: torch.device) -> bool:
        """Smaller shapes fit in the memory of the largest, if that is captured first. So a larger one starts anew."""
        if tokens > self._most_tokens or not self.shapes:
            self.shapes, self.recorder, self._most_tokens = {}, Recorder(device), tokens
        return len(self.shapes) < MOST_SHAPES


class _StandIn:
    """A layer with aliases for its parameters, which keep a Reducer's hooks and the main stream out of a capture."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._aliases: dict[str, Tensor] = {
            n: nn.Parameter(p.detach(), p.requires_grad) for n, p in layer.named_parameters()
        }
        self.trained = [alias for alias in self._aliases.values() if alias.requires_grad]

    def run(self, *inputs: Any, **options: Any) -> Any:
        return torch.func.functional_call(self._layer, self._aliases, inputs, options)


class _Captured:
    """One stack at one shape."""

    def __init__(
        self,
        layers: Sequence[nn.Module],
        like: StackInputs,
        shape: Shape,
        wanted: Sequence[str],
        trains: bool,
        recorder: Recorder,
    ) -> None:
        self._shape, (self._tensors, self._offsets) = shape, shape.buffers(Parts.of(like))
        with torch.no_grad():
            shape.load(Parts.of(like), self._tensors, self._offsets)
        # A layer that the stack repeats counts once, or two additions to its gradient would race in one kernel.
        distinct = {layer: _StandIn(layer) for layer in layers}
        self._parameters = [p for layer in distinct for p in layer.parameters() if p.requires_grad]
        self._sums: list[Any] = [parameter.grad for parameter in self._parameters]
        stand_ins = [distinct[layer] for layer in layers]
        leaves = {name: tensor.detach().requires_grad_(name in wanted) for name, tensor in self._tensors.items()}
        sources = [leaves[name] for name in wanted]

        def bucketed() -> StackInputs:
            return shape.inputs(like, leaves, self._offsets)

        def backward(outputs: list[Tensor]) -> Sequence[Tensor]:
            aliases = [alias for layer in distinct.values() for alias in layer.trained]
            gradients = _gradients(outputs, [*sources, *aliases], self._upstream)
            if aliases:
                torch._foreach_add_(self._sums, list(gradients[len(sources) :]))
            return gradients[: len(sources)]

        with recorder.preparing():
            _warm_up(stand_ins, bucketed())
            self._forward, outputs = recorder.record(lambda: bucketed().through_all(stand_ins))
        self._outputs = [output.detach() for output in outputs]
        if trains:
            self._upstream = [torch.empty_like(output) for output in self._outputs]
            with recorder.preparing():
                self._backward, self._downstream = recorder.record(lambda: backward(outputs))

    @torch.no_grad()
    def forward(self, parts: Parts) -> list[Tensor]:
        self._shape.load(parts, self._tensors, self._offsets)
        self._forward()
        return [output[: parts.output_rows].clone() for output in self._outputs]

    def backward(self, upstream: Sequence[Tensor], rows: Sequence[int]) -> list[Tensor]:
        """The gradients of the inputs that have these numbers of rows."""
        if not all(map(operator.is_, map(_gradient_of, self._parameters), self._sums)):
            raise RuntimeError(
                "a gradient was replaced between a forward and a backward pass that are CUDA graphs; "
                "zero gradients in place, or use --trainer.cuda_graphs false"
            )
        for fixed, gradient in zip(self._upstream, upstream, strict=True):
            copy_rows(fixed, gradient)
        self._backward()
        return [gradient[:count].clone() for gradient, count in zip(self._downstream, rows, strict=True)]


@dataclass
class _Replay:
    captured: _Captured | None
    """None after the backward pass, so that a loss which is kept does not keep a graph's memory."""
    rows: Sequence[int]
    visited_parameters: int


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: _Replay, parts: Parts, *inputs_and_parameters: Tensor) -> tuple[Tensor, ...]:
        assert replay.captured is not None
        ctx.replay = replay
        return tuple(replay.captured.forward(parts))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        captured, ctx.replay.captured = ctx.replay.captured, None
        if captured is None:
            raise RuntimeError("a CUDA graph's backward pass runs only once; use --trainer.cuda_graphs false")
        return None, None, *captured.backward(upstream, ctx.replay.rows), *[None] * ctx.replay.visited_parameters


def _warm_up(layers: Sequence[_StandIn], inputs: StackInputs) -> None:
    """Compiling and tuning cannot be captured. They happen here, a layer at a time so as to need little memory."""
    states = inputs.states
    for number, layer in enumerate(layers):
        own = inputs.at(number, len(layers), states)
        outputs = own.through(layer)
        if outputs[0].requires_grad:
            sources = [tensor for tensor in Parts.of(own).tensors.values() if tensor.requires_grad]
            _gradients(outputs, [*sources, *layer.trained], [torch.zeros_like(output) for output in outputs])
        states = outputs[0].detach().requires_grad_(outputs[0].requires_grad)


def _gradients(outputs: Sequence[Tensor], sources: Sequence[Tensor], upstream: Sequence[Tensor]) -> Sequence[Tensor]:
    with torch.autocast(outputs[0].device.type, enabled=False):  # As in any other backward pass.
        return torch.autograd.grad(outputs, sources, upstream)
