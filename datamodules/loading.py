"""Loader workers that survive a scheduler's signals and never outlive their trainer."""

import signal
from collections.abc import Callable, Generator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from datamodules.errors import VidlangError
from datamodules.parallel import die_with_parent

T = TypeVar("T")

_TRAINER_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT}


def map_tensors(batch: T, function: Callable[[torch.Tensor], torch.Tensor]) -> T:
    """Apply `function` once to each tensor in nested dataclasses, tuples, lists and dicts.

    Lightning's own helper leaves frozen dataclasses unchanged, without a word.
    """
    done: dict[int, torch.Tensor] = {}

    def visit(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in done:
                done[id(value)] = function(value)
            return done[id(value)]
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{field.name: visit(getattr(value, field.name)) for field in fields(value)})
        if isinstance(value, dict):
            return {key: visit(item) for key, item in value.items()}
        if isinstance(value, tuple | list):
            return getattr(value, "_make", type(value))(map(visit, value))
        return value

    return visit(batch)


def to_device(batch: T, device: torch.device) -> T:
    return batch if device.type == "cpu" else map_tensors(batch, lambda tensor: tensor.to(device, non_blocking=True))


def load_in_order(dataset: Any, workers: int, pin_memory: bool = False) -> Generator[Any, None, None]:
    """The dataset's items as they are, whatever the number of workers. Closing the generator ends the workers."""
    loader = DataLoader(
        _PlainErrors(dataset),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # Otherwise starting a loader draws from the generator that dropout uses.
    )
    # A scheduler signals every process of a job, and workers must go on until the trainer has saved. They inherit
    # this mask, so there is no moment at which a signal would end them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _TRAINER_SIGNALS)
    try:
        items: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        for item in items:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        if workers:
            items._shutdown_workers()
            for worker in items._workers:
                worker.kill()  # The loader's last resort is SIGTERM, which these workers do not receive.


def _unchanged(item: T) -> T:
    return item


def _start_worker(worker: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _TRAINER_SIGNALS)
    die_with_parent()


@dataclass
class _PlainErrors(Dataset[Any]):
    """Hands errors over as items, because the loader would wrap their message in a worker's traceback."""

    dataset: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, number: int) -> Any:
        try:
            return self.dataset[number]
        except VidlangError as error:
            return error
