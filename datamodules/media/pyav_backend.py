"""The PyAV backend: reads and decodes only what the wanted frames need."""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from datamodules.media.selection import frames_on_screen
from datamodules.media.track import VideoTrack
from datamodules.media.video import Video


class PyAVVideo(Video):
    def __init__(self, file: BinaryIO) -> None:
        from av.video.reformatter import VideoReformatter

        self._track = VideoTrack(file)
        self._scaler = VideoReformatter()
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
                    scaled = self._scaler.reformat(frame, *stored_size, "rgb24", interpolation="AREA", threads=1)
                    previous, picture = frame, track.orientation.apply(scaled.to_ndarray())
                yield picture
        self._interrupted = False

    def close(self) -> None:
        self._track.close()
