"""AVA (Gu et al., 2018): the actions of boxed people, once a second from minute 15 to minute 30 of a film."""

import re
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Label, Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.files import open_text
from datamodules.formats.common.locating import annotation_files, side_files
from datamodules.formats.common.tables import read_headerless
from datamodules.formats.common.times import parse_seconds
from datamodules.formats.common.videos import VideoFolder

_CORNERS = ("x1", "y1", "x2", "y2")
_ANNOTATED = (900.0, 1801.0)
"""The part that the usual scripts cut out."""
_CLASS = re.compile(r'name:\s*"(.*)"\s*(?:label_)?id:\s*(\d+)')


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    names = _class_names(annotations)
    drafts = Drafts()
    for path in annotation_files(annotations, split, "ava_train_v*.csv", "ava_val_v*.csv", "ava_val_?col.csv"):
        for row in read_headerless(path, ("video", "second", *_CORNERS, "action"), ["person"]):
            draft, action = drafts[row.name("video")], row.integer("action")
            second = parse_seconds(row.get("second"), row.where)
            left, top, right, bottom = box = tuple(row.number(corner, "," in row.get(corner)) for corner in _CORNERS)
            if not _ANNOTATED[0] <= second < _ANNOTATED[1]:
                draft.drop(row.where, f"the label is at {second:g} s, outside the annotated minutes 15 to 30")
            elif not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
                draft.drop(row.where, f"the box {box} is empty or not in fractions of the frame")
            else:
                instant, person = second - _ANNOTATED[0], row.optional_integer("person")
                name = names.get(action, str(action))
                draft.label(row.where, Label(name, "action", action - 1, instant, instant, box, person))
    folder = VideoFolder(videos)
    for video_id, draft in drafts.items():
        yield draft.to_source(video_id, folder.find(video_id), excerpt=_ANNOTATED)


def _class_names(annotations: Path) -> dict[int, str]:
    """The benchmark's list names only 60 of the 80 actions, so all lists are joined."""
    names: dict[int, str] = {}
    for path in side_files(annotations, "ava_action_list*.pbtxt"):
        with open_text(path) as file:
            names |= {int(number): name for name, number in _CLASS.findall(file.read())}
    return names
