"""How much memory a micro-batch takes, and the largest that fits."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

_HEADROOM = 0.8
"""A CPU's estimate counts what autograd keeps, and not the short-lived tensors beside it."""


def peak_bytes(device: torch.device) -> int:
    """Allocated on a GPU, or resident in this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return status_bytes("VmHWM")


def status_bytes(field: str, process: int | str = "self") -> int:
    """`VmRSS` is resident now, and `VmHWM` at the peak. `getrusage` would count a parent's peak too."""
    return 1024 * int(Path(f"/proc/{process}/status").read_text().partition(f"{field}:")[2].split()[0])


def largest_by_estimate(network: nn.Module, forward: Callable[[int], object], most: int) -> int:
    """For a CPU, where running out of memory kills the process. It extends the line through sizes 1 and 2."""
    one, two = (_kept_for_backward(network, forward, size) for size in (1, 2))
    each = max(1, two - one)
    state = sum(p.nbytes * (4 if p.requires_grad else 1) for p in network.parameters())
    return max(0, min(most, int((_HEADROOM * _host_bytes() - state - (one - each)) // each)))


def _kept_for_backward(network: nn.Module, forward: Callable[[int], object], size: int) -> int:
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        forward(size)
    total = sum(tensor.untyped_storage().nbytes() for address, tensor in kept.items() if address not in weights)
    kept.clear()
    return total


def _host_bytes() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # A container may have less. Without a limit, the file says "max".
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return physical
