"""Batches to gradients and scores. This package knows no command line and no scheduler."""

from datamodules.exports import lazy_exports

_PUBLIC = {
    "config.recipe": ["load_recipe"],
    "exporting": ["export", "load"],
    "extraction": ["extract"],
    "importing": ["import_checkpoint"],
    "tasks.retrieval": ["evaluate_retrieval"],
    "training.job": ["train"],
    "training.state": ["TrainingError"],
}
__all__ = [name for names in _PUBLIC.values() for name in names]
__getattr__ = lazy_exports(__name__, _PUBLIC)
