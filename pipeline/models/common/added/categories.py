"""The categories that the `category` objective tells apart."""

from collections.abc import Sequence

import numpy as np

from datamodules.core.errors import UserError
from datamodules.core.record import Record
from datamodules.evaluation_data import read_records
from datamodules.shards.shardset import ShardSet

Categories = dict[str, list[str]]
"""For each kind of label, its names in the order of the head's outputs."""

_SAMPLED_RECORDS = 20_000


def find_categories(kinds: Sequence[str], shards: ShardSet) -> Categories:
    """From a sample of the records, so that a job's start does not grow with its data."""
    records = read_records(shards, lambda _, stored: [stored.record], shards.spread(_SAMPLED_RECORDS))
    found = {(label.kind, label.name) for one in records if isinstance(one, Record) for label in one.classes}
    categories = {kind: sorted(name for of, name in found if of == kind) for kind in kinds}
    for kind, names in categories.items():
        if len(names) < 2:
            raise UserError(
                f"the category objective needs two labels or more of the kind {kind}, and {shards.location} has "
                f"{len(names)} (its kinds: {', '.join(sorted({of for of, _ in found})) or 'none'}); choose with "
                "--added.category_kinds [KIND], or prepare the shards with --columns label.category=COLUMN"
            )
    return categories


def shares_of(record: Record, categories: Categories) -> np.ndarray:
    """For each output, the record's target. Its labels of one kind share 1 between them."""
    own = {(label.kind, label.name) for label in record.classes}
    flags = [np.array([(kind, name) in own for name in names], np.float32) for kind, names in categories.items()]
    return np.concatenate([some / max(1, some.sum()) for some in flags])
