"""`vidlang launch slurm`: check a job here, write its script and submit it."""

from __future__ import annotations

import hashlib
import logging
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from datamodules.errors import UserError
from datamodules.files import make_writable_folder, publish, published
from launch import exit_codes
from launch.local import vidlang_command
from launch.training import job_of, overrides_of, require_paths, train_command

log = logging.getLogger("vidlang")

_BODY = """
cd {directory} || exit 1
# The ranks act on these signals. This shell must outlive them, or the job would end before they have saved.
trap : TERM USR1

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_ADDR=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p')
export MASTER_ADDR MASTER_PORT

for attempt in $(seq 0 {restarts}); do
    MASTER_PORT=$((20000 + (SLURM_JOB_ID * 101 + ${{SLURM_RESTART_COUNT:-0}} * 11 + attempt) % 10000))
    {command}
    status=$?
    # Any other status is a crash or a timeout, after which the same command continues from a checkpoint.
    case $status in {final_statuses}) break ;; esac
done
exit $status
"""


def launch_command(options: Any) -> None:
    if options.show_recipe:
        train_command(options)
        return
    require_paths(options)
    if not options.dry_run:
        require_sbatch()
    job = job_of(options)
    devices, gpus = allocation(options, job.recipe.trainer.accelerator)
    for line in job.dry_run(options.nodes * devices, on_gpus_elsewhere=gpus):
        log.info(line)

    folder = job.folder.path / "slurm"
    recipe = options.recipe
    if not options.dry_run:
        make_writable_folder(folder)
        recipe = frozen_copy(Path(recipe), folder) if Path(recipe).is_file() else recipe
    cpus = options.cpus_per_task or (job.recipe.trainer.workers + 1 if gpus else 1)
    command = [*srun(cpus), *_train_command(options, recipe, devices, gpus)]
    script = job_script(options, command, folder, devices, gpus, cpus, folder.parent.name)
    if options.dry_run:
        print(script, end="")
        return
    job_id = submit(script, folder)
    print(f"Submitted batch job {job_id}; its log is {folder / job_id}.log")


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise UserError(
            "there is no sbatch on this host; submit from a login node, or see what would run with --dry_run"
        )


def frozen_copy(file: Path, folder: Path) -> str:
    """So that editing the file does not change a job that is waiting."""
    content = file.read_bytes()
    copy = folder / f"recipe-{hashlib.sha256(content).hexdigest()[:8]}.yaml"
    with published(copy) as written:
        written.write(content)
    return str(copy)


def srun(cpus: int) -> list[str]:
    return ["srun", "--kill-on-bad-exit=1", f"--cpus-per-task={cpus}"]


def submit(script: str, folder: Path) -> str:
    """Returns the job's id."""
    publish(folder / "job.sh", script)
    submitted = subprocess.run(["sbatch", "--parsable", folder / "job.sh"], capture_output=True, text=True)
    if submitted.returncode:
        raise UserError(f"sbatch refused {folder / 'job.sh'}: {' '.join(submitted.stderr.split())}")
    return submitted.stdout.strip().split(";")[0]


def job_script(options: Any, command: list[str], folder: Path, devices: int, gpus: bool, cpus: int, name: str) -> str:
    if "\\" in str(folder):
        raise UserError("Slurm cannot write a log under a path with a backslash; choose another --out")
    settings = {
        "job-name": re.sub(r"[^\w.-]+", "_", name),
        "nodes": options.nodes,
        "ntasks-per-node": devices,
        "gpus-per-node": devices if gpus else None,
        "cpus-per-task": cpus,
        "partition": options.partition,
        "account": options.account,
        "time": options.time,
        "signal": f"USR1@{options.signal_seconds}",
        "output": str(folder).replace("%", "%%") + "/%j.log",
        "open-mode": "append",
    }
    directives = [f"--{name}={_quoted(str(value))}" for name, value in settings.items() if value is not None]
    directives += ["--requeue", *(_other_option(option) for option in options.sbatch or [])]
    body = _BODY.format(
        directory=shlex.quote(str(Path.cwd())),
        restarts=options.restarts,
        command=shlex.join(command),
        final_statuses=" | ".join(map(str, (0, exit_codes.MISTAKE, exit_codes.GAVE_UP, exit_codes.STOPPED))),
    )
    return "#!/bin/bash\n" + "".join(f"#SBATCH {directive}\n" for directive in directives) + body


def _train_command(options: Any, recipe: str, devices: int, gpus: bool) -> list[str]:
    train = [*vidlang_command(), "train", recipe, "--devices", str(devices)]
    for name in ("shards", "out", "val_shards", "init"):
        train += [f"--{name}={options[name]}"] if options[name] else []
    train += [f"--{name}" for name in ("extend", "allow_changes") if options[name]]
    # A rank that finds no GPU must fail, not train on the CPU for the whole allocation.
    overrides = overrides_of(options) | ({"trainer.accelerator": "cuda"} if gpus else {})
    return train + [f"--{key}={value}" for key, value in overrides.items()]


def _quoted(value: str) -> str:
    """As sbatch reads a directive: double quotes, with backslash escapes, on one line."""
    if not value.isprintable():
        raise UserError(f"{value!r} cannot stand in a job script; leave out its line breaks and control characters")
    return value if re.fullmatch(r"[\w@%:,./+=-]+", value) else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _other_option(option: str) -> str:
    if not (match := re.fullmatch(r"(--[a-z][a-z-]*)(?:=(.*))?", option, re.DOTALL)):
        raise UserError(f"--sbatch {option!r} is not one long option; write it as --sbatch=--name=value")
    return match[1] if match[2] is None else f"{match[1]}={_quoted(match[2])}"


def allocation(options: Any, accelerator: str) -> tuple[int, bool]:
    """Ranks on each node, and whether each gets a GPU."""
    gpus_by_node = _gpus_by_node(options.partition)
    if gpus_by_node is None:
        return options.devices or 1, accelerator != "cpu"
    if options.nodes > len(gpus_by_node):
        raise UserError(f"--nodes is {options.nodes} and the partition has {len(gpus_by_node)}; ask for fewer")
    # The most GPUs that this many nodes all have.
    most = sorted(gpus_by_node, reverse=True)[options.nodes - 1]
    if accelerator == "cpu" or (accelerator == "auto" and not any(gpus_by_node)):
        if accelerator == "auto":
            log.warning("the partition has no GPUs, so the job will run on CPUs; choose another with --partition")
        return options.devices or 1, False
    if (options.devices or 1) > most:
        raise UserError(
            f"the partition has no {options.nodes} nodes with {options.devices or 1} GPUs each (at most {most}); "
            "lower --devices or --nodes, or choose another --partition"
        )
    return options.devices or most, True


def _gpus_by_node(partition: str | None) -> list[int] | None:
    """For the partition, or the default one. None where Slurm cannot be asked."""
    try:
        command = ["sinfo", "--noheader", "--Node", "--format=%P %N %G"]
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    rows = [line.split(maxsplit=2) for line in listing.splitlines()]
    nodes = {
        node: sum(map(int, re.findall(r"gpu(?::[^:,(]+)?:(\d+)(?=[(,]|$)", resources.strip())))
        for name, node, resources in rows
        if (name.rstrip("*") in partition.split(",") if partition else name.endswith("*"))
    }
    if not nodes:
        names = ", ".join(sorted({name.rstrip("*") for name, _, _ in rows}))
        wanted = f"partition {partition}" if partition else "default partition"
        raise UserError(f"Slurm has no {wanted}; use --partition with one of {names}")
    return list(nodes.values())
