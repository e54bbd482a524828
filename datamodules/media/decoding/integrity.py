"""Noticing damage that FFmpeg hides: it plays what is left of a cut file, steps over holes and conceals errors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from datamodules.core.errors import BadSample
from datamodules.core.limits import require_resolution
from datamodules.media.source import Source, format_of

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_GIF_TRAILER = b"\x00;"
# More than the headers between two packets take.
_FRAMING_BYTES = 128


def require_intact(frame: VideoFrame) -> None:
    require_resolution(frame.width, frame.height)  # A stream can change its size at any key frame.
    if frame.is_corrupt:
        raise BadSample("corrupt: the decoder had to invent part of a frame")


def require_whole(packet: Packet) -> None:
    if packet.is_corrupt:
        raise BadSample("truncated or corrupt: a frame's data is incomplete")


def unbroken_packets(container: InputContainer, stream: VideoStream, frame_ticks: int) -> Iterator[Packet]:
    """The stream's packets from the current position, as long as none is damaged or has been stepped over."""
    name = format_of(container)
    read_to, latest, skipped_bytes = None, None, False
    for packet in container.demux():
        if not packet.size:
            continue
        if name == "matroska" and packet.pos is not None:
            skipped_bytes |= read_to is not None and packet.pos > read_to + _FRAMING_BYTES
            read_to = max(read_to or 0, packet.pos) + packet.size  # laced packets share one position
        if packet.stream is not stream:
            continue
        require_whole(packet)
        # Either alone is normal: padding, or a pause in a variable frame rate.
        skipped_time = latest is not None and packet.pts is not None and packet.pts > latest + 2 * frame_ticks
        if (skipped_bytes and skipped_time) or (name == "avi" and _lies_past_its_index_entry(packet, stream)):
            raise BadSample("corrupt: frames are missing")
        latest, skipped_bytes = max(latest or 0, packet.pts or 0), False
        yield packet


def _lies_past_its_index_entry(packet: Packet, stream: VideoStream) -> bool:
    """AVI packets are timed by counting, so after a hole each takes the time of an earlier one."""
    if packet.dts is None or packet.pos is None:
        return False
    found = stream.index_entries.search_timestamp(packet.dts, any_frame=True)
    if found < 0:
        return False
    entry = stream.index_entries[found]
    return entry.timestamp == packet.dts and packet.pos > entry.pos + entry.size + _FRAMING_BYTES


def require_complete(source: Source, container: InputContainer) -> None:
    """Compare the file's size with what its headers promise."""
    promised = 0
    match format_of(container):
        case "mov":
            last_samples = [stream.index_entries[-1] for stream in container.streams if len(stream.index_entries)]
            promised = max((sample.pos + sample.size for sample in last_samples), default=0)
        case "avi":
            promised = _riff_size(source)
        case "wav":  # Some writers count the headers twice.
            promised = _riff_size(source) - _FRAMING_BYTES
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
