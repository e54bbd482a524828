"""Writing files that a kill cannot leave half done, and reading the version of a stored format."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from datamodules.core.errors import UserError


@contextmanager
def published(path: Path) -> Iterator[BinaryIO]:
    """A file to write that appears at `path` only once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def publish(path: Path, content: str) -> None:
    with published(path) as file:
        file.write(content.encode())


def json_text(value: object, indent: int | None = None) -> str:
    """JSON for people to read, in which any script stands as it is. Half of a surrogate pair stays an escape."""
    return json.dumps(value, ensure_ascii=False, indent=indent).encode(errors="backslashreplace").decode()


def make_writable_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write to {folder} ({error.strerror}); choose another --out") from error


def nearest_existing(path: Path) -> Path:
    return next(one for one in (path, *path.absolute().parents) if os.path.exists(one))  # noqa: PTH110 (never raises)


def require_writable(folder: Path) -> None:
    """Fail as `make_writable_folder` would, without making a folder that can be made later."""
    try:
        make_writable_folder(nearest_existing(folder))
    except UserError:
        make_writable_folder(folder)


def parse_versioned(content: bytes, location: str, kind: str, newest: int) -> dict[str, Any]:
    """The fields of a JSON file that declares itself `kind`, in a version that this release reads."""
    try:
        fields = json.loads(content)
    except ValueError as error:
        raise UserError(f"{location} is damaged ({error}); restore it or write it again") from error
    if not isinstance(fields, dict) or fields.get("format") != kind or not isinstance(fields.get("version"), int):
        raise UserError(f"{location} is not a {kind} file; check the path")
    if fields["version"] > newest:
        raise UserError(
            f"{location} has format version {fields['version']} and this vidlang reads up to {newest}; upgrade vidlang"
        )
    return fields
