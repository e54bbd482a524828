"""Finding a dataset's annotation files and side files under their distributed names, in any letter case."""

import os
import re
from collections.abc import Callable, Iterable
from fnmatch import translate
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.formats.common.files import list_files, read_lines
from datamodules.formats.common.splits import in_split, refuse_split, splits_in_name


def folder_of(annotations: Path) -> Path:
    return annotations if annotations.is_dir() else annotations.parent


def side_files(annotations: Path, *patterns: str) -> list[Path]:
    """The files with such names, gzipped or not, beside an annotation file or anywhere under a folder."""
    folder = folder_of(annotations)
    names: Iterable[str] = list_files(folder) if annotations.is_dir() else os.listdir(folder)  # noqa: PTH208
    wanted = re.compile(r"(?!\.)(?:" + "|".join(map(translate, patterns)) + ")", re.IGNORECASE)
    paths = (folder / name for name in names if wanted.match(name.rpartition("/")[2].removesuffix(".gz")))
    return sorted(path for path in paths if not path.is_dir())


def side_file(annotations: Path, *patterns: str) -> Path | None:
    paths = side_files(annotations, *patterns)
    if len(paths) > 1:
        raise UserError(f"both {paths[0]} and {paths[1]} could be the dataset's {patterns[0]}; keep one there")
    return paths[0] if paths else None


def needed_file(annotations: Path, *patterns: str) -> Path:
    if (path := side_file(annotations, *patterns)) is None:
        raise UserError(f"{annotations} needs the dataset's {patterns[0]}; put it in {folder_of(annotations)}")
    return path


def annotation_files(
    annotations: Path, split: str | None, *patterns: str, splits_of: Callable[[Path], Iterable[str]] = splits_in_name
) -> list[Path]:
    """The named file, or those of a folder's files that have such names. A file's name tells its split."""
    paths = side_files(annotations, *patterns) if annotations.is_dir() else [annotations]
    if not paths:
        raise UserError(f"{annotations} holds no {patterns[0]} file; name the annotation file itself")
    by_name: dict[str, Path] = {}
    for path in paths:
        if (other := by_name.setdefault(path.name.lower().removesuffix(".gz"), path)) != path:
            raise UserError(f"{annotations} holds both {other} and {path}; keep one, or name the file to read")
    return in_split(split, paths, splits_of, annotations)


def listed_in_split(annotations: Path, split: str | None, lists: list[Path]) -> list[str] | None:
    """The lines of the split's list, for a dataset whose lists are named after their splits. None without a split."""
    if split is None:
        return None
    if not lists:
        refuse_split(split, annotations, "or put the lists of its splits beside it")
    return [line for path in in_split(split, lists, splits_in_name, annotations) for _, line in read_lines(path)]
