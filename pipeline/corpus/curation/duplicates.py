"""Finding the videos that are copies of others. Only videos that share a key are compared."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from datamodules.core.errors import UserError
from datamodules.core.progress import with_progress
from pipeline.corpus.curation.fingerprints import KEY_BITS, are_copies
from pipeline.corpus.curation.measurements import Measurement

NO_ORIGINAL = -1

_RANK_BITS = np.uint64(64 - KEY_BITS)
_MOST_VIDEOS = 2 ** (64 - KEY_BITS)
_KEYS_IN_MEMORY = 2**24
_NEIGHBOURS, _MANY_KEYS = 3, 100
_OPEN_SHARDS = 256


class Fingerprints:
    """Those of the source, whose records are numbered first, and then of each test set."""

    def __init__(self, source: Measurement, tests: list[Measurement]) -> None:
        self._shards = [(one, shard) for one in (source, *tests) for shard in range(len(one.source.shards))]
        self._edges = np.cumsum([0, *(one.source.counts[shard] for one, shard in self._shards)])
        self._own, self._scratch = len(source.source), source.folder
        if self._edges[-1] > _MOST_VIDEOS:
            raise UserError(f"duplicates are found among {_MOST_VIDEOS:,} videos at most; use --keep_duplicates")
        self._open = lru_cache(_OPEN_SHARDS)(self._opened)

    def originals(self, is_candidate: np.ndarray, among_themselves: bool) -> np.ndarray:
        """For each of the source's records, the test video or the longer candidate that it copies, or NO_ORIGINAL."""
        lengths = np.concatenate([np.diff(self._open(shard)[1]) for shard in range(len(self._shards))])
        numbers = np.arange(len(lengths))
        by_merit = np.lexsort((numbers, -lengths, numbers < self._own))
        takes_part = np.concatenate([is_candidate, np.ones(len(lengths) - self._own, bool)])
        ranks, shared = self._sharing_keys(by_merit.argsort(), takes_part)
        better, worse = by_merit[ranks].T
        keys = np.concatenate([np.diff(one.open(shard).get_tensor("keys.edges")) for one, shard in self._shards])
        # Long videos have so many keys that two often share one by chance. Copies share dozens.
        wanted = (shared > 1) | (np.minimum(keys[better], keys[worse]) < _MANY_KEYS)
        wanted &= (worse < self._own) & (among_themselves | (better >= self._own))
        # A test video comes first, so that a copy of one is named as that.
        order = np.lexsort((better[wanted] < self._own, worse[wanted]))
        originals = np.full(self._own, NO_ORIGINAL)
        for pair in with_progress(np.stack([better, worse], 1)[wanted][order], "Comparing", len(order), transient=True):
            if originals[pair[1]] == NO_ORIGINAL and are_copies(*map(self._vectors, pair)):
                originals[pair[1]] = pair[0]
        return originals

    def _sharing_keys(self, rank_of: np.ndarray, takes_part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`(pairs, 2)` ranks, the better first, and how many keys each pair shares.

        Of many videos with one key, such as a logo's, each is paired only with the best and with a few before it.
        """
        pairs, counts = [], []
        for entries in self._sorted_entries(rank_of, takes_part):
            keys, ranks = entries >> _RANK_BITS, entries % np.uint64(_MOST_VIDEOS)
            later = 1 + (keys[1:] == keys[:-1]).nonzero()[0]
            heads = keys.searchsorted(keys[later])
            found = [ranks[heads] << _RANK_BITS | ranks[later]]
            for back in range(1, 1 + _NEIGHBOURS):
                some = later[later - back > heads]
                found.append(ranks[some - back] << _RANK_BITS | ranks[some])
            distinct, count = np.unique(np.concatenate(found), return_counts=True)
            pairs.append(distinct)
            counts.append(count)
        distinct, places = np.unique(np.concatenate(pairs), return_inverse=True)
        shared = np.bincount(places, np.concatenate(counts), len(distinct))
        return np.stack(np.divmod(distinct.astype(np.int64), _MOST_VIDEOS), 1), shared

    def _sorted_entries(self, rank_of: np.ndarray, takes_part: np.ndarray) -> Iterator[np.ndarray]:
        """Each key joined to its video's rank, in parts that fit in memory and that no key spans."""
        total = sum(one.open(shard).get_slice("keys").get_shape()[0] for one, shard in self._shards)
        with ExitStack() as stack:
            parts = [stack.enter_context(TemporaryFile(dir=self._scratch)) for _ in range(total // _KEYS_IN_MEMORY + 1)]
            for (one, shard), first in zip(self._shards, self._edges, strict=False):
                stored = one.read(shard, "keys")
                owners = first + stored.owners
                keys, ranks = (each[takes_part[owners]].astype(np.uint64) for each in (stored.values, rank_of[owners]))
                part_of = (keys >> np.uint64(KEY_BITS // 2)) % np.uint64(len(parts))
                for number, part in enumerate(parts):
                    part.write((keys << _RANK_BITS | ranks)[part_of == number].tobytes())
            for part in parts:
                part.seek(0)
                yield np.sort(np.frombuffer(part.read(), np.uint64))

    def _opened(self, number: int) -> tuple[Any, np.ndarray]:
        measurement, shard = self._shards[number]
        file = measurement.open(shard)
        return file.get_slice("vectors"), file.get_tensor("vectors.edges")

    def _vectors(self, record: int) -> np.ndarray:
        shard = int(self._edges.searchsorted(record, "right")) - 1
        vectors, edges = self._open(shard)
        first, stop = edges[record - self._edges[shard] :][:2].tolist()
        return vectors[first:stop]
