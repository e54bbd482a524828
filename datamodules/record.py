"""The record: one stored video with its captions and labels."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from datamodules.errors import BadSample


@dataclass(frozen=True, slots=True)
class Caption:
    """A sentence about the span from `start` to `end` in seconds or, without them, about the whole video."""

    text: str
    start: float | None = None
    end: float | None = None


@dataclass(frozen=True, slots=True)
class Record:
    """What a shard stores as `key.json`. `prepare` measures `duration`, in seconds, from the video."""

    video_id: str
    captions: tuple[Caption, ...] = ()
    labels: dict[str, Any] = field(default_factory=dict)
    duration: float = 0.0

    def to_json(self) -> bytes:
        captions = [
            {"text": caption.text}
            if caption.start is None
            else {"text": caption.text, "start": caption.start, "end": caption.end}
            for caption in self.captions
        ]
        fields = {"video_id": self.video_id, "duration": self.duration, "captions": captions, "labels": self.labels}
        return json.dumps(fields).encode()

    @classmethod
    def from_json(cls, stored: bytes) -> Record:
        try:
            fields = json.loads(stored)
            captions = tuple(Caption(row["text"], row.get("start"), row.get("end")) for row in fields["captions"])
            return cls(fields["video_id"], captions, fields["labels"], fields["duration"])
        except (ValueError, KeyError, TypeError) as error:
            raise BadSample(f"its JSON member is damaged ({error!r})") from error


@dataclass(frozen=True, slots=True)
class Source:
    """A record as an annotation reader found it, before it is stored."""

    record: Record
    path: Path
    """Where the video is, or where it was expected if it is missing."""
    dropped: tuple[str, ...] = ()
    """One reason for each caption that the reader had to leave out."""
