"""`python -m benchmarks.retrieval_scale`: the peak memory of `vidlang evaluate retrieval` on a large set."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from datamodules import Caption, Record, ShardSet
from datamodules.shards.format.manifest import Extractor, Manifest
from datamodules.shards.format.writer import encode_features, write_shard
from launch.processes.local import vidlang_command
from pipeline.hub.exporting import write_export
from pipeline.recipe_loading import load_recipe
from pipeline.training.starting import new_model

_SHARD_RECORDS = 2000
_FEATURES = Extractor("toy", "synthetic", 16, rate=2)
_WIDE_EMBEDDINGS = {"model.width": 32, "model.embedding_width": 768, "model.text_layers": 1, "model.queue_size": 16}
"""A narrow VICTOR whose embeddings are as wide as a paper-sized model's, as only those grow with the set."""


def write_videos(folder: Path, videos: int) -> None:
    """Each has features and a caption of its own."""
    rng = np.random.default_rng(0)

    def video(number: int) -> tuple[Record, dict[str, bytes]]:
        record = Record(f"v{number}", (Caption(" ".join(f"{number:06d}")),), duration=1)
        return record, {"toy.npy": encode_features(rng.normal(size=(2, _FEATURES.width)))}

    folder.mkdir()
    firsts = range(0, videos, _SHARD_RECORDS)
    parts = (map(video, range(first, min(videos, first + _SHARD_RECORDS))) for first in firsts)
    shards = [write_shard(folder / f"shard-{number:06d}.tar", part) for number, part in enumerate(parts)]
    Manifest(shards, streams={"toy": _FEATURES}).write(folder)


def measure(scratch: Path, videos: int = 100_000) -> dict[str, float]:
    """The command runs without loader processes, so that its own peak is all that it takes."""
    shards, model = scratch / "shards", scratch / "model"
    write_videos(shards, videos)
    write_export(new_model(load_recipe("victor/tiny", _WIDE_EMBEDDINGS), ShardSet(shards)), model)
    arguments = ["evaluate", "retrieval", str(model), "--shards", str(shards), "--workers=0", "--device=cpu", "--json"]
    started = time.perf_counter()
    with subprocess.Popen([*vidlang_command(), *arguments], stdout=subprocess.PIPE) as command:
        assert command.stdout is not None
        result = json.loads(command.stdout.read())
        peak_kilobytes = os.wait4(command.pid, 0)[2].ru_maxrss
    seconds = time.perf_counter() - started
    return {
        "videos": result["clips"],
        "queries": result["queries"],
        "gigabytes": peak_kilobytes * 1024 / 1e9,
        "seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.retrieval_scale", description=__doc__)
    parser.add_argument("--videos", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(Path(scratch), parser.parse_args().videos)))


if __name__ == "__main__":
    main()
