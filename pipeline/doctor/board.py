"""How ranks that a launcher started tell each other of their progress: lists in the launcher's key-value store."""

import json
import os
import time
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch.distributed as dist

from pipeline.doctor.children import Child

_POLL_SECONDS = 0.1
_PATIENCE = timedelta(hours=1)  # The deadlines are kept by the parent process.


def open_store(prefix: str, host_it: bool = False) -> dist.Store:
    """torchrun hosts the store itself, and keeps it over restarts."""
    host_it &= os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(*address, is_master=host_it, timeout=_PATIENCE, wait_for_workers=False)
    return dist.PrefixStore(f"doctor/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{prefix}", store)


class Board:
    """A child process talks to the store, as any call to it can hang. No method here waits."""

    def __init__(self, watched: list[str], host_it: bool, log: Path) -> None:
        self._child = Child(partial(_relay, watched, host_it), log)

    def post(self, key: str, entry: dict[str, Any]) -> None:
        self._child.send((key, json.dumps(entry) + "\n"))

    def news(self) -> list[dict[str, Any]]:
        """The entries of the watched lists since the last call."""
        return [json.loads(line) for lines in self._child.messages() for line in lines.splitlines()]

    @property
    def is_down(self) -> bool:
        return self._child.ending() is not None

    @property
    def fault(self) -> str:
        """Why it is down."""
        errors = [line for line in self._child.printed().splitlines() if "Error: " in line]
        return errors[-1] if errors else f"its client {self._child.ending()}"

    def close(self) -> None:
        self._child.end()


def _relay(watched: list[str], host_it: bool, pipe: Connection) -> None:
    store: Any = open_store("board", host_it)  # Its stub lacks `append`.
    for key in watched:
        store.append(key, "")  # Reading a key that does not exist would wait for it.
    seen = [0] * len(watched)
    while True:
        while pipe.poll():
            store.append(*pipe.recv())
        lists = store.multi_get(watched)
        if added := b"".join(content[length:] for content, length in zip(lists, seen, strict=True)):
            pipe.send(added)
        seen = [len(content) for content in lists]
        time.sleep(_POLL_SECONDS)
