"""Being a task of a Slurm job: taking a rank from srun, and requeueing the job."""

import logging
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from datamodules.core.errors import UserError

log = logging.getLogger("vidlang")

ENDING_VARIABLE = "VIDLANG_ENDING_FILE"
"""Where ranks tell the script of `launch slurm` why they ended: the first failure's status, or `SAVED`."""
SAVED = "saved"


def adopt_rank() -> bool:
    """If srun started this process as one of several tasks, set torchrun's variables from Slurm's."""
    environment = os.environ
    if "RANK" in environment or int(environment.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return False
    environment.update(
        RANK=environment["SLURM_PROCID"],
        LOCAL_RANK=environment["SLURM_LOCALID"],
        WORLD_SIZE=environment["SLURM_STEP_NUM_TASKS"],
    )
    per_node = re.fullmatch(r"(\d+)(\(x\d+\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    if not per_node:
        raise UserError("the nodes of this job have different numbers of tasks; give srun --ntasks-per-node")
    if not {"MASTER_ADDR", "MASTER_PORT"} <= environment.keys():
        raise UserError("under srun, export MASTER_ADDR and MASTER_PORT, or submit with `vidlang launch slurm`")
    environment["LOCAL_WORLD_SIZE"] = per_node[1]
    return True


def note_failure(status: int) -> int:
    """Returns `status`."""
    if ending := os.environ.get(ENDING_VARIABLE):
        with suppress(OSError), Path(ending).open("x") as file:
            file.write(str(status))
    return status


def requeue() -> None:
    """Put this batch job back in the queue, unless Slurm is ending it: `scancel` also sends SIGTERM."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):  # The last task's own id is the array's, and names them all.
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    if ending := os.environ.get(ENDING_VARIABLE):
        with suppress(OSError):
            Path(ending).write_text(SAVED)
    try:
        state = _scontrol("show", "job", job).split()
        if {"JobState=RUNNING", "BatchFlag=1", "Requeue=1"} <= set(state):
            log.info(f"requeueing Slurm job {job}")
            _scontrol("requeue", job)
    except (OSError, subprocess.SubprocessError) as error:
        if not ending:  # Otherwise the job's script does it, as it must for ranks in a container without scontrol.
            log.warning(f"could not requeue Slurm job {job} ({error}); submit it again to continue")


def _scontrol(*arguments: str) -> str:
    return subprocess.run(["scontrol", *arguments], capture_output=True, text=True, check=True, timeout=60).stdout
