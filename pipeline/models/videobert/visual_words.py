"""Fitting VideoBERT's visual words, and reading the file that keeps them."""

import logging

import torch
from safetensors import SafetensorError, safe_open

from datamodules.core.errors import UserError
from datamodules.core.files import parse_versioned
from datamodules.shards.format.manifest import Extractor
from datamodules.shards.shardset import ShardSet
from pipeline.backbones import Backbone
from pipeline.config.schema import Recipe
from pipeline.models.common.sampling import sample_features
from pipeline.models.videobert.tree import WordTree

log = logging.getLogger("vidlang")

FORMAT, FORMAT_VERSION = "vidlang-visual-words", 1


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
