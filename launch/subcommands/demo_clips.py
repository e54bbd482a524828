"""Synthetic clips with motion and sound, each with a caption that says what it shows."""

import csv
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.media import write_video

COLOURS = {
    "red": (230, 40, 40),
    "green": (40, 200, 70),
    "blue": (50, 90, 240),
    "yellow": (240, 225, 50),
    "purple": (170, 60, 220),
    "orange": (250, 140, 20),
    "cyan": (50, 220, 230),
    "pink": (255, 150, 200),
}
GROUNDS = {"black": (10, 10, 10), "grey": (110, 110, 110), "white": (245, 245, 245), "brown": (90, 55, 25)}
SHAPES = ("circle", "square", "cross")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
_WORDINGS = (
    "a {colour} {shape} moves {direction} on a {ground} background",
    "on {ground}, the {colour} {shape} slides {direction}",
)
SIZE, FPS, SECONDS, SAMPLE_RATE = 64, 8, 3, 16000
_LAMP = 10


class Scene(NamedTuple):
    colour: str
    shape: str
    direction: str
    ground: str

    def captions(self) -> list[str]:
        return [wording.format(**self._asdict()) for wording in _WORDINGS]


def shuffled_scenes(seed: int) -> list[Scene]:
    scenes = [Scene(*parts) for parts in itertools.product(COLOURS, SHAPES, DIRECTIONS, GROUNDS)]
    return [scenes[index] for index in np.random.default_rng(seed).permutation(len(scenes))]


def draw(scene: Scene, rng: np.random.Generator) -> np.ndarray:
    """uint8 `(frames, SIZE, SIZE, 3)`. The shape's size and path vary from clip to clip."""
    radius = rng.uniform(8, 11)
    travel = np.linspace(-0.5, 0.5, FPS * SECONDS)[:, None] * rng.uniform(32, 40)
    centres = SIZE / 2 + rng.uniform(-8, 8, 2) + travel * DIRECTIONS[scene.direction]
    x = np.abs(np.arange(SIZE)[None, None, :] - centres[:, 0, None, None])
    y = np.abs(np.arange(SIZE)[None, :, None] - centres[:, 1, None, None])
    inside = {
        "circle": np.hypot(x, y) < radius,
        "square": np.maximum(x, y) < radius,
        "cross": (np.maximum(x, y) < radius) & (np.minimum(x, y) < radius / 3),
    }[scene.shape]
    frames = np.where(inside[..., None], COLOURS[scene.colour], GROUNDS[scene.ground]).astype(np.uint8)
    # A lamp in the corner brightens with time, so that the order of shuffled frames can be told.
    frames[:, :_LAMP, :_LAMP] = np.linspace(0, 255, len(frames))[:, None, None, None]
    return frames


def sound(scene: Scene) -> np.ndarray:
    """A tone whose pitch tells the colour and whose pulse tells the direction."""
    time = np.arange(SAMPLE_RATE * SECONDS) / SAMPLE_RATE
    pitch = 220 * 2 ** (list(COLOURS).index(scene.colour) / 4)
    pulse = 0.6 + 0.4 * np.sin(2 * np.pi * (1 + list(DIRECTIONS).index(scene.direction)) * time)
    return (0.4 * pulse * np.sin(2 * np.pi * pitch * time)).astype(np.float32)


def write_clips(folder: Path, scenes: Sequence[Scene], seed: int, captions_each: int = len(_WORDINGS)) -> Path:
    """Write an MP4 for each scene, and return the table of their captions."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    table = folder / "captions.csv"
    with table.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["video", "caption"])
        for number, scene in enumerate(scenes):
            name = f"clip{number:04d}.mp4"
            write_video(folder / name, draw(scene, rng), FPS, sound(scene), SAMPLE_RATE)
            rows.writerows([name, caption] for caption in scene.captions()[:captions_each])
    return table
