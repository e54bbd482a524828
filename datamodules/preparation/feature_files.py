"""Features that were extracted elsewhere, read from NumPy and HDF5 files. Pickles are never loaded."""

import math
import os
import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.core.errors import BadSample, UserError
from datamodules.core.lazy import lazy
from datamodules.core.limits import require_duration, require_size
from datamodules.core.record import Source
from datamodules.formats.common.files import list_files
from datamodules.io.absence import is_failure_of_storage, source_away
from datamodules.media.arrays import entry_of, fault_of, read_rows
from datamodules.preparation.media_files import Loaded
from datamodules.preparation.video_ids import FEATURE_EXTENSIONS, NameIndex
from datamodules.shards.format.job import Facts
from datamodules.shards.format.manifest import AUTHORS_WEIGHTS, Extractor, Manifest, ShardEntry, stream_name_for
from datamodules.shards.format.writer import encode_features
from datamodules.workers.parallel import Lost, ordered_map

_RELEASED_WINDOWS = {"s3d_howto100m": 16, "resnet152_slowfast": 32}
"""The frames behind each row, for the extractors that imported weights ask for."""
FILES_SAMPLED = 25
_ROWS_OF_SLACK = 2
"""Extractors differ in what they make of a video's last moments."""
_KINDS = ".npy, .npz or HDF5 files (pickles and .pt files are never loaded)"


@dataclass(frozen=True)
class Features:
    """Features to store in place of the videos."""

    paths: Sequence[str | os.PathLike[str]] | str | os.PathLike[str]
    """A folder with a file for each video, or one .npz or HDF5 file with an entry for each. Several are joined."""
    extractor: str
    """The name by which models will know them."""
    rate: float
    """Rows for each second of video."""
    array: str | None = None
    """Which array to read, where a video's file or entry holds several."""

    def __post_init__(self) -> None:
        if not 0 < self.rate < math.inf:
            raise UserError(f"--rate is {self.rate}; give the rows for each second of video, above zero")
        if stream_name_for(self.extractor).strip("_") in ("", "auto", "none"):
            raise UserError(f"--extractor cannot be {self.extractor!r}; name what made the features, such as i3d")

    @property
    def locations(self) -> list[Path]:
        return [Path(self.paths)] if isinstance(self.paths, str | os.PathLike) else [*map(Path, self.paths)]


def settings_of(features: Features) -> dict[str, Any]:
    return {"extractor": features.extractor, "rate": features.rate, "array": features.array}


def manifest_of(features: Features, shards: list[ShardEntry], width: int) -> Manifest:
    window = _RELEASED_WINDOWS.get(features.extractor, 1)
    extractor = Extractor(features.extractor, AUTHORS_WEIGHTS, width, features.rate, window=window)
    return Manifest(shards, streams={stream_name_for(features.extractor): extractor})


class FeatureFiles:
    """`videos` is the folder under which the annotation reader places each video."""

    def __init__(self, features: Features, videos: Path, workers: int | None, deadline: float) -> None:
        self._videos = videos
        self._parts = [_Collection(location, features.array) for location in features.locations]
        self._widths = [part.usual_width(workers, deadline) for part in self._parts]
        self._features, self._stream = features, stream_name_for(features.extractor)
        self.settings = settings_of(features) | {"widths": self._widths}

    def size_of(self, source: Source) -> int | None:
        try:
            return sum(part.size_of(self._name_in(part, source)) for part in self._parts)
        except BadSample:
            return None

    def load(self, source: Source) -> Loaded:
        arrays = [part.read(self._name_in(part, source)) for part in self._parts]
        for array, width in zip(arrays, self._widths, strict=True):
            if array.shape[1] != width:
                raise BadSample(f"its features have the shape {array.shape}, and the others (rows, {width})")
        lengths = [len(array) for array in arrays]
        rows = min(lengths)
        if max(lengths) > rows + _ROWS_OF_SLACK:
            raise BadSample(f"its features have {' and '.join(map(str, lengths))} rows, so they cannot be concatenated")
        require_duration(duration := rows / self._features.rate)
        member = encode_features(np.concatenate([array[:rows] for array in arrays], axis=1))
        require_size(len(member))
        return {f"{self._stream}.npy": member}, duration, {}

    def describe(self, shards: list[ShardEntry], facts: Facts) -> Manifest:
        return manifest_of(self._features, shards, sum(self._widths))

    def _name_in(self, part: "_Collection", source: Source) -> str:
        if name := part.find(source.record.video_id):
            return name
        path = source.path
        if path.is_relative_to(self._videos) and (name := part.find(path.relative_to(self._videos).as_posix())):
            return name
        raise BadSample(f"its features are missing from {part.location}, which has names such as {part.names[0]!r}")


class _Collection:
    """A folder of files, or the entries of one file."""

    def __init__(self, location: Path, array: str | None) -> None:
        self.location, self._array, self._is_folder = location, array, location.is_dir()
        if self._is_folder:
            self.names = sorted(name for name in list_files(location) if _extension(name) in FEATURE_EXTENSIONS)
        else:
            self.names = self._list_entries()
        if not self.names:
            raise UserError(f"{location} holds no features; --features takes {_KINDS}")
        self._index = NameIndex(self.names)
        self._found_as: dict[str, str] = {}

    def _list_entries(self) -> list[str]:
        if not self.location.exists():
            raise UserError(f"{self.location} does not exist; check the path given to --features")
        if _extension(self.location.name) not in FEATURE_EXTENSIONS - {"npy"}:
            raise UserError(
                f"{self.location} is no collection of features; give one .npz or HDF5 file, or a folder of {_KINDS}"
            )
        try:
            with _open(self.location) as entries:
                return sorted(entries)
        except Exception as error:  # Parsers of zip, NumPy and HDF5 raise many types.
            raise UserError(f"{self.location} {fault_of(error)}; check that it is complete") from error

    def find(self, spelling: str) -> str | None:
        names = self._index.find(spelling)
        exact = [name for name in names if spelling in (name, posixpath.splitext(name)[0])]
        if len(names := exact or names) > 1:
            raise UserError(f"{' and '.join(names[:3])} in {self.location} could each be {spelling!r}; keep one")
        if names and (other := self._found_as.setdefault(names[0], spelling)) != spelling:
            raise UserError(
                f"{names[0]} in {self.location} could be the video {other!r} or {spelling!r}; "
                "name the features as the annotations name the videos"
            )
        return names[0] if names else None

    def size_of(self, name: str) -> int:
        """In a single file, every entry counts as the mean: measuring each could run into one that is damaged."""
        try:
            return (self.location / name).stat().st_size if self._is_folder else self._mean_size
        except FileNotFoundError as error:  # A broken link.
            raise BadSample(str(error)) from error
        except OSError as error:
            if is_failure_of_storage(error):
                raise source_away(self.location / name if self._is_folder else self.location, error) from error
            raise

    @lazy
    def _mean_size(self) -> int:
        return self.location.stat().st_size // len(self.names)

    @lazy
    def _entries(self) -> Any:
        """Opened by the process that reads, as an open file must not cross a fork."""
        return _open(self.location)

    def read(self, name: str) -> np.ndarray:
        """Finite fp16 `(rows, width)`."""
        return read_rows(
            lambda: _open(self.location / name) if self._is_folder else entry_of(self._entries, name), self._array
        )

    def usual_width(self, workers: int | None, deadline: float) -> int:
        """The commonest among some of the videos, so that one odd file does not condemn the rest."""
        sample = self.names[:: math.ceil(len(self.names) / FILES_SAMPLED)]
        results = list(ordered_map(self._width_or_fault, sample, 0 if workers == 0 else 1, deadline))
        if widths := Counter(result for result in results if isinstance(result, int)):
            return widths.most_common(1)[0][0]
        reason = results[0].reason if isinstance(results[0], Lost) else results[0]
        raise UserError(f"none of the {len(sample)} videos tried in {self.location} is usable. {sample[0]}: {reason}")

    def _width_or_fault(self, name: str) -> int | str:
        try:
            return self.read(name).shape[1]
        except BadSample as error:
            return str(error)


def _extension(name: str) -> str:
    return name.rpartition(".")[2].lower()


def _open(path: Path) -> Any:
    """An array that is not read yet, or a mapping of such arrays."""
    if _extension(path.name) in ("npy", "npz"):
        return np.load(path, mmap_mode="r", allow_pickle=False)
    import h5py

    return h5py.File(path, "r", locking=False)  # Cluster file systems often have no locks.
