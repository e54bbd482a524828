"""A network's gradients as one tensor, averaged over the ranks a bucket at a time while the backward pass goes on.

Torch's DDP needs autograd to visit every parameter in every pass, which costs the host more than the graphs that
compute their gradients. It also waits for the device to learn whether other ranks used a parameter that this one did
not. Here the buckets and their order are fixed, and a parameter that no rank used has a gradient of zero.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from pipeline.layers.runtime.stacks import Layer

BUCKET_BYTES = 100 * 2**20
"""A graph's gradients are ready all at once, so small buckets would only add launches."""
_ALIGNMENT = 32
"""In elements. The fused kernels load whole vectors only from aligned addresses."""
_gradient_of = operator.attrgetter("grad")


class FlatGradients:
    """Each parameter's `.grad` is a view of `flat`, with zeros between them."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        self.starts = [0, *itertools.accumulate(p.numel() + -p.numel() % _ALIGNMENT for p in parameters)]
        self.flat = parameters[0].new_zeros(self.starts[-1])
        self._views = [
            self.flat.as_strided(parameter.shape, torch.empty_like(parameter).stride(), start)
            for parameter, start in zip(parameters, self.starts, strict=False)
        ]
        self.take_back()

    @property
    def holds_all(self) -> bool:
        """False if a callback has replaced or dropped a gradient."""
        return all(map(operator.is_, map(_gradient_of, self.parameters), self._views))

    @torch.no_grad()
    def take_back(self) -> None:
        """Move such gradients into `flat`, with their values."""
        for parameter, view in () if self.holds_all else zip(self.parameters, self._views, strict=True):
            if (gradient := parameter.grad) is not view:
                parameter.grad = view.zero_() if gradient is None else view.copy_(gradient)


class Reducer:
    """Every backward pass that adds to the gradients leaves them averaged. Make it on the stream that trains.

    A bucket starts when autograd has finished with all that it will visit of the bucket's parameters and of the layers
    that hold them. So a graph, which adds to a layer's gradients itself, need only lead autograd to one of them.
    """

    def __init__(self, network: nn.Module) -> None:
        trained = [parameter for parameter in network.parameters() if parameter.requires_grad][::-1]
        self.gradients = gradients = FlatGradients(trained)
        numbers = _bucket_numbers(gradients)
        edges = [gradients.starts[numbers.index(number)] for number in range(1, numbers[-1] + 1)]
        self._buckets = gradients.flat.tensor_split(edges)
        first_awaiting = _first_bucket_awaiting(network, dict(zip(trained, numbers, strict=True)))
        # A parameter keeps its node, and so the hook, only while something else holds that node.
        self._nodes: list[Any] = [get_gradient_edge(parameter).node for parameter in trained]
        self._bucket_of = [first_awaiting[parameter] for parameter in trained]
        self._hooks = [node.register_hook(partial(self._visited, number)) for number, node in enumerate(self._nodes)]
        self._unvisited: list[set[int]] = []
        self._started: list[Any] = []
        self._accumulates, self._is_averaged = False, False

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Backward passes inside this only add to this rank's gradients."""
        self._accumulates = True
        try:
            yield
        finally:
            self._accumulates = False

    def keep_step(self) -> None:
        """Call it after each backward pass. If that reached no parameter, the other ranks are waiting for this one."""
        if not (self._accumulates or self._is_averaged):
            self.gradients.take_back()
            self._finish()
        self._is_averaged = False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _visited(self, number: int, *_: Any) -> None:
        if self._accumulates:
            return
        if not self._unvisited:
            self._begin()
        if number not in (unvisited := self._unvisited[self._bucket_of[number]]):
            raise RuntimeError(
                "a backward pass inside another one added to a gradient that may have been sent to the other ranks; "
                "give torch.utils.checkpoint use_reentrant=False"
            )
        unvisited.remove(number)
        while len(self._started) < len(self._buckets) and not self._unvisited[len(self._started)]:
            self._start_next()

    def _begin(self) -> None:
        self.gradients.take_back()
        self._unvisited = [set() for _ in self._buckets]
        coming = map(torch._C._will_engine_execute_node, self._nodes)
        for number in itertools.compress(itertools.count(), coming):
            self._unvisited[self._bucket_of[number]].add(number)
        torch.autograd.Variable._execution_engine.queue_callback(self._finish)

    def _start_next(self) -> None:
        """NCCL's stream waits for all that this one has been given so far, replayed graphs included."""
        bucket = self._buckets[len(self._started)].div_(dist.get_world_size())
        self._started.append(dist.all_reduce(bucket, async_op=True))

    def _finish(self) -> None:
        while len(self._started) < len(self._buckets):
            self._start_next()
        for reduction in self._started:
            reduction.wait()  # On a GPU the stream waits, and the host does not.
        self._unvisited, self._started, self._is_averaged = [], [], True


def _bucket_numbers(gradients: FlatGradients) -> list[int]:
    numbers, number, first = [], 0, 0
    for start in gradients.starts[:-1]:
        if (start - first) * gradients.flat.itemsize >= BUCKET_BYTES:
            number, first = number + 1, start
        numbers.append(number)
    return numbers


def _first_bucket_awaiting(network: nn.Module, buckets: dict[Tensor, int]) -> dict[Tensor, int]:
    """Buckets start in order, so whatever holds one back holds back all later ones."""
    first = dict(buckets)
    for layer in (module for module in network.modules() if isinstance(module, Layer)):
        own = [parameter for parameter in layer.parameters() if parameter in buckets]
        earliest = min((buckets[parameter] for parameter in own), default=0)
        first.update({parameter: min(first[parameter], earliest) for parameter in own})
    return first


class _Touch(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, loss: Tensor, *parameters: Tensor) -> Tensor:
        context.count = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return gradient, *[None] * context.count


def touching(loss: Tensor, network: nn.Module) -> Tensor:
    """`loss`, with a backward pass that reaches every parameter and adds to no gradient. Torch's DDP waits for all."""
    return _Touch.apply(loss, *(parameter for parameter in network.parameters() if parameter.requires_grad))
