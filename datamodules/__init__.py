"""Bytes to batches. This package knows no model."""

from datamodules.exports import lazy_exports

_PUBLIC = {
    "batching": ["BatchPlan"],
    "checking": ["check"],
    "clips": ["draw_bag"],
    "errors": ["BadSample", "StorageError", "UserError"],
    "feature_files": ["Features"],
    "media": ["Encoding"],
    "preparing": ["prepare"],
    "record": ["Caption", "Record"],
    "shards.shardset": ["ShardSet"],
    "training_data": ["VideoTextDataModule"],
}
__all__ = [name for names in _PUBLIC.values() for name in names]
__getattr__ = lazy_exports(__name__, _PUBLIC)
