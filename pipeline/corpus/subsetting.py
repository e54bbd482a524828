"""`subset`: a view of some shards that has a share of their videos, for training on fewer labels."""

import os
from collections.abc import Generator
from pathlib import Path

import numpy as np

from datamodules.core.errors import BadSample, UserError
from datamodules.core.files import make_writable_folder
from datamodules.shards.format.job import Made, Share, WriteReport
from datamodules.shards.format.writer import Problem
from datamodules.shards.shardset import ShardSet
from pipeline.corpus.extraction.storing import mirroring

NOT_DRAWN = "it was not drawn"


def subset(shards: str | os.PathLike[str], out: str | os.PathLike[str], share: float, seed: int = 0) -> WriteReport:
    """It copies no video or features. With the same seed, a smaller share lies within a larger one."""
    source = ShardSet(shards)
    if not (0 < share <= 1 and (count := round(share * len(source)))):
        raise UserError(f"--share is {share:g}; give a share of the {len(source)} videos, such as 0.1, that keeps one")
    if len(source.folders) > 1:
        raise UserError(f"{source.location} names {len(source.folders)} folders; take a subset of each")
    is_drawn = np.split(np.random.default_rng(seed).permutation(len(source)) < count, np.cumsum(source.counts))

    def made(shard: int, number: int) -> Made | Problem:
        stored = source.read(shard, number)
        try:
            return Made(stored.record, {}) if is_drawn[shard][number] else Problem(stored.key, NOT_DRAWN)
        except BadSample as error:
            return Problem(stored.key, str(error))

    def make(numbers: list[int]) -> Generator[Made | Problem, None, None]:
        return (made(shard, number) for shard in numbers for number in range(source.counts[shard]))

    make_writable_folder(Path(out))
    return mirroring(source, Path(out), {"share": share, "seed": seed}, make, reads_media=False).run(Share(), "Writing")
