"""Videos' embeddings in a folder that grows, and the search through them.

    index.json        the format's version, and which weights made the embeddings
    part-<random>/    some videos, written together and never changed

A query scans every video's int8 code with `numkong`, and then scores the best few exactly. Unlike a graph or a set of
clusters, that needs no training, so its results do not depend on how the collection grew.
"""

from __future__ import annotations

import heapq
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.core.errors import UserError
from datamodules.core.files import make_writable_folder, parse_versioned, publish, published
from datamodules.core.lazy import lazy
from pipeline.core.naming import INDEX_NAME

_FORMAT, _VERSION = "vidlang-search-index", 1
_LARGEST_CODE = 127
_CANDIDATES_A_RESULT, _FEWEST_CANDIDATES = 4, 40


class Found(NamedTuple):
    video: str
    score: float


class _Part(NamedTuple):
    embeddings: np.ndarray
    codes: np.ndarray
    """The embeddings less their `mean`, in steps of `scales`."""
    mean: np.ndarray
    scales: np.ndarray
    names: np.ndarray
    """UTF-8, end to end."""
    edges: np.ndarray

    def roughly_best(self, query: np.ndarray, count: int) -> Iterator[tuple[float, int]]:
        """The estimated scores and the numbers of the videos whose codes fit best."""
        import numkong  # The kernels of usearch, whose own exact search takes three times as long.

        scaled = query * self.scales
        step = max(np.abs(scaled).max(), 1e-30) / _LARGEST_CODE
        products = np.asarray(numkong.cdist(np.rint(scaled / step).astype(np.int8)[None], self.codes, metric="dot"))[0]
        rows = products.argpartition(-min(count, len(products)))[-count:]
        return zip((step * products[rows] + query @ self.mean).tolist(), rows.tolist(), strict=True)

    def name(self, number: int) -> str:
        return os.fsdecode(self.names[self.edges[number] : self.edges[number + 1]].tobytes())


class SearchIndex:
    """The embeddings that one model made of some videos. Keep it open for many queries."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder, path = Path(folder), Path(folder, INDEX_NAME)
        if not path.is_file():
            raise UserError(f"{folder} is not a search index; make one with `vidlang index MODEL VIDEOS --out DIR`")
        self._weights = parse_versioned(path.read_bytes(), str(path), _FORMAT, _VERSION).get("weights")

    @classmethod
    def for_weights(cls, folder: str | os.PathLike[str], weights: str) -> SearchIndex:
        """The index in this folder, or a new one."""
        make_writable_folder(folder := Path(folder))
        if not (folder / INDEX_NAME).exists():
            if any(not path.name.startswith(".") for path in folder.iterdir()):
                raise UserError(f"{folder} holds other files than a search index; choose another --out")
            publish(folder / INDEX_NAME, json.dumps({"format": _FORMAT, "version": _VERSION, "weights": weights}))
        return cls(folder).made_by(weights)

    def made_by(self, weights: str) -> SearchIndex:
        if weights != self._weights:
            raise UserError(
                f"the index {self.folder} was made with other weights; use the model that made it, or index the "
                "videos again into a new folder"
            )
        return self

    def __len__(self) -> int:
        return sum(len(part.codes) for part in self._parts)

    def names(self) -> Iterator[str]:
        return (part.name(number) for part in self._parts for number in range(len(part.codes)))

    def add(self, names: Sequence[str], embeddings: np.ndarray) -> None:
        if not np.isfinite(stored := embeddings.astype(np.float32)).all():
            raise UserError("the model's embeddings are not finite; use a checkpoint from before it diverged")
        mean, encoded = stored.mean(0), [os.fsencode(name) for name in names]
        scales = np.maximum(np.abs(stored - mean).max(0), 1e-12) / _LARGEST_CODE
        codes, edges = np.rint((stored - mean) / scales).astype(np.int8), np.cumsum([0, *map(len, encoded)])
        part = _Part(stored, codes, mean, scales, np.frombuffer(b"".join(encoded), np.uint8), edges)
        name = f"part-{uuid.uuid4().hex}"
        (staging := self.folder / f".{name}").mkdir()
        for field, array in part._asdict().items():
            with published(staging / f"{field}.npy") as file:
                np.save(file, array)
        staging.rename(self.folder / name)
        vars(self).pop("_parts", None)

    def nearest(self, query: np.ndarray, top: int) -> list[Found]:
        """By the dot product with a text's embedding, best first."""
        count = max(_FEWEST_CANDIDATES, _CANDIDATES_A_RESULT * top)
        candidates = [(score, part, row) for part in self._parts for score, row in part.roughly_best(query, count)]
        # By name, as two commands that ran at once may both have added a video.
        scores = {
            part.name(row): float(part.embeddings[row] @ query.astype(np.float64))
            for _, part, row in heapq.nlargest(count, candidates, key=lambda one: one[0])
        }
        return sorted((Found(*one) for one in scores.items()), key=lambda one: -one.score)[:top]

    @lazy
    def _parts(self) -> list[_Part]:
        return [_read_part(folder) for folder in sorted(self.folder.glob("part-*"))]


def _read_part(folder: Path) -> _Part:
    try:
        return _Part(*(np.load(folder / f"{field}.npy", mmap_mode="r") for field in _Part._fields))
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{folder} is damaged ({error}); delete it, and index the same videos again") from error
