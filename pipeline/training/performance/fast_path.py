"""The ways to run a network's layers, which of them a device gets, and why."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from datamodules.core.errors import UserError
from pipeline.config.sections import TrainerConfig
from pipeline.core.devices import DTYPES, Precision
from pipeline.layers.kernels.attention import Kernel, attending_parts, flash_obstacle, modules_with_memory
from pipeline.layers.runtime import graphs
from pipeline.layers.runtime.execution import Execution
from pipeline.layers.runtime.stacks import Layer
from pipeline.layers.vocabulary import unsliced_scores

if TYPE_CHECKING:
    from pipeline.config.schema import Recipe

_MOST_VARIANTS = 128
"""Of one kind of layer, over all widths and uses in a process. Torch runs any further one uncompiled."""


@dataclass(frozen=True)
class FastPath:
    """As it stands, the plain path."""

    kernel: Kernel = "sdpa"
    compile: bool = False
    cuda_graphs: bool = False

    def apply(self, network: nn.Module, device: torch.device) -> Execution:
        """Set the network's layers to it. Its forward passes must then run while the result is active."""
        for part in attending_parts(network):
            part.attention_kernel = self.kernel
        if self.compile:
            _configure_compiler()
        for layer in (module for module in modules_with_memory(network) if isinstance(module, Layer)):
            vars(layer).pop("forward", None)
            if self.compile:
                # Only `forward`, so that the hooks with which FSDP and ZeRO gather a layer stay outside the graph.
                layer.forward = _compiled(layer)
        # A CPU is faster with slices of the vocabulary that fit its cache.
        fuses = self.compile and device.type == "cuda"
        return Execution(
            graphs.Graphs() if self.cuda_graphs else None, None, _compile(unsliced_scores) if fuses else None
        )

    def __str__(self) -> str:
        attention = {"sdpa": "padded SDPA", "flex": "FlexAttention"}.get(self.kernel, "variable-length flash attention")
        layers = "compiled layers" if self.compile else "uncompiled layers"
        return f"{attention}, {layers}" + (", stacks replayed as CUDA graphs" if self.cuda_graphs else "")


@dataclass(frozen=True)
class Offer:
    """What a recipe's keys and a device allow."""

    paths: list[FastPath]
    """The fastest first. The later ones give up only what no key asks for."""
    reasons: dict[str, str]
    """For the first, by the key that would change it."""

    @classmethod
    def of(cls, network: nn.Module, recipe: Recipe, device: torch.device, precision: Precision) -> Offer:
        asked, trainer = recipe.model.attention_kernel, recipe.trainer
        kernel, why_kernel = _kernel(network, asked, trainer, device, precision)
        replays, why_replays = _replays(trainer, device)
        compiles, why_compiles = _compiles(trainer, device)
        best = FastPath(kernel, compiles, replays)
        unreplayed = replace(best, cuda_graphs=replays and bool(trainer.cuda_graphs))
        # Graphs without compiling come early, for hosts that lack the C compiler that Triton needs.
        uncompiled = [replace(path, compile=bool(trainer.compile)) for path in (best, unreplayed)]
        last = replace(uncompiled[1], kernel="sdpa" if asked == "auto" else kernel)
        reasons = {
            "model.attention_kernel": why_kernel,
            "trainer.compile": why_compiles,
            "trainer.cuda_graphs": why_replays,
        }
        return cls(list(dict.fromkeys([best, uncompiled[0], unreplayed, uncompiled[1], last])), reasons)

    def without_graphs(self, why: str) -> Offer:
        paths = list(dict.fromkeys(replace(path, cuda_graphs=False) for path in self.paths))
        return Offer(paths, self.reasons | {"trainer.cuda_graphs": f"false, as {why}"})

    def reasons_for(self, path: FastPath) -> dict[str, str]:
        fallen_back = "{}, BECAUSE THE FASTER PATH FAILED ITS CHECK; see the warning above"
        return {
            key: reason if now == first else fallen_back.format(str(now).lower())
            for (key, reason), first, now in zip(
                self.reasons.items(), astuple(self.paths[0]), astuple(path), strict=True
            )
        }


def _kernel(
    network: nn.Module, asked: Kernel, trainer: TrainerConfig, device: torch.device, precision: Precision
) -> tuple[Kernel, str]:
    if device.type != "cuda":
        return "sdpa", "sdpa, as the other kernels need a GPU"
    if asked in ("sdpa", "flex"):
        return asked, f"{asked}, as the recipe asks"
    if asked == "auto" and trainer.deterministic:
        return "sdpa", "sdpa, as torch may hand flash's calls to cuDNN, which does not promise to be deterministic"
    widths = sorted({part.head_width for part in attending_parts(network)})
    obstacles = {width: why for width in widths if (why := flash_obstacle(device, DTYPES[precision], width))}
    if not obstacles:
        return "flash", "flash, as the recipe asks" if asked == "flash" else "flash, which does no work on padding"
    width, why = next(iter(obstacles.items()))
    if asked == "flash" and precision != "fp32":
        raise UserError(
            f"model.attention_kernel is flash, and {why}; here a head is {width} wide, on "
            f"{torch.cuda.get_device_name(device)}. Use --model.attention_kernel auto, or other model.heads"
        )
    if len(obstacles) == len(widths):
        return "sdpa", f"sdpa, because flash cannot serve: {why}"
    return "flash", f"flash, and sdpa for the heads {width} wide: {why}"


def _compiles(trainer: TrainerConfig, device: torch.device) -> tuple[bool, str]:
    if trainer.compile is not None:
        return trainer.compile, f"{str(trainer.compile).lower()}, as the recipe asks"
    if trainer.deterministic:
        return False, "false, as compiling is chosen and tuned by timing, which is not deterministic"
    if device.type == "cuda":
        return True, "true, which fuses projections, norms, casts and dropout"
    return False, "false, as the stage is too short to earn back the time"


def _replays(trainer: TrainerConfig, device: torch.device) -> tuple[bool, str]:
    if not graphs.Recorder.serves(device):
        return False, "false, as graphs need a GPU"
    if trainer.cuda_graphs is not None:
        return trainer.cuda_graphs, f"{str(trainer.cuda_graphs).lower()}, as the recipe asks"
    if trainer.strategy != "ddp":
        return False, f"false, as {trainer.strategy} moves weights or gradients that a graph needs to stay in place"
    if trainer.activation_checkpointing:
        return False, "false, as a graph would keep the activations that trainer.activation_checkpointing drops"
    return True, "true, which launches a whole stack at once"


def _compiled(layer: Layer) -> Callable[..., Any]:
    """For any number of tokens. Validation changes the layer's mode, and is too short to compile it again for."""
    plain, compiled, mode = layer.forward, _compile(layer.forward), layer.training
    return lambda *inputs, **options: (compiled if layer.training == mode else plain)(*inputs, **options)


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    # With `fallback_random`, the keys of dropout come from torch's own generator, as they do uncompiled.
    return torch.compile(function, dynamic=True, options={"fallback_random": True})


def _configure_compiler() -> None:
    from torch.fx.experimental import _config as shapes

    torch._dynamo.config.recompile_limit = _MOST_VARIANTS
    torch._dynamo.config.specialize_float = True
    torch._dynamo.config.optimize_ddp = False  # It would cut each layer in two at the edge of a bucket.
    shapes.use_duck_shape = False  # Sizes that are equal by chance would be taken to stay so.
