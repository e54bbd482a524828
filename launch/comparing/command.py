"""The command: run a plan here, submit it to Slurm, or be one of those Slurm jobs."""

from __future__ import annotations

import logging
import os
import shlex
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

from datamodules.core.errors import UserError
from datamodules.core.files import make_writable_folder, publish
from launch import exit_codes
from launch.comparing.jobs import Job, jobs_of
from launch.comparing.plan import DATA_KEYS, load_plan
from launch.comparing.report import REPORT_NAME, write_report
from launch.comparing.results import markdown
from launch.comparing.running import Slot, local_slots, run_jobs
from launch.processes.allocation import allocation
from launch.processes.local import vidlang_command
from launch.subcommands import slurm
from pipeline.runs.run_folder import RunFolder

log = logging.getLogger("vidlang")


def compare_command(options: Any) -> int:
    out = Path(options.out).expanduser().resolve()
    data = {key: options[key] for key in DATA_KEYS}
    jobs = jobs_of(load_plan(options.plan, data, options.steps, weights=options.weights), out)
    if options.dry_run:
        for step in (step for job in jobs for step in job.steps if not step.finished):
            print(shlex.join(["vidlang", *step.arguments]))
        return 0
    if options.slurm_job:
        return _run_slurm_job(options, jobs, out)
    with RunFolder(out).locked():
        if options.nodes:
            return _submit(options, jobs, out)
        write_report(jobs, out)
        status = run_jobs(jobs, local_slots(options.jobs, options.devices), partial(write_report, jobs, out))
        outcomes = write_report(jobs, out)
    print(markdown(outcomes), end="")
    if status == exit_codes.STOPPED:
        log.info("stopped; the same command continues")
        return status
    log.info(f"the report is {out / REPORT_NAME}")
    failed = sum(outcome.status != "ok" for outcome in outcomes)
    if failed < len(outcomes) and failed / len(outcomes) <= options.max_failed_rate:
        return 0
    log.warning(f"{failed} of the {len(outcomes)} results failed, and --max_failed_rate is {options.max_failed_rate:g}")
    return exit_codes.GAVE_UP


def _submit(options: Any, jobs: list[Job], out: Path) -> int:
    slurm.require_sbatch()
    plan = options.plan
    if Path(plan).is_file():
        make_writable_folder(out / "slurm")
        plan = slurm.frozen_copy(Path(plan), out / "slurm")
    queued = _queued_jobs()
    for job in jobs:
        folder = job.folder / "slurm"
        noted = folder / "job_id"
        if noted.is_file() and noted.read_text() in queued:
            print(f"{job.name} is still Slurm job {noted.read_text()}")
        elif not all(step.finished for step in job.steps):
            trainer = job.entry.trainer
            devices, gpus = allocation(options, trainer.accelerator)
            cpus = options.cpus_per_task or (trainer.workers + 1 if gpus else 1)
            given = {key: options[key] for key in (*DATA_KEYS, "steps")} | {"out": out, "devices": devices}
            command = [*vidlang_command(), "compare", plan, f"--slurm_job={job.name}", f"--cpus_per_task={cpus}"]
            command += [f"--{key}={value}" for key, value in given.items() if value]
            command += dict.fromkeys(
                f"--weights={j.entry.name}={j.entry.weights.location}" for j in jobs if j.entry.weights
            )
            make_writable_folder(folder)
            for step in job.steps:
                step.forget_failure()
            script = slurm.job_script(options, command, folder, devices, gpus, cpus, job.name)
            publish(noted, slurm.submit(script, folder))
            print(f"Submitted {job.name} as Slurm job {noted.read_text()}")
    write_report(jobs, out)
    print(f"Each job updates {out / REPORT_NAME}. The same command submits again whatever has not finished")
    return 0


def _queued_jobs() -> list[str]:
    listed = subprocess.run(["squeue", "--noheader", "--format=%i", f"--user={os.getuid()}"], capture_output=True)
    if listed.returncode:
        raise UserError(f"squeue failed, so jobs might be submitted twice: {listed.stderr.decode().strip()}")
    return listed.stdout.decode().split()


def _run_slurm_job(options: Any, jobs: list[Job], out: Path) -> int:
    """Its status is that of the command that failed, by which the job's script decides whether to try again."""
    if not (own := [job for job in jobs if job.name == options.slurm_job]):
        raise UserError(f"the plan has no job {options.slurm_job}; leave out --slurm_job")
    slot = Slot(devices=options.devices, launcher=slurm.srun(options.cpus_per_task or 1))
    status = run_jobs(own, [slot], partial(write_report, jobs, out))
    return status if status >= 0 else 128 - status
