"""A list of videos to keep out of the shards, such as an evaluation set's."""

import logging
import re
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.formats.common.files import content_suffix, open_text
from datamodules.formats.common.tables import read_table
from datamodules.preparation.video_ids import YOUTUBE_ID, NameIndex, bare_id

log = logging.getLogger("vidlang")

_ID_COLUMNS = ("video_id", "video", "videoid", "youtube_id", "vid_name")
_CLIP_OF_AN_UPLOAD = re.compile(rf"({YOUTUBE_ID})_\d+_\d+")
"""How Kinetics and MSVD name their clips."""


class Exclusion:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._ids = dict.fromkeys(name.replace("\\", "/") for name in _read_ids(path) if name)
        if not self._ids:
            raise UserError(f"{path} lists no videos; write one id on each line, or leave out --exclude")
        self._index = NameIndex(self._ids)
        self._matched: set[str] = set()

    @property
    def ids(self) -> list[str]:
        return sorted(self._ids)

    def holds(self, video_id: str) -> bool:
        found = self._index.find(video_id)
        if clip := _CLIP_OF_AN_UPLOAD.fullmatch(bare_id(video_id)):
            found += self._index.find(clip[1])
        self._matched.update(found)
        return bool(found)

    def report(self, kept_id: str) -> None:
        """Say how much of the list was met, once every video has been asked about."""
        if self._matched:
            log.info(f"{len(self._matched)} of the {len(self._ids)} ids in {self._path} are among the videos")
        else:
            log.warning(
                f"nothing is excluded: {self._path} has ids such as {next(reversed(self._ids))!r}, "
                f"and the annotations ids such as {kept_id!r}"
            )


def _read_ids(path: Path) -> list[str]:
    if content_suffix(path) not in (".parquet", ".pq", ".jsonl", ".ndjson", ".json"):
        with open_text(path) as file:
            # A spreadsheet pads a column with the separators of empty ones.
            lines = [line.strip().strip(",;").strip().strip('"') for line in file if not line.startswith("#")]
        if not any(re.search(r"[,;|\t]", line) for line in lines):
            return [line for line in lines if line.lower() not in _ID_COLUMNS]
    first_error = None
    for column in _ID_COLUMNS:
        try:
            return [str(row.cells[column]).strip() for row in read_table(path, [column])]
        except UserError as error:
            first_error = first_error or error
    raise UserError(
        f"--exclude takes one id on each line, or a table with a column {' or '.join(_ID_COLUMNS)}: {first_error}"
    )
