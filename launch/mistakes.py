"""Reporting a mistake in a path, a name or a recipe key before torch is imported, which takes seconds.

The commands make all these checks again, so one that cannot be made here is simply left out.
"""

import gc
import os
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from datamodules.core.errors import UserError

_SECONDS = 5.0
_WITHOUT_CHECKS = ("prepare", "check", "doctor", "status")
"""They need no torch to find their mistakes. `doctor` reports a bad path as a result."""


def refuse_mistakes(command: str, options: Any) -> None:
    if command in _WITHOUT_CHECKS or not _can_save_time():
        return
    # NumPy starts threads, which keep this mask. One that took a signal meant for the trainer would end the job.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    gc.disable()  # Imports leave little garbage, and looking for it takes time.
    try:
        from launch.early_checks import CHECKS
        from pipeline.doctor.children import within
    finally:
        gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if command not in CHECKS:
        return
    # In a child, as a stuck mount is for the command's own timeouts to report.
    message = None
    with suppress(OSError):
        message = within(_SECONDS, partial(_first_mistake, CHECKS[command], options), Path(os.devnull))
    if message:
        raise UserError(message)


def _can_save_time() -> bool:
    # Ranks compare their findings once they have met. One that left alone would keep the others waiting.
    is_alone = all(os.environ.get(name, "1") == "1" for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
    return is_alone and "torch" not in sys.modules


def _first_mistake(checks: Any, options: Any) -> str | None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # Importing it now fails, as for a plug-in's model.
    try:
        checks(options)
    except UserError as error:
        return str(error)
    return None
