"""`vidlang train`: start the ranks if nobody has, or be one of them."""

from __future__ import annotations

import itertools
import logging
import os
import signal
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import yaml

from datamodules.core.errors import StorageOutage, UserError
from launch import exit_codes
from launch.arguments import RECIPE_FLAGS
from launch.processes import slurm_task
from launch.processes.local import restart_notice, run_ranks
from pipeline.distributed.signals import stop_signals
from pipeline.distributed.watchdog import Watchdog

if TYPE_CHECKING:
    from pipeline.config.schema import Recipe
    from pipeline.jobs.job import Job

log = logging.getLogger("vidlang")

_START_UP_SECONDS = 1800.0


def train_command(options: Any) -> int:
    under_srun = slurm_task.adopt_rank()
    is_rank = "RANK" in os.environ
    try:
        if options.show_recipe:
            print(yaml.safe_dump(recipe_of(options).to_dict(), sort_keys=False), end="")
            return 0
        require_paths(options)
        if not options.dry_run:
            # Held until the run can act on them, so that a signal during start-up does not lose the allocation.
            signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals() - {signal.SIGINT})
        with watching_start_up(options):
            devices = _ranks_here(options) if is_rank else _devices(options)
            starts_ranks = devices > 1 and not is_rank and not options.dry_run
            job = None if starts_ranks else job_of(options)
    except UserError as error:
        error.on_every_rank = True
        raise
    if job is None:
        return run_ranks(options.arguments, devices, options.restarts)
    if options.dry_run:
        with watching_start_up(options):
            print(*job.dry_run(int(os.environ["WORLD_SIZE"]) if is_rank else devices), sep="\n")
        return 0
    # A rank's launcher, or the batch script, restarts it.
    return _run_rank(job, under_srun, 0 if is_rank or "SLURM_STEP_ID" in os.environ else options.restarts)


def watching_start_up(options: Any) -> AbstractContextManager[None]:
    """For the reads that come before the recipe, and with it the timeout, is known."""
    seconds = _START_UP_SECONDS
    with suppress(KeyError, ValueError):
        seconds = max(1, float(options.overrides["trainer.timeout_seconds"]))
    return Watchdog(seconds, slurm_task.note_failure).watching(take_signals=False)


def require_paths(options: Any) -> None:
    if missing := [f"--{name}" for name in ("shards", "out") if not options[name]]:
        raise UserError(f"training needs {' and '.join(missing)}; see `vidlang train --help`")


def overrides_of(options: Any) -> dict[str, str]:
    return options.overrides | {key: options[flag] for flag, (key, _) in RECIPE_FLAGS.items() if options.get(flag)}


def recipe_of(options: Any) -> Recipe:
    from pipeline.training.starting import recipe_for

    return recipe_for(options.recipe, overrides_of(options), options.init, options.out)


def job_of(options: Any) -> Job:
    from pipeline.jobs.job import Job

    paths = options.shards, options.out, options.val_shards, options.init
    return Job(recipe_of(options), *paths, options.allow_changes, options.extend, options.start_over)


def _ranks_here(options: Any) -> int:
    started = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if options.devices not in (None, started):
        raise UserError(
            f"--devices is {options.devices} and the launcher started {started} on this host; make them agree"
        )
    return started


def _devices(options: Any) -> int:
    import torch

    gpus = torch.cuda.device_count()
    if not gpus or recipe_of(options).trainer.accelerator == "cpu":
        return options.devices or 1
    if (options.devices or 0) > gpus:
        raise UserError(f"--devices is {options.devices} and this host shows {gpus} GPUs; use --devices {gpus}")
    return options.devices or gpus


def _run_rank(job: Job, under_srun: bool, restarts: int) -> int:
    import torch.distributed as dist

    for attempt in itertools.count(1):
        watchdog = Watchdog(job.recipe.trainer.timeout_seconds, slurm_task.note_failure)
        try:
            result = job.run(watchdog=watchdog)
            break
        except StorageOutage as error:
            if attempt > restarts or watchdog.signalled:
                raise
            log.warning(f"{error}; {restart_notice(attempt, restarts)}")
        job = replace(job, start_over=False)
    if dist.is_initialized():
        dist.destroy_process_group()
    if os.environ.get("RANK", "0") != "0":
        # srun ends the whole step at the first status but 0, and rank 0 has yet to requeue the job.
        return 0 if result.finished or under_srun else exit_codes.STOPPED
    if result.finished:
        print(f"Finished {result.step} steps in {job.out}")
        return 0
    print(f"Stopped and saved at step {result.step} of {result.total_steps}; the same command continues", flush=True)
    slurm_task.requeue()
    return exit_codes.STOPPED
