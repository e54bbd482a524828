"""Toy shards, toy runs, and reading back what a run wrote."""

import json
import struct
import subprocess
import time
from pathlib import Path

import numpy as np
import torch

import pipeline
from datamodules import Caption, Record
from datamodules.shards.format.manifest import Extractor, Manifest
from datamodules.shards.format.writer import encode_features, write_shard
from launch.cli import main
from launch.processes.local import vidlang_command
from pipeline.checkpoint.format import WEIGHTS, read_tensors
from pipeline.checkpoint.store import CheckpointStore
from pipeline.core.weights import MOMENTS

WORDS = ["chop", "onion", "stir", "the", "pan", "add", "salt", "now", "slowly", "pour", "water", "mix", "it", "well"]
TOY_EXTRACTOR = Extractor("toy", "synthetic", 12)

# Stages of 12 and 8 steps. Five groups divide unevenly over any number of ranks, which brings in fillers.
TOY = {
    "model.width": 16,
    "model.heads": 2,
    "model.feedforward_width": 24,
    "model.cross_layers": 2,
    "stages.encoders.steps": 12,
    "stages.joint.steps": 8,
    "stages.all.global_batch_size": 10,
    "stages.all.group_size": 2,
    "stages.all.groups_per_micro_batch": 5,
    "trainer.accelerator": "cpu",
    "trainer.workers": 0,
    "trainer.log_every": 1,
    "wandb.mode": "disabled",
}


def write_feature_shards(folder, counts, seed=0, extractor=TOY_EXTRACTOR, spoil=()):
    """Narrated videos `v0`, `v1`, ... of uneven lengths. Those named in `spoil` hold NaN."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)

    def video(number):
        edges = np.cumsum(rng.uniform(1, 7, rng.integers(3, 8))).round(2).tolist()
        spans = zip([0.0, *edges], edges, strict=False)
        captions = tuple(Caption(" ".join(rng.choice(WORDS, rng.integers(1, 7))), *span) for span in spans)
        rows = rng.normal(size=(round(edges[-1] * extractor.rate), extractor.width))
        if f"v{number}" in spoil:
            rows[:] = np.nan
        return Record(f"v{number}", captions, duration=edges[-1]), {f"{extractor.name}.npy": encode_features(rows)}

    ends = np.cumsum(counts)
    shards = [
        write_shard(folder / f"shard-{shard:06d}.tar", map(video, range(end - count, end)))
        for shard, (count, end) in enumerate(zip(counts, ends, strict=True))
    ]
    Manifest(shards, streams={extractor.name: extractor}).write(folder)
    return folder


def train_toy(shards, out, overrides=None, **options):
    return pipeline.train("univl/tiny", shards, out, TOY | (overrides or {}), **options)


def toy_arguments(shards, out, overrides=None):
    """`vidlang train` arguments for the same run as `train_toy`."""
    flags = [
        f"--{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in (TOY | (overrides or {})).items()
    ]
    return ["univl/tiny", "--shards", str(shards), "--out", str(out), *flags]


def cli(capfd, *arguments):
    """Status, standard output and standard error of the command line, run in this process."""
    capfd.readouterr()
    try:
        status = main([str(argument) for argument in arguments])
    except SystemExit as stop:
        status = stop.code
    return status, *capfd.readouterr()


def vidlang(*arguments, **options):
    """Standard output of the installed command, which must succeed."""
    done = subprocess.run([*vidlang_command(), *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wait_for(condition, seconds=180, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return found


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]] if Path(path).exists() else []


def files_in(folder):
    """The bytes of each, by its path inside. The lock only names the last process that held it."""
    paths = [path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def events(run, *kinds):
    return [line for line in lines(Path(run) / "events.jsonl") if line["event"] in kinds]


def steps_done(run):
    return max((line["step"] for line in lines(Path(run) / "metrics.jsonl")), default=0)


def curve(run):
    """What training computed at each logged step, without the timings."""
    kept = ("step", "loss", "gradient_norm", "learning_rate", "records")
    rows = [line for line in lines(Path(run) / "metrics.jsonl") if "loss" in line]
    return [{key: value for key, value in row.items() if key.startswith(kept)} for row in rows]


def saved_steps(run):
    return CheckpointStore(str(Path(run) / "checkpoints")).steps()


def saved_tensors(run, step=None):
    store = CheckpointStore(str(Path(run) / "checkpoints"))
    return read_tensors(store.location_of(step or store.steps()[-1]), [WEIGHTS, *MOMENTS])


def assert_identical_runs(run, other):
    assert curve(run) and curve(run) == curve(other)
    torch.testing.assert_close(saved_tensors(run), saved_tensors(other), rtol=0, atol=0)


def assert_close_curves(run, other, tolerance=1e-4):
    assert curve(run)
    torch.testing.assert_close(curve(run), curve(other), rtol=0, atol=tolerance)


def wandb_records(run):
    """Every record in a run's offline W&B files, oldest first. The files are LevelDB logs of protobuf messages."""
    from wandb.proto.wandb_internal_pb2 import Record as WandbRecord

    for path in sorted(Path(run).glob("wandb/offline-run-*/*.wandb")):
        data, offset, message = path.read_bytes(), 7, b""
        while offset + 7 <= len(data):
            if (left := -offset % 32768) < 7 and left:
                offset += left
                continue
            _, length, kind = struct.unpack_from("<IHB", data, offset)
            message += data[offset + 7 : offset + 7 + length]
            offset += 7 + length
            if kind in (1, 4) and offset <= len(data):
                yield WandbRecord.FromString(message)
                message = b""


def wandb_history(run):
    rows = [record.history.item for record in wandb_records(run) if record.HasField("history")]
    return [{item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]


def wandb_ids(run):
    return [record.run.run_id for record in wandb_records(run) if record.HasField("run")]
