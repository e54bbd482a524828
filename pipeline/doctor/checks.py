"""What a check is given, what it answers, and the list of them."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist

from pipeline.core.devices import pick_device

Status = Literal["ok", "failed", "skipped"]


class Failed(Exception):
    """The check ran and found a fault. The message is the reason."""


class Skipped(Exception):
    """The check does not apply here. The message is the reason."""


@dataclass(frozen=True)
class Trial:
    """One rank's part in one check. It runs in a process of its own, which is killed if it takes too long."""

    rank: int
    local_rank: int
    local_size: int
    world_size: int
    members: list[int]
    """The ranks that take part in a joint check: those that answer and whose device works."""
    accelerator: str
    shards: str | None
    save_location: str
    """A folder or URL that does not exist yet, the same for all ranks. It is removed afterwards."""
    scratch: Path
    """An empty local folder of this trial's own."""
    open_store: Callable[[], dist.Store]
    doing: Callable[[str], None]
    """Says what comes next, as in "reading x", so that a hang can be placed."""

    def device(self) -> torch.device:
        # The driver's count, and not `is_available`: a GPU that torch cannot start is a failure, not a CPU host.
        on_gpu = self.accelerator == "cuda" or (self.accelerator == "auto" and torch.cuda.device_count() > 0)
        device = pick_device("cuda" if on_gpu else "cpu", self.local_rank)
        if on_gpu:
            torch.cuda.set_device(device)
        return device


@dataclass(frozen=True)
class Finding:
    summary: str = ""
    """What was tried."""
    figures: dict[str, float] = field(default_factory=dict)
    """By a key of `report.FIGURES`."""
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """One rank's answer to one check."""

    status: Status
    detail: str
    figures: dict[str, float] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    progress: int = 0
    """How many things it began, or -1 if it died. Of the ranks that fail together, the least advanced is the cause."""
    log: str = ""
    """The end of what it printed, if it failed."""


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Trial], Finding]
    seconds: float
    """Kept for it however long the earlier checks take. It may use more if there is time to spare."""
    joint: bool = False
    """Whether the ranks wait for each other in it."""
    on_device: bool = True
    """Whether a joint check leaves out the ranks whose device has failed."""


def _call(module: str, function: str, *arguments: object) -> Finding:
    """Imports in the trial's process, so that a library which is broken fails only the checks that need it."""
    return getattr(importlib.import_module(f"pipeline.doctor.{module}"), function)(*arguments)


DEVICES = "devices"
STORE = "store read rate"
SAVE = "save and resume"
CHECKS = (
    Check(DEVICES, partial(_call, "hardware", "devices"), 15),
    Check("collectives (gloo)", partial(_call, "hardware", "collectives", "gloo"), 10, joint=True, on_device=False),
    Check("collectives (NCCL)", partial(_call, "hardware", "collectives", "nccl"), 20, joint=True),
    Check(STORE, partial(_call, "storage", "read_rate"), 15),
    Check(SAVE, partial(_call, "storage", "save_and_resume"), 40, joint=True),
    Check("SDPA", partial(_call, "kernels", "attention", "sdpa"), 10),
    Check("flash attention", partial(_call, "kernels", "attention", "flash"), 10),
    Check("vocabulary loss", partial(_call, "kernels", "vocabulary_loss"), 10),
    Check("fused Adam", partial(_call, "kernels", "fused_adam"), 10),
    Check("graph-replayed layers", partial(_call, "kernels", "layers", False), 15),
    Check("compiled layers", partial(_call, "kernels", "layers", True), 45),
    Check("flex attention", partial(_call, "kernels", "attention", "flex"), 40),
)
