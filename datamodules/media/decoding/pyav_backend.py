"""The PyAV backend: reads and decodes only what the wanted frames need."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from datamodules.media.decoding.colour import scalable
from datamodules.media.decoding.selection import frames_on_screen
from datamodules.media.decoding.track import VideoTrack
from datamodules.media.video import Video

if TYPE_CHECKING:
    from av import VideoFrame


class RgbScaler:
    """Area-averages frames to RGB, keeping FFmpeg's tables between frames."""

    def __init__(self) -> None:
        from av.video.reformatter import VideoReformatter

        self._resizer, self._converter = VideoReformatter(), VideoReformatter()

    def __call__(self, frame: VideoFrame, width: int, height: int) -> np.ndarray:
        frame = scalable(frame)
        # Two steps are faster than one, as FFmpeg's vectorised colour conversion cannot resize. It needs even sides.
        if frame.format.name == "yuv420p" and width % 2 == height % 2 == 0:
            frame = self._resizer.reformat(frame, width, height, "yuv422p", interpolation="AREA", threads=1)
        return self._converter.reformat(frame, width, height, "rgb24", interpolation="AREA", threads=1).to_ndarray()


def centred(picture: np.ndarray, width: int, height: int, black: int = 0) -> np.ndarray:
    """A `(height, width, ...)` array with the picture in its middle."""
    if picture.shape[:2] == (height, width):
        return picture
    whole = np.full((height, width, *picture.shape[2:]), black, dtype=picture.dtype)
    top, left = (height - picture.shape[0]) // 2, (width - picture.shape[1]) // 2
    whole[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return whole


class PyAVVideo(Video):
    def __init__(self, file: BinaryIO) -> None:
        self._track = VideoTrack(file)
        self._scale = RgbScaler()
        self._interrupted = False
        self.info = self._track.info

    def _pictures(self, times: list[float], width: int, height: int) -> Iterator[np.ndarray]:
        track = self._track
        if self._interrupted:
            track.reopen()
        self._interrupted = True
        stored_size = track.orientation.swap(width, height)
        previous = None
        with track.source.reading():
            for frame in frames_on_screen(track, times):
                if frame is not previous:
                    scaled = self._scale(frame, *track.size_within(frame, *stored_size))
                    previous, picture = frame, track.orientation.apply(centred(scaled, *stored_size))
                yield picture
        self._interrupted = False

    def close(self) -> None:
        self._track.close()
