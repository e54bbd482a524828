"""The decoding baseline is fair only if it delivers the same frames as the product."""

import numpy as np
import pytest

from benchmarks.decoding import SIZE, baseline_clips, dense_times, our_clips, sparse_times
from datamodules import prepare
from datamodules.media import write_video
from tests.datamodules.sources import write_table


def test_the_baseline_gives_the_same_square_of_the_same_frames(tmp_path):
    pytest.importorskip("decord")
    # Red says which frame it is, green which column and blue which row.
    planes = np.meshgrid(6 * np.arange(41), 2 * np.arange(96), 2 * np.arange(128), indexing="ij")
    write_video(tmp_path / "ramp.mp4", np.stack([planes[0], planes[2], planes[1]], -1).astype(np.uint8), fps=10)
    shards = tmp_path / "shards"
    prepare("table", write_table(tmp_path / "table.csv", ["ramp"]), tmp_path, shards, encoding=None, workers=0)
    for times, count in ((sparse_times, 4), (dense_times, 32)):
        (ours,), (theirs,) = our_clips(shards, times), baseline_clips(shards, times)
        assert ours.shape == theirs.shape == (count, SIZE, SIZE, 3) and ours.dtype == theirs.dtype
        assert np.abs(ours.astype(int) - theirs).mean((1, 2)).max() < 2
