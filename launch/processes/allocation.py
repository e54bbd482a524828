"""What a Slurm job asks for: the user's own sbatch options, and the ranks and GPUs that follow from them."""

import logging
import os
import re
import subprocess
from typing import Any

from datamodules.core.errors import UserError

log = logging.getLogger("vidlang")

_FROM_THE_SHELL = {
    "partition": "SBATCH_PARTITION",
    "constraint": "SBATCH_CONSTRAINT",
    "clusters": "SBATCH_CLUSTERS",
    "gres": "SBATCH_GRES",
    "gpus": "SBATCH_GPUS",
    "gpus-per-node": "SBATCH_GPUS_PER_NODE",
}
"""The variables that bear on the allocation. They are defaults, and are written into the script."""
_NEVER_MEANT = ("SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_GPUS_PER_TASK", "SBATCH_GPUS_PER_SOCKET", "SBATCH_WAIT")
"""These would start the run many times, split its log, hide GPUs from a rank, or keep the command from returning."""
_GPUS = re.compile(r"(?:gres[:/])?gpu(?::(?!\d+$)[^:]+)?(?::(\d+))?")


def sbatch_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in (*_FROM_THE_SHELL.values(), *_NEVER_MEANT)}


def own_options(options: Any, accelerator: str) -> dict[str, str | None]:
    """By sbatch's long names. `--sbatch` goes over our flags, and those over the shell's variables."""
    shell = {name: os.environ.get(variable) for name, variable in _FROM_THE_SHELL.items()}
    given: dict[str, str | None] = {
        name: options[name] for name in ("partition", "constraint", "gres", "account", "time") if options[name]
    }
    for option in options.sbatch or []:
        if not (match := re.fullmatch(r"--([a-z][a-z-]*)(?:=(.*))?", option, re.DOTALL)):
            raise UserError(f"--sbatch {option!r} is not one long option; write it as --sbatch=--name=value")
        given[match[1]] = match[2]
    if options.devices or accelerator == "cpu" or gpus_asked(given, options.nodes) is not None:
        others = [item for item in (shell["gres"] or "").split(",") if not _GPUS.fullmatch(item)]
        shell |= {"gres": ",".join(others), "gpus": None, "gpus-per-node": None}
    return {name: value for name, value in shell.items() if value} | given


def gpus_asked(own: dict[str, str | None], nodes: int) -> int | None:
    """On each node, if these options say."""
    if (count := _gpus_in(own.get("gres") or "")) is not None:
        return count
    for name, shared_by in (("gpus-per-node", 1), ("gpus", nodes)):
        if counts := re.findall(r"(?:^|[:,])(\d+)(?=,|$)", own.get(name) or ""):
            return sum(map(int, counts)) // shared_by
    return None


def _gpus_in(resources: str) -> int | None:
    """From a list such as `gpu:h100:4(S:0-1),nic:9`."""
    items = re.sub(r"\([^)]*\)", "", resources).split(",")
    counts = [int(match[1] or 1) for item in items if (match := _GPUS.fullmatch(item.strip()))]
    return sum(counts) if counts else None


def allocation(options: Any, accelerator: str) -> tuple[int, bool]:
    """Ranks on each node, and whether each gets a GPU."""
    own = own_options(options, accelerator)
    if (asked := gpus_asked(own, options.nodes)) and accelerator != "cpu":
        # Slurm judges such a request itself, and some sites choose the partition by it.
        if (options.devices or 0) > asked:
            raise UserError(f"--devices is {options.devices} and the job asks for {asked} GPUs a node; make them agree")
        return options.devices or asked, True
    gpus_by_node = _gpus_by_node(own)
    if gpus_by_node is None:
        return options.devices or 1, accelerator != "cpu"
    narrowed = "".join(f" with --{name}={own[name]}" for name in ("constraint", "nodelist", "exclude") if own.get(name))
    if options.nodes > len(gpus_by_node):
        raise UserError(
            f"--nodes is {options.nodes} and the partition has {len(gpus_by_node)}{narrowed}; ask for fewer"
        )
    # The most GPUs that this many nodes all have.
    most = sorted(gpus_by_node, reverse=True)[options.nodes - 1]
    if accelerator == "cpu" or (accelerator == "auto" and not any(gpus_by_node)):
        if accelerator == "auto":
            log.warning(
                f"the partition has no GPUs{narrowed}, so the job will run on CPUs; choose another with --partition"
            )
        return options.devices or 1, False
    if (options.devices or 1) > most:
        raise UserError(
            f"the partition has no {options.nodes} nodes with {options.devices or 1} GPUs each{narrowed} "
            f"(at most {most}); lower --devices or --nodes, or choose another --partition"
        )
    return options.devices or most, True


def _gpus_by_node(own: dict[str, str | None]) -> list[int] | None:
    """Of the nodes that these options allow. None where Slurm cannot be asked."""
    clusters = [f"--clusters={own['clusters']}"] if own.get("clusters") else []
    try:
        listing = _ask("sinfo", "--all", "--noheader", "--Node", "--format=%P %N %G %f", *clusters)
        listed, excluded = (_hosts(own.get(name)) for name in ("nodelist", "exclude"))
    except (OSError, subprocess.SubprocessError):
        return None
    rows = [row for row in map(str.split, listing.splitlines()) if len(row) == 4]
    partition, constraint = own.get("partition"), own.get("constraint")
    chosen = [row for row in rows if (row[0].rstrip("*") in partition.split(",") if partition else row[0][-1] == "*")]
    if constraint and not partition and not any(_satisfies(row[3], constraint) for row in chosen):
        chosen = rows  # A site may choose the partition by the constraint.
    if not chosen:
        names = ", ".join(sorted({row[0].rstrip("*") for row in rows}))
        wanted = f"partition {partition}" if partition else "default partition"
        raise UserError(f"Slurm has no {wanted}; use --partition with one of {names}")
    nodes = {
        node: _gpus_in(resources) or 0
        for _, node, resources, features in chosen
        if node not in excluded and (not constraint or _satisfies(features, constraint))
    }
    # Listed nodes must all be in the job, so no other node counts for more than they have.
    most = min((nodes[node] for node in listed if node in nodes), default=None)
    return [count if most is None else min(count, most) for count in nodes.values()]


def _satisfies(features: str, constraint: str) -> bool:
    """Whether a node with these features may be in the job. Slurm reads `&` and `|` from left to right."""
    if "*" in constraint:  # It counts the nodes of each kind, and the rest may be any.
        return True
    has, stack, value, joins = set(features.split(",")), [], True, "&"
    for token in re.findall(r"[&|,()\[\]]|[^&|,()\[\]\s]+", constraint):
        if token in "&|,":
            joins = token
            continue
        if token in "([":
            stack.append((value, joins))
            value, joins = True, "&"
            continue
        operand = token in has
        if token in ")]" and stack:
            operand, (value, joins) = value, stack.pop()
        value = (value or operand) if joins == "|" else (value and operand)
    return value


def _hosts(names: str | None) -> list[str]:
    return _ask("scontrol", "show", "hostnames", names).split() if names else []


def _ask(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
