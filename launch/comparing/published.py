"""Published scores, and whether a measured one was obtained on the same split and inputs."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from datamodules.core.errors import UserError
from datamodules.shards.format.manifest import AUTHORS_WEIGHTS, FILE_WEIGHTS
from pipeline.config.parsing import parse_section, require_known

CONDITIONS = {
    "train_videos": "training videos",
    "train_captions": "training captions",
    "test_clips": "test clips",
    "test_queries": "test queries",
    "test_ids": "hash of the test videos' ids",
    "extractor": "features",
    "rows_per_second": "rows a second",
    "max_frames": "most rows of a clip",
    "max_tokens": "most tokens of a text",
    "subtitles": "subtitles",
    "method": "ranking method",
    "beams": "beams",
    "tokeniser": "tokeniser of the metrics",
}
"""What a plan may require, and what the report calls it."""


@dataclass(frozen=True)
class Published:
    source: str
    scores: dict[str, float]
    conditions: dict[str, Any]
    """Each is a value, the least and the most of a count, or None if it is not known."""
    note: str = ""

    @classmethod
    def parse(cls, values: Any) -> Published:
        published = parse_section(cls, values, "published")
        require_known(published.conditions, CONDITIONS, "published.conditions.", "condition")
        if not (published.scores and published.conditions):
            raise UserError("published needs scores, and the conditions under which they hold, such as test_clips")
        for name, value in published.conditions.items():
            if isinstance(value, list) and [type(bound) for bound in value] != [int, int]:
                raise UserError(f"published.conditions.{name} is {value}; a range is two counts, as in [900, 1000]")
        return published

    def against(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        """It has the scores only if nothing differs."""
        differences = [
            f"{CONDITIONS[name]}: {_shown(facts.get(name))} here, and {_shown(theirs)} there"
            for name, theirs in self.conditions.items()
            if not _meets(facts.get(name), theirs)
        ]
        scores = {} if differences else self.scores
        return {"source": self.source, "scores": scores, "differences": differences, "note": self.note}


def facts_of(result: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """What an evaluation's result and the keys of its predictions say of the conditions."""
    protocol = result["protocol"]
    # Weights that are random, or that learned with the model, stay in the name and so differ.
    extractor = re.sub(rf", weights ({AUTHORS_WEIGHTS}|{FILE_WEIGHTS}\w+)\)", ")", protocol["extractor"])
    return protocol | {
        "test_clips": result["clips"],
        "test_queries": result["queries"],
        "test_ids": hashlib.sha256("\n".join(sorted(set(keys))).encode()).hexdigest()[:16],
        "extractor": extractor,
        "subtitles": "subtitles" in protocol["inputs"],
    }


def _meets(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, list):
        return isinstance(ours, int | float) and theirs[0] <= ours <= theirs[1]
    return theirs is not None and ours == theirs


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "not known", True: "yes", False: "no"}[value]
    if isinstance(value, list):
        return " to ".join(map(_shown, value))
    return f"{value:,g}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)
