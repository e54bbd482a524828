"""Warnings about saved weights that are not what a user would take them for."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from pipeline.core.weights import MEMORY, named_tensors

log = logging.getLogger("vidlang")

N = TypeVar("N", bound=nn.Module)

_NOT_JUDGED = ("backbone.", "towers.", MEMORY)


@dataclass(frozen=True)
class Progress:
    """Where its run stood when a model was saved."""

    step: int
    total_steps: int
    bad_steps: int
    finished: bool
    """Also true of the best checkpoint of a run that went on to its end."""

    @classmethod
    def from_dict(cls, fields: Any) -> Progress | None:
        with suppress(TypeError, KeyError, ValueError):
            step, total_steps, bad_steps = (int(fields[key]) for key in ("step", "total_steps", "bad_steps"))
            return cls(step, total_steps, bad_steps, bool(fields["finished"]))
        return None

    @property
    def cautions(self) -> list[str]:
        cautions = []
        if not self.finished:
            cautions.append(f"was saved at step {self.step} of {self.total_steps}, before its run had finished")
        if self.bad_steps:
            cautions.append(
                f"was saved after {self.bad_steps} steps in a row that were not finite, so its run may have diverged"
            )
        return cautions


def untrained_parts(weights: Mapping[str, Tensor]) -> list[str]:
    """The network's modules, and their own, whose biases are all still exactly zero.

    Biases start at zero and move at the first gradient. So the weights alone tell, whichever runs they went through.
    """
    moved: defaultdict[str, bool] = defaultdict(bool)
    for name, tensor in weights.items():
        *path, last = name.split(".")
        if last == "bias" and not name.startswith(_NOT_JUDGED):
            for depth in (1, 2)[: len(path)]:
                if not path[depth - 1].isdigit():
                    moved[".".join(path[:depth])] |= bool(tensor.any())
    return [part for part in moved if not moved[part] and ("." not in part or moved[part.partition(".")[0]])]


def warn_of_untrained_parts(weights: Mapping[str, Tensor], whose: str) -> None:
    if parts := untrained_parts(weights):
        log.warning(f"these parts of {whose} have never been trained: {', '.join(parts)}")


def warning_if_untrained(network: N) -> N:
    """Have a network on the CPU warn, once for each, when a part that never trained is first run."""
    unreported = set(untrained_parts(named_tensors(network)))

    def report(part: str, *_: Any) -> None:
        if part in unreported:
            unreported.remove(part)
            log.warning(
                f"this model's {part} has never been trained, so what depends on it is random; "
                "train an objective that uses it, or fine-tune the model for this task"
            )

    for part in unreported:
        for module in network.get_submodule(part).modules():  # A decoder's layers are also called one by one.
            module.register_forward_pre_hook(partial(report, part))
    return network
