"""Passing a batch between processes as one anonymous file in memory.

PyTorch shares each tensor by itself, through /dev/shm. That costs a connection for each of a batch's dozens of index
tensors, and fails in a container whose /dev/shm is small.
"""

import copyreg
import fcntl
import io
import mmap
import os
import pickle
import socket
import struct
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

_ALIGNMENT = 64
_HEADER = struct.Struct("2Q")
"""Where the description starts and ends."""
_MOST_KEPT_FILES = 6

_Pieces = list[tuple[int, bytes | memoryview]]
"""A file's content, each piece with its offset."""


def wrap(item: Any) -> int:
    """The descriptor of a new file that holds the item's arrays, then where they lie and all the rest."""
    descriptor = os.memfd_create("vidlang-batch")
    with open(descriptor, "wb", closefd=False) as file:
        for offset, piece in _laid_out(item):
            file.seek(offset)
            file.write(piece)
    return descriptor


class Wrapper:
    """Wraps items in files that their readers have finished with, as new memory costs many times as much to fill."""

    def __init__(self) -> None:
        self._files: list[_KeptFile] = []

    def wrap(self, item: Any) -> int:
        pieces = _laid_out(item)
        with suppress(OSError):  # A sandbox may lack /proc or locks.
            file = next((file for file in self._files if file.is_free()), None)
            if file is None and len(self._files) < _MOST_KEPT_FILES:
                self._files.append(file := _KeptFile())
            if file is not None:
                file.write(pieces)
                return file.lend()
        return wrap(item)


class _KeptFile:
    """The descriptor that it lends carries a lock. The kernel lifts that when the last copy of the descriptor and the
    last view of its content have gone, in whatever process.
    """

    def __init__(self) -> None:
        self._file = io.FileIO(os.memfd_create("vidlang-batch"), "r+")
        self._content = memoryview(b"")

    def is_free(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._file, fcntl.LOCK_UN)
        return True

    def lend(self) -> int:
        # Opened anew, because a duplicate would share its lock with the descriptor that stays here.
        with io.FileIO(f"/proc/self/fd/{self._file.fileno()}", "r+") as lent:
            fcntl.flock(lent, fcntl.LOCK_SH)
            return os.dup(lent.fileno())

    def write(self, pieces: _Pieces) -> None:
        if (size := pieces[-1][0] + len(pieces[-1][1])) > len(self._content):
            self._file.truncate(2 * size)  # Pages take no memory until they are written.
            self._content = memoryview(mmap.mmap(self._file.fileno(), 0))
        for offset, piece in pieces:
            self._content[offset : offset + len(piece)] = piece


def unwrap(descriptor: int) -> Any:
    """The item, whose arrays are views of the file. This closes the descriptor."""
    try:
        content = memoryview(mmap.mmap(descriptor, 0))
    finally:
        os.close(descriptor)
    spans, rest = pickle.loads(content[slice(*_HEADER.unpack_from(content))])
    return pickle.loads(rest, buffers=[content[start:end] for start, end in spans])


def _laid_out(item: Any) -> _Pieces:
    buffers: list[pickle.PickleBuffer] = []
    pickler = pickle.Pickler(rest := io.BytesIO(), protocol=5, buffer_callback=buffers.append)
    pickler.dispatch_table = copyreg.dispatch_table | {torch.Tensor: _reduce_tensor}
    pickler.dump(item)
    arrays, spans, end = [buffer.raw() for buffer in buffers], [], _HEADER.size
    for array in arrays:
        start = end + -end % _ALIGNMENT
        spans.append((start, end := start + len(array)))
    description = pickle.dumps((spans, rest.getvalue()))
    placed = [(start, array) for (start, _), array in zip(spans, arrays, strict=True)]
    return [(0, _HEADER.pack(end, end + len(description))), *placed, (end, description)]


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if tensor.dtype == torch.bfloat16:  # NumPy has none.
        return tensor.__reduce_ex__(5)
    array = (tensor.detach() if tensor.requires_grad else tensor).numpy()
    if not (array.flags.c_contiguous and array.size):
        return torch.from_numpy, (array,)
    return _restore_tensor, (array.shape, array.dtype.char, pickle.PickleBuffer(array))  # type: ignore[arg-type]


def _restore_tensor(shape: tuple[int, ...], dtype: str, content: memoryview) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, content))


class Chute:
    """Carries descriptors from one worker to the process that made it, which must keep it until the worker has ended.

    It stays connected. The standard library connects and authenticates for each descriptor, in the trainer's time.
    """

    def __init__(self) -> None:
        self._receiver, self._sender = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._number = id(self)
        _CHUTES[self._number] = self

    def send(self, descriptor: int) -> "Forwarded":
        """Takes over a descriptor from `wrap`."""
        socket.send_fds(self._sender, [b"!"], [descriptor])
        os.close(descriptor)
        return Forwarded(self._number)

    def receive(self) -> Any:
        if not (descriptors := socket.recv_fds(self._receiver, 1, 1)[1]):
            raise OSError("a batch could not be received, as too many files are open; raise `ulimit -n`")
        return unwrap(descriptors[0])

    def close(self) -> None:
        self._receiver.close()
        self._sender.close()


_CHUTES: WeakValueDictionary[int, Chute] = WeakValueDictionary()


class Forwarded:
    """Put on a queue, it comes out as the next item of its chute."""

    def __init__(self, chute: int) -> None:
        self._chute = chute

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._chute,)


def _receive(chute: int) -> Any:
    return _CHUTES[chute].receive()
