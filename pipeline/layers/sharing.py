"""Smaller networks in which one transformer layer serves in several places."""

from collections import defaultdict

from torch import nn

from pipeline.layers.kernels.attention import attending_parts
from pipeline.layers.runtime.stacks import Layer


def share_layers(network: nn.Module, across_layers: bool, across_modalities: bool) -> None:
    """Across layers, a stack repeats its first. Across modalities, stacks of one kind take the deepest one's layers."""
    lists = (part for part in network.modules() if isinstance(part, nn.ModuleList))
    alike: defaultdict[object, list[nn.ModuleList]] = defaultdict(list)
    for stack in (some for some in lists if len(some) and isinstance(some[0], Layer)):
        shapes = tuple((name, weight.shape) for name, weight in stack[0].named_parameters())
        kind = type(stack[0]), shapes, tuple(part.head_width for part in attending_parts(stack[0]))
        alike[kind if across_modalities else stack].append(stack)
    for stacks in alike.values():
        layers = max((list(stack) for stack in stacks), key=len)
        for stack in stacks:
            for number in range(len(stack)):
                stack[number] = layers[0 if across_layers else number]
