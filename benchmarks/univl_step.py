"""A paper-sized UniVL optimiser step of each stage, beside the stock-layer baseline under both paddings."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from benchmarks.setting import BERT_WORDS, Setting, markdown, medians
from benchmarks.stock_univl import PaddedBatch, StockUniVL, pad_groups
from datamodules.batches.clip_readers import FeatureReader, RowGrid
from datamodules.workers.loading import to_device
from pipeline.config.schema import Recipe
from pipeline.core.devices import autocast, keep_freed_memory
from pipeline.models.univl.batch import Bag, UniVLCollator
from pipeline.models.univl.network import UniVL
from pipeline.recipe_loading import load_recipe
from pipeline.tokenizer import TextTokenizer
from pipeline.training.performance.bare_loop import BareLoop, seconds_of
from pipeline.training.performance.fast_path import Offer

FEATURE_WIDTH = 1024
PAPER_SLOTS = (48, 64)
GROUPS = {"fp32": {"encoders": 1, "joint": 2}, "bf16": {"encoders": 2, "joint": 8}}
"""In a CPU's step, so that ours takes about 5 seconds."""
GROUPS_ON_A_GPU = {"encoders": 16, "joint": 30}
"""A rank's share of a step on 8 GPUs, or half of it where the padded baseline would not fit beside ours."""


def narrated_group(
    collator: UniVLCollator, bags: int, vocabulary_size: int, width: int, rng: np.random.Generator
) -> list[Bag]:
    """Lengths like those of cooking narration merged to 5 seconds: 22 ± 8 tokens and 9 ± 2 frames."""

    def sentence() -> np.ndarray:
        words = rng.integers(5, vocabulary_size, int(np.clip(round(rng.normal(22, 8)), 4, 48)) - 2)
        return np.array([collator.tokenizer.cls_id, *words, collator.tokenizer.sep_id])

    def clip() -> np.ndarray:
        return rng.normal(size=(int(np.clip(round(rng.normal(9, 2)), 5, 64)), width)).astype(np.float16)

    size = collator.data.bag_size
    return [collator.bag([sentence() for _ in range(size)], [clip() for _ in range(size)], rng) for _ in range(bags)]


def collator_for(recipe: Recipe, stage: str) -> UniVLCollator:
    # Text deletion is off: a deleted bag is all padding to the baseline, which would flatter a short run by chance.
    data = replace(recipe.data_in(stage), text_deletion_rate=0)
    unused_reader = FeatureReader(RowGrid(1, PAPER_SLOTS[1]), "s3d", 1)
    return UniVLCollator(data, TextTokenizer.counted([], 0), unused_reader, tuple(recipe.stages[stage].weights))


def measure(setting: Setting) -> dict[str, float]:
    """Median seconds a step, and median speed-ups. The three take turns on the same batches, after a warm-up."""
    keep_freed_memory(setting.device)  # The baseline gains from it too.
    torch.manual_seed(0)
    recipe = load_recipe("univl/paper")
    ours = UniVL(recipe.model, BERT_WORDS, FEATURE_WIDTH).to(setting.device).train()
    # The baseline gets the faster of its two kinds of attention: on a CPU in bf16, SDPA is slow on short sequences.
    attention = "eager" if not setting.on_gpu and setting.precision == "bf16" else "sdpa"
    stock = StockUniVL(recipe.model, BERT_WORDS, FEATURE_WIDTH, attention).to(setting.device).train()
    figures: dict[str, float] = {}
    for number, stage in enumerate(recipe.stages, 1):
        figures |= medians(_rounds(recipe, stage, ours, stock, setting), f"univl{number}_")
    return figures


def table(figures: dict[str, float], setting: Setting) -> str:
    def row(stage: int) -> list[str]:
        own = {key.partition("_")[2]: value for key, value in figures.items() if key.startswith(f"univl{stage}")}
        others = [f"{own[f'{kind}_seconds']:.3g} s ({own[f'vs_{kind}']:.2f} times)" for kind in ("padded", "longest")]
        return [f"Stage {stage}, {own['pairs']:.0f} pairs", f"{own['seconds']:.3g} s", *others, f"{own['mfu']:.0%}"]

    stock = ["Stock, padded to 48 + 64", "Stock, padded to the longest"]
    return markdown([f"UniVL step, {setting.precision}", "vidlang", *stock, "Share of peak"], map(row, (1, 2)))


def _rounds(recipe: Recipe, stage: str, ours: UniVL, stock: StockUniVL, setting: Setting) -> list[dict[str, float]]:
    collator, settings, device = collator_for(recipe, stage), recipe.stages[stage], setting.device
    ours.requires_grad_(False)
    for part in ours.parts_trained_by(settings.weights):
        part.requires_grad_(True)
    path = Offer.of(ours, recipe, device, setting.precision).paths[0]
    loop = BareLoop(ours, settings, recipe.optimizer, setting.precision, path)
    stock_adam = torch.optim.AdamW(stock.parameters(), 1e-7, fused=True)

    def stock_step(batch: PaddedBatch) -> None:
        with autocast(device, setting.precision):
            total = torch.stack(list(stock(batch).values())).sum()
        total.backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0, foreach=True)
        stock_adam.step()
        stock_adam.zero_grad()

    count = setting.groups or (GROUPS_ON_A_GPU if setting.on_gpu else GROUPS[setting.precision])[stage]
    rng, rows, warming = np.random.default_rng(0), [], 10 if setting.on_gpu else 1
    for _ in range(warming + setting.rounds):
        groups = [narrated_group(collator, settings.group_size, BERT_WORDS, FEATURE_WIDTH, rng) for _ in range(count)]
        batch, rate = collator.collate(groups), setting.peak_rate()
        seconds, cpu = _timed(device, loop.step, to_device(batch, device), settings.weights)
        rate = (rate + setting.peak_rate()) / 2
        (longest, longest_cpu), (padded, padded_cpu) = (
            _timed(device, stock_step, to_device(pad_groups(groups, slots), device)) for slots in (None, PAPER_SLOTS)
        )
        rows.append(
            {
                "pairs": batch.text.queries.sequences,
                "seconds": seconds,
                "padded_seconds": padded,
                "longest_seconds": longest,
                "vs_padded": padded / seconds,
                "vs_longest": longest / seconds,
                "vs_padded_in_cpu_time": padded_cpu / cpu,
                "vs_longest_in_cpu_time": longest_cpu / cpu,
                "mfu": ours.work(batch, settings.weights).flops / seconds / rate,
                "peak_gflops": rate / 1e9,
            }
        )
    return rows[warming:]


def _timed(device: torch.device, step: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    """Seconds by the clock, and CPU seconds, which other programs on the machine disturb less."""
    started = time.process_time()
    return seconds_of(device, step, *arguments), time.process_time() - started
