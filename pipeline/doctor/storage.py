"""Reading shards, and saving and resuming a run."""

import json
import math
import os
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch.distributed as dist

from datamodules.core.record import Caption, Record
from datamodules.io import storage
from datamodules.shards import piped
from datamodules.shards.folders import open_folder
from datamodules.shards.format.manifest import MANIFEST_NAME, NO_WEIGHTS, Extractor, Manifest
from datamodules.shards.format.writer import encode_features, write_shard
from datamodules.shards.naming import datasets_in, stores_in
from datamodules.shards.stores import Store
from datamodules.workers.loading import RECORDS_IN_FLIGHT
from pipeline.doctor.checks import Failed, Finding, Skipped, Trial
from pipeline.doctor.hardware import join

READ_SECONDS = 4.0
_READ_BYTES = 2**18
_TARS_A_RANK = 8
_STEPS, _RESUMED_AFTER = 4, 2
_LOSS_TOLERANCE = 1e-5


def read_rate(trial: Trial) -> Finding:
    """Bare reads: opening the shards as training does would index other programs' tars, in the user's folder."""
    location = trial.shards or str(_write_shards(trial.scratch, records=64, width=1024))
    trial.doing("listing the shards")
    tars = list(_tars(location))
    own = tars[trial.rank % len(tars) :: trial.world_size]
    own = random.sample(own, min(len(own), _TARS_A_RANK))
    trial.doing("reading the shards")
    if own[0][0].is_piped:
        return _piped_rate([store.locate(name) for store, name, _ in own if store.is_piped])
    pieces = []
    for store, name, expected in (tar for tar in own if not tar[0].is_piped):
        stat = store.stats([name])[name]
        if isinstance(stat, str) or expected not in (None, stat.size):
            fault = stat if isinstance(stat, str) else f"has {stat.size} bytes, and its manifest says {expected}"
            raise Failed(f"{store.locate(name)} {fault}")
        starts = range(0, stat.size, _READ_BYTES)
        pieces += [(store.locate(name), start, min(_READ_BYTES, stat.size - start)) for start in starts]
    random.shuffle(pieces)
    threads = RECORDS_IN_FLIGHT if own[0][0].is_remote else 1
    start = time.perf_counter()

    def read(thread: int) -> list[int]:
        in_time = (piece for piece in pieces[thread::threads] if time.perf_counter() < start + READ_SECONDS)
        return [len(storage.read_range(*piece)) for piece in in_time]

    with ThreadPoolExecutor(threads) as pool:
        sizes = [size for some in pool.map(read, range(threads)) for size in some]
    seconds = time.perf_counter() - start
    if not sizes:
        raise Failed("the shards are empty files")
    summary = f"random reads of {_READ_BYTES // 1024} kB, {threads} at a time"
    if not trial.shards:
        summary = "generated shards, so this rate is the page cache's; name your store with --shards"
    return Finding(summary, {"read_mb_per_s": sum(sizes) / seconds / 1e6, "reads_per_s": len(sizes) / seconds})


def _tars(location: str) -> Iterator[tuple[Store, str, int | None]]:
    """With the size that a manifest gives, if there is one."""
    listed: dict[str, dict[str, int]] = {}
    for dataset in datasets_in(location):
        for store, name in stores_in(dataset.pattern):
            if store.location not in listed:
                listed[store.location] = {} if store.is_piped else _sizes_in_manifest(store)
            sizes = listed[store.location]
            if not (names := [name] if name else list(sizes) or store.tar_names()):
                open_folder(store)  # Says why there are none.
                raise Failed(f"{store.location} holds no shards")
            yield from ((store, one, sizes.get(one)) for one in names)


def _sizes_in_manifest(store: Store) -> dict[str, int]:
    try:
        content = store.read_file(MANIFEST_NAME)
    except FileNotFoundError:
        return {}
    shards = Manifest.parse(content, store.locate(MANIFEST_NAME)).shards if b'"vidlang-shards"' in content else []
    return {entry.name: entry.bytes for entry in shards}


def _piped_rate(commands: list[str]) -> Finding:
    start, size = time.perf_counter(), 0
    for command in commands:
        with closing(piped.output_of(command, storage.TIMEOUT_SECONDS)) as chunks:
            for chunk in chunks:
                size += len(chunk)
                if time.perf_counter() > start + READ_SECONDS:
                    break
        if time.perf_counter() > start + READ_SECONDS:
            break
    if not size:
        raise Failed("the commands printed nothing")
    return Finding("one command at a time", {"read_mb_per_s": size / (time.perf_counter() - start) / 1e6})


def save_and_resume(trial: Trial) -> Finding:
    """Train a toy model, go back to an earlier checkpoint in a new run folder, and expect the same losses again."""
    # Training wants as many ranks on every host, so if one is missing the first goes alone.
    members = trial.members if len(trial.members) == trial.world_size else trial.members[:1]
    folder = trial.save_location.rpartition("/")[0] or "/"
    trial.doing(f"opening {folder}")
    if not storage.is_remote(folder) and not Path(folder).is_dir():
        raise Failed(f"there is no folder {folder}; make it, or name another with --checkpoint.folder")
    if trial.rank not in members:
        raise Skipped("another rank is missing")
    if len(members) == 1 and trial.local_rank:  # A run of one rank takes the first GPU that it sees.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[trial.local_rank] if visible else str(trial.local_rank)
        trial = replace(trial, local_rank=0)
    trial.doing("loading the training code")
    from pipeline.checkpoint.retention import set_aside
    from pipeline.checkpoint.state import folder_name
    from pipeline.jobs.job import train

    device = trial.device()
    if len(members) > 1:
        os.environ.update(LOCAL_RANK=str(trial.local_rank), LOCAL_WORLD_SIZE=str(trial.local_size))
        join(trial, "nccl" if device.type == "cuda" else "gloo", members)
    else:
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    shards = _write_shards(trial.scratch, records=max(16, 2 * len(members)), width=16)
    settings = {
        "stages.encoders.steps": _STEPS,
        "stages.joint.steps": 0,
        "stages.all.global_batch_size": 2 * len(members),
        "stages.all.group_size": 2,
        "stages.all.groups_per_micro_batch": 1,
        "checkpoint.every": _RESUMED_AFTER,
        "checkpoint.folder": trial.save_location,
        "wandb.mode": "disabled",
        "trainer.accelerator": device.type,
        "trainer.workers": 0,
        "trainer.log_every": 1,
        "trainer.deterministic": True,
        # The fast paths have checks of their own, and a fault of theirs must not pass for one of storage.
        "trainer.precision": "fp32",
        "trainer.compile": False,
        "trainer.cuda_graphs": False,
    }
    first, second = trial.scratch / "unbroken", trial.scratch / "resumed"
    trial.doing("training and saving")
    train("univl/tiny", shards, first, settings)
    if trial.rank == members[0]:
        set_aside(trial.save_location, folder_name(_STEPS))
    if len(members) > 1:
        dist.barrier()
    trial.doing("resuming")
    start = time.perf_counter()
    train("univl/tiny", shards, second, settings)
    if trial.rank == members[0]:
        _require_same_losses(_losses(first), _losses(second))
    ranks = "one rank" if len(members) == 1 else f"{len(members)} ranks"
    return Finding(f"{ranks}, in {folder}", {"resume_seconds": time.perf_counter() - start})


def _require_same_losses(unbroken: dict[int, float], resumed: dict[int, float]) -> None:
    if list(resumed) != list(range(_RESUMED_AFTER + 1, _STEPS + 1)):
        raise Failed(f"the job should have gone on after step {_RESUMED_AFTER}, and took the steps {list(resumed)}")
    for step, loss in resumed.items():
        if not math.isclose(loss, unbroken[step], rel_tol=_LOSS_TOLERANCE):
            raise Failed(f"the loss of step {step} is {loss:.7g} after resuming, and was {unbroken[step]:.7g}")


def _losses(run: Path) -> dict[int, float]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: math.nan if line["loss"] is None else line["loss"] for line in lines if "loss" in line}


def _write_shards(scratch: Path, records: int, width: int) -> Path:
    """The same on every rank."""
    rng, seconds, words = np.random.default_rng(0), 60, ["add", "chop", "stir", "the", "onion", "pan", "salt", "now"]

    def record(number: int) -> tuple[Record, dict[str, bytes]]:
        captions = tuple(Caption(" ".join(rng.choice(words, 4)), at, at + 5) for at in range(0, seconds, 5))
        features = encode_features(rng.standard_normal((seconds, width), np.float32))
        return Record(f"v{number}", captions, duration=seconds), {"synthetic.npy": features}

    (folder := scratch / "shards").mkdir()
    entry = write_shard(folder / "shard-000000.tar", map(record, range(records)))
    Manifest([entry], streams={"synthetic": Extractor("synthetic", NO_WEIGHTS, width)}).write(folder)
    return folder
