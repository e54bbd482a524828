"""What the training loader draws from some shards, without a model."""

from contextlib import closing
from pathlib import Path

import numpy as np

from datamodules import BatchPlan, ShardSet, VideoTextDataModule
from datamodules.batches.clip_readers import FrameReader, RowGrid


class Plain:
    def sample(self, stored, rng):
        record = stored.record
        if "toy.npy" in stored.members:
            rows = stored.features("toy").read(0, 2)
        else:
            start = rng.uniform(0, record.duration)
            (rows,) = FrameReader(RowGrid(2, 2), 16, 1).read(stored, [(start, record.duration)], rng)
        return [caption.text for caption in record.captions], np.array(rows).tobytes()

    def collate(self, groups):
        return groups


def sampled_from(shards, steps=6, size=8, collator=None, **options):
    """Keys, samples and skips of each step."""
    data = VideoTextDataModule(ShardSet(shards), collator or Plain(), BatchPlan(size, size), steps=steps, **options)
    with closing(data.train_dataloader()) as loader:
        return [(one.keys, one.batch, one.skips) for one in loader]


def open_descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))
