"""Compiling a network a layer at a time."""

import torch
from torch import nn

from pipeline.config.sections import TrainerConfig
from pipeline.layers.transformer import Encoder, EncoderLayer, Layer

_MOST_SHAPES = 64
"""Over all of a network's encoders. Torch runs any further shape uncompiled."""


def compile_layers(network: nn.Module, trainer: TrainerConfig) -> None:
    if trainer.compile or trainer.cuda_graphs:
        for layer in network.modules():
            if isinstance(layer, Layer):
                # Only `forward`, so that the hooks with which FSDP and ZeRO gather a layer stay outside the graph.
                layer.forward = torch.compile(layer.forward, dynamic=True)
    if trainer.cuda_graphs:
        torch._dynamo.config.recompile_limit = _MOST_SHAPES
        replayed = torch.compile(EncoderLayer.on_all_tokens, dynamic=False, mode="reduce-overhead")
        for encoder in network.modules():
            if isinstance(encoder, Encoder):
                encoder.in_buckets = replayed


def begin_graphed_pass(network: nn.Module) -> None:
    """A replay overwrites the last one's outputs, so no parameter may keep one as its gradient."""
    torch.compiler.cudagraph_mark_step_begin()
    for parameter in network.parameters():
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
