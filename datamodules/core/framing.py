"""How a public model's own preprocessing turns a frame into a square."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Framing:
    resample: str
    """The name of one of Pillow's filters, such as `bicubic`."""
    zoom: float | None
    """The short side before cropping, over the square's side. None squashes the whole frame into the square."""

    def scaled_size(self, width: int, height: int, side: int) -> tuple[int, int]:
        if self.zoom is None:
            return side, side
        short = round(side * self.zoom)
        long = max(short, int(short * max(width, height) / min(width, height)))
        return (long, short) if width > height else (short, long)
