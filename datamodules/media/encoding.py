"""Re-encoding videos for training, and writing new ones from arrays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from datamodules.core.errors import BadSample, UserError
from datamodules.media.audio import mono_blocks
from datamodules.media.decoding.colour import scalable
from datamodules.media.decoding.decoders import probe
from datamodules.media.decoding.integrity import require_one_clock
from datamodules.media.decoding.orientation import UPRIGHT, Orientation
from datamodules.media.decoding.pyav_backend import centred
from datamodules.media.decoding.selection import frames_on_screen
from datamodules.media.decoding.track import VideoTrack
from datamodules.media.source import Source, find_audio_stream
from datamodules.media.video import VideoInfo
from datamodules.media.writer import TICKS_PER_SECOND, Sound, write_mp4

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.reformatter import VideoReformatter

_HIGHEST_SAMPLE_RATE = 48_000
_GOOD_QUALITY_CRF = 16
# MP4 gives a frame's duration 31 bits, so one that stays for hours is stored several times.
_LONGEST_FRAME_TICKS = 600 * TICKS_PER_SECOND
_BLACK = (16, 128, 128)


@dataclass(frozen=True)
class Encoding:
    """How videos are re-encoded for training."""

    short_side: int = 256
    """The most pixels on the short side. Smaller videos keep their size."""
    fps: float = 10.0
    """The most frames a second. Slower videos keep their frames."""
    crf: int = 23
    """H.264 quality from 1 to 51: lower is better and larger."""
    audio: bool = True
    """Whether to keep the sound, as mono AAC."""

    def __post_init__(self) -> None:
        if self.short_side < 2:
            raise UserError(f"short_side is {self.short_side}; use at least 2 pixels")
        if not self.fps > 0:
            raise UserError(f"fps is {self.fps}; use a positive frame rate")
        if not 0 <= self.crf <= 51:
            raise UserError(f"crf is {self.crf}; use 0 (lossless) to 51 (smallest)")


def transcode(source: Path, target: Path, encoding: Encoding) -> VideoInfo:
    """Re-encode `source` as an upright MP4 with the same timeline, and describe the result.

    An unreadable source raises `BadSample` and an unwritable target `OSError`. Neither leaves a partial file.
    """
    with ExitStack() as stack:
        try:
            file = stack.enter_context(source.open("rb"))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
            raise BadSample(f"cannot be opened: {error.strerror}") from error
        if target.exists() and target.samefile(source):
            raise ValueError(f"cannot transcode {source} onto itself")
        require_one_clock(Source(file))
        track = stack.enter_context(closing(VideoTrack(file)))

        fps, duration = track.info.fps, track.info.duration
        if fps <= encoding.fps:
            timed = ((float(((each.pts or 0) - track.zero) * track.time_base), each) for each in track.all_frames())
        else:
            fps, count = encoding.fps, max(1, round(duration * encoding.fps))
            frames = frames_on_screen(track, (number / fps for number in range(count)))
            timed = ((number / fps, frame) for number, frame in enumerate(frames))
            duration = count / fps

        sound = None
        if encoding.audio and track.info.has_audio:
            audio_source = Source(file)
            container = stack.enter_context(audio_source.open_container())
            stream = find_audio_stream(container)
            decoder = stream.codec_context if stream else None
            if decoder is None or decoder.sample_rate < 1:
                raise BadSample("no decoder for the audio stream")
            rate = min(decoder.sample_rate, _HIGHEST_SAMPLE_RATE)
            sound = Sound(mono_blocks(audio_source, container, track.start_seconds, round(duration * rate), rate), rate)

        pictures = _scale(track, _with_durations(timed, duration), encoding.short_side)
        write_mp4(target, pictures, fps, encoding.crf, sound)
    with target.open("rb") as result:
        try:
            return probe(result)
        except BadSample as error:
            raise OSError(f"{target} was not written in full: {error}") from error


def write_video(
    target: Path, frames: np.ndarray, fps: float, audio: np.ndarray | None = None, sample_rate: int = 16000
) -> None:
    """Write uint8 RGB `(frames, height, width, 3)` and optional mono float32 samples as an H.264/AAC MP4."""
    import av
    from av.video.reformatter import VideoReformatter

    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise ValueError(f"frames must be uint8 (frames, height, width, 3), not {frames.dtype} {frames.shape}")
    if not fps > 0:
        raise ValueError(f"fps must be positive, not {fps}")
    if audio is not None and (audio.ndim != 1 or not audio.size):
        raise ValueError(f"audio must be mono (samples,), not {audio.shape}")
    height, width = frames.shape[1:3]
    pixel_format = "yuv444p" if height % 2 or width % 2 else "yuv420p"  # 4:2:0 needs even sides

    def pictures() -> Iterator[VideoFrame]:
        scaler = VideoReformatter()
        for number, pixels in enumerate(frames):
            rgb = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            picture = _to_yuv(scaler, rgb, width, height, pixel_format)
            picture.pts = round(number * TICKS_PER_SECOND / fps)
            picture.duration = round((number + 1) * TICKS_PER_SECOND / fps) - picture.pts
            yield picture

    sound = None
    if audio is not None:
        samples = np.ascontiguousarray(audio, dtype=np.float32)
        sound = Sound(np.split(samples, range(sample_rate, len(samples), sample_rate)), sample_rate)
    write_mp4(target, pictures(), fps, _GOOD_QUALITY_CRF, sound)


def _with_durations(
    timed: Iterable[tuple[float, VideoFrame]], end_seconds: float
) -> Iterator[tuple[VideoFrame, int, int]]:
    """Each distinct frame with the ticks at which it appears and for which it stays."""
    shown, since = None, 0
    for seconds, frame in timed:
        tick = round(seconds * TICKS_PER_SECOND)
        if shown is None:
            shown = frame
        elif frame is not shown and tick > since:
            yield from _held(shown, since, tick)
            shown, since = frame, tick
    if shown is not None:
        yield from _held(shown, since, max(since + 1, round(end_seconds * TICKS_PER_SECOND)))


def _held(frame: VideoFrame, since: int, until: int) -> Iterator[tuple[VideoFrame, int, int]]:
    for tick in range(since, until, _LONGEST_FRAME_TICKS):
        yield frame, tick, min(_LONGEST_FRAME_TICKS, until - tick)


def _scale(track: VideoTrack, timed: Iterable[tuple[VideoFrame, int, int]], short_side: int) -> Iterator[VideoFrame]:
    from av.video.reformatter import VideoReformatter

    displayed = (track.info.width, track.info.height)
    scale = min(1, short_side / min(displayed))
    width, height = track.orientation.swap(*(max(2, round(side * scale) // 2 * 2) for side in displayed))
    scaler = VideoReformatter()
    with track.source.reading():
        for frame, tick, ticks in timed:
            size = track.size_within(frame, width, height)
            picture = _to_yuv(scaler, scalable(frame), *size, "yuv420p")
            # The decoded frame itself must not be changed, as selection still reads its pts.
            if track.orientation != UPRIGHT or size != (width, height) or picture is frame:
                picture = _upright_copy(picture, track.orientation, width, height)
            picture.pts, picture.duration = tick, ticks
            yield picture


def _to_yuv(scaler: VideoReformatter, frame: VideoFrame, width: int, height: int, pixel_format: str) -> VideoFrame:
    """Limited-range YUV. A frame that is YUV already keeps its colour matrix."""
    from av.video.reformatter import ColorRange, Colorspace

    matrix = Colorspace.ITU601 if frame.format.is_rgb or frame.format.has_palette else None
    return scaler.reformat(
        frame,
        width,
        height,
        pixel_format,
        dst_colorspace=matrix,
        dst_color_range=ColorRange.MPEG,
        interpolation="AREA",
        threads=1,
    )


def _upright_copy(frame: VideoFrame, orientation: Orientation, width: int, height: int) -> VideoFrame:
    """The frame in the middle of `width` by `height` pixels, and then turned."""
    import av

    planes = [
        np.frombuffer(memoryview(plane), dtype=np.uint8).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]
    planes = [
        centred(plane, width // step, height // step, black)
        for plane, step, black in zip(planes, (1, 2, 2), _BLACK, strict=True)
    ]
    packed = np.concatenate([orientation.apply(plane).ravel() for plane in planes])
    copy = av.VideoFrame.from_ndarray(packed.reshape(-1, orientation.swap(width, height)[0]), format="yuv420p")
    copy.colorspace, copy.color_range = frame.colorspace, frame.color_range
    copy.color_primaries, copy.color_trc = frame.color_primaries, frame.color_trc
    return copy
