"""One fused Adam for every strategy, and its schedule."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.checkpoint.format import AVERAGED
from pipeline.config.parsing import require_known
from pipeline.config.sections import OptimizerConfig, Stage
from pipeline.core.weights import MOMENTS, is_within
from pipeline.distributed.gradients import FlatGradients

_SO_LATE_THAT_BIAS_CORRECTION_IS_ONE = 1e9
NEW_PARTS = ("head", "added")
_LAYER = re.compile(r"(.*\.layers)\.(\d+)\.")


def learning_rate_at(stage: Stage, step: int, steps: int) -> float:
    """The rate for the stage's update number `step`, counted from 0. No update has a rate of zero."""
    warmup = math.ceil(round(stage.warmup * steps, 6))
    if step < warmup:
        return stage.learning_rate * (step + 1) / warmup
    done = (step - warmup) / (steps - warmup)
    left = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "none": 1}[stage.decay]
    return stage.learning_rate * (stage.decay_to + (1 - stage.decay_to) * left)


def check_scales(stage: Stage, parameter_names: Iterable[str]) -> None:
    # One recipe serves stored features, which need no backbone, and models that need no new head.
    names = list(parameter_names)
    parts = dict.fromkeys([*(name.split(".")[0] for name in names), "backbone", "head"])
    inner = [key for key in stage.learning_rate_scales if any(is_within(name, key) for name in names)]
    require_known(stage.learning_rate_scales.keys() - inner, parts, "learning_rate_scales.", "network part")


def scale_of(stage: Stage, parameter_name: str) -> float:
    """That of the innermost part that the stage names."""
    parts = [part for part in stage.learning_rate_scales if is_within(parameter_name, part)]
    return stage.learning_rate_scales[max(parts, key=len)] if parts else 1.0


def rate_scales(network: nn.Module, stage: Stage) -> dict[str, float]:
    """Each parameter's multiple of the stage's rate.

    `layer_decay` counts down from the top of each stack of layers. What a part of the network holds before its first
    stack, such as its embeddings, lies one layer below that stack.
    """
    names = [name for name, _ in network.named_parameters()]
    places = {name: found for name in names if (found := _LAYER.match(name))}
    heights = {found[1]: int(found[2]) + 1 for found in places.values()}
    scales, below = {}, dict[str, int]()
    for name in reversed(names):
        part = name.partition(".")[0]
        if found := places.get(name):
            depth, below[part] = heights[found[1]] - 1 - int(found[2]), heights[found[1]]
        else:
            depth = below.get(part, 0)
        scales[name] = scale_of(stage, name) * stage.layer_decay ** (0 if part in NEW_PARTS else depth)
    return scales


def parameter_groups(network: nn.Module, config: OptimizerConfig, stage: Stage) -> list[dict[str, Any]]:
    """Trainable parameters by learning-rate scale and decay. Biases and norms, the vectors, do not decay."""
    groups, scales = defaultdict(list), rate_scales(network, stage)
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            groups[scales[name], config.weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
    return [{"params": members, "scale": scale, "weight_decay": decay} for (scale, decay), members in groups.items()]


class Adam(torch.optim.Optimizer):
    """AdamW or, without bias correction, BertAdam.

    Its only state is the two moments and any average of the weights, which is what lets one checkpoint serve every
    strategy: the loop tells it the step. A parameter with no gradient is updated as if it had a zero one, as it is
    under ZeRO. Every strategy gives it fp32 weights or shards of them, so the average needs no communication.
    """

    def __init__(
        self, groups: list[dict[str, Any]], config: OptimizerConfig, gradients: FlatGradients | None = None
    ) -> None:
        """`gradients` are those of all the groups' parameters, where they are kept as one tensor."""
        super().__init__(groups, {"lr": 0.0, "betas": (config.beta1, config.beta2)})  # Where monitors look for them.
        self.config, self._flat = config, gradients
        self.kinds = (*MOMENTS, AVERAGED) if config.average_decay else MOMENTS
        """What it keeps for each parameter."""
        self.begin_step(0, 0.0)

    def begin_step(self, step: int, learning_rate: float) -> None:
        self._earlier_steps = step if self.config.name == "adamw" else _SO_LATE_THAT_BIAS_CORRECTION_IS_ONE
        self._newest_share = max(1 - self.config.average_decay, 1 / (step + 1))  # A plain mean of the first steps.
        self._divisor: Tensor | None = None
        self._skip: Tensor | None = None
        for group in self.param_groups:
            group["lr"] = learning_rate * group["scale"]

    def gradient_norm(self) -> Tensor:
        """Of sharded gradients, a sharded tensor."""
        gradients = self._gradients()
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))) if gradients else torch.zeros(())

    def clip(self, gradient_norm: Tensor) -> None:
        """Have the kernel clip this step's gradients, or skip the step if they are not finite, with no host sync."""
        norm = gradient_norm.float()
        self._skip = (~norm.isfinite()).float()
        if self.config.max_gradient_norm:
            self._divisor = ((norm + 1e-6) / self.config.max_gradient_norm).clamp(min=1)

    def moments_of(self, parameter: Tensor) -> dict[str, Tensor]:
        if not (moments := self.state[parameter]):
            moments.update({name: torch.zeros_like(parameter) for name in MOMENTS})
        if self.config.average_decay and AVERAGED not in moments:
            moments[AVERAGED] = parameter.detach().clone()
        return moments

    def zero_grad(self, set_to_none: bool = True) -> None:
        if set_to_none:
            super().zero_grad()
        elif gradients := self._gradients():
            torch._foreach_zero_(gradients)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if parameters := group["params"]:
                gradients = [torch.zeros_like(p) if (gradient := p.grad) is None else gradient for p in parameters]
                moments = [self.moments_of(parameter) for parameter in parameters]
                lists: list[Any] = [parameters, gradients, *([both[name] for both in moments] for name in self.kinds)]
                if hasattr(parameters[0], "to_local"):
                    lists = [[local_part(tensor) for tensor in tensors] for tensors in lists]
                weights, gradients, first, second, *averages = lists
                # The kernel itself. Torch's wrapper keeps a step for each parameter, at milliseconds of host time.
                step = torch.full((), self._earlier_steps + 1.0, device=weights[0].device)
                torch._fused_adamw_(
                    weights,
                    gradients,
                    first,
                    second,
                    [],
                    [step] * len(parameters),
                    lr=group["lr"],
                    beta1=self.config.beta1,
                    beta2=self.config.beta2,
                    weight_decay=group["weight_decay"],
                    eps=self.config.eps,
                    amsgrad=False,
                    maximize=False,
                    grad_scale=self._divisor,
                    found_inf=self._skip,
                )
                for average in averages:
                    torch._foreach_lerp_(average, weights, self._newest_share)
        return loss

    def _gradients(self) -> list[Tensor]:
        if self._flat is not None and self._flat.holds_all:
            return [self._flat.flat]
        return [gradient for group in self.param_groups for p in group["params"] if (gradient := p.grad) is not None]


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or a plain tensor itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
