"""Loader workers that survive a scheduler's signals and a decoder's hang, and never outlive their trainer."""

import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from datamodules.workers.guard import guarded
from datamodules.workers.heartbeat import taking_turn
from datamodules.workers.parallel import DEADLINE_SECONDS, die_with_parent
from datamodules.workers.parallel import RECORDS_IN_FLIGHT as RECORDS_IN_FLIGHT
from datamodules.workers.pinning import Upload, in_one_block
from datamodules.workers.shared_memory import Chute, Forwarded

T = TypeVar("T")

_TRAINER_SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP}


class Item(NamedTuple):
    """How to make one item: a part for each record or each few, and what joins their results."""

    parts: Sequence[Callable[[], Any]]
    assemble: Callable[[list[Any]], Any]


class Items(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, number: int) -> Item: ...


def map_tensors(batch: T, function: Callable[[torch.Tensor], torch.Tensor]) -> T:
    """Apply `function` once to each tensor in nested dataclasses, tuples, lists and dicts.

    Lightning's own helper leaves frozen dataclasses unchanged, without a word.
    """
    return _visit(batch, function, {})


def _visit(value: Any, function: Callable[[torch.Tensor], torch.Tensor], done: dict[int, Any]) -> Any:
    """Not a closure, which would refer to itself and keep a batch's memory until the garbage collector next ran."""
    if (known := done.get(id(value))) is not None:
        return known
    if isinstance(value, torch.Tensor):
        return done.setdefault(id(value), function(value))
    kind: Any = type(value)
    if (names := _field_names(kind)) is not None:
        parts = {name: _visit(getattr(value, name), function, done) for name in names}
        return done.setdefault(id(value), kind(**parts))
    if isinstance(value, dict):
        return {key: _visit(item, function, done) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", kind)(_visit(item, function, done) for item in value)
    return value


@cache
def _field_names(kind: Any) -> tuple[str, ...] | None:
    return tuple(field.name for field in fields(kind)) if is_dataclass(kind) else None


def to_device(batch: T, device: torch.device) -> T:
    return batch if device.type == "cpu" else map_tensors(batch, Upload(device))


def tensors_of(batch: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(batch, note)
    return tensors


def pinned(batch: T) -> T:
    """In one block, but for tensors that have another layout or no elements."""
    plain = [one for one in tensors_of(batch) if one.layout is torch.strided and one.is_contiguous() and one.numel()]
    copies = dict(zip(map(id, plain), in_one_block(plain), strict=True))
    return map_tensors(batch, lambda tensor: copies[id(tensor)] if id(tensor) in copies else tensor.pin_memory())


def load_in_order(
    items: Items, workers: int, pin_memory: bool = False, deadline: float = DEADLINE_SECONDS, in_flight: int = 0
) -> Generator[Any, None, None]:
    """The same results for any settings. Closing the generator ends the workers.

    Each worker starts `in_flight` parts ahead. Without workers nothing is read ahead, and no decoder is guarded.
    """
    if not workers:
        yield from _one_by_one(items, range(len(items)))
        return
    chutes = [Chute() for _ in range(workers)]
    loader = DataLoader(
        _WorkersShare(items, deadline, in_flight, chutes),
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
        results: Any = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        for result in results:
            if isinstance(result, Exception):
                raise result
            yield result
    finally:
        results._shutdown_workers()
        for worker in results._workers:
            worker.kill()  # The loader's last resort is SIGTERM, which these workers do not receive.
        for chute in chutes:
            chute.close()


def _unchanged(item: T) -> T:
    return item


def _start_worker(worker: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _TRAINER_SIGNALS)
    die_with_parent()


@dataclass
class _WorkersShare(IterableDataset[Forwarded]):
    """The loader asks its workers in turn, so worker w of n makes items w, w + n and so on."""

    items: Items
    deadline: float
    in_flight: int
    chutes: list[Chute]

    def __iter__(self) -> Iterator[Forwarded]:
        worker = get_worker_info()
        assert worker is not None
        numbers = range(worker.id, len(self.items), worker.num_workers)

        def results_from(first: int) -> Iterator[Any]:
            if self.in_flight:
                return _overlapping(self.items, numbers[first:], self.in_flight)
            return _one_by_one(self.items, numbers[first:])

        return map(self.chutes[worker.id].send, guarded(results_from, len(numbers), self.deadline))


def _one_by_one(items: Items, numbers: range) -> Iterator[Any]:
    for number in numbers:
        parts, assemble = items[number]
        yield assemble([part() for part in parts])


def _overlapping(items: Items, numbers: range, in_flight: int) -> Iterator[Any]:
    pool = ThreadPoolExecutor(in_flight)  # It ends with its process.
    started: deque[tuple[Item, list[Future[Any]]]] = deque()
    for number in numbers:
        item = items[number]
        started.append((item, [pool.submit(_in_turn, part) for part in item.parts]))
        while started and (
            number == numbers[-1] or sum(len(parts) for _, parts in started) - len(started[0][1]) >= in_flight
        ):
            item, parts = started.popleft()
            yield _in_turn(item.assemble, [part.result() for part in parts])


def _in_turn(function: Callable[..., T], *arguments: Any) -> T:
    with taking_turn():
        return function(*arguments)
