"""What reading a record from a disk costs, in calls, bytes and descriptors."""

import os
import pickle

import numpy as np
import pytest

from datamodules import Record, ShardSet
from datamodules.batches.clip_readers import FeatureReader, RowGrid
from datamodules.core.errors import BadSample
from datamodules.shards import tars
from datamodules.shards.format.manifest import Extractor, Manifest
from datamodules.shards.format.writer import encode_features, write_shard
from datamodules.shards.stored import FeatureRows
from tests.datamodules.samples import open_descriptors, sampled_from
from tests.support import write_feature_shards

READER = FeatureReader(RowGrid(1, 64), "toy", 1)


def one_video(folder, seconds):
    rows = np.random.default_rng(0).normal(size=(seconds, 1024)).astype(np.float16)
    shard = write_shard(
        folder / "shard-000000.tar", [(Record("v", duration=seconds), {"toy.npy": encode_features(rows)})]
    )
    Manifest([shard], streams={"toy": Extractor("toy", "synthetic", 1024)}).write(folder)
    return ShardSet(folder), rows


@pytest.mark.parametrize(("seconds", "reads", "most_rows"), [(20, 1, 21), (400, 2, 18)])
def test_a_short_video_takes_one_read_and_a_long_one_a_second_for_its_rows(
    tmp_path, monkeypatch, seconds, reads, most_rows
):
    (shards, rows), sizes, pread = one_video(tmp_path, seconds), [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, offset: sizes.append(size) or pread(file, size, offset))
    first, second = READER.read(shards[0], [(5, 10.5), (8, 14.5)], None)
    assert len(sizes) == reads and sum(sizes) <= most_rows * rows[0].nbytes
    assert np.array_equal(first, rows[5:11])
    first[:] = 0  # The clips overlap, and each is the collator's own.
    assert np.array_equal(second, rows[8:15])


def test_a_read_that_fails_is_tried_again_on_a_new_descriptor(tmp_path, monkeypatch):
    (shards, rows), failures, pread = one_video(tmp_path, 400), [OSError("stale file handle")] * 3, os.pread

    def failing(*arguments):
        if failures:
            raise failures.pop()
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", failing)
    assert np.array_equal(READER.read(shards[0], [(5, 10.5)], None)[0], rows[5:11]) and not failures


def test_few_tars_are_held_open_and_none_after_their_set_has_gone(tmp_path, monkeypatch):
    expected = sampled_from(folder := write_feature_shards(tmp_path, [2] * 12))
    monkeypatch.setattr(tars, "_held_open", type(tars._held_open)())
    monkeypatch.setattr(tars, "_MOST_HELD_OPEN", 3)
    before, records = open_descriptors(), list(ShardSet(folder))
    assert [stored.record.video_id for stored in records] == [f"v{number}" for number in range(24)]
    assert open_descriptors() == before + 3
    copy = pickle.loads(pickle.dumps(records[-1].alone()))
    del records
    assert open_descriptors() == before and copy.record.video_id == "v23"
    assert sampled_from(folder) == expected


def test_exactly_the_values_that_are_not_finite_are_refused():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = np.isfinite(values)

    def read(rows):
        content = encode_features(rows)
        return FeatureRows(lambda offset, size: content[offset : offset + size], 0, len(content)).read(0, 1)

    assert read(values[finite][None]).tobytes() == values[finite].tobytes()
    for value in values[~finite]:
        with pytest.raises(BadSample, match="not finite"):
            read(np.array([[-1, value, 65504]]))
