"""Copies of a video as they turn up on the web."""

import av
import numpy as np

from datamodules import Encoding
from datamodules.media import transcode, write_video


def frames_of(path):
    with av.open(path, metadata_errors="ignore") as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return np.stack(frames), float(container.streams.video[0].average_rate)


def write_copy(target, frames, fps, rng):
    """Up to a quarter is cut from each end, the picture shrinks by up to half, and the quality and frame rate drop."""
    first, last = (int(share * len(frames)) for share in rng.uniform(0, 0.25, 2))
    write_video(trimmed := target.with_name(f".{target.name}"), frames[first : len(frames) - last], fps)
    side = int(min(frames.shape[1:3]) * rng.uniform(0.5, 0.9))
    transcode(trimmed, target, Encoding(side, fps=float(rng.choice([5, 10])), crf=int(rng.integers(26, 35))))
    trimmed.unlink()
