"""An optimiser step of each paper recipe: its time, its share of the peak rate and its peak memory."""

import math
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.setting import BERT_WORDS, Setting, in_new_process, markdown, medians, tokenizer_of
from datamodules.batches.clip_readers import FrameReader, RowGrid
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stored import StoredRecord
from datamodules.workers.loading import to_device
from pipeline.config.schema import Recipe
from pipeline.core.devices import keep_freed_memory
from pipeline.measuring.memory import peak_bytes
from pipeline.measuring.synthetic_shards import write_synthetic_shards
from pipeline.models.clipbert.reader import SparseReader
from pipeline.models.common.registry import ARCHITECTURES, find_architecture
from pipeline.models.common.saved_model import SavedModel
from pipeline.models.common.video_input import open_reader
from pipeline.models.vatt.batch import Patches, VATTCollator
from pipeline.models.vatt.tokens import drop_tokens
from pipeline.recipe_loading import load_recipe
from pipeline.training.assembly import collator_for, trainable_network
from pipeline.training.performance.bare_loop import BareLoop, seconds_of
from pipeline.training.performance.fast_path import Offer
from pipeline.training.starting import new_model

_MICRO_BATCHES = {
    # Records in a group and groups in a micro-batch: on a CPU, where a step is 1 to 3 TFLOP, and then on a GPU.
    "univl": ((2, 8), (2, 30)),
    "videobert": ((8, 3), (8, 16)),
    "hero": ((12, 1), (32, 2)),
    "clipbert": ((4, 1), (32, 1)),
    "decembert": ((8, 1), (8, 4)),
    "vlm": ((2, 1), (8, 2)),
    "vatt": ((2, 1), (8, 4)),
    "victor": ((16, 3), (16, 8)),
    "cbt": ((4, 8), (4, 32)),
    "actbert": ((8, 6), (8, 32)),
}
_VOCABULARIES = {"hero": 50265, "victor": 21128}
AUTHORS_FEATURES = {
    "actbert": {"video.feature_width": 2048},
    "decembert": {"video.feature_width": 4096},
    "vlm": {"video.feature_width": 512},
}
_COMPILED_ON_A_GPU = ("univl", "vlm", "vatt")
"""Compiling all ten would take most of the GPU benchmark's 8 minutes."""


def measure(setting: Setting) -> dict[str, float]:
    figures: dict[str, float] = {}
    for name in ARCHITECTURES:
        figures |= in_new_process(measure_model, name, setting)
    return figures


def table(figures: dict[str, float], setting: Setting) -> str:
    formats = {"parameters": "{:.0f} M", "records": "{:.0f}", "tflop": "{:.2f}", "seconds": "{:.3g} s"}
    formats |= {"mfu": "{:.0%}", "gigabytes": "{:.1f} GB"}
    header = [f"Paper recipe, {setting.precision}", "Trained parameters", "Records", "TFLOP", "Step", "Share of peak"]
    rows = [[name, *(spec.format(figures[f"{name}_{key}"]) for key, spec in formats.items())] for name in ARCHITECTURES]
    return markdown([*header, "Peak memory"], rows)


def measure_model(name: str, setting: Setting, overrides: dict[str, Any] | None = None) -> dict[str, float]:
    """Of the last stage. The largest batch goes first, untimed, so that later ones find their memory mapped."""
    device, (size, groups) = setting.device, _MICRO_BATCHES[name][setting.on_gpu]
    keep_freed_memory(device)
    sizes = {"stages.all.group_size": size, "stages.all.global_batch_size": size * groups, "model.text_weights": None}
    gpu = {} if name in _COMPILED_ON_A_GPU else {"trainer.compile": False}
    recipe = load_recipe(f"{name}/paper", sizes | AUTHORS_FEATURES.get(name, {}) | gpu | (overrides or {}))
    stage = list(recipe.stages)[-1]
    with tempfile.TemporaryDirectory() as folder:
        shards = ShardSet(write_synthetic_shards(recipe, Path(folder), with_video=False))
        model = paper_sized_model(recipe, shards)
        rounds = setting.rounds * (2 if recipe.stages[stage].tasks else 1)
        steps = [_step(recipe, stage, model, shards, number) for number in range(rounds)]
    network = trainable_network(model, recipe, stage).to(device)
    del model
    path = Offer.of(network, recipe, device, setting.precision).paths[0]
    loop = BareLoop(network, recipe.stages[stage], recipe.optimizer, setting.precision, path)
    flops = [network.total_work(*step).flops for step in steps]
    steps = [(to_device(batch, device), weights) for batch, weights in steps]
    for step in 2 * steps if setting.on_gpu else [steps[int(np.argmax(flops))]]:
        loop.step(*step)
    rows, before = [], setting.peak_rate()
    for step, work in zip(steps, flops, strict=True):
        seconds, after = seconds_of(device, loop.step, *step), setting.peak_rate()
        rows.append({"seconds": seconds, "tflop": work / 1e12, "mfu": 2 * work / seconds / (before + after)})
        before = after
    facts = {
        "records": size * groups,
        "gigabytes": peak_bytes(device) / 1e9,
        "parameters": sum(p.numel() for p in network.parameters() if p.requires_grad) / 1e6,
    }
    if setting.profile:
        _print_profile(name, loop, steps[0])
    return medians([row | facts for row in rows], f"{name}_")


def paper_sized_model(recipe: Recipe, shards: ShardSet) -> SavedModel:
    """Without published CNN weights or fitted visual words: a step costs the same with any."""
    with patch.object(find_architecture(recipe.architecture), "initialise"):
        return new_model(recipe, shards, tokenizer_of(_VOCABULARIES.get(recipe.architecture, BERT_WORDS)))


def _step(recipe: Recipe, stage: str, model: SavedModel, shards: ShardSet, number: int) -> tuple[Any, dict[str, float]]:
    settings, rng = recipe.stages[stage], np.random.default_rng(number)
    weights, data = settings.weights_at(0, number), recipe.data_in(stage)
    collator: Any
    if recipe.architecture == "vatt":
        collator = _NoiseForVATT(data, model.tokenizer, _noise_grid(recipe), tuple(weights), recipe.model)
    else:
        reader = (
            _NoiseForClipBERT(recipe.video) if recipe.architecture == "clipbert" else open_reader(model.spec, shards)
        )
        collator = collator_for(recipe, data, model, reader, weights)
    records = np.resize(rng.permutation(len(shards)), settings.global_batch_size).reshape(-1, settings.group_size)
    return collator.collate([[collator.sample(shards[int(n)], rng) for n in group] for group in records]), weights


def _noise_grid(recipe: Recipe) -> FrameReader:
    return FrameReader(RowGrid(recipe.video.rate, 1), recipe.video.size, recipe.video.window)


# A bare GPU host has no decoder, so the two models that read pixels get noise in the same shapes.
class _NoiseForClipBERT(SparseReader):
    def _frames(self, stored: StoredRecord, times: np.ndarray) -> np.ndarray:
        return np.random.default_rng(0).integers(256, size=(*times.shape, *[self.config.size] * 2, 3), dtype=np.uint8)


class _NoiseForVATT(VATTCollator):
    def _video(self, stored: StoredRecord, start: float, rng: np.random.Generator) -> Patches:
        model, side = self.model, self.reader.size // self.model.patch_size
        grid = self.reader.window // model.patch_frames, side, side
        kept = drop_tokens(math.prod(grid), self.data.drop_token_rate, rng)
        shape = len(kept), model.patch_frames * model.patch_size**2, 3
        return Patches(rng.integers(256, size=shape, dtype=np.uint8), kept, grid)

    def _audio(self, stored: StoredRecord, start: float, rng: np.random.Generator) -> Patches:
        count = round(self.data.sample_rate / self.reader.grid.rate) // self.model.patch_samples
        kept = drop_tokens(count, self.data.drop_token_rate, rng)
        return Patches(rng.standard_normal((len(kept), self.model.patch_samples), np.float32), kept, (count,))


def _print_profile(name: str, loop: BareLoop, step: tuple[Any, dict[str, float]]) -> None:
    with torch.profiler.profile() as profile:
        loop.step(*step)
    clock = "self_device_time_total" if loop.device.type == "cuda" else "self_cpu_time_total"
    times = {event.key: getattr(event, clock) for event in profile.key_averages() if event.key.startswith("aten::")}
    costliest = sorted(times, key=times.__getitem__, reverse=True)[:10]
    shares = (f"{key.removeprefix('aten::')} {times[key] / sum(times.values()):.0%}" for key in costliest)
    print(f"{name}: {', '.join(shares)}", file=sys.stderr)
