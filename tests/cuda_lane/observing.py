"""What the double has seen, asked from inside a lane process."""

import ctypes
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cache

_OBSERVER = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)


@dataclass(frozen=True)
class Counts:
    """Totals over all threads. `after - before` gives what happened between, with the contexts of `after`."""

    launches: int
    """Kernels, library calls, copies, memsets, collectives and graph replays, unless they were captured."""
    replays: int
    captures: int
    captured: int
    """Launches that went into a graph instead."""
    collectives: int
    waits: int
    """Stream and device synchronisations, blocking copies, copies to pageable memory, and cudaFree."""
    event_waits: int
    pageable_uploads: int
    """Copies from pageable memory, which a real driver stages while the host waits."""
    modules_loaded: int
    """Triton's kernels and torch's run-time compiled ones."""
    cudnn_plans: int
    contexts: frozenset[int]
    """The devices that this process has touched, numbered as if CUDA_VISIBLE_DEVICES hid none."""

    def __sub__(self, before: "Counts") -> "Counts":
        return replace(self, **{name: getattr(self, name) - getattr(before, name) for name in _TOTALS})


_TOTALS = [field.name for field in fields(Counts) if field.name != "contexts"]


@dataclass(frozen=True)
class Call:
    kind: str
    """launch, captured, wait or event_wait."""
    name: str
    """A kernel's mangled name, a library's function, or words such as "graph replay"."""
    stack: str
    """The Python stack of a wait."""


@cache
def _process() -> ctypes.CDLL:
    process = ctypes.CDLL(None)
    if not hasattr(process, "lane_counters"):
        raise RuntimeError("this process is not on the CUDA lane; start it with tests.cuda_lane.run or environment")
    return process


def counts() -> Counts:
    totals = (ctypes.c_uint64 * len(_TOTALS)).in_dll(_process(), "lane_counters")
    bits = ctypes.c_uint64.in_dll(_process(), "lane_contexts").value
    contexts = frozenset(device for device in range(bits.bit_length()) if bits >> device & 1)
    return Counts(**dict(zip(_TOTALS, totals, strict=True)), contexts=contexts)


def collective_digest() -> int:
    """Of the kinds, sizes and order of the collectives so far. Ranks that differ in it would hang on real NCCL."""
    return ctypes.c_uint64.in_dll(_process(), "lane_collective_digest").value


@contextmanager
def trace() -> Iterator[list[Call]]:
    """A list that gets every launch and wait of the block, from all threads. It slows them, so time nothing here."""
    calls = []

    @_OBSERVER
    def note(kind: bytes, name: bytes) -> None:
        stack = "".join(traceback.format_stack()[:-1]) if kind.endswith(b"wait") else ""
        calls.append(Call(kind.decode(), name.decode(), stack))

    observer = ctypes.c_void_p.in_dll(_process(), "lane_observer")
    outer, observer.value = observer.value, ctypes.cast(note, ctypes.c_void_p).value
    try:
        yield calls
    finally:
        observer.value = outer
