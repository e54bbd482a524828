"""Small videos whose frames show their own number, written with PyAV alone."""

import io
from fractions import Fraction

import av
import numpy as np

BITS = 8
FPS = 25
TONE_SECONDS = 1.0


def numbered_frames(count, height=64, width=64):
    """Frame n spells n in black and white bars above a moving texture."""
    texture = np.random.default_rng(0).integers(0, 256, (height, width, 1), dtype=np.uint8)
    frames = np.stack([np.roll(texture, number, axis=1) for number in range(count)]).repeat(3, axis=3)
    bits = (np.arange(count)[:, None] >> (np.arange(width) * BITS // width)) & 1
    frames[:, : height // 2] = 255 * bits[:, None, :, None]
    return frames


def numbers_in(frames):
    size = frames.shape[1]
    bars = frames[:, size // 4, ((np.arange(BITS) + 0.5) * size / BITS).astype(int), 1] > 127
    return (bars @ (1 << np.arange(BITS))).tolist()


def encode(
    frames, container="mp4", codec="libx264", options=None, pts=None, pixels="yuv420p", prepare=None, sound=None
):
    """`pts` counts frames at FPS. `sound` is a codec, for a stereo tone that starts TONE_SECONDS into the video."""
    pts = list(range(len(frames)) if pts is None else pts)
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=FPS, options={"g": "12", "threads": "1", **(options or {})})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        if prepare:
            prepare(stream)
        audio = output.add_stream(sound, rate=48000) if sound else None
        for tick, picture in zip(pts, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            frame.pts, frame.time_base, frame.duration = tick, Fraction(1, FPS), 1
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
        if audio:
            times = np.arange(48000 * (pts[-1] + 1) // FPS) / 48000 - pts[0] / FPS
            tone = (0.5 * np.sin(2 * np.pi * 440 * times) * (times >= TONE_SECONDS)).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(np.stack([tone, tone]), format="fltp", layout="stereo")
            frame.sample_rate, frame.pts = 48000, 0
            output.mux(audio.encode(frame) + audio.encode(None))
    return file.getvalue()


def with_index_first(content, path):
    """The same MP4 with its index at the front, so that it still opens when cut short."""
    with av.open(io.BytesIO(content)) as source, av.open(path, "w", options={"movflags": "faststart"}) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    return path.read_bytes()


def packet_spans(content):
    with av.open(io.BytesIO(content)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]


def onset_seconds(samples, sample_rate):
    return np.argmax(np.abs(samples) > 0.25) / sample_rate


class WatchedFile(io.BytesIO):
    """Counts the bytes read, and raises `failure` from call number `fail_at` to `read` or `seek`."""

    def __init__(self, content, fail_at=None, failure=None):
        super().__init__(content)
        self.bytes_read = self.calls = 0
        self.fail_at, self.failure = fail_at, failure

    def _count(self):
        self.calls += 1
        if self.calls == self.fail_at:
            raise self.failure

    def read(self, count=-1):
        self._count()
        data = super().read(count)
        self.bytes_read += len(data)
        return data

    def seek(self, *position):
        self._count()
        return super().seek(*position)
