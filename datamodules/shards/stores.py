"""Where a folder's files come from: a disk, a URL, or commands that print them."""

import hashlib
import os
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from datamodules.core.errors import AccessDenied, UserError
from datamodules.io import hub, storage
from datamodules.io.outages import in_threads
from datamodules.io.storage import Stat
from datamodules.shards import piped
from datamodules.shards.format.manifest import MANIFEST_NAME
from datamodules.shards.tars import RemoteTar, Tar

MISSING = "is missing"
_THREADS = 32
_WORTH_A_LISTING = 64
_PROOF_BYTES = 2**16
"""More of a tar than a server's error page could be."""


class Store:
    is_piped = False

    def __init__(self, location: str) -> None:
        self.location, self.signature = storage.split_query(location)
        """A URL's query is kept apart, so that the folder stays the same when it is signed again."""
        self.signatures: dict[str, str] = {}
        """Of the tars that were signed one by one."""
        self.is_remote = storage.is_remote(location)

    def locate(self, name: str) -> str:
        return storage.join(self.location + self.signatures.get(name, self.signature), name)

    def identify(self, name: str) -> str:
        """Where the file is, without its signature."""
        return storage.join(self.location, name)

    def read_file(self, name: str) -> bytes:
        return storage.read_file(self.locate(name))

    def read_listed(self, name: str) -> bytes:
        """A file that the manifest speaks of. It counts as missing only while the manifest is there."""
        with suppress(FileNotFoundError):
            return storage.read_file(self.locate(name), patient=True)
        self.wait_for_manifest()
        return storage.read_file(self.locate(name), patient=True)

    def wait_for_manifest(self) -> None:
        """If a manifest that has been read is gone, so is its mount."""
        storage.stat(self.locate(MANIFEST_NAME), must_exist=True)

    def tar_names(self) -> list[str]:
        if storage.is_web(self.location):
            return []  # A web server need not list its folders, so a pattern must name the tars.
        try:
            return sorted(n for n in storage.list_folder(self.location) if n.endswith(".tar") and n[0] != ".")
        except FileNotFoundError:
            return []

    def stats(self, names: list[str], patient: bool = False) -> dict[str, Stat | str]:
        """For each file its size and version, or what is wrong with it."""
        # The Hub's versions differ between a listing and a request for one file.
        is_worth_it = len(names) > _WORTH_A_LISTING or self.location.startswith(hub.PREFIX)
        if self.is_remote and not storage.is_web(self.location) and is_worth_it:
            try:
                listing = storage.list_folder(self.location, patient)
                return {name: listing.get(name, MISSING) for name in names}
            except FileNotFoundError:
                return dict.fromkeys(names, MISSING)
            except AccessDenied:
                pass  # The files may be readable all the same.

        def stat(name: str) -> Stat | str:
            try:
                return storage.stat(self.locate(name), patient=patient)
            except FileNotFoundError:
                return MISSING

        found = dict(in_threads(stat, names, _THREADS) if self.is_remote else zip(names, map(stat, names), strict=True))
        return {name: found[name] for name in names}

    def tar(self, name: str, identity: str, expected: Stat) -> Tar:
        """`identity` stands for the folder's manifest, if it has one."""
        if not self.is_remote:
            return Tar(self.locate(name))
        if not expected.version:
            try:
                expected = storage.stat(self.locate(name), patient=True)
            except FileNotFoundError as error:
                raise UserError(f"{self.locate(name)} {MISSING}; copy the shards again") from error
        return RemoteTar(self.locate(name), f"{identity} {expected}")


class PipeStore(Store):
    """Only what the user typed is run: each tar's command and, for prepared shards, the same for a file beside it."""

    is_piped = True

    def __init__(self, location: str, commands: dict[str, str], prepared: bool) -> None:
        super().__init__(location)
        self.is_remote, self._commands, self._prepared = True, commands, prepared

    def locate(self, name: str) -> str:
        first, command = next(iter(self._commands.items()))
        return self._commands.get(name) or command.replace(first, name)

    def identify(self, name: str) -> str:
        return self.locate(name)

    def read_file(self, name: str) -> bytes:
        if name != MANIFEST_NAME:
            return self.read_listed(name)
        if not self._prepared:
            raise FileNotFoundError(name)
        # A command cannot tell a missing file from a failure. The manifest is missing if it fails while a tar comes.
        for number in range(3):
            if number:
                tar = next(iter(self._commands.values()))
                storage.with_retries(tar, partial(_begin, tar))
            with suppress(OSError):
                if b'"vidlang-shards"' in (content := piped.whole_output(self.locate(name), storage.TIMEOUT_SECONDS)):
                    return content
        raise FileNotFoundError(name)

    def read_listed(self, name: str) -> bytes:
        return storage.with_retries(self.locate(name), partial(piped.whole_output, self.locate(name)), must_exist=True)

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


def _begin(command: str, timeout: float) -> None:
    with closing(piped.output_of(command, timeout)) as chunks:
        received = 0
        while received < _PROOF_BYTES and (chunk := next(chunks, None)):
            received += len(chunk)
