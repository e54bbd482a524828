"""Finding a cut-off file from its headers. FFmpeg would play what is left and report a normal end."""

from __future__ import annotations

from typing import TYPE_CHECKING

from datamodules.errors import BadSample
from datamodules.media.source import Source

if TYPE_CHECKING:
    from av.container import InputContainer

_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_GIF_TRAILER = b"\x00;"


def format_of(container: InputContainer) -> str:
    """FFmpeg's first name for the format: "mov" covers MP4, and "matroska" WebM."""
    return container.format.name.partition(",")[0]


def require_complete(source: Source, container: InputContainer) -> None:
    promised = 0
    match format_of(container):
        case "mov":
            last_samples = [stream.index_entries[-1] for stream in container.streams if len(stream.index_entries)]
            promised = max((sample.pos + sample.size for sample in last_samples), default=0)
        case "avi":
            promised = _riff_size(source)
        case "matroska":
            promised = _matroska_size(source)
        case "gif":
            if not source.bytes_at(max(0, source.size - 64), 64).rstrip(b"\x00\r\n ").endswith(_GIF_TRAILER):
                raise BadSample("truncated: the GIF has no end marker")
    if promised > source.size:
        raise BadSample(f"truncated: the header promises {promised} bytes and the file has {source.size}")


def _riff_size(source: Source) -> int:
    end = 0
    while (header := source.bytes_at(end, 8)).startswith(b"RIFF"):  # a large AVI is a chain of chunks
        length = int.from_bytes(header[4:], "little")
        if length == 0xFFFFFFFF:  # written to a pipe
            break
        end += 8 + length
    return end


def _matroska_size(source: Source) -> int:
    head = source.bytes_at(0, 256)
    _, found, rest = head.partition(_MATROSKA_SEGMENT)
    if not found or not rest:
        return 0
    # An EBML length: the first set bit gives its width in bytes, and all ones mean "unknown".
    width = 9 - rest[0].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(rest[:width], "big") & unknown
    return 0 if length == unknown else len(head) - len(rest) + width + length
