"""Tasks by name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline.config.task import task_class

if TYPE_CHECKING:
    from pipeline.tasks.common.base import Task


def find_task(name: str) -> type[Task]:
    return task_class(name)
