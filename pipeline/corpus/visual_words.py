"""`vocabulary`: fitting VideoBERT's visual words to some shards, ahead of any run."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors.torch import save

from datamodules.core.errors import UserError
from datamodules.core.files import make_writable_folder, published
from datamodules.shards.shardset import ShardSet
from pipeline.core.naming import require_absent
from pipeline.models.videobert.tree import WordTree
from pipeline.models.videobert.visual_words import FORMAT, FORMAT_VERSION, fit_tree
from pipeline.recipe_loading import load_recipe
from pipeline.training.starting import video_source


def fit_vocabulary(
    recipe: str | os.PathLike[str],
    shards: str | os.PathLike[str],
    out: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
) -> int:
    """Fit the tree that a VideoBERT recipe describes, write it to the file `out`, and return its number of words."""
    settings, shard_set, out = load_recipe(recipe, overrides), ShardSet(shards), Path(out)
    if settings.architecture != "videobert":
        raise UserError(f"only VideoBERT has visual words, and {recipe} is for {settings.architecture}")
    require_absent(out)
    make_writable_folder(out.parent)
    extractor, backbone = video_source(settings, shard_set)
    tree = WordTree(settings.model.tree_levels, settings.model.tree_branches, extractor.width)
    fit_tree(tree, settings, shard_set, backbone)
    fields = {"format": FORMAT, "version": FORMAT_VERSION, "extractor": asdict(extractor)}
    with published(out) as file:
        file.write(save({"centroids": tree.centroids}, {"vidlang": json.dumps(fields)}))
    return settings.model.visual_words
