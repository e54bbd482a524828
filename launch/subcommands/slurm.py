"""`vidlang launch slurm`: check a job here, write its script and submit it."""

from __future__ import annotations

import hashlib
import logging
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

from datamodules.core.errors import UserError
from datamodules.core.files import make_writable_folder, publish, published
from launch import exit_codes
from launch.processes import slurm_task
from launch.processes.allocation import allocation, gpus_asked, own_options, sbatch_environment
from launch.processes.local import vidlang_command
from launch.subcommands.training import job_of, overrides_of, require_paths, train_command

log = logging.getLogger("vidlang")

_BODY = """
cd {directory} || exit 1
# The ranks act on these signals. This shell must outlive them, or the job would end before they have saved.
trap : TERM USR1

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
MASTER_ADDR=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p')
export MASTER_ADDR MASTER_PORT {ending}={folder}/$SLURM_JOB_ID.ending
tally={folder}/$SLURM_JOB_ID.requeues

for attempt in $(seq 0 {restarts}); do
    MASTER_PORT=$((20000 + (SLURM_JOB_ID * 101 + ${{SLURM_RESTART_COUNT:-0}} * 11 + attempt) % 10000))
    rm -f "${ending}"
    {command}
    status=$?
    # srun reports the highest status, which may be that of a rank that it ended. The first to fail has noted its own.
    ending=$(cat "${ending}" 2> /dev/null)
    case $status:$ending in 0:* | *:) ;; *:{saved}) status={stopped} ;; *) status=$ending ;; esac
    # SIGUSR1 came before a rank could act on it.
    [ $status = {killed_by_signal} ] && status={stopped}
    # Any other status is a crash, a timeout or an outage, after which the same command continues from a checkpoint.
    case $status in {final_statuses}) break ;; esac
done
case $status in {stopped} | {outage}) ;; *) exit $status ;; esac

# A job that stopped and saved may always go back to the queue. Others may a few times in a row.
requeues=$(cat "$tally" 2> /dev/null)
if [ "$ending" = {saved} ]; then
    requeues=0
elif [ $((++requeues)) -gt {requeues} ]; then
    echo "vidlang: the job ends with status $status, and is not requeued more than {requeues} times in a row" >&2
    exit $status
fi
echo $requeues > "$tally" || exit $status
job=${{SLURM_ARRAY_JOB_ID:+${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID}}
job=${{job:-$SLURM_JOB_ID}}
# It is no longer running after scancel, or if rank 0 has requeued it.
if scontrol show job "$job" | grep -q ' JobState=RUNNING '; then
    echo "requeueing Slurm job $job after status $status" >&2
    scontrol requeue "$job"
fi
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
        if options.start_over:  # Here and once, as the script's command is repeated at every restart.
            job.set_lost_run_aside()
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
    # The shell's SBATCH_* variables would override the script's lines, but not the command line.
    directives = [shlex.split(line)[1] for line in script.partition("\n\n")[0].splitlines()[1:]]
    command = ["sbatch", "--parsable", *directives, str(folder / "job.sh")]
    submitted = subprocess.run(command, env=sbatch_environment(), capture_output=True, text=True)
    if submitted.returncode:
        raise UserError(f"sbatch refused {folder / 'job.sh'}: {' '.join(submitted.stderr.split())}")
    return submitted.stdout.strip().split(";")[0]


def job_script(options: Any, command: list[str], folder: Path, devices: int, gpus: bool, cpus: int, name: str) -> str:
    if "\\" in str(folder):
        raise UserError("Slurm cannot write a log under a path with a backslash; choose another --out")
    own = own_options(options, "auto" if gpus else "cpu")
    settings = {
        "job-name": re.sub(r"[^\w.-]+", "_", name),
        "nodes": options.nodes,
        "ntasks-per-node": devices,
        "gpus-per-node": devices if gpus and not gpus_asked(own, options.nodes) else None,
        "cpus-per-task": cpus,
        "signal": f"USR1@{options.signal_seconds}",
        "output": str(folder).replace("%", "%%") + "/%j.log",
        "open-mode": "append",
    }
    directives = [f"--{name}={_quoted(str(value))}" for name, value in settings.items() if value is not None]
    directives += [
        "--requeue",
        *(f"--{name}" + ("" if value is None else f"={_quoted(value)}") for name, value in own.items()),
    ]
    body = _BODY.format(
        directory=shlex.quote(str(Path.cwd())),
        restarts=options.restarts,
        requeues=options.requeues,
        command=shlex.join(command),
        folder=shlex.quote(str(folder)),
        ending=slurm_task.ENDING_VARIABLE,
        saved=slurm_task.SAVED,
        stopped=exit_codes.STOPPED,
        outage=exit_codes.OUTAGE,
        killed_by_signal=128 + signal.SIGUSR1,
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
