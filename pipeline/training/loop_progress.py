"""Lightning's counters for a fit that starts after some steps, so that `global_step` counts the run's."""

from typing import Any

from lightning.pytorch import Trainer


def loop_state_after(trainer: Trainer, step: int, steps_in_stage: int, steps_per_epoch: int) -> dict[str, Any]:
    """What a checkpoint's `loops.fit_loop` would hold, had this Trainer saved it as that step's last batch ended.

    It also replaces a checkpoint's own, which counts the micro-batches of another number of ranks, may lie within a
    step, and makes Lightning miscount logged steps if it was saved after a validation.
    """
    per_step, (epochs, steps) = trainer.accumulate_grad_batches, divmod(steps_in_stage, steps_per_epoch)
    state = trainer.fit_loop.state_dict()
    state["state_dict"] = {}  # The DataModule finds its place from the step.
    state["epoch_loop.state_dict"] = {"_batches_that_stepped": step - 1}
    state["epoch_loop.batch_progress"] = {
        "total": _all_but_completed(step * per_step),
        "current": _all_but_completed(steps * per_step),
        "is_last_batch": False,
    }
    optimizer = state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]
    optimizer["step"] = {"total": {"ready": step, "completed": step}, "current": {"ready": steps, "completed": steps}}
    epoch = {"ready": epochs + 1, "started": epochs + bool(steps), "processed": epochs, "completed": epochs}
    state["epoch_progress"] = {"total": epoch, "current": epoch}
    return state


def _all_but_completed(batches: int) -> dict[str, int]:
    return {"ready": batches, "started": batches, "processed": batches, "completed": batches - 1}
