"""The devices, and the links between them."""

import os
import platform
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from datamodules.workers.parallel import available_cores
from pipeline.core.devices import pick_precision, product_rates
from pipeline.doctor.checks import Failed, Finding, Skipped, Trial

_TIMED_BYTES = {"gloo": 2**22, "nccl": 2**27}
_REPEATS = 3


def devices(trial: Trial) -> Finding:
    trial.doing("opening the device")
    device = trial.device()
    precision = pick_precision("auto", device)
    facts: dict[str, Any] = {"torch": str(torch.__version__), "cores": available_cores(), "precision": precision}
    facts |= _gpu_facts(device) if device.type == "cuda" else {"device": "cpu", "name": f"{platform.machine()} CPU"}
    trial.doing("multiplying matrices")
    rate = max(product_rates(device, precision, 8192 if device.type == "cuda" else 768, 4))
    return Finding(f"{facts['name']}, {precision}", {"product_tflops": rate / 1e12}, facts)


def _gpu_facts(device: torch.device) -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(device)
    driver = None
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        driver = subprocess.run(command, capture_output=True, text=True, check=True, timeout=5).stdout.split()[0]
    return {
        "device": str(device),
        "name": properties.name,
        "capability": f"{properties.major}.{properties.minor}",
        "memory_bytes": properties.total_memory,
        "free_bytes": torch.cuda.mem_get_info(device)[0],
        "driver": driver,
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else None,
    }


def join(trial: Trial, backend: str, members: list[int]) -> None:
    trial.doing("meeting the other ranks")
    place = {"rank": members.index(trial.rank), "world_size": len(members)}
    os.environ.update({name.upper(): str(value) for name, value in place.items()})
    # The examiner's deadline comes first.
    dist.init_process_group(backend, store=trial.open_store(), timeout=timedelta(hours=1), **place)  # type: ignore[arg-type]


def collectives(backend: str, trial: Trial) -> Finding:
    """Each one that training uses, on values that show whose contribution is wrong, and then their rates."""
    trial.doing("opening the device")
    device = trial.device() if backend == "nccl" else torch.device("cpu")
    if backend == "nccl" and device.type != "cuda":
        raise Skipped("needs GPUs")
    if (count := len(trial.members)) == 1:
        raise Skipped("there is only one rank" if trial.world_size == 1 else "no other rank can take part")
    join(trial, backend, trial.members)
    place = dist.get_rank()
    parts = (torch.arange(count)[:, None] + 1.0) * (torch.arange(256 * count) % 7 + 1)  # A row for each rank.
    own, total = parts[place].to(device), parts.sum(0)
    faults = []  # Raised last, as the other ranks need this one until then.

    def expect(name: str, result: torch.Tensor, expected: torch.Tensor, call: Callable[[torch.Tensor], Any]) -> None:
        trial.doing(f"in {name}")
        call(result)
        if (wrong := result.cpu().view_as(expected) != expected).any():
            senders = [trial.members[row] for row in wrong.any(1).nonzero()[:, 0]] if wrong.ndim == 2 else []
            faults.append(name + f" (from ranks {senders})" * bool(senders))

    expect("all_gather", own.new_zeros(parts.numel()), parts, lambda out: dist.all_gather_into_tensor(out, own))
    expect("all_reduce", own.clone(), total, dist.all_reduce)
    expect("broadcast", own.clone(), parts[0], lambda out: dist.broadcast(out, 0))
    share = total.chunk(count)[place]
    expect("reduce_scatter", own.new_zeros(len(share)), share, lambda out: dist.reduce_scatter_tensor(out, own))

    size = _TIMED_BYTES[backend]
    sent, received = (torch.zeros(size // 4, device=device) for _ in range(2))

    def pass_on() -> None:
        ring = [
            dist.P2POp(dist.isend, sent, (place + 1) % count),
            dist.P2POp(dist.irecv, received, (place - 1) % count),
        ]
        for request in dist.batch_isend_irecv(ring):
            request.wait()

    def best_seconds(call: Callable[[], Any]) -> float:
        seconds = []
        for _ in range(_REPEATS + 1):  # The first also opens the connections.
            dist.all_reduce(own)
            own[0].item()
            start = time.perf_counter()
            call()
            received[0].item()
            seconds.append(time.perf_counter() - start)
        return min(seconds)

    # All ranks wait for the slowest in all_reduce. Only a ring shows which that is.
    trial.doing("timing a ring of neighbours")
    ring_rate = size / best_seconds(pass_on)
    trial.doing("timing all_reduce")
    bus_rate = 2 * (count - 1) / count * size / best_seconds(lambda: dist.all_reduce(received))
    if faults:
        raise Failed(f"got wrong values from {', '.join(faults)}")
    return Finding(f"{count} ranks", {"all_reduce_gb_per_s": bus_rate / 1e9, "neighbour_gb_per_s": ring_rate / 1e9})
