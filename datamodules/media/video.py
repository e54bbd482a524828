"""The interface that every decoder backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from datamodules.core.framing import Framing


@dataclass(frozen=True)
class VideoInfo:
    """A video as a player shows it: upright, with square pixels, from the start of picture or sound to their end."""

    duration: float
    fps: float
    width: int
    height: int
    has_audio: bool


def scaled_size(info: VideoInfo, short_side: int) -> tuple[int, int]:
    """Width and height. They differ by an even number, so that a centred square has equal margins."""
    margin = round(short_side * abs(info.width - info.height) / min(info.width, info.height) / 2)
    long_side = short_side + 2 * margin
    return (long_side, short_side) if info.width > info.height else (short_side, long_side)


class Video(ABC):
    """An open video. Closing it leaves the underlying file open."""

    info: VideoInfo

    def frames_at(
        self,
        times: Sequence[float] | np.ndarray,
        size: int,
        crop: tuple[float, float] = (0.5, 0.5),
        stretch: float = 1.0,
    ) -> np.ndarray:
        """The frame on screen at each time, as uint8 RGB `(len(times), size, size, 3)`.

        Times are in seconds, in any order; those outside the video give its first or last frame. The short side is
        scaled to `size`, and `crop` places the square: (0, 0) is top left and (1, 1) bottom right. Before that, the
        picture's width is multiplied by `stretch`.
        """
        if not all(0 <= offset <= 1 for offset in crop):
            raise ValueError(f"crop offsets must lie between 0 and 1, not {crop}")
        if not stretch > 0:
            raise ValueError(f"stretch must be positive, not {stretch}")
        width, height = scaled_size(replace(self.info, width=max(1, round(self.info.width * stretch))), size)
        return self._squares(
            times, size, width, height, round(crop[0] * (width - size)), round(crop[1] * (height - size))
        )

    def framed_at(
        self, times: Sequence[float] | np.ndarray, size: int, framing: Framing, crop: tuple[float, float] = (0.5, 0.5)
    ) -> np.ndarray:
        """Like `frames_at`, but Pillow scales the whole decoded frame, as it did for the model that asks for this."""
        from PIL import Image

        scaled = framing.scaled_size(self.info.width, self.info.height, size)
        resample = Image.Resampling[framing.resample.upper()]

        def pictures(times: list[float], width: int, height: int) -> Iterator[np.ndarray]:
            for picture in self._pictures(times, self.info.width, self.info.height):
                yield np.asarray(Image.fromarray(picture).resize((width, height), resample))

        left, top = (int(offset * (side - size)) for offset, side in zip(crop, scaled, strict=True))
        return self._squares(times, size, *scaled, left, top, pictures)

    def letterboxed_at(self, times: Sequence[float] | np.ndarray, size: int) -> np.ndarray:
        """Like `frames_at`, but whole: the long side is scaled to `size`, with black to the right or below."""
        scale = size / max(self.info.width, self.info.height)
        width, height = (max(1, round(side * scale)) for side in (self.info.width, self.info.height))
        return self._squares(times, size, width, height, 0, 0)

    def _squares(
        self,
        times: Sequence[float] | np.ndarray,
        size: int,
        width: int,
        height: int,
        left: int,
        top: int,
        scaler: Callable[[list[float], int, int], Iterable[np.ndarray]] | None = None,
    ) -> np.ndarray:
        """The square at (`left`, `top`) of each frame, once that is scaled to `width` by `height`."""
        seconds = np.asarray(times, dtype=np.float64)
        if seconds.ndim != 1 or np.isnan(seconds).any():
            raise ValueError(f"times must be a flat sequence of seconds, not {times!r}")
        if size < 1:
            raise ValueError(f"size must be positive, not {size}")
        frames = np.zeros((len(seconds), size, size, 3), dtype=np.uint8)
        if not len(seconds):
            return frames
        order = np.argsort(seconds)
        pictures = (scaler or self._pictures)(seconds[order].tolist(), width, height)
        for position, picture in zip(order, pictures, strict=True):
            frames[position, :height, :width] = picture[top : top + size, left : left + size]
        return frames

    @abstractmethod
    def _pictures(self, times: list[float], width: int, height: int) -> Iterable[np.ndarray]:
        """One upright RGB `(height, width, 3)` picture for each of the ascending times."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
