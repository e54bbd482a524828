"""Gathering one video's captions, and the reasons for those left out."""

import math
import reprlib
from pathlib import Path
from typing import Any

from datamodules.record import Caption, Record, Source


class CaptionList:
    __slots__ = ("_dropped", "_kept")

    def __init__(self) -> None:
        self._kept: list[Caption] = []
        self._dropped: list[str] = []

    def add(self, where: str, text: object, span: tuple[float, float] | None = None) -> None:
        """Keep a caption, or note why it cannot be used. Without a span it is about the whole video."""
        # Data tools turn a blank into NaN, and a caption such as "350" into a number.
        if text is None or (isinstance(text, float) and math.isnan(text)):
            text = ""
        elif type(text) in (int, float):
            text = str(text)

        if not isinstance(text, str):
            problem = f"is {reprlib.repr(text)}, not text"
        elif not text.strip():
            problem = "is empty"
        elif span and span[1] < span[0]:
            problem = f"ends at {span[1]} s, before its start at {span[0]} s"
        elif span and span[1] == span[0]:
            problem = f"has zero length at {span[0]} s"
        elif span and span[0] < 0:
            problem = f"starts at {span[0]} s, before the video does"
        else:
            self._kept.append(Caption(text.strip().replace("\N{NO-BREAK SPACE}", " "), *(span or (None, None))))
            return
        self._dropped.append(f"{where}: the caption {problem}")

    def to_source(self, video_id: str, path: Path, labels: dict[str, Any] | None = None) -> Source:
        """Untimed captions come first, in the order added, and then timed ones by start."""
        captions = sorted(self._kept, key=lambda caption: -1.0 if caption.start is None else caption.start)
        return Source(Record(video_id, tuple(captions), labels or {}), path, tuple(self._dropped))
