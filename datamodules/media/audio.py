"""Reading sound as mono samples on the video's timeline."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from datamodules.core.errors import BadSample
from datamodules.core.limits import require_duration
from datamodules.media.decoding.integrity import require_complete
from datamodules.media.decoding.track import VideoTrack
from datamodules.media.picture import is_picture
from datamodules.media.source import MICROSECONDS, Source, find_audio_stream, find_video_stream, format_of, read_only
from datamodules.workers.heartbeat import beat

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer

SOUND_EXTENSIONS = frozenset({"wav", "flac", "mp3", "m4a", "aac", "ogg", "oga", "opus"})

# Audio decoders and the resampler need some input before their output is right.
_WARM_UP_SECONDS = 0.25
# Timestamps that stray less than this from the sample count are rounding, not a gap.
_GAP_SECONDS = 0.03


def read_audio(file: BinaryIO, start: float, end: float, sample_rate: int) -> np.ndarray | None:
    """Mono float32 `(round((end - start) * sample_rate),)`, or None when the file has no audio stream.

    Time 0 is that of `open_video`, or the first sample of a file without video. Channels are averaged, and times
    that the stream does not cover are silent.
    """
    if not start <= end or sample_rate < 1:
        raise ValueError(f"cannot read audio from {start} s to {end} s at {sample_rate} Hz")
    source = Source(file)
    try:
        container = source.open_container()
    except BadSample:
        if is_picture(file):
            return None
        raise
    with container:
        if not container.streams.audio:
            return None
        if find_video_stream(container) is None:
            require_complete(source, container)
            origin = (container.start_time or 0) / MICROSECONDS
        else:
            with closing(VideoTrack(file)) as track:
                origin = track.start_seconds
        count = round((end - start) * sample_rate)
        blocks = mono_blocks(source, container, origin + start, count, sample_rate)
        return np.concatenate([np.empty(0, dtype=np.float32), *blocks])


def sound_seconds(file: BinaryIO) -> float | None:
    """The length of a sound file, all of which is decoded; or None if it has a video stream too."""
    source = Source(file)
    with source.open_container() as container, source.reading():
        if find_video_stream(container) is not None:
            return None
        if not container.streams.audio:
            raise BadSample("no audio stream")
        require_complete(source, container)
        require_duration((container.duration or 0) / MICROSECONDS)
        seconds = sum(frame.samples / frame.sample_rate for frame in _frames_from(source, container, -math.inf))
    if not seconds:
        raise BadSample("no samples")
    require_duration(seconds)
    return seconds


def require_readable_sound(file: BinaryIO) -> None:
    """Decode all of a video's sound."""
    source = Source(file)
    with source.open_container() as container, source.reading():
        for _ in _frames_from(source, container, -math.inf):
            pass


def mono_blocks(
    source: Source, container: InputContainer, start: float, count: int, sample_rate: int
) -> Iterator[np.ndarray]:
    """`count` consecutive samples in short blocks, from `start` seconds on a newly opened container's own clock."""
    done = 0
    with source.reading():
        for position, samples in _resample(_frames_from(source, container, start), start, sample_rate):
            yield from _silence(min(position, count) - done, sample_rate)
            done = max(done, min(position, count))
            samples = samples[max(0, done - position) :][: count - done]
            if len(samples):
                yield samples
                done += len(samples)
            if done == count:
                return
    yield from _silence(count - done, sample_rate)


def _silence(count: int, block: int) -> Iterator[np.ndarray]:
    for offset in range(0, count, block):
        yield np.zeros(min(block, count - offset), dtype=np.float32)


def _frames_from(source: Source, container: InputContainer, start: float) -> Iterator[AudioFrame]:
    import av

    stream = find_audio_stream(container)
    if stream is None or stream.codec_context is None or not stream.time_base:
        raise BadSample("no decoder for the audio stream")
    stream.codec_context.thread_count = 1
    earliest = start - _WARM_UP_SECONDS
    # Other formats are read from their start, as a seek in them can land late or lose the sample count.
    if earliest > (container.start_time or 0) / MICROSECONDS:
        if format_of(container) == "mov":
            container.seek(int(earliest / stream.time_base), stream=stream)
        elif format_of(container) == "matroska":
            with suppress(av.FFmpegError):  # it indexes video alone, which may start later than the sound
                container.seek(int(earliest * MICROSECONDS))
    read_only(container, stream)
    first = True
    for packet in container.demux(stream):
        source.raise_failure()
        beat()
        if packet.pts is not None and packet.duration and (packet.pts + packet.duration) * stream.time_base < earliest:
            continue
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            if not first:  # a stream that was cut from a longer one can begin in the middle of a frame
                raise
        first = False


def _resample(frames: Iterable[AudioFrame], start: float, sample_rate: int) -> Iterator[tuple[int, np.ndarray]]:
    """Mono blocks, each with the position of its first sample counted from `start`."""
    import av

    resampler: av.AudioResampler | None = None
    setup = None
    position, expected = 0, start

    def convert(frame: AudioFrame | None) -> Iterator[tuple[int, np.ndarray]]:
        nonlocal position
        if resampler is None:
            return
        for block in resampler.resample(frame):
            # FFmpeg's own float downmix would raise the level by 3 dB.
            channels = block.to_ndarray().reshape(block.samples, -1)
            yield position, channels @ np.full(channels.shape[1], 1 / channels.shape[1], dtype=np.float32)
            position += block.samples

    for frame in frames:
        time = expected if frame.time is None else frame.time
        frame_setup = (frame.format.name, frame.layout.name, frame.sample_rate)
        if frame_setup != setup or abs(time - expected) > _GAP_SECONDS:
            yield from convert(None)
            resampler, setup = av.AudioResampler(format="flt", rate=sample_rate), frame_setup
            position, expected = round((time - start) * sample_rate), time
        expected += frame.samples / frame.sample_rate
        yield from convert(frame)
    yield from convert(None)
