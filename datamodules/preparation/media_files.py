"""Video, picture and sound files, as what `prepare` stores of them."""

import errno
import io
import re
import stat
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from datamodules.core.errors import BadSample
from datamodules.core.limits import require_size
from datamodules.core.record import Record, Source
from datamodules.io.absence import is_failure_of_storage, source_away
from datamodules.media import (
    PICTURE_EXTENSIONS,
    SOUND_EXTENSIONS,
    Encoding,
    Picture,
    VideoInfo,
    probe,
    sound_seconds,
    transcode,
)
from datamodules.preparation.tally import quantile
from datamodules.shards.format.job import Facts, Made
from datamodules.shards.format.manifest import Manifest, ShardEntry, VideoSummary
from datamodules.workers.heartbeat import waiting_for_storage

Loaded = tuple[dict[str, bytes | Path], float, dict[str, float]]
"""A record's members, its duration, and the facts that the manifest sums up."""


def made_from(record: Record, dropped: tuple[str, ...], load: Callable[[], Loaded], is_there: bool = True) -> Made:
    """The record fitted to its media. Those are not decoded for a record that has nothing to learn from."""
    if record.is_annotated or not is_there:
        members, duration, facts = load()
        record, reasons = record.fitted_to(duration)
        dropped = (*dropped, *reasons)
        if record.is_annotated:
            return Made(record, members, dropped, facts)
    raise BadSample("it has no usable caption or label" + (f" ({dropped[0]})" if dropped else ""))


@dataclass(frozen=True)
class MediaFiles:
    encoding: Encoding | None
    scratch: Path
    """A folder that the caller removes, with whatever a killed encoder left in it."""

    @property
    def settings(self) -> dict[str, Any]:
        return {"keep_source": True} if self.encoding is None else {"keep_source": False, **asdict(self.encoding)}

    def size_of(self, source: Source) -> int | None:
        """None if there is no such file."""
        try:
            status = source.path.stat()
        except (OSError, ValueError) as error:
            if is_failure_of_storage(error):
                raise source_away(source.path, error) from error
            return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def load(self, source: Source) -> Loaded:
        path, extension = source.path, source.path.suffix[1:].lower()
        with waiting_for_storage():
            if (size := self.size_of(source)) is None:
                raise BadSample(f"its video is missing: {path}") from FileNotFoundError(
                    errno.ENOENT, "it is missing now"
                )
            try:
                file = path.open("rb")
            except PermissionError as error:
                raise BadSample(f"its file cannot be read: {error}") from error
        # By name: a ".mp4" with only a picture or only sound in it is a failed download.
        with file:
            if self.encoding is None or extension in SOUND_EXTENSIONS:
                require_size(size)
            if extension in PICTURE_EXTENSIONS:
                with Picture(file) as picture:
                    if self.encoding is None:
                        return _described({picture.extension: path}, picture.info)
                    jpeg = picture.as_jpeg(self.encoding.short_side)
                is_shrunk = min(picture.info.width, picture.info.height) > self.encoding.short_side
                return _described({"jpg": jpeg}, probe(io.BytesIO(jpeg), picture=True) if is_shrunk else picture.info)
            if extension in SOUND_EXTENSIONS and (seconds := sound_seconds(file)):
                return {extension: path}, seconds, {"sounds": 1}
            if self.encoding is None:
                is_plain = re.fullmatch(r"(?!(json|npy)$)[a-z0-9]+", extension)
                return _described({extension if is_plain else "video": path}, probe(file))
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            target = Path(folder) / "video.mp4"
            info = transcode(path, target, self.encoding)
            require_size(target.stat().st_size)
            return _described({"mp4": target.read_bytes()}, info)

    def describe(self, shards: list[ShardEntry], facts: Facts) -> Manifest:
        summary = None
        if facts["short_side"]:
            side, fps = (quantile(facts[name], 0.5) for name in ("short_side", "fps"))
            summary = VideoSummary(int(side), fps, facts["with_audio"][True], self.encoding is not None)
        return Manifest(shards, video=summary, sounds=facts["sounds"].total())


def _described(members: dict[str, bytes | Path], info: VideoInfo) -> Loaded:
    facts = {"short_side": min(info.width, info.height), "fps": round(info.fps, 3), "with_audio": info.has_audio}
    return members, info.duration, facts
