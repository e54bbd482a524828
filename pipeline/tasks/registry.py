"""Tasks by name. Nothing here imports torch, so the command line can list them."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from datamodules.errors import UserError

if TYPE_CHECKING:
    from pipeline.tasks.base import Task

TASKS = {
    "retrieval": ("retrieval", "Retrieval"),
    "classification": ("classification", "Classification"),
    "segmentation": ("segmentation", "Segmentation"),
    "localisation": ("localisation", "Localisation"),
    "qa": ("qa", "QuestionAnswering"),
    "captioning": ("captioning", "Captioning"),
    "moments": ("moments", "Moments"),
    "anticipation": ("anticipation", "Anticipation"),
    "regression": ("regression", "Regression"),
    "image_retrieval": ("image_retrieval", "ImageRetrieval"),
    "recommendation": ("recommendation", "Recommendation"),
}


def require_task(name: str) -> None:
    if name not in TASKS:
        raise UserError(f"the task {name!r} is unknown; use one of {', '.join(TASKS)}")


def find_task(name: str) -> type[Task]:
    require_task(name)
    module, task = TASKS[name]
    return getattr(importlib.import_module(f"pipeline.tasks.{module}"), task)
