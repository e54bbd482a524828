"""Each kernel on the device, against its formula written out in fp32 on the CPU."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from datamodules.workers.loading import to_device
from pipeline.config.sections import OptimizerConfig
from pipeline.core.devices import DTYPES, Precision, autocast, pick_precision
from pipeline.doctor.checks import Failed, Finding, Skipped, Trial
from pipeline.layers import vocabulary
from pipeline.layers.kernels.attention import Kernel, attend, flash_obstacle
from pipeline.layers.kernels.masks import AttentionMask
from pipeline.layers.kernels.packing import Packing
from pipeline.training.optimizer import Adam

TOLERANCE: dict[str, float] = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 5e-3}
"""Of a tensor's error, relative to its norm."""
_LENGTHS, _OTHER_LENGTHS = (1, 37, 130, 260, 8), (20, 3, 64, 129, 50)
_HEADS, _HEAD_WIDTH = 2, 64


def attention(kernel: Kernel, trial: Trial) -> Finding:
    device = trial.device()
    if kernel != "sdpa" and device.type != "cuda":
        raise Skipped("needs a GPU")
    precision = _half_precision(device)
    if kernel == "flash" and (obstacle := flash_obstacle(device, DTYPES[precision], _HEAD_WIDTH)):
        raise Skipped(obstacle)
    tokens, others = Packing.of(_LENGTHS), Packing.of(_OTHER_LENGTHS)
    segments = (tokens.position >= 20).long()
    in_sequence = tokens.sequence[:, None] == tokens.sequence
    cases = {
        "full": (AttentionMask.full(tokens), in_sequence),
        "causal": (AttentionMask.causal(tokens), in_sequence.tril()),
        "cross": (AttentionMask.full(tokens, others), tokens.sequence[:, None] == others.sequence),
        "segmented": (AttentionMask.segmented(tokens, segments), in_sequence & (segments[:, None] == segments)),
    }
    # SDPA would serve flash's segments, and flex compiles anew for each kind of mask.
    names = {"sdpa": list(cases), "flash": ["full", "causal", "cross"], "flex": ["segmented"]}[kernel]
    errors: dict[str, float] = {}
    for name in names:
        trial.doing(f"computing {name} attention")
        errors |= _attention_errors(name, kernel, *cases[name], device, precision)
    return _verdict(f"{precision}; {', '.join(names)}", errors, TOLERANCE[precision])


def _attention_errors(
    name: str, kernel: Kernel, mask: AttentionMask, visible: Tensor, device: torch.device, precision: Precision
) -> dict[str, float]:
    def written_out(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = torch.einsum("qhd,khd->hqk", query, key) / math.sqrt(_HEAD_WIDTH)
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)

    def by_kernel(*sides: Tensor) -> Tensor:
        query, key, value = (side.to(DTYPES[precision]) for side in sides)
        return attend(query, key, value, to_device(mask, device), kernel=kernel)

    queries, keys = visible.shape
    shapes = {side: (queries if side == "query" else keys, _HEADS, _HEAD_WIDTH) for side in ("query", "key", "value")}
    return _errors(f"{name} attention", by_kernel, written_out, _sampled(shapes, precision), device)


def vocabulary_loss(trial: Trial) -> Finding:
    device, predictions, words, width = trial.device(), 96, 3001, 64
    precision = pick_precision("auto", device)
    # This process ends with the check. A small limit takes the sliced path at a size that a CPU can check at once.
    vocabulary.LOGITS_AT_ONCE[device.type] = predictions * 512
    labels = torch.linspace(0, words - 1, predictions).long()

    def written_out(queries: Tensor, table: Tensor, bias: Tensor) -> Tensor:
        return -(queries @ (table / 4).T + bias).log_softmax(1)[torch.arange(predictions), labels]

    def sliced(queries: Tensor, table: Tensor, bias: Tensor) -> Tensor:
        with autocast(device, precision):
            return vocabulary.word_scores(queries, table / 4, bias, labels.to(device)).cross_entropy

    inputs = _sampled({"queries": (predictions, width), "table": (words, width), "bias": (words,)}, precision)
    trial.doing("computing the loss")
    return _verdict(precision, _errors("the loss", sliced, written_out, inputs, device), TOLERANCE[precision])


def fused_adam(trial: Trial) -> Finding:
    """Three clipped steps, and one between them that must be skipped for an infinite gradient."""
    device, config, rate = trial.device(), OptimizerConfig(), 0.1
    sampled = _sampled(dict.fromkeys(("weights", "first", "second", "third"), (70001,)), "fp32")
    start = sampled.pop("weights")
    weights = start.to(device, copy=True).requires_grad_()
    optimizer = Adam([{"params": [weights], "scale": 1.0, "weight_decay": config.weight_decay}], config)
    expected, mean, square = start, torch.zeros_like(start), torch.zeros_like(start)
    trial.doing("taking steps")
    for step, gradient in enumerate(sampled.values()):
        gradient = gradient * (step + 1)  # Adam would not notice if every step were clipped alike.
        for given in [gradient * torch.inf, gradient] if step == 1 else [gradient]:
            weights.grad = given.to(device, copy=True)
            optimizer.begin_step(step, rate)
            optimizer.clip(optimizer.gradient_norm())
            optimizer.step()
        clipped = gradient * config.max_gradient_norm / gradient.norm()
        mean, square = mean.lerp(clipped, 1 - config.beta1), square.lerp(clipped**2, 1 - config.beta2)
        spread = (square / (1 - config.beta2 ** (step + 1))).sqrt() + config.eps
        expected = expected * (1 - rate * config.weight_decay) - rate * mean / (1 - config.beta1 ** (step + 1)) / spread
    errors = {"the update": _relative_error(weights.detach().cpu() - start, expected - start)}
    return _verdict("fp32, with clipping and a skipped step", errors, TOLERANCE["fp32"])


def layers(compile: bool, trial: Trial) -> Finding:
    """A small stack against the plain path. Graphs are tried alone first, so that a broken compiler hides nothing."""
    if (device := trial.device()).type != "cuda":
        raise Skipped("compiling on a CPU takes too long" if compile else "needs a GPU")
    from pipeline.training.performance import self_check

    precision, errors = pick_precision("auto", device), {}
    paths = {"the compiled stack": False, "its graph": True} if compile else {"the stack's graph": True}
    for name, cuda_graphs in paths.items():
        trial.doing(f"running {name}")
        errors[name] = self_check.check_stacks(device, precision, compile, cuda_graphs)
    return _verdict(f"{precision}, beyond the plain path's rounding", errors, self_check.TOLERANCE[precision])


def _half_precision(device: torch.device) -> Precision:
    return "bf16" if device.type == "cpu" else pick_precision("auto", device)


def _sampled(shapes: Mapping[str, Sequence[int]], precision: Precision) -> dict[str, Tensor]:
    """fp32 values that `precision` holds exactly, so that only the kernel's own rounding counts."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator).to(DTYPES[precision]).float() for name, shape in shapes.items()
    }


def _errors(
    name: str,
    kernel: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    inputs: dict[str, Tensor],
    device: torch.device,
) -> dict[str, float]:
    """Of the result, and of the gradient of each input."""
    results = []
    for function, place in ((kernel, device), (reference, torch.device("cpu"))):
        leaves = [tensor.to(place, copy=True).requires_grad_() for tensor in inputs.values()]
        result = function(*leaves).float()
        upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(place)
        results.append([result, *torch.autograd.grad(result, leaves, upstream)])
    names = [name, *(f"the gradient of {name} for its {side}" for side in inputs)]
    return {name: _relative_error(found, expected) for name, found, expected in zip(names, *results, strict=True)}


def _relative_error(found: Tensor, expected: Tensor) -> float:
    error = ((found.detach().cpu() - expected.detach()).norm() / expected.detach().norm()).item()
    return math.inf if math.isnan(error) else error


def _verdict(summary: str, errors: dict[str, float], tolerance: float) -> Finding:
    name, worst = max(errors.items(), key=lambda item: item[1])
    if not worst <= tolerance:
        raise Failed(f"{name} has a relative error of {worst:.2g}, where {tolerance:g} is allowed")
    return Finding(summary, {"relative_error": worst})
