"""A bounded sample of the shards' video, for first weights that are computed from data."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from datamodules.core.errors import UserError
from datamodules.evaluation_data import LabelledClip, read_clips
from datamodules.shards.shardset import ShardSet, evenly
from pipeline.backbones import Backbone
from pipeline.config.schema import Recipe
from pipeline.models.common.saved_model import ModelSpec
from pipeline.models.common.video_input import features_for_new_model, open_reader

_ROWS_A_VIDEO = 8, 64


def sample_rows(recipe: Recipe, shards: ShardSet, backbone: Backbone | None, most_rows: int) -> Iterator[Tensor]:
    """Rows spread over the videos and over each one's length: frames if there is a backbone, else stored features."""
    fewest, most = _ROWS_A_VIDEO
    each = min(most_rows, int(np.clip(most_rows // len(shards), fewest, most)))
    extractor = backbone.extractor if backbone else features_for_new_model(recipe.video, shards)
    assert extractor is not None
    video = replace(recipe.video, max_frames=each, long_clips="spread")
    spec = ModelSpec(recipe.architecture, recipe.model, recipe.data, video, 0, extractor, backbone is not None)
    reader, found = open_reader(spec, shards), False
    records = evenly(len(shards), most_rows // each).tolist()
    workers, deadline = recipe.trainer.workers, recipe.trainer.decode_deadline
    with closing(read_clips(shards, reader, records, workers, deadline, whole_videos=True)) as clips:
        for clip in clips:
            if isinstance(clip, LabelledClip):  # Training names a bad record when it meets it.
                found = True
                yield torch.tensor(clip.video)  # A copy, as each of a worker's items keeps a file open.
    if not found:
        raise UserError(f"found no readable video in {shards.location}; run `vidlang check` on it")


@torch.no_grad()
def sample_features(recipe: Recipe, shards: ShardSet, backbone: Backbone | None, most_rows: int) -> Tensor:
    """fp16 `(rows, width)`."""
    clips = sample_rows(recipe, shards, backbone, most_rows)
    return torch.cat([rows if backbone is None else backbone(rows).half() for rows in clips])
