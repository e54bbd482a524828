"""What a W&B sweep's agent needs of the command that it starts."""

import os
from pathlib import Path
from typing import Any


def adapt_to_trial(options: Any) -> None:
    """Under an agent, give the trial a folder of its own inside `--out`, and read the agent's `None` as null.

    The sweep's command cannot name that folder, as the agent fills in `${envvar:...}` before it knows the trial's id.
    """
    if not os.environ.get("WANDB_SWEEP_ID") or not (trial := os.environ.get("WANDB_RUN_ID")):
        return
    if options.out and trial not in Path(options.out).name:
        options.out = str(Path(options.out, trial))
    options.overrides = {key: "null" if value == "None" else value for key, value in options.overrides.items()}
    if (folder := options.overrides.get("checkpoint.folder", "null")) != "null" and trial not in Path(folder).name:
        options.overrides["checkpoint.folder"] = f"{folder.rstrip('/')}/{trial}"
