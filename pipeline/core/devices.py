"""Devices, their precision, their random state and their peak rate."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal

import torch

from datamodules.core.errors import UserError
from pipeline.core.naming import require_device

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES: dict[str, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def pick_device(accelerator: str = "auto", index: int = 0) -> torch.device:
    require_device(accelerator)
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if index >= (visible := torch.cuda.device_count()):
        raise UserError(
            f"GPU {index} was asked for and this process sees {visible} GPUs; lower --devices or use the CPU"
        )
    return torch.device("cuda", index)


def pick_precision(precision: Precision | Literal["auto"], device: torch.device) -> Precision:
    if precision != "auto":
        return precision
    if device.type == "cpu":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


def fastest_precision(precision: Precision | Literal["auto"], device: torch.device) -> Precision:
    """For a pre-trained network whose results are read as text or ranked, so that their last bits do not matter."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "fp16"
    # Older releases of torch do not tell.
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "fp32"


def keep_freed_memory(device: torch.device) -> None:
    """For the rest of this process, have glibc reuse large freed blocks, where a CPU would fault them in every step."""
    if device.type == "cpu" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


class Readout:
    """Numbers on their way to the host. Reading them waits for no work that was queued later, as a tensor's would."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        self._arrived = torch.cuda.current_stream(device).record_event() if device else None

    def __getitem__(self, number: int) -> torch.Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
            self._arrived = None
        return self._copies[number]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from `seed` on the CPU, and leave the caller's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def generator_of(device: torch.device) -> torch.Generator:
    """The one that dropout draws from."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    half = DTYPES["bf16" if precision == "fp32" else precision]
    return torch.autocast(device.type, half, enabled=precision != "fp32", cache_enabled=False)


@contextmanager
def inferring(device: torch.device) -> Iterator[None]:
    with torch.no_grad(), autocast(device, pick_precision("auto", device)):
        yield


@cache
def peak_flops(device: torch.device, precision: Precision) -> float:
    """The maker's figure for a GPU that Lightning lists, and otherwise the rate of a large matrix product."""
    from lightning.fabric.utilities.throughput import get_available_flops

    if device.type == "cuda" and (listed := get_available_flops(device, DTYPES[precision])):
        return listed
    return max(product_rates(device, precision, 8192 if device.type == "cuda" else 768, 4))


def product_rates(device: torch.device, precision: Precision, side: int, repeats: int) -> list[float]:
    """FLOPs a second of each of some square matrix products."""
    matrix = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(device, DTYPES[precision])
    rates = []
    for _ in range(repeats):
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        rates.append(2 * side**3 / (time.perf_counter() - start))
    return rates
