"""Choosing a split by any of its usual names."""

from collections.abc import Iterable
from pathlib import Path

from datamodules.errors import UserError

_SYNONYMS = {"training": "train", "val": "validate", "valid": "validate", "validation": "validate", "testing": "test"}


def match_split(wanted: str, present: Iterable[str], annotations: Path) -> set[str]:
    """The spellings among `present` that mean the wanted split. A synonym counts only if the name itself is absent."""
    names = {name: name.strip().lower() for name in present if name.strip()}
    if not names:
        refuse_split(wanted, annotations)
    target = wanted.strip().lower()
    matches = {spelling for spelling, name in names.items() if name == target} or {
        spelling for spelling, name in names.items() if _SYNONYMS.get(name, name) == _SYNONYMS.get(target, target)
    }
    if not matches:
        raise UserError(f"{annotations} has no split {wanted!r}; use one of {', '.join(sorted(set(names.values())))}")
    return matches


def refuse_split(wanted: str | None, annotations: Path) -> None:
    """For annotations without splits, where ignoring the request could put test videos into a training set."""
    if wanted is not None:
        raise UserError(f"{annotations} has no splits, so {wanted!r} cannot be chosen; leave out --split")
