"""A fast path against the plain one, on the device that is about to train."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from datamodules.workers.loading import to_device
from pipeline.core.devices import Precision, autocast, generator_of, seeded
from pipeline.layers.kernels.dropout import drawing_as_if_compiled
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from pipeline.layers.transformer import Encoder, TransformerConfig
from pipeline.training.performance.fast_path import FastPath

TOLERANCE: dict[str, float] = {"fp32": 2e-3, "bf16": 5e-2, "fp16": 2e-2}
"""Of the relative error that `error_beyond_rounding` gives."""
_ROUNDING_MARGIN = 3
_NEGLIGIBLE_SHARE = 0.01

Results = dict[str, Tensor]


def results_of(network: nn.Module, loss: Callable[[], Tensor], seed: int = 0) -> Results:
    """The loss and every gradient. With one seed, every path drops the same elements."""
    network.zero_grad(set_to_none=False)
    generator_of(next(network.parameters()).device).manual_seed(seed)
    with drawing_as_if_compiled():
        (value := loss()).backward()
    trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained.items()}
    return {"the loss": value.detach().float()} | {
        f"the gradient of {name}": gradient.to(torch.float32, copy=True) for name, gradient in gradients.items()
    }


def error_beyond_rounding(fast: Results, plain: Results, exact: Results) -> tuple[float, str]:
    """The largest relative error of `fast` against fp32, less a few times the plain path's own, and where it lies.

    Half precision alone can move a gradient by a fifth where large terms cancel, so no fixed bound would do. Each
    parameter is judged apart, or a wrong layer could hide behind the larger gradients of the rest.
    """

    def distances(results: Results) -> Tensor:
        return torch.stack([(results[name] - tensor).norm() for name, tensor in exact.items()])

    sizes = torch.stack([tensor.norm() for tensor in exact.values()])
    scales = (sizes + _NEGLIGIBLE_SHARE * sizes[1:].square().mean().sqrt()).clamp(min=1e-30)
    errors = ((distances(fast) - _ROUNDING_MARGIN * distances(plain)) / scales).nan_to_num(math.inf, math.inf).tolist()
    worst = max(range(len(errors)), key=errors.__getitem__)
    return max(0.0, errors[worst]), list(exact)[worst]


def check_stacks(device: torch.device, precision: Precision, compile: bool, cuda_graphs: bool) -> float:
    return check_on_a_small_stack(FastPath("auto", compile, cuda_graphs), device, precision)[0]


def check_on_a_small_stack(path: FastPath, device: torch.device, precision: Precision) -> tuple[float, str]:
    """`error_beyond_rounding` for two BERT layers, where no real network is at hand."""
    with seeded(0):
        encoder = Encoder(TransformerConfig(128, 2, 256), 2).to(device)
        packings = [Packing.of(torch.randint(1, 60, (12,)).numpy()) for _ in range(2)]
        sampled = [
            (torch.randn(one.tokens, 128), AttentionMask.full(one), torch.randn(one.tokens, 128)) for one in packings
        ]
    other, batch = to_device(sampled, device)

    def loss(inputs: tuple[Tensor, AttentionMask, Tensor], precision: Precision) -> Tensor:
        states, mask, target = inputs
        with autocast(device, precision):
            return (encoder(states, mask) - target).square().mean(1).sum()

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        with FastPath().apply(encoder, device).active():
            exact = results_of(encoder, lambda: loss(batch, "fp32"))
            plain = results_of(encoder, lambda: loss(batch, precision))
        with path.apply(encoder, device).active():
            results_of(encoder, lambda: loss(other, precision), seed=1)
            return error_beyond_rounding(results_of(encoder, lambda: loss(batch, precision)), plain, exact)
