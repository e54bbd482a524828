"""Checkpoints as W&B artifacts. Hard links keep their files from retention until they are uploaded, with no copy."""

from __future__ import annotations

import logging
import os
import shutil
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datamodules.io import storage

log = logging.getLogger("vidlang")

LINKS_NAME = "checkpoint-links"
_MOST_WAITING = 3


@dataclass(eq=False)
class _Saved:
    step: int
    location: str
    files: Path | None


class CheckpointUploads:
    def __init__(self, wandb_folder: Path) -> None:
        self._links = wandb_folder / LINKS_NAME
        self._lock = threading.Lock()
        self._unsent: list[_Saved] = []
        self._upload: threading.Thread | None = None

    def __len__(self) -> int:
        return len(self._unsent)

    def add(self, location: str, step: int) -> None:
        saved = _Saved(step, location, None if storage.is_remote(location) else Path(location).absolute())
        if saved.files:
            links = self._links / f"step-{step}-{os.urandom(4).hex()}"
            try:
                saved.files = shutil.copytree(saved.files, links, copy_function=os.link)
            except OSError:  # As on another file system. The checkpoint itself serves for as long as it is kept.
                shutil.rmtree(links, ignore_errors=True)
        with self._lock:
            self._unsent.append(saved)
            for old in self._unsent[1 if self._upload else 0 : -_MOST_WAITING]:
                self._release(old)

    def send_next(self, run: Any) -> None:
        """Start to upload the oldest one, unless an upload is under way."""
        with self._lock:
            if self._unsent and self._upload is None:
                self._upload = threading.Thread(target=self._send, args=(run, self._unsent[0]), daemon=True)
                self._upload.start()

    def wait(self, seconds: float) -> None:
        if upload := self._upload:
            upload.join(seconds)

    def abandon(self) -> None:
        """The run that an upload was using has gone, so its checkpoint waits again."""
        with self._lock:
            self._upload = None

    def leave_in(self, run: Any, segment: Path) -> None:
        """Log them all to an offline run. Only the last has its files, which stay with the segment."""
        for saved in self._unsent[:-1]:
            self._release(saved)
        for saved in self._unsent:
            if saved.files and saved.files.parent == self._links:
                saved.files = saved.files.rename(segment / LINKS_NAME)
            _log(run, saved)
        self._unsent.clear()

    def remove_links(self) -> None:
        shutil.rmtree(self._links, ignore_errors=True)

    def _send(self, run: Any, saved: _Saved) -> None:
        problem = None
        try:
            _log(run, saved).wait()
        except Exception as error:
            problem = error
        with self._lock:
            if self._upload is threading.current_thread():
                if problem:
                    log.warning(f"W&B did not confirm the upload of {saved.location} ({problem})")
                self._release(saved)
                self._unsent.remove(saved)
                self._upload = None

    def _release(self, saved: _Saved) -> None:
        if saved.files and saved.files.parent == self._links:
            shutil.rmtree(saved.files, ignore_errors=True)
        saved.files = None


def _log(run: Any, saved: _Saved) -> Any:
    import wandb

    def described() -> Any:
        return wandb.Artifact(
            f"checkpoint-{run.id}", "model", metadata={"step": saved.step, "location": saved.location}
        )

    artifact = described()
    if saved.files:
        with suppress(OSError, ValueError):  # Retention has deleted it meanwhile.
            whole = described()
            # The default policy copies every file to a staging folder first.
            whole.add_dir(str(saved.files), skip_cache=True, policy="immutable")
            artifact = whole
    return run.log_artifact(artifact, aliases=["latest", f"step-{saved.step}"])
