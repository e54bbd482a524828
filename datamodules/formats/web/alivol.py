"""A table in the shape of Alivol-10M, which was never released: a title, a description, categories and tags."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Label, Source
from datamodules.formats import table
from datamodules.formats.common.tables import has_columns

_VIDEO_COLUMNS = ("video", "video_id", "file_name", "path", "id")
_COLUMNS = {
    "caption.title": ("title",),
    "caption.description": ("description", "abstract"),
    "label.category": ("category", "categories"),
    "label.subcategory": ("subcategory", "subcategories", "leaf_category"),
    "label.tag": ("tags", "tag"),
}
# A category's name may hold a comma.
_BETWEEN_CATEGORIES = re.compile("[|;\N{FULLWIDTH SEMICOLON}]")
_BETWEEN_TAGS = re.compile("[|;,\N{FULLWIDTH SEMICOLON}\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}]")


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    video = next((name for name in _VIDEO_COLUMNS if has_columns(annotations, name, "title")), None)
    if video is None:
        raise UserError(
            f"{annotations} needs the columns `video` and `title`; for other names, use the table format with "
            "--columns video=COLUMN caption.title=COLUMN label.category=COLUMN"
        )
    columns = {"video": video}
    for field, names in _COLUMNS.items():
        if column := next((name for name in names if has_columns(annotations, video, name)), None):
            columns[field] = column
    for source in table.read(annotations, videos, split, columns):
        labels = dict.fromkeys(one for label in source.record.classes for one in _listed_in(label))
        yield replace(source, record=replace(source.record, classes=tuple(labels)))


def _listed_in(label: Label) -> Iterator[Label]:
    """`Food > Baking` gives a category and a subcategory."""
    for name in (_BETWEEN_TAGS if label.kind == "tag" else _BETWEEN_CATEGORIES).split(label.name):
        top, *below = map(str.strip, name.split(">") if label.kind == "category" else [name])
        if top:
            yield replace(label, name=top)
        if below and below[-1]:
            yield replace(label, name=below[-1], kind="subcategory")
