"""Tars that a command prints. A pipe cannot seek, so each is staged whole in the host's cache."""

from __future__ import annotations

import fcntl
import hashlib
import os
import select
import signal
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from datamodules.core.errors import BadSample, UserError, VidlangError
from datamodules.core.files import published
from datamodules.io import cache, storage
from datamodules.io.failures import CommandFailed
from datamodules.shards.format.index import Checksums, Members
from datamodules.shards.tars import Tar
from datamodules.workers.heartbeat import giving_way, waiting_for_storage

PREFIX = "pipe:"
_CHUNK_BYTES = 2**20
_MESSAGE_BYTES = 300

_prefetching: set[str] = set()


def output_of(location: str, timeout: float) -> Generator[bytes, None, None]:
    """Raises OSError if the command fails, or prints nothing for `timeout` seconds."""
    command = ["bash", "-o", "pipefail", "-c", location.removeprefix(PREFIX)]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
        ) as process,
    ):
        assert process.stdout is not None
        waiting = select.poll()
        waiting.register(process.stdout, select.POLLIN)
        try:
            while True:
                if not waiting.poll(1000 * timeout):
                    raise TimeoutError(f"it printed nothing for {timeout:g} s")
                if not (chunk := os.read(process.stdout.fileno(), _CHUNK_BYTES)):
                    break
                yield chunk
            process.wait(timeout)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            errors.seek(0)
            message = errors.read()[-_MESSAGE_BYTES:].decode(errors="replace").strip()
            raise CommandFailed(f"it exited with {process.returncode}: {message}")


@dataclass(frozen=True)
class PipedTar(Tar):
    identity: str
    """What the staged copy is known by, besides the command."""
    expected: storage.Stat | None = None
    """Its version is a SHA-256, or empty if only the size is known."""

    @property
    def path(self) -> Path:
        return cache.folder() / "staged" / f"{cache.name_for(self.location, self.identity)}.tar"

    def reader(self, members: Members, sums: Checksums | None = None) -> storage.Read:
        return _OpenCopy(self.open(), self.location).read

    def open(self) -> int:
        """A descriptor of the staged copy, which stays readable even if another process evicts it."""
        with waiting_for_storage():
            with suppress(FileNotFoundError):
                return self._open_staged()
            with giving_way():
                return self._stage()

    def prefetch(self) -> None:
        def stage() -> None:
            with suppress(VidlangError):  # Whoever needs the tar will try again, and report it.
                os.close(self._stage())
            _prefetching.discard(self.location)

        if self.location not in _prefetching and not self.path.exists():
            _prefetching.add(self.location)
            threading.Thread(target=stage, daemon=True).start()

    def _open_staged(self) -> int:
        descriptor = os.open(self.path, os.O_RDONLY)
        os.utime(descriptor)  # The least recently used tar is evicted first.
        return descriptor

    def _stage(self) -> int:
        return storage.with_retries(self.location, self._try_to_stage, must_exist=self.expected is not None)

    def _try_to_stage(self, timeout: float) -> int:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # One fetch serves every worker of the host. Held for one attempt, or they would wait an outage out in turn.
        with self.path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(FileNotFoundError):
                return self._open_staged()
            return self._download(timeout)

    def _download(self, timeout: float) -> int:
        limit, digest = cache.limit_bytes(), hashlib.sha256()
        _evict(self.path.parent, limit - (self.expected.size if self.expected else 0))
        with published(self.path) as file, closing(output_of(self.location, timeout)) as chunks:
            for chunk in chunks:
                file.write(chunk)
                digest.update(chunk)
                if file.tell() > limit:
                    raise UserError(f"{self.location} gives more than the cache holds; raise VIDLANG_CACHE_GB")
            if self.expected and file.tell() != self.expected.size:
                raise OSError(f"it gave {file.tell()} bytes where its index lists {self.expected.size}")
            if self.expected and self.expected.version not in ("", digest.hexdigest()):
                raise OSError("it gave other bytes than when it was indexed")
            _evict(self.path.parent, limit - file.tell())
            return os.open(file.name, os.O_RDONLY)


def whole_output(location: str, timeout: float) -> bytes:
    with giving_way():
        return b"".join(output_of(location, timeout))


class _OpenCopy:
    def __init__(self, descriptor: int, location: str) -> None:
        self._descriptor, self._location = descriptor, location
        weakref.finalize(self, os.close, descriptor)

    def read(self, offset: int, size: int) -> bytes:
        if len(content := os.pread(self._descriptor, size, offset)) < size:
            raise BadSample(f"the tar from {self._location} is truncated before the end of this record")
        return content


def _evict(folder: Path, room: int) -> None:
    held = []
    for path in folder.glob("*.tar"):
        with suppress(FileNotFoundError):
            found = path.stat()
            held.append((found.st_mtime_ns, found.st_size, path))
    used = sum(size for _, size, _ in held)
    for _, size, path in sorted(held):
        if used > room:
            path.unlink(missing_ok=True)
            used -= size
