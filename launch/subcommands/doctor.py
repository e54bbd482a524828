"""`vidlang doctor`, here or as a Slurm job."""

from __future__ import annotations

import json
import logging
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datamodules.core.errors import UserError
from datamodules.core.files import make_writable_folder, publish
from launch import exit_codes
from launch.arguments import DOCTOR_REPORT, RECIPE_FLAGS
from launch.processes import slurm_task
from launch.processes.allocation import allocation
from launch.processes.local import vidlang_command
from launch.subcommands import slurm
from pipeline.core.naming import require_device

if TYPE_CHECKING:
    from pipeline.doctor.examination import Results

log = logging.getLogger("vidlang")

_FOLDER_KEY, _DEVICE_KEY = "checkpoint.folder", "trainer.accelerator"
_WRITING_SECONDS = 5.0
_CPUS_A_GPU = 3


def doctor_command(options: Any) -> int:
    began = time.monotonic()
    if not options.time_limit > 0:
        raise UserError(f"--time_limit is {options.time_limit}; give a number of seconds above zero")
    slurm_task.adopt_rank()
    ranks, ranks_here = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    if ranks > 1 and not {"RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UserError("WORLD_SIZE is set without RANK, MASTER_ADDR and MASTER_PORT; set them all, or use torchrun")
    # The checks run in forks, which cannot use CUDA if some import has asked it whether it is available.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    from pipeline.doctor import checks, examination, report

    with suppress(Exception):  # Once here, and not in every check. The checks that need it report a failure.
        import pipeline.doctor.kernels  # noqa: F401

    # No path is looked at in this process, as it may be on a stuck mount.
    out = Path(options.out or DOCTOR_REPORT).expanduser().absolute()
    folder = options[_FOLDER_KEY] or (str(out.parent) if ranks > ranks_here else None)
    if folder and "://" not in (folder := folder.removeprefix("file://")):
        folder = str(Path(folder).expanduser().absolute())
    deadline = began + options.time_limit - _WRITING_SECONDS
    settings = examination.Settings(deadline, options.device, options.devices, options.shards, folder)
    statuses = []

    def deliver(results: Results) -> None:
        found = report.build_report(results, settings, time.monotonic() - began)
        content = json.dumps(found, indent=1) + "\n"
        is_written = (options.json and not options.out) or _write(out, content, results.reporter, found["seconds"])
        statuses.append(0 if found["ok"] and is_written else exit_codes.GAVE_UP)
        print(json.dumps(found) if options.json else report.table_of(found), flush=True)

    examination.examine(checks.CHECKS, settings, deliver)
    # The other ranks exit with 0, or their launcher would end the one that reports.
    return max(statuses, default=0)


def _write(out: Path, content: str, rank: int, seconds: float) -> bool:
    """To `out` or, failing that, to a temporary file. It prints for itself, since the log shows only rank 0."""
    from pipeline.doctor.children import within

    def write() -> Path:
        path = out / DOCTOR_REPORT if out.is_dir() else out
        if rank and path.exists() and path.stat().st_mtime > time.time() - seconds:
            path = path.with_stem(f"{path.stem}-rank-{rank}")  # Rank 0 was only out of reach, and has reported.
        if path.exists() and not _is_replaceable(path):
            raise FileExistsError("it holds something other than a report")
        path.parent.mkdir(parents=True, exist_ok=True)
        publish(path, content)
        return path

    try:
        print(f"wrote the report to {within(_WRITING_SECONDS, write, Path(os.devnull))}", file=sys.stderr)
    except OSError as error:
        with tempfile.NamedTemporaryFile("w", prefix="vidlang-doctor-", suffix=".json", delete=False) as file:
            file.write(content)
        print(f"warning: could not write {out} ({error}); the report is in {file.name}", file=sys.stderr)
        return False
    return True


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(100)
    return not start or b'"format": "vidlang-doctor"' in start


def launch_doctor(options: Any) -> None:
    flags = ["val_shards", "init", "extend", "allow_changes", "show_recipe", *RECIPE_FLAGS]
    others = [flag for flag in flags if options[flag]] + sorted(options.overrides.keys() - {_FOLDER_KEY, _DEVICE_KEY})
    if others:
        raise UserError(
            f"doctor takes no --{others[0].replace('show_recipe', 'print_config')}; beside Slurm's flags it takes "
            f"--shards, --out, --devices, --{_FOLDER_KEY} and --{_DEVICE_KEY}"
        )
    require_device(accelerator := options.overrides.get(_DEVICE_KEY, "auto"))
    if not options.dry_run:
        slurm.require_sbatch()
    devices, gpus = allocation(options, accelerator)
    out = Path(options.out or DOCTOR_REPORT).expanduser().absolute()
    out = out / DOCTOR_REPORT if out.is_dir() else out
    folder = out.with_name(f"{out.stem}-slurm")
    cpus = options.cpus_per_task or (_CPUS_A_GPU if gpus else 1)
    given = {"shards": options.shards, _FOLDER_KEY: options.overrides.get(_FOLDER_KEY)}
    command = [
        # The ranks must outlive a dead one, to name it.
        *("srun", "--kill-on-bad-exit=0", "--wait=0", f"--cpus-per-task={cpus}"),
        *(*vidlang_command(), "doctor", f"--devices={devices}", f"--device={'cuda' if gpus else 'cpu'}"),
        *(f"--{name}={value}" for name, value in ({"out": out} | given).items() if value),
    ]
    # With --no-kill, a node that fails does not take the others' report with it.
    options.restarts, options.requeues, options.time = 0, 0, options.time or "10"
    options.sbatch = ["--no-kill", *(options.sbatch or [])]
    script = slurm.job_script(options, command, folder, devices, gpus, cpus, "vidlang-doctor")
    if options.dry_run:
        print(script, end="")
        return
    make_writable_folder(folder)
    job_id = slurm.submit(script, folder)
    print(f"Submitted batch job {job_id}; its table will be in {folder / job_id}.log, and its report in {out}")
