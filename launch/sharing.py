"""Which share of `prepare` or `extract` a command takes. The Python API never reads these variables."""

import logging
from collections.abc import Mapping

from datamodules.errors import UserError

log = logging.getLogger("vidlang")


def share_of(rank: int | None, world_size: int | None, environment: Mapping[str, str]) -> dict[str, int]:
    """`rank` and `world_size` as given, or else this task's place in its Slurm array."""
    if world_size == 1 and rank is None:
        rank = 0
    if (rank is None) != (world_size is None):
        raise UserError("give --rank and --world_size together")
    if rank is None or world_size is None:
        rank, world_size = _place_in_array(environment) if "SLURM_ARRAY_TASK_ID" in environment else (0, 1)
    return {"rank": rank, "world_size": world_size}


def _place_in_array(environment: Mapping[str, str]) -> tuple[int, int]:
    remedy = "number the tasks evenly, as in --array=0-63, or give --rank and --world_size"
    try:
        task, count, first, last = (int(environment[f"SLURM_ARRAY_TASK_{n}"]) for n in ("ID", "COUNT", "MIN", "MAX"))
        step = int(environment.get("SLURM_ARRAY_TASK_STEP", 1))
        tasks = range(first, last + 1, step)
    except (KeyError, ValueError) as error:
        raise UserError(f"this Slurm array's variables are incomplete ({error}); {remedy}") from error
    if len(tasks) != count or task not in tasks:
        raise UserError(f"this Slurm array has {count} tasks between {first} and {last}, with gaps; {remedy}")
    if count > 1:
        log.info(
            f"taking share {tasks.index(task)} of {count}, as a task of a Slurm array. "
            "If each task has an --out of its own, add --world_size 1"
        )
    return tasks.index(task), count
