"""The manifest: what a folder of shards holds. It is written last, so a folder that has one is whole."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from datamodules.core.errors import UserError
from datamodules.core.files import parse_versioned, publish
from datamodules.core.framing import Framing
from datamodules.io import storage

MANIFEST_NAME = "manifest.json"
FORMAT_VERSION = 2
NO_WEIGHTS = "none"
"""The `weights` of an extractor that has no parameters."""
AUTHORS_WEIGHTS = "authors"
"""The `weights` of features that were made elsewhere, such as a paper's own. Their name alone identifies them."""
FILE_WEIGHTS = "sha256:"
"""How `weights` begins if they came from a user's file or folder."""
S3D_HOWTO100M, S3D_HOWTO100M_VLM = "s3d_howto100m", "s3d_howto100m_vlm"
"""The backbones for UniVL's and for VLM's features. Both extractors have the first name, and differ in width."""
S3D_VLM_WIDTH, S3D_VLM_WINDOW = 512, 30
BOX_WIDTH = 5

StreamKind = Literal["features", "regions", "actions", "dense_captions"]


def stream_name_for(extractor: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", extractor.lower())


@dataclass(frozen=True, slots=True)
class ShardEntry:
    name: str
    records: int
    captions: int
    bytes: int
    digest: str
    """A hash of the shard's keys and JSON members, by which a run recognises its data."""


@dataclass(frozen=True)
class VideoSummary:
    """The stored videos: the median short side and frame rate, and how many have sound."""

    short_side: int
    fps: float
    with_audio: int
    reencoded: bool


@dataclass(frozen=True)
class Extractor:
    """What made a feature stream. Row i describes the seconds from i / rate to (i + 1) / rate."""

    name: str
    weights: str
    width: int
    rate: float = 1.0
    size: int = 224
    """The side of the square frames that the backbone saw."""
    window: int = 1
    """How many frames it saw for each row."""
    kind: StreamKind = "features"
    """Features and regions are arrays with a row for each interval. The other two are lists of timed texts."""
    classes: int = 0
    """For regions, the size of the detector's class distribution. For actions, the number of verbs looked for."""
    class_names: tuple[str, ...] = ()
    """For regions, what each class is called."""
    parts: tuple[Extractor, ...] = ()
    """For concatenated features, what made each part."""
    framing: Framing | None = None
    """How the backbone's own preprocessing makes a frame square. Without it, the decoder scales and crops."""

    def __post_init__(self) -> None:
        # JSON gives lists and dicts.
        object.__setattr__(self, "class_names", tuple(self.class_names))
        object.__setattr__(self, "parts", tuple(Extractor(**p) if isinstance(p, dict) else p for p in self.parts))
        if isinstance(self.framing, dict):
            object.__setattr__(self, "framing", Framing(**self.framing))
        if self.name == S3D_HOWTO100M_VLM:
            object.__setattr__(self, "name", S3D_HOWTO100M)
        if self.backbone == S3D_HOWTO100M_VLM and self.weights == AUTHORS_WEIGHTS:
            object.__setattr__(self, "window", S3D_VLM_WINDOW)  # Stored files may give UniVL's 16.

    @property
    def backbone(self) -> str:
        """What `extract --backbone` calls it."""
        if self.parts:
            return "+".join(part.backbone for part in self.parts)
        return S3D_HOWTO100M_VLM if (self.name, self.width) == (S3D_HOWTO100M, S3D_VLM_WIDTH) else self.name

    @property
    def ends_in_black(self) -> bool:
        """Whether it sees black after a video's end, where others see the last frame again."""
        return self.name == S3D_HOWTO100M

    @property
    def is_released_s3d(self) -> bool:
        return (self.name, self.weights) == (S3D_HOWTO100M, AUTHORS_WEIGHTS)

    @classmethod
    def side_by_side(cls, extractors: Sequence[Extractor]) -> Extractor:
        """What makes the concatenation of these extractors' features."""
        if len(extractors) == 1:
            return extractors[0]
        parts = tuple(part for extractor in extractors for part in extractor.parts or [extractor])
        return cls(
            "+".join(part.name for part in parts),
            "+".join(part.weights for part in parts),
            sum(part.width for part in parts),
            min(part.rate for part in parts),
            max(part.size for part in parts),
            max(part.window for part in parts),
            parts=parts,
            framing=parts[0].framing if len({part.framing for part in parts}) == 1 else None,
        )

    @property
    def holds_texts(self) -> bool:
        return self.kind in ("actions", "dense_captions")

    @property
    def stored_width(self) -> int:
        """The last axis of the stream's arrays. A region is its feature, its box and its class distribution."""
        return self.width + BOX_WIDTH + self.classes if self.kind == "regions" else self.width

    def matches(self, other: Extractor) -> bool:
        """Whether both give vectors in the same space. Equal widths alone do not."""
        # We have no hash of the S3D that its authors released, so any file of that network is taken to be theirs.
        pairs = (self, other), (other, self)
        is_their_file = any(one.is_released_s3d and file.weights.startswith(FILE_WEIGHTS) for one, file in pairs)
        return (self.name, self.width) == (other.name, other.width) and (self.weights == other.weights or is_their_file)

    def __str__(self) -> str:
        if self.holds_texts:
            return f"{self.name} ({self.kind.replace('_', ' ')}, from {self.weights})"
        regions = f"regions of {self.classes} classes, " if self.kind == "regions" else ""
        return f"{self.name} ({regions}{self.width} wide, weights {self.weights})"


@dataclass(frozen=True)
class Manifest:
    shards: list[ShardEntry]
    video: VideoSummary | None = None
    streams: dict[str, Extractor] = field(default_factory=dict)
    joins: str | None = None
    """The folder, relative to this one or as a URL, whose shards hold these records' other members."""
    sounds: int = 0
    """How many records are sound files. `video` does not describe those."""
    settings: dict[str, Any] = field(default_factory=dict)
    """What decided the shards' content, with a digest of the inputs. By this a command knows its own finished work."""

    def write(self, folder: Path) -> None:
        fields = {"format": "vidlang-shards", "version": FORMAT_VERSION, **asdict(self)}
        publish(folder / MANIFEST_NAME, json.dumps(fields, indent=1))

    @classmethod
    def read(cls, folder: str) -> Manifest:
        location = storage.join(folder, MANIFEST_NAME)
        return cls.parse(storage.read_file(location), location)

    @classmethod
    def parse(cls, content: bytes, location: str) -> Manifest:
        fields = parse_versioned(content, location, "vidlang-shards", FORMAT_VERSION)
        try:
            return cls(
                shards=[ShardEntry(**entry) for entry in fields["shards"]],
                video=fields["video"] and VideoSummary(**fields["video"]),
                streams={name: Extractor(**extractor) for name, extractor in fields["streams"].items()},
                joins=fields["joins"],
                sounds=fields.get("sounds", 0),
                settings=fields.get("settings", {}),
            )
        except (KeyError, TypeError) as error:
            raise UserError(f"{location} is damaged ({error!r}); restore it or write the shards again") from error
