"""Going back to the last good checkpoint after a divergence. Every rank must make each call."""

from __future__ import annotations

import itertools
import logging
from functools import partial

from pipeline.checkpoint.checkpoint import Checkpoint, LoadedCheckpoint
from pipeline.checkpoint.state import DamagedCheckpoint
from pipeline.jobs.run import Run
from pipeline.runs.state import LoopState, Rollback, TrainingError
from pipeline.training.callbacks.divergence import Divergence

log = logging.getLogger("vidlang")

_FIRST_WEIGHTS = 0
_HIGHEST_SOUND_RATE, _USUAL_RATE = 0.1, 1e-3


def roll_back(
    run: Run, divergence: Divergence, has_first_weights: bool
) -> tuple[LoadedCheckpoint | None, list[Rollback]]:
    """The checkpoint to go on from, or None for the first weights, and all of the run's rollbacks.

    If it may make no more, the last good checkpoint is left as the newest, and TrainingError is raised.
    """
    state, cluster, trainer = run.state, run.cluster, run.recipe.trainer
    gives_up = len(state.rollbacks) >= trainer.max_rollbacks
    last = state.rollbacks[-1] if state.rollbacks else None
    # If other records soon led to the same end, the harm was done earlier.
    again = not gives_up and last and state.healthy_step < last["diverged_at"]
    before = last["skip_after"] if again and last else None
    steps = cluster.on_first_rank(lambda: targets(run.store.checkpoints(), state, has_first_weights, before))
    checkpoint = _first_whole(run, steps, divergence)
    step = checkpoint.step if checkpoint else _FIRST_WEIGHTS
    where = f"the checkpoint of step {step}" if checkpoint else "its first weights"

    if gives_up:
        # What no checkpoint holds is forgotten: those records were not at fault, and the next job may try afresh.
        rollbacks = checkpoint.loop.rollbacks if checkpoint else []
        message = f"{divergence.reason}; the run is set back to {where}"
    else:
        # Steps that were healthy are taken again as they were, so the result does not depend on when a job saved.
        skip_after = step if again else max(step, state.healthy_step - 1)
        new = Rollback(
            reason=divergence.reason, diverged_at=divergence.step, skip_after=skip_after, position=divergence.position
        )
        rollbacks = [*state.rollbacks, new]
        message = (
            f"{divergence.reason}; going back to {where} and passing over the records of steps {skip_after + 1} to "
            f"{divergence.step} (rollback {len(rollbacks)} of {trainer.max_rollbacks})"
        )

    def record() -> None:
        # In this order, a job that is killed in between meets the same divergence and decides the same again.
        run.reporter.rolled_back(divergence.step, message, step, gives_up)
        run.keeper.go_on_from(step, "was saved after the last good checkpoint")
        run.keeper.note_rollbacks(rollbacks)

    cluster.on_first_rank(record)
    if gives_up:
        lower = _lower_rates(run, checkpoint)
        raise TrainingError(
            f"the run has diverged after {len(state.rollbacks)} rollbacks: {divergence.reason}. It is set back to "
            f"{where}. To go on from there with a lower rate, add `--allow_changes {lower}` to the same command. "
            "skipped.jsonl has the keys of the steps that were not finite, and trainer.max_rollbacks allows more tries"
        )
    return checkpoint, rollbacks


def targets(checkpoints: list[Checkpoint], state: LoopState, has_first_weights: bool, before: int | None) -> list[int]:
    """The steps to go back to, in order of preference. Those `before` a step come first, if that is given."""
    recent = [one for one in checkpoints if one.step >= state.changed_at]
    good = [one.step for one in reversed(recent) if one.is_good(state)]
    good += [_FIRST_WEIGHTS] * has_first_weights
    if before is not None:
        # Never to the first weights for this reason alone, which could undo weeks.
        good.sort(key=lambda step: not _FIRST_WEIGHTS < step < before)
    older = [one.step for one in reversed(checkpoints) if one.step < state.changed_at]
    return [*good, *older, *(one.step for one in recent if one.step not in good)]


def _lower_rates(run: Run, checkpoint: Checkpoint | None) -> str:
    """Flags for the stage that diverged, and for any later one whose rate is also past all reason."""
    state, stages, flags = run.state, run.recipe.stages, []
    diverged = state.stage_of(min(state.healthy_step, state.total_steps - 1))[0]
    saved = checkpoint.fields["run"]["recipe"]["stages"] if checkpoint else {}
    for name in itertools.dropwhile(diverged.__ne__, state.stage_steps):
        rate = stages[name].learning_rate
        earlier = saved.get(name, {}).get("learning_rate", rate)
        if name == diverged or rate > _HIGHEST_SOUND_RATE:
            lower = earlier if earlier < rate else min(rate / 3, _USUAL_RATE)
            flags.append(f"--stages.{name}.learning_rate {lower:.3g}")
    return " ".join(flags)


def _first_whole(run: Run, steps: list[int], divergence: Divergence) -> LoadedCheckpoint | None:
    for step in steps:
        if step == _FIRST_WEIGHTS:
            return None
        try:
            read = partial(LoadedCheckpoint.read, run.store.location_of(step), run.cluster, with_moments=True)
            return run.cluster.on_every_rank(read)
        except DamagedCheckpoint as fault:
            log.warning(fault)
    raise TrainingError(f"{divergence.reason}, and {run.store.location} has no whole checkpoint to go back to")
