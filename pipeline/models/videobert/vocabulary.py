"""`vocabulary`: fitting VideoBERT's visual words to some shards, and the file that keeps them."""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from datamodules.errors import UserError
from datamodules.files import make_writable_folder, parse_versioned, published
from datamodules.shards.manifest import Extractor
from datamodules.shards.shardset import ShardSet
from pipeline.backbones import Backbone
from pipeline.config.recipe import Recipe, load_recipe
from pipeline.models.videobert.tree import WordTree
from pipeline.naming import require_absent
from pipeline.sampling import sample_features
from pipeline.training.starting import video_source

log = logging.getLogger("vidlang")

FORMAT, FORMAT_VERSION = "vidlang-visual-words", 1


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


def fit_tree(tree: WordTree, recipe: Recipe, shards: ShardSet, backbone: Backbone | None) -> None:
    words = recipe.model.visual_words
    log.info(f"fitting {words} visual words to at most {recipe.model.fit_rows} features")
    features = sample_features(recipe, shards, backbone, recipe.model.fit_rows)
    if len(features) < words:
        log.warning(f"there are only {len(features)} features for {words} visual words, so most will never occur")
    tree.fit(features, recipe.trainer.seed)


def load_tree(tree: WordTree, path: str, extractor: Extractor) -> None:
    try:
        with safe_open(path, "pt") as file:
            fields = parse_versioned(file.metadata()["vidlang"].encode(), path, FORMAT, FORMAT_VERSION)
            centroids, fitted_to = file.get_tensor("centroids"), Extractor(**fields["extractor"])
    except (OSError, SafetensorError, KeyError, TypeError) as error:
        raise UserError(f"cannot read visual words from {path} ({error}); use `vidlang vocabulary`") from error
    if not fitted_to.matches(extractor):
        raise UserError(f"{path} was fitted to {fitted_to} and the run would read {extractor}; fit it again")
    if centroids.shape != tree.centroids.shape or not torch.isfinite(centroids).all():
        raise UserError(f"{path} does not hold a tree of the recipe's model.tree_levels and model.tree_branches")
    tree.centroids.copy_(centroids)
