"""Whether all ranks, and a checkpoint, belong to one run, and from where it continues."""

import logging
from fnmatch import fnmatchcase
from typing import Any

from datamodules.core.errors import UserError
from datamodules.shards.shardset import ShardSet
from pipeline.checkpoint.checkpoint import Checkpoint
from pipeline.config.parsing import flatten
from pipeline.config.schema import Recipe
from pipeline.distributed.cluster import Cluster
from pipeline.recipe_loading import recipe_from
from pipeline.runs.state import LoopState

log = logging.getLogger("vidlang")

# These say how the work is done, not what is learned. The run's length is compared apart.
_FREE_KEYS = (
    "trainer.*",
    "checkpoint.*",
    "wandb.*",
    "stages.*.groups_per_micro_batch",
    "stages.*.steps",
    "model.attention_kernel",
    "video.decoder",
    "video.allow_other_extractor",
)


def identity_of(recipe: Recipe, shards: ShardSet) -> dict[str, Any]:
    data = {"location": shards.location, "records": len(shards), "fingerprint": shards.fingerprint}
    return {"recipe": recipe.to_dict(), "shards": data}


def require_one_run(cluster: Cluster, recipe: Recipe, shards: ShardSet) -> None:
    """Refuse ranks that were started with different recipes or copies of the data, which would train without error."""
    own = flatten(recipe.to_dict()) | {"shards": shards.fingerprint}
    first = cluster.on_first_rank(lambda: own)

    def compare() -> None:
        if different := [key for key in first | own if first.get(key) != own.get(key) and key != "trainer.workers"]:
            raise UserError(f"rank {cluster.rank} and rank 0 differ in {', '.join(different)}; give all hosts the same")

    cluster.on_every_rank(compare)


def changes_since(checkpoint: Checkpoint, recipe: Recipe, shards: ShardSet) -> dict[str, str]:
    return changes_from(checkpoint.fields["run"], recipe, shards)


def changes_from(saved: dict[str, Any], recipe: Recipe, shards: ShardSet) -> dict[str, str]:
    """What would make this job learn something else than the run with the identity `saved`, each described."""
    # Parsed again, so that keys added by a later release take their defaults on both sides.
    before, now = flatten(recipe_from(saved["recipe"]).to_dict()), flatten(recipe.to_dict())
    changes = {
        key: f"{key} was {before.get(key)} and is now {now.get(key)}"
        for key in before | now
        if before.get(key) != now.get(key)
        and (key == "trainer.seed" or not any(fnmatchcase(key, free) for free in _FREE_KEYS))
    }
    if (data := saved["shards"])["fingerprint"] != shards.fingerprint:
        changes["shards"] = (
            f"the shards were {data['location']} ({data['records']} records) and are now other records, "
            f"{shards.location} ({len(shards)})"
        )
    return changes


def continued_state(
    checkpoint: Checkpoint, recipe: Recipe, shards: ShardSet, allow_changes: bool, extend: bool
) -> LoopState:
    state, asked = checkpoint.loop, recipe.stage_steps()
    total = sum(asked.values())
    changes = list(changes_since(checkpoint, recipe, shards).values())
    if total < state.step:
        raise UserError(f"the run has taken {state.step} steps, more than the {total} asked for; raise --steps")

    same_shares = asked == recipe_from(checkpoint.fields["run"]["recipe"]).stage_steps()
    if extend and total > state.planned_steps:
        state.stage_steps[next(reversed(state.stage_steps))] += total - state.planned_steps
    elif not same_shares:
        if total > state.planned_steps and not allow_changes:
            raise UserError(f"the run was set to {state.planned_steps} steps, not {total}; add --extend to lengthen it")
        changes.append(f"the stages' steps were {state.stage_steps} and are now {asked}")
        state.stage_steps = asked
    if not state.stage_steps.keys() <= recipe.stages.keys():
        state.stage_steps = asked

    if changes and not allow_changes:
        raise UserError(
            f"this command does not continue the run saved in {checkpoint.location}: {'; '.join(changes)}. "
            "Give the run's own config.yaml as the recipe to go on as it began, use another --out for a new run, "
            "or add --allow_changes to go on regardless"
        )
    for change in changes:
        log.warning(f"going on although {change}")
    if extend or state.stage_steps != checkpoint.loop.stage_steps:
        state.stopped_early = False
    if changes or state.stage_steps != checkpoint.loop.stage_steps:
        state.changed_at = state.step
    if not all(fnmatchcase(key, "stages.*.learning_rate") for key in changes_since(checkpoint, recipe, shards)):
        state.loss_levels = {kind: [mean, 0] for kind, (mean, _) in state.loss_levels.items()}  # They settle anew.
    return state
