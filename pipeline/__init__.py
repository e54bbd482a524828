"""Batches to gradients and scores. This package knows no command line and no scheduler."""

from datamodules.core.exports import lazy_exports
from datamodules.core.renaming import MovedModules
from pipeline import _moved

_PUBLIC = {
    "backbones.own": ["OwnBackbone"],
    "config.model": ["ModelConfig"],
    "recipe_loading": ["load_recipe"],
    "hub.exporting": ["export"],
    "corpus.extraction": ["extract"],
    "corpus.transcription": ["transcribe"],
    "corpus.curation": ["curate"],
    "corpus.subsetting": ["subset"],
    "measuring.objectives": ["score_objectives"],
    "pruning": ["prune"],
    "training.starting": ["initialise"],
    "hub.importing": ["import_checkpoint"],
    "hub.search_index": ["SearchIndex"],
    "inference": ["Model", "load"],
    "layers.kernels.masks": ["AttentionMask"],
    "layers.embeddings": ["PositionEmbeddings", "TextEncoder"],
    "layers.heads": ["TiedHead"],
    "layers.kernels.packing": ["pack"],
    "measuring.bench": ["bench"],
    "corpus.previewing": ["preview"],
    "layers.transformer": ["Encoder", "initialise_like_bert"],
    "models.common.base": ["Collator", "Losses", "Network", "Work"],
    "models.common.downstream": ["Downstream"],
    "corpus.visual_words": ["fit_vocabulary"],
    "objectives.completion": ["classification_loss", "word_loss"],
    "objectives.corruption": ["mask_words"],
    "objectives.targets": ["Targets"],
    "tasks.evaluation": ["Result", "evaluate", "evaluate_retrieval"],
    "jobs.job": ["train"],
    "training.from_recipe": ["from_recipe"],
    "training.recipe_datamodule": ["RecipeDataModule"],
    "training.callbacks.chance": ["ChanceMonitor"],
    "training.callbacks.checkpointing": ["ElasticCheckpoint"],
    "training.callbacks.divergence": ["DivergenceGuard"],
    "training.callbacks.hangs": ["HangWatchdog"],
    "training.callbacks.meter": ["Throughput"],
    "training.callbacks.skips": ["BadRecordLimit"],
    "training.callbacks.stopping": ["GracefulStop"],
    "training.lightning_module": ["VideoTextModule"],
    "training.pretraining_module": ["PretrainingModule"],
    "models.common.architecture": ["Architecture"],
    "runs.state": ["TrainingError"],
    "jobs.status": ["status"],
}
FORMER_NAMES = {
    "Builder": "Collator",
    "Pattern": "AttentionMask",
    "Placement": "PositionEmbeddings",
    "Transfer": "Downstream",
}
__all__ = [*(name for names in _PUBLIC.values() for name in names), *FORMER_NAMES]
__getattr__ = lazy_exports(__name__, _PUBLIC, FORMER_NAMES)

MovedModules(__name__, _moved.PATHS, _moved.NAMES).install()
