"""Video files read where they lie, as if they were shards that hold nothing else."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, cast

from datamodules.core.errors import BadSample, UserError
from datamodules.core.lazy import lazy
from datamodules.core.record import Record
from datamodules.formats.common.videos import VideoFolder
from datamodules.io.storage import RangeFile
from datamodules.media import open_video
from datamodules.shards.format.manifest import Extractor, VideoSummary
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from datamodules.workers.heartbeat import waiting_for_storage

_UNMEASURED = VideoSummary(short_side=2**31, fps=float("inf"), with_audio=0, reencoded=False)
"""These are the sources, so nothing finer could be had."""


class VideoFiles(ShardSet):
    """It has what a clip reader and one pass in order need of a ShardSet."""

    def __init__(self, paths: Sequence[Path], location: str) -> None:
        self._paths, self.location, self.folders = paths, location, {}

    @classmethod
    def of(cls, named: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> VideoFiles:
        """A folder stands for every video under it, in the order of their names."""
        given, paths = [Path(one) for one in ([named] if isinstance(named, str | os.PathLike) else named)], []
        for path in given:
            if not path.exists():
                raise UserError(f"there is no file or folder {path}; check the path")
            paths += [path / name for name in VideoFolder(path).names()] if path.is_dir() else [path]
        if not paths:
            raise UserError(f"found no videos in {', '.join(map(str, given)) or 'an empty list'}; check the path")
        return cls(paths, str(given[0]) if len(given) == 1 else "the videos")

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, number: int) -> StoredRecord:
        return _VideoFile(self._paths[number])

    def __iter__(self) -> Iterator[StoredRecord]:
        return map(_VideoFile, self._paths)

    @property
    def video(self) -> VideoSummary:
        return _UNMEASURED

    @property
    def streams(self) -> dict[str, Extractor]:
        return {}


class _VideoFile(StoredRecord):
    def __init__(self, path: Path) -> None:
        self.key, self._path = str(path), path

    @lazy
    def record(self) -> Record:
        with open_video(self.video_file()) as video:
            return Record(self.key, duration=video.info.duration)

    @property
    def outline(self) -> Record:
        return self.record

    def video_file(self) -> BinaryIO:
        try:
            return cast(BinaryIO, RangeFile(self._read, 0, self._path.stat().st_size))
        except OSError as error:
            raise BadSample(f"it cannot be read: {error.strerror}") from error

    def _read(self, offset: int, size: int) -> bytes:
        try:
            with waiting_for_storage(), self._path.open("rb") as file:
                return os.pread(file.fileno(), size, offset)
        except OSError as error:
            raise BadSample(f"it cannot be read: {error.strerror}") from error
