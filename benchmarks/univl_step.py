"""A paper-sized UniVL optimiser step of each stage, beside the stock-layer baseline under both paddings."""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.stock_univl import StockUniVL, pad_group
from datamodules.clip_readers import FeatureReader, RowGrid
from datamodules.loading import to_device
from pipeline.config.recipe import Recipe, load_recipe
from pipeline.devices import Precision, autocast, peak_flops
from pipeline.models.base import Network
from pipeline.models.univl.batch import Bag, UniVLBuilder
from pipeline.models.univl.network import UniVL
from pipeline.tokenizer import TextTokenizer
from pipeline.training.optimizer import Adam, parameter_groups

VOCABULARY_SIZE, FEATURE_WIDTH = 30522, 1024
PAPER_SLOTS = (48, 64)
BAGS = {"encoders": 8, "joint": 2}
"""One group of 24 pairs in stage 1, and of 6 in stage 2."""


def narrated_group(
    builder: UniVLBuilder, bags: int, vocabulary_size: int, width: int, rng: np.random.Generator
) -> list[Bag]:
    """Lengths like those of cooking narration merged to 5 seconds: 22 ± 8 tokens and 9 ± 2 frames."""

    def sentence() -> np.ndarray:
        words = rng.integers(5, vocabulary_size, int(np.clip(round(rng.normal(22, 8)), 4, 48)) - 2)
        return np.array([builder.tokenizer.cls_id, *words, builder.tokenizer.sep_id])

    def clip() -> np.ndarray:
        return rng.normal(size=(int(np.clip(round(rng.normal(9, 2)), 5, 64)), width)).astype(np.float16)

    size = builder.data.bag_size
    return [builder.bag([sentence() for _ in range(size)], [clip() for _ in range(size)], rng) for _ in range(bags)]


def builder_for(recipe: Recipe, stage: str) -> UniVLBuilder:
    # Text deletion is off: a deleted bag is all padding to the baseline, which would flatter a short run by chance.
    data = replace(recipe.data_in(stage), text_deletion_rate=0)
    unused_reader = FeatureReader(RowGrid(1, PAPER_SLOTS[1]), "s3d", 1)
    return UniVLBuilder(data, TextTokenizer.counted([], 0), unused_reader, tuple(recipe.stages[stage].weights))


def our_losses(network: Network, objectives: tuple[str, ...], batch: Any) -> dict[str, Tensor]:
    output = network(batch, objectives)
    contrasted = {name: network.contrast(name, *(e[None] for e in sides)) for name, sides in output.embeddings.items()}
    return {name: loss[0] for name, loss in (output.by_group | contrasted).items()}


def measure(device: torch.device, precision: Precision, rounds: int) -> dict[str, float]:
    """Median seconds a step, and median speed-ups. The three take turns on the same batches, after a warm-up."""
    torch.manual_seed(0)
    recipe = load_recipe("univl/paper")
    ours = UniVL(recipe.model, VOCABULARY_SIZE, FEATURE_WIDTH).to(device).train()
    stock = StockUniVL(recipe.model, VOCABULARY_SIZE, FEATURE_WIDTH).to(device).train()
    figures = {}
    for number, stage in enumerate(recipe.stages, 1):
        print(f"timing stage {number}", file=sys.stderr)
        for name, value in _measure_stage(recipe, stage, ours, stock, device, precision, rounds).items():
            figures[f"univl{number}_{name}"] = value
    return figures


def _measure_stage(
    recipe: Recipe, stage: str, ours: UniVL, stock: StockUniVL, device: torch.device, precision: Precision, rounds: int
) -> dict[str, float]:
    builder, settings = builder_for(recipe, stage), recipe.stages[stage]
    ours.requires_grad_(False)
    for part in ours.parts_trained_by(settings.weights):
        part.requires_grad_(True)
    our_adam = Adam(parameter_groups(ours, recipe.optimizer, settings), recipe.optimizer)
    our_adam.begin_step(0, 1e-6)
    stock_adam = torch.optim.AdamW(stock.parameters(), 1e-6, fused=True)

    def our_update() -> None:
        our_adam.clip(
            torch.nn.utils.get_total_norm([p.grad for p in ours.parameters() if p.grad is not None], foreach=True)
        )
        our_adam.step()
        our_adam.zero_grad()

    def stock_update() -> None:
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0, foreach=True)
        stock_adam.step()
        stock_adam.zero_grad()

    def timed(losses: Callable[[Any], dict[str, Tensor]], batch: Any, update: Callable[[], None]) -> float:
        batch = to_device(batch, device)
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        with autocast(device, precision):
            total = torch.stack(list(losses(batch).values())).sum()
        total.backward()
        update()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    rng, rows = np.random.default_rng(0), []
    for _ in range(rounds + 1):
        group = narrated_group(builder, BAGS[stage], VOCABULARY_SIZE, FEATURE_WIDTH, rng)
        batch = builder.collate([group])
        seconds = timed(partial(our_losses, ours, tuple(settings.weights)), batch, our_update)
        padded = timed(stock, pad_group(group, PAPER_SLOTS), stock_update)
        longest = timed(stock, pad_group(group, None), stock_update)
        rows.append(
            {
                "seconds": seconds,
                "padded_seconds": padded,
                "longest_seconds": longest,
                "vs_padded": padded / seconds,
                "vs_longest": longest / seconds,
                "mfu": ours.work(batch, settings.weights).flops / seconds / peak_flops(device, precision),
            }
        )
    return {name: statistics.median(row[name] for row in rows[1:]) for name in rows[0]}
