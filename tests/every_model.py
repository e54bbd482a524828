"""Data, short runs and batches that serve any architecture."""

import shutil
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch

import pipeline
from datamodules import Caption, Record, ShardSet
from datamodules.media import write_video
from datamodules.shards.format.manifest import Manifest, VideoSummary
from datamodules.shards.format.writer import write_shard
from launch.subcommands.demo import demo, demo_shards
from launch.subcommands.demo_clips import FPS, SAMPLE_RATE, SECONDS, SIZE, draw, shuffled_scenes, sound
from pipeline.config.schema import Recipe
from pipeline.layers.heads import TiedHead
from pipeline.models.common.registry import ARCHITECTURES
from pipeline.models.common.saved_model import SavedModel
from pipeline.models.common.video_input import open_reader
from pipeline.models.vlm.network import TokenHead
from pipeline.training.assembly import collator_for
from pipeline.training.performance.bare_loop import mean_losses
from pipeline.training.starting import new_model

MODELS = list(ARCHITECTURES)
# Three groups divide unevenly over two ranks, which brings in a filler.
SHORT = {
    "trainer.steps": 6,
    "stages.all.global_batch_size": 6,
    "stages.all.group_size": 2,
    "stages.all.groups_per_micro_batch": 3,
    "stages.all.learning_rate": 2e-4,
    "trainer.accelerator": "cpu",
    "trainer.workers": 0,
    "trainer.log_every": 1,
    "wandb.mode": "disabled",
}


def without_warm_up(model):
    """The keys that take the matching objectives out of a tiny recipe."""
    stages = pipeline.load_recipe(f"{model}/tiny").stages
    if "warm_up" not in stages:
        return {}
    last = list(stages)[-1]
    return {"stages.warm_up.steps": 0} | {f"stages.{last}.objectives.{name}": 0 for name in ("state_nce", "hard_align")}


def our_losses(network, objectives, batch):
    """Of a batch that is one group."""
    return mean_losses(network, network(batch, objectives))


def write_narrated_shards(folder):
    """Videos of 1 to 4 scenes with a timed caption each. v0 is silent, v1 is one frame, v2's only caption is empty."""
    rng, scenes = np.random.default_rng(0), iter(shuffled_scenes(1))

    def video(number):
        shown = [next(scenes) for _ in range(1 if number in (1, 2) else 1 + (number + 2) % 4)]
        frames = np.concatenate([draw(scene, rng) for scene in shown])[: 1 if number == 1 else None]
        audio = np.concatenate([sound(scene) for scene in shown])[: len(frames) * SAMPLE_RATE // FPS]
        write_video(folder / "clip.mp4", frames, FPS, audio if number else None, SAMPLE_RATE)
        duration = len(frames) / FPS
        captions = tuple(
            Caption("" if number == 2 else scene.captions()[i % 2], i * SECONDS, min(duration, (i + 1) * SECONDS))
            for i, scene in enumerate(shown)
        )
        return Record(f"v{number}", captions, duration=duration), {"mp4": (folder / "clip.mp4").read_bytes()}

    parts = (range(5), range(5, 12))
    shards = [write_shard(folder / f"shard-{n:06d}.tar", map(video, part)) for n, part in enumerate(parts)]
    Manifest(shards, VideoSummary(SIZE, FPS, 11, True)).write(folder)
    return folder


@dataclass
class ShortRun:
    """Six steps of a tiny recipe. Calling it trains, so it is also a case for `tests.ranks.launch`."""

    model: str
    shards: object
    out: object
    overrides: dict | None = None
    callbacks: tuple = ()

    def __call__(self):
        recipe = self.model if self.model.endswith(".yaml") else f"{self.model}/tiny"
        return pipeline.train(recipe, self.shards, self.out, SHORT | (self.overrides or {}), callbacks=self.callbacks)


@dataclass
class Bench:
    """A model with its recipe and shards, for tests that run single batches."""

    recipe: Recipe
    saved: SavedModel
    shards: ShardSet

    @classmethod
    def new(cls, model, shards, overrides=None):
        """With the architecture's own objectives alone."""
        return cls.as_shipped(model, shards, without_warm_up(model) | (overrides or {}))

    @classmethod
    def as_shipped(cls, model, shards, overrides=None):
        recipe, shard_set = pipeline.load_recipe(f"{model}/tiny", overrides), ShardSet(shards)
        return cls(recipe, new_model(recipe, shard_set), shard_set)

    @property
    def stage(self):
        return list(self.recipe.stage_steps())[-1]

    @property
    def objectives(self):
        return tuple(self.recipe.stages[self.stage].weights)

    @property
    def reader(self):
        return open_reader(self.saved.spec, self.shards)

    def collator(self, objectives=None, **data):
        data = replace(self.recipe.data_in(self.stage), **data)
        return collator_for(self.recipe, data, self.saved, self.reader, objectives or self.objectives)

    def groups(self, collator, size, seed=0):
        """Every record once, in groups of `size` samples."""
        samples = [collator.sample(stored, np.random.default_rng([seed, n])) for n, stored in enumerate(self.shards)]
        return [samples[first : first + size] for first in range(0, len(samples) - size + 1, size)]

    @torch.no_grad()
    def mean_losses(self, network, rounds=2):
        """Each objective's loss over these shards, in groups of the recipe's size."""
        collator, size = self.collator(), self.recipe.stages[self.stage].group_size
        groups = [group for seed in range(rounds) for group in self.groups(collator, size, seed)]
        rows = [our_losses(network, self.objectives, collator.collate([group])) for group in groups]
        return {name: float(np.mean([row[name] for row in rows])) for name in self.objectives}


def forget_steps_after(run, step):
    """Leave the run as a kill after that step's checkpoint would."""
    for checkpoint in (run / "checkpoints").iterdir():
        if int(checkpoint.name.removeprefix("step-")) > step:
            shutil.rmtree(checkpoint)


@dataclass
class Rewind:
    """A case for `tests.ranks.launch`: copies each named run to `NAME-again`, as a kill after step 2 would leave it."""

    folder: object
    names: tuple

    def __call__(self):
        torch.distributed.barrier()
        for name in self.names if torch.distributed.get_rank() == 0 else ():
            forget_steps_after(shutil.copytree(self.folder / name, self.folder / f"{name}-again"), 2)
        torch.distributed.barrier()


@cache
def learned(model, folder):
    """The demo's retrieval result, the trained model on the held-out clips, and the network before training."""
    result = demo(model, folder)
    training, held_out = demo_shards(folder)
    start = Bench.as_shipped(model, training)
    return result, Bench(start.recipe, pipeline.load(folder / f"run-{model}"), ShardSet(held_out)), start.saved.build()


def watch(module):
    """A list that gets what `module` returns from now on."""
    outputs = []
    _note_outputs(module, outputs)
    return outputs


def outputs_of(module, call):
    """What `module` returned each time that it ran during `call`."""
    outputs = []
    with _note_outputs(module, outputs):
        call()
    return outputs


def _note_outputs(module, outputs):
    return module.register_forward_hook(lambda *call: outputs.append(with_logits(*call)))


def with_logits(module, inputs, output):
    """A module's output or, if it is a word head that was given labels, what it would give without them."""
    return module.forward(inputs[0]) if isinstance(module, TiedHead | TokenHead) else output


def with_streams(shards, folder, *backbones):
    """Shards that add each backbone's stream in turn."""
    for backbone in backbones:
        pipeline.extract(shards, backbone, folder / backbone, workers=0)
        shards = folder / backbone
    return shards


def balanced_accuracy(logits, labels):
    """The mean of the accuracies on matched and on mismatched pairs. Any blind guess gives a half."""
    right = (logits.argmax(1) == labels).float()
    return float(right[labels == 0].mean() + right[labels == 1].mean()) / 2
