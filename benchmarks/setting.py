"""What the parts of the benchmark share."""

import multiprocessing
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from pipeline.core.devices import Precision, peak_flops, product_rates
from pipeline.measuring.synthetic_shards import WORDS
from pipeline.tokenizer import TextTokenizer

T = TypeVar("T")

BERT_WORDS = 30522


@dataclass(frozen=True)
class Setting:
    device: torch.device
    precision: Precision
    rounds: int
    groups: int | None = None
    profile: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def peak_rate(self) -> float:
        """A GPU's listed peak. A shared CPU's changes by the minute, so it is measured beside each step."""
        if self.on_gpu:
            return peak_flops(self.device, self.precision)
        return statistics.median(product_rates(self.device, self.precision, 2048, 5))


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """So that one measurement's memory and allocator settings do not colour the next."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def medians(rows: Sequence[dict[str, float]], prefix: str = "") -> dict[str, float]:
    return {prefix + name: statistics.median(row[name] for row in rows) for name in rows[0]}


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def tokenizer_of(size: int) -> TextTokenizer:
    """WordPiece with as many tokens as a published vocabulary, in which each word of the synthetic shards is one."""
    fillers = [f"w{number}" for number in range(size)]
    spare = TextTokenizer.counted([*WORDS, *fillers], size + len(WORDS)).size - size
    return TextTokenizer.counted([*WORDS, *fillers[:-spare]], size)
