"""Batches to gradients and scores. This package knows no command line and no scheduler."""

from datamodules.exports import lazy_exports

_PUBLIC = {
    "backbones.own": ["OwnBackbone"],
    "config.model": ["ModelConfig"],
    "config.recipe": ["load_recipe"],
    "exporting": ["export"],
    "extraction": ["extract"],
    "importing": ["import_checkpoint"],
    "inference": ["Model", "load"],
    "layers.attention": ["Pattern"],
    "layers.embeddings": ["Placement", "TextEncoder"],
    "layers.heads": ["TiedHead"],
    "layers.packing": ["pack"],
    "measuring.bench": ["bench"],
    "previewing": ["preview"],
    "layers.transformer": ["Encoder", "initialise_like_bert"],
    "models.base": ["Builder", "Losses", "Network", "Work"],
    "models.transfer": ["Transfer"],
    "models.videobert.vocabulary": ["fit_vocabulary"],
    "objectives.completion": ["classification_loss", "word_loss"],
    "objectives.corruption": ["mask_words"],
    "objectives.targets": ["Targets"],
    "tasks.evaluation": ["Result", "evaluate", "evaluate_retrieval"],
    "training.job": ["train"],
    "training.module": ["PretrainingModule"],
    "training.state": ["TrainingError"],
    "training.status": ["status"],
}
__all__ = [name for names in _PUBLIC.values() for name in names]
__getattr__ = lazy_exports(__name__, _PUBLIC)
