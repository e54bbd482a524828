"""Where a folder's files come from: a disk, a URL, or commands that print them."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from datamodules.errors import StorageError, UserError
from datamodules.shards import piped, storage
from datamodules.shards.manifest import MANIFEST_NAME
from datamodules.shards.storage import Stat
from datamodules.shards.tars import RemoteTar, Tar

MISSING = "is missing"
_THREADS = 32
_WORTH_A_LISTING = 64


class Store:
    is_piped = False

    def __init__(self, location: str) -> None:
        self.location = location
        self.is_remote = storage.is_remote(location)

    def locate(self, name: str) -> str:
        return storage.join(self.location, name)

    def read_file(self, name: str) -> bytes:
        return storage.read_file(self.locate(name))

    def tar_names(self) -> list[str]:
        if storage.is_web(self.location):
            return []  # A web server need not list its folders, so a pattern must name the tars.
        try:
            return sorted(n for n in storage.list_folder(self.location) if n.endswith(".tar") and n[0] != ".")
        except FileNotFoundError:
            return []

    def stats(self, names: list[str]) -> dict[str, Stat | str]:
        """For each file its size and version, or what is wrong with it."""
        if self.is_remote and not storage.is_web(self.location) and len(names) > _WORTH_A_LISTING:
            listing = storage.list_folder(self.location)
            return {name: listing.get(name, MISSING) for name in names}

        def stat_all(some: list[str]) -> list[Stat | str]:
            found: list[Stat | str] = []
            for name in some:
                try:
                    found.append(storage.stat(self.locate(name)))
                except (OSError, StorageError) as error:
                    found.append(MISSING if isinstance(error, FileNotFoundError) else f"is unreachable ({error})")
                    if isinstance(error, StorageError):  # The others would take as long to fail.
                        return found + found[-1:] * (len(some) - len(found))
            return found

        threads = _THREADS if self.is_remote else 1
        shares = [names[first::threads] for first in range(threads)]
        with ThreadPoolExecutor(threads) as pool:
            results = zip(shares, pool.map(stat_all, shares), strict=True)
            found = {name: stat for some, stats in results for name, stat in zip(some, stats, strict=True)}
        return {name: found[name] for name in names}

    def tar(self, name: str, identity: str, expected: Stat) -> Tar:
        """`identity` stands for the folder's manifest, if it has one."""
        if not self.is_remote:
            return Tar(self.locate(name))
        try:
            version = expected if expected.version else storage.stat(self.locate(name))
        except FileNotFoundError as error:
            raise UserError(f"{self.locate(name)} {MISSING}; copy the shards again") from error
        return RemoteTar(self.locate(name), f"{identity} {version}")


class PipeStore(Store):
    """Only what the user typed is run: each tar's command and, for prepared shards, the same for a file beside it."""

    is_piped = True

    def __init__(self, location: str, commands: dict[str, str], prepared: bool) -> None:
        self.location, self.is_remote = location, True
        self._commands, self._prepared = commands, prepared

    def locate(self, name: str) -> str:
        first, command = next(iter(self._commands.items()))
        return self._commands.get(name) or command.replace(first, name)

    def read_file(self, name: str) -> bytes:
        if name != MANIFEST_NAME:
            return piped.read_small_file(self.locate(name))
        # A command cannot tell a missing file from a failure, so this one gets few tries, and no pause between them.
        for _ in range(3 * self._prepared):
            try:
                if b'"vidlang-shards"' in (content := piped.whole_output(self.locate(name), storage.TIMEOUT_SECONDS)):
                    return content
            except OSError:
                continue
        raise FileNotFoundError(name)

    def tar_names(self) -> list[str]:
        return list(self._commands)

    def tar(self, name: str, identity: str, expected: Stat | None) -> piped.PipedTar:
        # A relative path in the command means another file in another folder.
        return piped.PipedTar(self._commands[name], f"{identity} {Path.cwd()}", expected)

    def stage(self, name: str) -> Stat:
        """Fetch a tar whose size and checksum are not known yet."""
        tar = self.tar(name, "", None)
        with os.fdopen(tar.open(), "rb") as file:
            return Stat(os.fstat(file.fileno()).st_size, hashlib.file_digest(file, "sha256").hexdigest())
