"""`vidlang demo`: the main job from end to end, on clips that it draws itself."""

import logging
from pathlib import Path

from datamodules.files import make_writable_folder
from datamodules.preparing import prepare
from datamodules.shards.manifest import MANIFEST_NAME
from launch.demo_clips import shuffled_scenes, write_clips
from pipeline.config.recipe import load_recipe
from pipeline.models.registry import find_architecture
from pipeline.tasks.retrieval import RetrievalResult, evaluate_retrieval
from pipeline.training.job import train

log = logging.getLogger("vidlang")

HELD_OUT = 100


def demo(architecture: str, out: Path, steps: int | None = None) -> RetrievalResult | None:
    """Retrieval on held-out clips, or None if a signal stopped training. Run again, it goes on where it was."""
    find_architecture(architecture)
    make_writable_folder(out)
    recipe = f"{architecture}/tiny"
    # No held-out mix of colour, shape, direction and background occurs in training.
    scenes = shuffled_scenes(seed=0)
    for seed, (split, some, captions) in enumerate((("train", scenes[HELD_OUT:], 2), ("test", scenes[:HELD_OUT], 1))):
        if not (out / "shards" / split / MANIFEST_NAME).exists():
            log.info(f"drawing {len(some)} {split} clips in {out / 'videos' / split}")
            table = write_clips(out / "videos" / split, some, seed, captions)
            encoding = load_recipe(recipe).video.encoding()
            prepare("table", table, table.parent, out / "shards" / split, encoding=encoding, shard_records=64)

    run = out / (f"run-{architecture}-{steps}" if steps else f"run-{architecture}")
    overrides = {"trainer.steps": steps, "trainer.log_every": 25, "wandb.mode": "offline"}
    if not train(recipe, out / "shards" / "train", run, overrides).finished:
        return None
    return evaluate_retrieval(run, out / "shards" / "test")
