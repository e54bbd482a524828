"""A file's video stream: its timeline, and its packets and frames from any point on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile
from typing import TYPE_CHECKING, BinaryIO

from datamodules.core.errors import BadSample
from datamodules.core.limits import require_duration, require_resolution
from datamodules.media.decoding.integrity import (
    require_complete,
    require_intact,
    require_whole,
    unbroken_packets,
    whole_packets,
)
from datamodules.media.decoding.orientation import Orientation
from datamodules.media.source import MICROSECONDS, Source, find_audio_stream, find_video_stream, format_of, read_only
from datamodules.media.video import VideoInfo
from datamodules.workers.heartbeat import beat

if TYPE_CHECKING:
    from fractions import Fraction

    from av import Packet, VideoFrame

# Matroska rounds to milliseconds, so frame n can be stamped just after n / fps.
_ROUNDING_SECONDS = 1e-3
_MISSING_TAIL_SECONDS = 0.5
# Encoders pad sound at both ends. Sound that outlasts the picture by more than this is part of the video.
_PADDING_SECONDS = 0.25
# No codec stores a frame further ahead of its turn.
_MOST_REORDERED = 17
_SAME_SHAPE = 0.02
_LATEST_TICK = 2**60
# These store no presentation times, and FFmpeg's guesses come out of order.
_FORMATS_WITHOUT_PTS = ("avi", "asf")


def _plausible(pixel_shape: Fraction | None) -> Fraction | int:
    return pixel_shape if pixel_shape and 1 / 8 <= pixel_shape <= 8 else 1


class VideoTrack:
    """Times are in ticks of the stream's time base. The frames given out carry theirs in `pts`.

    The picture runs from `origin` to `end`. Time 0 is at `zero`, which is earlier if the sound starts first.
    """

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
        pixel_shape = _plausible(self.stream.sample_aspect_ratio or self.decoder.sample_aspect_ratio)
        self._shape = float(first.width * pixel_shape / first.height)
        self._shapes = {(first.width, first.height): self._shape}
        width, height = self.orientation.swap(max(1, round(first.width * pixel_shape)), first.height)
        sound_start, sound_end = self._stated_sound()
        self.end, sound_end = self._find_end(sound_end)
        if self.end <= self.origin:
            raise BadSample("no duration")
        picture_seconds = float((self.end - self.origin) * self.time_base)
        lead, tail = self.start_seconds - sound_start, sound_end - self.start_seconds - picture_seconds
        self.zero = self.origin - (round(lead / self.time_base) if lead > _PADDING_SECONDS else 0)
        self.start_seconds -= float((self.origin - self.zero) * self.time_base)
        duration = float((self.end - self.zero) * self.time_base) + (tail if tail > _PADDING_SECONDS else 0)
        require_duration(duration)
        self.info = VideoInfo(duration, float(rate), width, height, has_audio=bool(self._container.streams.audio))

    def _stated_sound(self) -> tuple[float, float]:
        """The seconds at which the sound starts and, in an MP4, ends. Infinities stand for what is not known."""
        sound = find_audio_stream(self._container)
        if sound is None or not sound.time_base or sound.start_time is None:
            return math.inf, -math.inf
        start = float(sound.start_time * sound.time_base)
        has_length = self.format == "mov" and sound.duration
        return start, start + float((sound.duration or 0) * sound.time_base) if has_length else -math.inf

    def _find_end(self, sound_end: float) -> tuple[int, float]:
        """The tick at which the last frame ends, and the second at which the sound does, if not at `sound_end`."""
        if self.format in ("mov", "gif") and self.stream.duration and self.stream.frames:
            end = self.origin + self.stream.duration
            return self._end_of_reordered(end) if self._decoder_delay or self.decoder.has_b_frames else end, sound_end
        # Other headers give no length, or that of the longest stream, so read the last packets.
        promised = (self._container.duration or 0) / MICROSECONDS
        for _ in self._seeks_back_from(self.origin + int(promised / self.time_base)):
            video_end, last_sound, file_end = self._read_to_end()
            if video_end is not None:
                break
        else:
            raise BadSample("no timestamps")
        if max(file_end, sound_end) < promised - _MISSING_TAIL_SECONDS and not self._container.streams.subtitles:
            raise BadSample(f"truncated: the header promises {promised:.1f} s and the data ends at {file_end:.1f} s")
        held_back = 0 if self.stores_pts else self.decoder.reorder_depth * self._frame_ticks
        return video_end + held_back, max(sound_end, last_sound)

    def _end_of_reordered(self, stated: int) -> int:
        """FFmpeg adds up an MP4's decoding times, which leave out the pauses between the last frames."""
        index = self.stream.index_entries
        if not len(index):
            return stated
        self._container.seek(index[max(0, len(index) - _MOST_REORDERED)].timestamp, stream=self.stream, any_frame=True)
        shown = [
            (packet.pts, packet.duration or self._frame_ticks)
            for packet in self._container.demux(self.stream)
            if packet.pts is not None and not packet.is_discard
        ]
        if not shown or (last := max(shown)[0]) < stated:
            return stated
        return last + min(ticks for _, ticks in shown)

    def _read_to_end(self) -> tuple[int | None, float, float]:
        """The video's last tick, if a key frame lies ahead, and the last second of the sound and of any stream."""
        video_end, sound_end, file_end = None, -math.inf, 0.0
        sound = find_audio_stream(self._container)
        for packet, is_whole in whole_packets(self.source, self._container, self.stream, self._frame_ticks):
            beat()
            start = packet.pts if self.stores_pts else packet.dts
            if start is None:
                continue
            end = start + (packet.duration or 0)
            if packet.stream is self.stream and (packet.is_keyframe or video_end is not None):
                require_whole(is_whole)
                end = start + (packet.duration or self._frame_ticks)
                video_end = end if video_end is None else max(video_end, end)
            seconds = float(end * (packet.time_base or 0))
            file_end = max(file_end, seconds)
            if packet.stream is sound:
                sound_end = max(sound_end, seconds)
        self.source.raise_failure()
        return video_end, sound_end, file_end

    def tick_at(self, seconds: float) -> int:
        ticks = (max(seconds, 0) + _ROUNDING_SECONDS) * self.time_base.denominator / self.time_base.numerator
        return max(self.origin, self.zero + math.floor(min(ticks, _LATEST_TICK)))

    def size_within(self, frame: VideoFrame, width: int, height: int) -> tuple[int, int]:
        """The size at which a frame keeps its shape, where the first frame would be scaled to `width` by `height`."""
        size = frame.width, frame.height
        if size not in self._shapes:  # Frames do not carry their pixels' shape, and the decoder runs ahead of them.
            is_current = size == (self.decoder.width, self.decoder.height)
            pixel_shape = _plausible(self.decoder.sample_aspect_ratio if is_current else None)
            self._shapes[size] = float(frame.width * pixel_shape / frame.height)
        wider = self._shapes[size] / self._shape
        if abs(wider - 1) < _SAME_SHAPE:
            return width, height
        if wider > 1:
            return width, min(height, max(2, round(height / wider / 2) * 2))
        return min(width, max(2, round(width * wider / 2) * 2)), height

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
        for packet in unbroken_packets(self.source, self._container, self.stream, self._frame_ticks):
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
