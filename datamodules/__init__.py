"""Bytes to batches. This package knows no model."""

from datamodules import _moved
from datamodules.core.exports import lazy_exports
from datamodules.core.renaming import MovedModules

_PUBLIC = {
    "batches.batching": ["BatchPlan"],
    "preparation.checking": ["check"],
    "batches.clips": ["draw_bag"],
    "core.errors": ["BadSample", "StorageError", "UserError"],
    "preparation.feature_files": ["Features"],
    "media": ["Encoding"],
    "preparation.preparing": ["prepare"],
    "core.record": ["Caption", "Record"],
    "shards.shardset": ["ShardSet"],
    "datamodule": ["VideoTextDataModule"],
}
__all__ = [name for names in _PUBLIC.values() for name in names]
__getattr__ = lazy_exports(__name__, _PUBLIC)

MovedModules(__name__, _moved.PATHS, _moved.NAMES).install()
