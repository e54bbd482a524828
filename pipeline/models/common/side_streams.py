"""Helpers for the models that read more streams than the video's."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING

from datamodules.core.errors import BadSample, UserError
from datamodules.shards.shardset import ShardSet, evenly

if TYPE_CHECKING:
    from pipeline.config.schema import Recipe
    from pipeline.streams.texts import TextReader


def some_texts(reader: TextReader, shards: ShardSet, records: int) -> list[str]:
    """All that the reader has for this many records, spread evenly over the shards."""
    texts: list[str] = []
    for number in evenly(len(shards), records).tolist():
        with suppress(BadSample):  # Training names it when it meets it.
            stored = shards[number]
            texts += [caption.text for caption in reader.read(stored, (0.0, stored.record.duration))]
    return texts


def require_same_in_every_stage(recipe: Recipe, *keys: str) -> None:
    """For `data` keys that name a stream, which is opened once for the whole run."""
    for stage in recipe.stages:
        for key in keys:
            if getattr(recipe.data_in(stage), key) != getattr(recipe.data, key):
                raise UserError(f"stages.{stage}.data.{key} cannot differ from data.{key}; set data.{key} instead")
