"""Choosing a split by any of its usual names."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from datamodules.core.errors import UserError

_SYNONYMS = {"training": "train", "val": "validate", "valid": "validate", "validation": "validate", "testing": "test"}
SPLIT_WORD = re.compile(r"(?<![a-z])(?:train(?:ing)?|val(?:id|idate|idation)?|test(?:ing)?|blindtest)(?![a-z])")

T = TypeVar("T")


def splits_in_name(path: Path) -> list[str]:
    """`val` for `tvr_val_release.jsonl`. A name with two splits, such as `train_val`, tells neither."""
    words = SPLIT_WORD.findall(path.name.lower())
    return words if len(words) == 1 else []


def fold_names(part: str, fold: int) -> list[str]:
    """For datasets that are split several ways: `train2`, and plain `train` for the first way."""
    return [f"{part}{fold}", part] if fold == 1 else [f"{part}{fold}"]


def in_split(
    wanted: str | None, items: Iterable[T], splits_of: Callable[[T], Iterable[str]], annotations: Path
) -> list[T]:
    """The items that belong to the wanted split, or all of them if none is wanted."""
    items = list(items)
    if wanted is None or not items:
        return items
    spellings = match_split(wanted, (name for item in items for name in splits_of(item)), annotations)
    return [item for item in items if not spellings.isdisjoint(splits_of(item))]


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


def refuse_split(wanted: str | None, annotations: Path, other_remedy: str = "") -> None:
    """For annotations without splits, where ignoring the request could put test videos into a training set."""
    if wanted is not None:
        remedy = f"leave out --split {other_remedy}".strip()
        raise UserError(f"{annotations} has no splits, so {wanted!r} cannot be chosen; {remedy}")
