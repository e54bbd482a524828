"""Passing a batch between processes as one anonymous file in memory.

PyTorch shares each tensor by itself, through /dev/shm. That costs a connection for each of a batch's dozens of index
tensors, and fails in a container whose /dev/shm is small.
"""

import io
import mmap
import os
import pickle
from multiprocessing.reduction import DupFd
from typing import Any

import torch

_ALIGNMENT = 64
_LENGTH_BYTES = 8


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # NumPy hands its memory to pickle without a copy, and has no bf16.
        if type(value) is torch.Tensor and value.dtype != torch.bfloat16:
            return torch.from_numpy, (value.detach().numpy(),)
        return NotImplemented


def wrap(item: Any) -> int:
    """The descriptor of a new file that holds the item's arrays, then where they lie and all the rest."""
    buffers: list[pickle.PickleBuffer] = []
    rest = io.BytesIO()
    _Pickler(rest, protocol=5, buffer_callback=buffers.append).dump(item)
    descriptor = os.memfd_create("vidlang-batch")
    with open(descriptor, "wb", closefd=False) as file:
        spans, end = [], 0
        for buffer in buffers:
            start = end + file.write(bytes(-end % _ALIGNMENT))
            end = start + file.write(buffer.raw())
            spans.append((start, end))
        length = file.write(pickle.dumps((spans, rest.getvalue())))
        file.write(length.to_bytes(_LENGTH_BYTES))
    return descriptor


def unwrap(descriptor: int) -> Any:
    """The item, whose arrays are views of the file. This closes the descriptor."""
    try:
        content = memoryview(mmap.mmap(descriptor, 0))
    finally:
        os.close(descriptor)
    length = int.from_bytes(content[-_LENGTH_BYTES:])
    spans, rest = pickle.loads(content[-_LENGTH_BYTES - length : -_LENGTH_BYTES])
    return pickle.loads(rest, buffers=[content[start:end] for start, end in spans])


class Forwarded:
    """Takes over a descriptor from `wrap`. Put on a queue, it comes out as the item."""

    def __init__(self, descriptor: int) -> None:
        self._offer = DupFd(descriptor)
        os.close(descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._offer,)


def _receive(offer: Any) -> Any:
    return unwrap(offer.detach())
