"""Still pictures, served as videos of one frame."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from datamodules.core.errors import BadSample
from datamodules.core.limits import require_resolution
from datamodules.media.source import Source
from datamodules.media.video import Video, VideoInfo

if TYPE_CHECKING:
    from PIL.Image import Image

PICTURE_EXTENSIONS = frozenset({"jpg", "jpeg", "png", "webp", "bmp", "ppm", "pgm", "pbm"})
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "PPM")
# So brief that a picture is one row at any rate of features.
_FPS = 25.0
_JPEG_QUALITY = 92
_START_OF_SCAN, _END_OF_IMAGE = 0xDA, b"\xff\xd9"
_EXIF_ORIENTATION = 0x0112


def is_picture(file: BinaryIO) -> bool:
    return Source(file).is_picture()


class Picture(Video):
    """A JPEG, PNG, WebP, BMP or PPM, decoded in full on opening. Of an animated one, the first frame."""

    def __init__(self, file: BinaryIO) -> None:
        from PIL import Image, ImageOps

        self._content = Source(file).whole()
        try:
            stored = Image.open(io.BytesIO(self._content), formats=_FORMATS)
            require_resolution(*stored.size)
            stored.load()
            upright = stored.getexif().get(_EXIF_ORIENTATION, 1) == 1
            self._image = _as_rgb(ImageOps.exif_transpose(stored))
        except BadSample:
            raise
        except Image.UnidentifiedImageError as error:
            raise BadSample("not a JPEG, PNG, WebP, BMP or PPM picture") from error
        except Exception as error:  # Pillow's parsers raise many types. They read only memory, so the bytes are bad.
            raise BadSample(f"the picture cannot be decoded: {error}") from error
        self.extension = "jpg" if stored.format in ("JPEG", "MPO") else str(stored.format).lower()
        if self.extension == "jpg":
            _require_end_marker(self._content)
        self._is_plain_jpeg = self.extension == "jpg" and upright and stored.mode in ("RGB", "L")
        self.info = VideoInfo(1 / _FPS, _FPS, *self._image.size, has_audio=False)

    def as_jpeg(self, short_side: int) -> bytes:
        """An upright JPEG with at most this short side. One that is so already keeps its bytes."""
        scale = min(1, short_side / min(self._image.size))
        if scale == 1 and self._is_plain_jpeg:
            return self._content
        result = io.BytesIO()
        image = self._resized(round(self.info.width * scale), round(self.info.height * scale))
        try:
            image.save(result, "JPEG", quality=_JPEG_QUALITY)
        except (OSError, ValueError) as error:
            raise BadSample(f"a picture of {image.width}x{image.height} pixels cannot be a JPEG") from error
        return result.getvalue()

    def _pictures(self, times: list[float], width: int, height: int) -> Iterable[np.ndarray]:
        return [np.asarray(self._resized(width, height))] * len(times)

    def _resized(self, width: int, height: int) -> Image:
        from PIL.Image import Resampling

        return self._image.resize((width, height), Resampling.BILINEAR)

    def close(self) -> None:
        self._image.close()


def _as_rgb(image: Image) -> Image:
    """Transparent parts are white, as on a page."""
    from PIL import Image

    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _require_end_marker(jpeg: bytes) -> None:
    """libjpeg takes the zeros of an unfinished download for pixels. A thumbnail's marker must not count."""
    at = 2
    while at + 1 < len(jpeg) and jpeg[at] == 0xFF and jpeg[at + 1] != _START_OF_SCAN:
        at += 1 if jpeg[at + 1] == 0xFF else 2 + int.from_bytes(jpeg[at + 2 : at + 4], "big")
    if jpeg.find(_END_OF_IMAGE, at) < 0:
        raise BadSample("truncated: the JPEG has no end marker")
