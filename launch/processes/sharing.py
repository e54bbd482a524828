"""Which share of the shards a command takes. The Python API never reads these variables."""

import logging
import re
from collections.abc import Mapping

from datamodules.core.errors import UserError

log = logging.getLogger("vidlang")

_SRUN_PLACE = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")


def share_of(rank: int | None, world_size: int | None, environment: Mapping[str, str]) -> dict[str, int]:
    """`rank` and `world_size` as given, or else this task's place in its Slurm array."""
    if world_size == 1 and rank is None:
        rank = 0
    if (rank is None) != (world_size is None):
        raise UserError("give --rank and --world_size together")
    if rank is None or world_size is None:
        rank, world_size = _place_in_array(environment) if "SLURM_ARRAY_TASK_ID" in environment else (0, 1)
    return {"rank": rank, "world_size": world_size}


def share_of_task(rank: int | None, world_size: int | None, environment: Mapping[str, str]) -> dict[str, int]:
    """Without the flags, the processes that torchrun or srun started also divide the share among them."""
    share = share_of(rank, world_size, environment)
    names = ("RANK", "WORLD_SIZE") if "LOCAL_RANK" in environment and "RANK" in environment else _SRUN_PLACE
    if world_size is not None or (tasks := int(environment.get(names[1], 1))) == 1:
        return share
    log.info(f"sharing the shards among {tasks} processes. If each has an --out of its own, add --world_size 1")
    task = int(environment[names[0]])
    return {"rank": share["rank"] + share["world_size"] * task, "world_size": share["world_size"] * tasks}


def local_rank_of(environment: Mapping[str, str]) -> dict[str, str]:
    """torchrun's variables for a Slurm task that has others beside it. One alone on its node takes every GPU."""
    counts = re.findall(r"(?:^|,)(\d+)", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    local_rank = int(environment.get("SLURM_LOCALID", 0))
    most = max([local_rank + 1, *map(int, counts)])
    if "LOCAL_RANK" in environment or most == 1:
        return {}
    return {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(most)}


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
