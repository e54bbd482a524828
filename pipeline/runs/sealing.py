"""JSON files that carry a checksum of their own content, so that one altered digit is seen."""

import json
import zlib
from typing import Any

from datamodules.core.errors import UserError
from datamodules.core.files import parse_versioned

_KEY = "checksum"


class DamagedFile(UserError):
    pass


def seal(kind: str, version: int, fields: dict[str, Any]) -> str:
    content = {"format": kind, "version": version, **{key: value for key, value in fields.items() if key != _KEY}}
    return json.dumps(content | {_KEY: _checksum(content)}, indent=1)


def unseal(content: bytes, location: str, kind: str, newest: int, sealed_since: int = 1) -> dict[str, Any]:
    """Raises DamagedFile, or a plain UserError for a version that is too new. Older than `sealed_since` has no seal."""
    try:
        fields = json.loads(content)
    except ValueError:
        raise DamagedFile("is not JSON") from None
    if not isinstance(fields, dict) or fields.get("format") != kind or not isinstance(fields.get("version"), int):
        raise DamagedFile(f"is not a {kind} file")
    parse_versioned(content, location, kind, newest)
    if (_KEY in fields or fields["version"] >= sealed_since) and fields.pop(_KEY, None) != _checksum(fields):
        raise DamagedFile("has changed")
    return fields


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields).encode())
