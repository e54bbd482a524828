"""`vidlang demo`: the main job from end to end, on clips that it draws itself."""

import logging
from pathlib import Path

import torch

from datamodules.core.files import make_writable_folder
from datamodules.media import Encoding
from datamodules.preparation.preparing import prepare
from datamodules.shards.format.manifest import MANIFEST_NAME
from datamodules.workers.parallel import available_cores
from launch.subcommands.demo_clips import FPS, SIZE, shuffled_scenes, write_clips
from pipeline.config.parsing import require_known
from pipeline.jobs.job import train
from pipeline.models.common.registry import ARCHITECTURES
from pipeline.tasks.evaluation import Result, evaluate_retrieval

log = logging.getLogger("vidlang")

HELD_OUT = 100


def demo(architecture: str, out: Path, steps: int | None = None) -> Result | None:
    """Retrieval on held-out clips, or None if a signal stopped training. Run again, it goes on where it was."""
    require_known([architecture], ARCHITECTURES, "", "architecture")
    training, held_out = demo_shards(out)
    run = out / (f"run-{architecture}-{steps}" if steps else f"run-{architecture}")
    overrides = {"trainer.steps": steps, "trainer.log_every": 25, "wandb.mode": "offline"}
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, min(threads, available_cores() - 1)))  # Decoding keeps one core busy.
    try:
        if not train(f"{architecture}/tiny", training, run, overrides).finished:
            return None
    finally:
        torch.set_num_threads(threads)
    return evaluate_retrieval(run, held_out)


def demo_shards(out: Path) -> tuple[Path, Path]:
    """The training and the held-out shards, which are generated once and serve every model."""
    make_writable_folder(out)
    # No held-out mix of colour, shape, direction and background occurs in training.
    scenes = shuffled_scenes(seed=0)
    for seed, (split, some, captions) in enumerate((("train", scenes[HELD_OUT:], 2), ("test", scenes[:HELD_OUT], 1))):
        if not (out / "shards" / split / MANIFEST_NAME).exists():
            log.info(f"drawing {len(some)} {split} clips in {out / 'videos' / split}")
            table = write_clips(out / "videos" / split, some, seed, captions)
            encoding = Encoding(short_side=SIZE, fps=FPS)
            prepare("table", table, table.parent, out / "shards" / split, encoding=encoding, shard_records=64)
    return out / "shards" / "train", out / "shards" / "test"
