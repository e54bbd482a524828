"""Noticing damage that FFmpeg hides: it plays what is left of a cut file, steps over holes and conceals errors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import TYPE_CHECKING

from datamodules.core.errors import BadSample
from datamodules.core.limits import require_resolution
from datamodules.media.source import Source, find_video_stream, format_of
from datamodules.workers.heartbeat import beat

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_GIF_TRAILER = b"\x00;"
# More than the headers between two packets take.
_FRAMING_BYTES = 128
# FFmpeg's parser runs a frame behind, so the mark for a break in MPEG-TS counters lands up to this many frames early.
_PACKETS_BEFORE_JOIN = 2
_MOST_HELD = 1000
_JOIN_SLACK_SECONDS = 0.25
_TS_BYTES, _M2TS_BYTES = 188, 192
# In an MPEG stream, FFmpeg's own tools take a longer step for a new clock.
_LONGEST_STEP_SECONDS = 10


def require_intact(frame: VideoFrame) -> None:
    require_resolution(frame.width, frame.height)  # A stream can change its size at any key frame.
    if frame.is_corrupt:
        raise BadSample("corrupt: the decoder had to invent part of a frame")


def whole_packets(
    source: Source, container: InputContainer, stream: VideoStream, frame_ticks: int
) -> Iterator[tuple[Packet, bool]]:
    """Every stream's packets from the current position, each with whether it is known to lack none of its data."""
    packets = (packet for packet in container.demux() if packet.size)
    may_be_joined = format_of(container) == "mpegts"
    for packet in packets:
        if not (may_be_joined and packet.is_corrupt and packet.stream is stream):
            yield packet, not packet.is_corrupt
            continue
        # Packet counters also restart where whole segments were joined. A key frame then follows, on time.
        held, own = [packet], [packet]
        for later in islice(packets, _MOST_HELD):
            held.append(later)
            if later.stream is stream:
                own.append(later)
                if len(own) > _PACKETS_BEFORE_JOIN:
                    break
        is_join = _keep_time(own, frame_ticks) and any(
            other.is_keyframe and _counter_breaks_between(source, one, other) for one, other in pairwise(own)
        )
        yield from ((each, is_join or not each.is_corrupt) for each in held)


def _counter_breaks_between(source: Source, one: Packet, other: Packet) -> bool:
    """Whether the break is just where `other` starts. Inside a frame, it means that bytes are lost."""
    if one.pos is None or other.pos is None or other.pos <= one.pos:
        return False
    size = _TS_BYTES if source.bytes_at(one.pos, 1) == b"G" and (other.pos - one.pos) % _TS_BYTES == 0 else _M2TS_BYTES
    data = source.bytes_at(one.pos + size - _TS_BYTES, other.pos - one.pos + 4)
    # A header has 13 bits for its stream, and ends with a bit for "has a payload" and 4 for the counter.
    headers = [int.from_bytes(data[at : at + 4]) for at in range(0, len(data), size)]
    counters = [header & 0xF for header in headers if header & 0x1FFF10 == headers[-1] & 0x1FFF10]
    return len(counters) > 1 and (counters[-1] - counters[-2]) % 16 != 1


def _keep_time(packets: Iterable[Packet], frame_ticks: int) -> bool:
    return all(
        one.dts is not None
        and other.dts is not None
        and abs(other.dts - one.dts - frame_ticks) * (one.time_base or 0) <= _JOIN_SLACK_SECONDS
        for one, other in pairwise(packets)
    )


def require_whole(is_whole: bool) -> None:
    if not is_whole:
        raise BadSample("truncated or corrupt: a frame's data is incomplete")


def require_one_clock(source: Source) -> None:
    """Refuse joined recordings, in which a time does not name one frame. This reads a file that could be such."""
    with source.open_container(headers_suffice=True) as container, source.reading():
        name, stream = format_of(container), find_video_stream(container)
        if stream is None or not stream.time_base or name not in ("mpegts", "mpeg", "matroska", "flv"):
            return
        first = latest = None
        for packet in container.demux(stream):
            beat()
            if packet.pts is None:
                continue
            time = float(packet.pts * stream.time_base)
            if first is None or latest is None:
                first = latest = time
            restarts = packet.is_keyframe and time < latest - _JOIN_SLACK_SECONDS
            if restarts or (name.startswith("mpeg") and time > latest + _LONGEST_STEP_SECONDS):
                raise BadSample(
                    f"its clock {'restarts' if restarts else 'leaps ahead'} after {latest - first:.1f} s, as where "
                    "recordings are joined; store the parts as videos of their own, or re-encode it with ffmpeg"
                )
            latest = max(latest, time)


def unbroken_packets(
    source: Source, container: InputContainer, stream: VideoStream, frame_ticks: int
) -> Iterator[Packet]:
    """The stream's packets from the current position, as long as none is damaged or has been stepped over."""
    name = format_of(container)
    read_to, latest, skipped_bytes = None, None, False
    for packet, is_whole in whole_packets(source, container, stream, frame_ticks):
        if name == "matroska" and packet.pos is not None:
            skipped_bytes |= read_to is not None and packet.pos > read_to + _FRAMING_BYTES
            read_to = max(read_to or 0, packet.pos) + packet.size  # laced packets share one position
        if packet.stream is not stream:
            continue
        require_whole(is_whole)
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
