"""A file's video stream: its timeline, and its packets and frames from any point on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile
from typing import TYPE_CHECKING, BinaryIO

from datamodules.core.errors import BadSample
from datamodules.core.limits import require_duration, require_resolution
from datamodules.media.decoding.integrity import require_complete, require_intact, require_whole, unbroken_packets
from datamodules.media.decoding.orientation import Orientation
from datamodules.media.source import MICROSECONDS, Source, find_video_stream, format_of, read_only
from datamodules.media.video import VideoInfo
from datamodules.workers.heartbeat import beat

if TYPE_CHECKING:
    from av import Packet, VideoFrame

# Matroska rounds to milliseconds, so frame n can be stamped just after n / fps.
_ROUNDING_SECONDS = 1e-3
_MISSING_TAIL_SECONDS = 0.5
_LATEST_TICK = 2**60
# These store no presentation times, and FFmpeg's guesses come out of order.
_FORMATS_WITHOUT_PTS = ("avi", "asf")


class VideoTrack:
    """Times are in ticks of the stream's time base. The frames given out carry theirs in `pts`."""

    def __init__(self, file: BinaryIO) -> None:
        self.source = Source(file)
        self._open()
        try:
            with self.source.reading():
                require_complete(self.source, self._container)
                self._measure()
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        container = self.source.open_container(headers_suffice=True)
        stream = find_video_stream(container)
        if stream is None or stream.codec_context is None or not stream.time_base:
            container.close()
            raise BadSample("no video stream" if stream is None else "no decoder for the video stream")
        self._container, self.stream, self.time_base = container, stream, stream.time_base
        self.format = format_of(container)
        self.decoder = stream.codec_context
        self.decoder.thread_count = 1
        read_only(container, stream)

    def close(self) -> None:
        self._container.close()

    def reopen(self) -> None:
        """Return to the start, with none of the state that a failure may have left in FFmpeg."""
        previous = self._container
        self._open()
        previous.close()

    def _measure(self) -> None:
        rate = self.stream.average_rate or self.stream.guessed_rate
        if not rate or rate < 0:
            raise BadSample("no frame rate")
        self._frame_ticks = max(1, round(1 / (rate * self.time_base)))
        self.stores_pts = self.format not in _FORMATS_WITHOUT_PTS

        require_resolution(self.decoder.width, self.decoder.height)
        packets = self._packets_from_key_frame()
        first_packet = next(packets, None)
        first = next(self.decode(chain([first_packet], packets)), None) if first_packet is not None else None
        if first_packet is None or first is None:
            raise BadSample("no frames")
        self.first_frame = first
        self.origin = first.pts or 0
        # A frame leaves the decoder this long after the time by which the index lists it.
        shown = first_packet.pts if self.stores_pts else self.origin
        self._decoder_delay = 0 if shown is None or first_packet.dts is None else shown - first_packet.dts
        self.start_seconds = float((self.origin - (0 if self.stores_pts else self._decoder_delay)) * self.time_base)

        self.orientation = Orientation.of(first)
        pixel_shape = self.stream.sample_aspect_ratio or self.decoder.sample_aspect_ratio or 1
        if not 1 / 8 <= pixel_shape <= 8:
            pixel_shape = 1
        width, height = self.orientation.swap(max(1, round(first.width * pixel_shape)), first.height)
        self.end = self._find_end()
        if self.end <= self.origin:
            raise BadSample("no duration")
        duration = float((self.end - self.origin) * self.time_base)
        require_duration(duration)
        self.info = VideoInfo(duration, float(rate), width, height, has_audio=bool(self._container.streams.audio))

    def _find_end(self) -> int:
        """The tick at which the last frame leaves the screen."""
        if self.format in ("mov", "gif") and self.stream.duration and self.stream.frames:
            return self.origin + self.stream.duration
        # Other headers give no length, or that of the longest stream, so read the last packets.
        promised = (self._container.duration or 0) / MICROSECONDS
        for _ in self._seeks_back_from(self.origin + int(promised / self.time_base)):
            video_end, file_end = self._read_to_end()
            if video_end is not None:
                break
        else:
            raise BadSample("no timestamps")
        if file_end < promised - _MISSING_TAIL_SECONDS and not self._container.streams.subtitles:
            raise BadSample(f"truncated: the header promises {promised:.1f} s and the data ends at {file_end:.1f} s")
        return video_end if self.stores_pts else video_end + self.decoder.reorder_depth * self._frame_ticks

    def _read_to_end(self) -> tuple[int | None, float]:
        """The video's last tick, if a key frame lies ahead, and the last second of any stream."""
        video_end, file_end = None, 0.0
        for packet in self._container.demux():
            start = packet.pts if self.stores_pts else packet.dts
            if start is None:
                continue
            end = start + (packet.duration or 0)
            if packet.stream is self.stream and (packet.is_keyframe or video_end is not None):
                require_whole(packet)
                end = start + (packet.duration or self._frame_ticks)
                video_end = end if video_end is None else max(video_end, end)
            file_end = max(file_end, float(end * (packet.time_base or 0)))
        self.source.raise_failure()
        return video_end, file_end

    def tick_at(self, seconds: float) -> int:
        ticks = (max(seconds, 0) + _ROUNDING_SECONDS) * self.time_base.denominator / self.time_base.numerator
        return self.origin + math.floor(min(ticks, _LATEST_TICK))

    def has_key_frame_between(self, position: int, tick: int) -> bool:
        """Whether the index lists a key frame that is stored after `position` and shown by `tick`."""
        index = self.stream.index_entries
        found = index.search_timestamp(tick - self._decoder_delay)
        return found >= 0 and index[found].timestamp > position

    def _seeks_back_from(self, tick: int) -> Iterator[bool]:
        """Move to `tick`, then ever earlier, as a seek can land too late. Yields whether this is the file's start."""
        import av

        step = self._frame_ticks
        while self.format != "gif":  # whose frames paint over each other
            tick = max(tick, self.origin)
            try:
                self._container.seek(tick if self.stores_pts else tick - self._decoder_delay, stream=self.stream)
            except av.FFmpegError:
                break
            yield False
            if tick == self.origin:
                break
            tick, step = tick - step, step * 4
        self.source.raise_failure()
        self.reopen()
        yield True

    def _packets(self) -> Iterator[Packet]:
        for packet in unbroken_packets(self._container, self.stream, self._frame_ticks):
            self.source.raise_failure()
            beat()
            yield packet
        self.source.raise_failure()

    def _packets_from_key_frame(self) -> Iterator[Packet]:
        return dropwhile(lambda packet: not packet.is_keyframe, self._packets())

    def packets_from(self, tick: int) -> Iterator[Packet]:
        """Packets in stored order, from a key frame shown by `tick`. For formats that store presentation times."""
        for at_start in self._seeks_back_from(min(tick, self.end)):
            packets = self._packets_from_key_frame()
            key = next(packets, None)
            if key is not None and (at_start or (key.pts is not None and key.pts <= tick)):
                return chain([key], packets)
        raise BadSample("no key frame")

    def frames_from(self, tick: int) -> Iterator[VideoFrame]:
        """Every frame in display order, from one shown by `tick`."""
        for at_start in self._seeks_back_from(min(tick, self.end)):
            frames = self.decode(self._packets_from_key_frame())
            first = next(frames, None)
            if first is not None and (at_start or (first.pts or 0) <= tick):
                return chain([first], frames)
        raise BadSample("no frames")

    def all_frames(self) -> Iterator[VideoFrame]:
        with self.source.reading():
            yield from self.frames_from(self.origin)

    def decode(self, packets: Iterable[Packet]) -> Iterator[VideoFrame]:
        """Decode to the end of `packets`, which start at a key frame."""
        self.decoder.skip_frame = "DEFAULT"
        tick = -self._frame_ticks
        for packet in chain(packets, [None]):
            for frame in self.decoder.decode(packet):
                require_intact(frame)
                # A frame's dts is that of the packet that pushed it out, which follows display order.
                stamp = frame.pts if self.stores_pts else frame.dts
                frame.pts = tick = tick + self._frame_ticks if stamp is None else stamp
                yield frame
            if packet is not None and packet.dts is not None and not self.stores_pts:
                tick = packet.dts
