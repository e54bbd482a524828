"""Writing H.264 and AAC into an MP4 that is quick to seek in and to decode."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from datamodules.workers.heartbeat import beat

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import OutputContainer

# Divisible by the common frame rates, 30000/1001 and 24000/1001 among them.
TICKS_PER_SECOND = 120_000
# Just under a second, so that rounding cannot put off a key frame by one frame.
_KEY_FRAME_TICKS = TICKS_PER_SECOND * 0.99
# From this rate on, one comes every half second. A lone frame then decodes a fifth sooner, for a quarter more bytes.
_FPS_FOR_MORE_KEY_FRAMES = 9.9
_AUDIO_BITS_PER_SECOND = 64_000


@dataclass(frozen=True)
class Sound:
    """Consecutive blocks of mono float32 samples, from time 0."""

    blocks: Iterable[np.ndarray]
    sample_rate: int


def write_mp4(target: Path, frames: Iterator[VideoFrame], fps: float, crf: int, sound: Sound | None) -> None:
    """Encode YUV frames whose `pts` and `duration` count `TICKS_PER_SECOND`. A failure leaves no file."""
    from av.video.frame import PictureType

    first = next(frames)
    with _new_mp4(target) as container:
        options = {"crf": str(crf), "preset": "veryfast", "tune": "fastdecode", "bf": "0", "sc_threshold": "0"}
        video = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=options)
        encoder = video.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = first.width, first.height, first.format.name
        encoder.colorspace, encoder.color_range = first.colorspace, first.color_range
        encoder.color_primaries, encoder.color_trc = first.color_primaries, first.color_trc
        encoder.time_base = video.time_base = time_base = Fraction(1, TICKS_PER_SECOND)
        encoder.thread_count = 1
        audio = _AudioWriter(container, sound) if sound else None

        durations: dict[int, int] = {}

        def encode(frame: VideoFrame | None) -> None:
            for packet in video.encode(frame):
                # The encoder drops a frame's duration, and nothing else tells how long the last one stays.
                packet.duration = durations.pop(packet.pts or 0)
                container.mux(packet)

        last_key, interval = -TICKS_PER_SECOND, _KEY_FRAME_TICKS / (2 if fps > _FPS_FOR_MORE_KEY_FRAMES else 1)
        for frame in chain([first], frames):
            tick = frame.pts or 0
            frame.time_base, frame.pict_type = time_base, PictureType.NONE
            if tick - last_key >= interval:
                frame.pict_type, last_key = PictureType.I, tick
            durations[tick] = frame.duration
            encode(frame)
            if audio:
                audio.write_until(tick / TICKS_PER_SECOND)
        encode(None)
        if audio:
            audio.finish()


@contextmanager
def _new_mp4(target: Path) -> Iterator[OutputContainer]:
    import av

    # The prefix stops FFmpeg from reading a colon in the path as a protocol.
    options = {"movflags": "+faststart", "fflags": "+bitexact"}
    container = av.open(f"file:{target}", "w", format="mp4", container_options=options)
    try:
        yield container
        container.close()
    except BaseException:
        with suppress(av.FFmpegError):
            container.close()
        if target.is_file():
            target.unlink()
        raise


class _AudioWriter:
    """Encodes sound in step with the video, so that the muxer need not hold either back."""

    def __init__(self, container: OutputContainer, sound: Sound) -> None:
        self._container = container
        self._blocks = iter(sound.blocks)
        self._sample_rate = sound.sample_rate
        self._written = 0
        self._stream = container.add_stream("aac", rate=sound.sample_rate, options={"aac_coder": "fast"})
        encoder = self._stream.codec_context
        encoder.layout, encoder.thread_count = "mono", 1
        encoder.bit_rate = min(_AUDIO_BITS_PER_SECOND, 4 * sound.sample_rate)
        # AAC allows few rates. PyAV resamples to the encoder's.
        allowed = encoder.codec.audio_rates or [sound.sample_rate]
        encoder.sample_rate = min(allowed, key=lambda rate: abs(rate - sound.sample_rate))

    def write_until(self, seconds: float) -> None:
        import av

        while self._written < seconds * self._sample_rate and (block := next(self._blocks, None)) is not None:
            frame = av.AudioFrame.from_ndarray(block[None], format="fltp", layout="mono")
            frame.sample_rate, frame.time_base = self._sample_rate, Fraction(1, self._sample_rate)
            frame.pts = self._written
            self._container.mux(self._stream.encode(frame))
            self._written += len(block)
            beat()

    def finish(self) -> None:
        self.write_until(float("inf"))
        self._container.mux(self._stream.encode(None))
