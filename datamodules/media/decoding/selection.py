"""Decoding the frames on screen at given times, and as little else as the format allows."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import tee
from typing import TYPE_CHECKING

from datamodules.core.errors import BadSample
from datamodules.media.decoding.integrity import require_intact
from datamodules.media.decoding.track import VideoTrack
from datamodules.workers.heartbeat import beat

if TYPE_CHECKING:
    from av import Packet, VideoFrame


class _FrameMissing(Exception):
    """The decoder took the packet of a wanted frame or key frame, and never gave the frame out."""


def has_timed_packets(track: VideoTrack) -> bool:
    """Whether each packet holds one frame and states when it is shown."""
    return (
        track.format in ("mov", "matroska")
        and track.decoder.codec.canonical_name in ("h264", "hevc", "vp9", "av1")
        and not track.first_frame.interlaced_frame
    )


def frames_on_screen(track: VideoTrack, times: Iterable[float]) -> Iterator[VideoFrame]:
    """One frame for each of the ascending times. A frame that stays on screen repeats as the same object."""
    ticks: Iterator[int] = map(track.tick_at, times)
    with track.source.reading():
        if not has_timed_packets(track):
            yield from _select_by_frame(track, ticks)
            return
        ticks, unanswered = tee(ticks)
        try:
            for frame in _select_by_packet(track, ticks):
                next(unanswered)
                yield frame
        except _FrameMissing:
            # With intra refresh, a "key frame" starts a gradual, inexact recovery. Only the file's start is safe.
            ticks, unanswered = tee(unanswered)
            for frame, tick in zip(_select_by_frame(track, ticks, may_seek=False), unanswered, strict=True):
                if min(tick, track.end - 1) >= (frame.pts or 0) + 2 * frame.duration:
                    raise BadSample("corrupt: a frame is missing") from None
                yield frame


def _select_by_frame(track: VideoTrack, ticks: Iterable[int], may_seek: bool = True) -> Iterator[VideoFrame]:
    """Decode until a frame is too late: the one before it was on screen."""
    shown: VideoFrame | None = None
    upcoming: VideoFrame | None = None
    for tick in ticks:
        if shown is None or (may_seek and upcoming and track.has_key_frame_between(upcoming.pts or 0, tick)):
            frames = track.frames_from(tick if may_seek else track.origin)
            shown, upcoming = next(frames), next(frames, None)
        while upcoming is not None and (upcoming.pts or 0) <= tick:
            shown, upcoming = upcoming, next(frames, None)
        yield shown


def _select_by_packet(track: VideoTrack, ticks: Iterable[int]) -> Iterator[VideoFrame]:
    """Read ahead to learn which packet is on screen, then decode only what it depends on."""
    decoder = _SparseDecoder(track)
    packets: Iterator[Packet] | None = None
    unsent: deque[Packet] = deque()
    candidates: list[int] = []  # when the packets read so far are shown, less those already passed
    position, ended = 0, False
    for tick in ticks:
        if packets is None or (not ended and track.has_key_frame_between(position, tick)):
            yield from decoder.drain()
            packets, candidates, position = track.packets_from(tick), [], -(2**63)
            unsent.clear()
        # No frame is shown before it is decoded, so packets past this one cannot be on screen at `tick`.
        while not ended and (position <= tick or not candidates):
            if (packet := next(packets, None)) is None:
                ended = True
                break
            unsent.append(packet)
            position = position if packet.dts is None else packet.dts
            if not packet.is_discard:  # cut by an edit list
                candidates.append(_shown_at(packet))
        if not candidates:
            raise BadSample("no frames")
        wanted = max((pts for pts in candidates if pts <= tick), default=min(candidates))
        candidates = [pts for pts in candidates if pts >= wanted]

        keys = [place for place, each in enumerate(unsent) if each.is_keyframe and _shown_at(each) <= wanted]
        if keys:
            yield from decoder.drain()
            for _ in range(keys[-1]):
                unsent.popleft()
        needed = next((place + 1 for place, each in enumerate(unsent) if each.pts == wanted), 0)
        yield from decoder.request(wanted, [unsent.popleft() for _ in range(needed)])
    yield from decoder.drain()


def _shown_at(packet: Packet) -> int:
    if packet.pts is None:
        raise BadSample("corrupt: a frame has no timestamp")
    return packet.pts


class _SparseDecoder:
    """Gives out requested frames in order. Reordering can hold one back until a later request, or `drain`."""

    def __init__(self, track: VideoTrack) -> None:
        self._track = track
        # HEVC's "non-reference" frames may still be referred to by a higher temporal layer.
        self._can_skip = track.decoder.name == "h264"
        self._requested: deque[int] = deque()
        self._decoded: deque[VideoFrame] = deque()
        self._key_pts: int | None = None
        self._awaiting_key = False

    def request(self, wanted: int, packets: list[Packet]) -> Iterator[VideoFrame]:
        self._requested.append(wanted)
        yield from self._ready()
        skipping = None
        for packet in packets:
            if self._key_pts is None:
                self._key_pts, self._awaiting_key = packet.pts, not packet.is_discard
            if (skips := self._can_skip and _shown_at(packet) < wanted) != skipping:
                skipping, self._track.decoder.skip_frame = skips, "NONREF" if skips else "DEFAULT"
            yield from self._send(packet)

    def drain(self) -> Iterator[VideoFrame]:
        """Give out what is still owed, and get ready for a key frame."""
        if self._key_pts is not None:
            yield from self._send(None)
            self._track.decoder.flush_buffers()
        if self._requested:
            raise _FrameMissing
        self._decoded.clear()
        self._key_pts = None

    def _send(self, packet: Packet | None) -> Iterator[VideoFrame]:
        beat()
        for frame in (frames := self._track.decoder.decode(packet)):
            # An open group of pictures starts with frames that depend on the group before it.
            if (frame.pts or 0) >= (self._key_pts or 0):
                if self._awaiting_key and frame.pts != self._key_pts:
                    raise _FrameMissing
                self._awaiting_key = False
                require_intact(frame)
                self._decoded.append(frame)
        if frames:
            yield from self._ready()

    def _ready(self) -> Iterator[VideoFrame]:
        while self._requested and self._decoded:
            if self._decoded[0].pts == self._requested[0]:
                self._requested.popleft()
                yield self._decoded[0]
            else:
                self._decoded.popleft()
