"""`parameters`: the parts of a recipe's network that `learning_rate_scales` can name, and the rates that they get."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from datamodules.shards.shardset import ShardSet
from pipeline.hub.exporting import Location
from pipeline.training.assembly import trainable_network
from pipeline.training.optimizer import check_scales, rate_scales
from pipeline.training.starting import first_model, recipe_for


@dataclass(frozen=True)
class Part:
    name: str
    parameters: int
    learning_rates: dict[str, list[float]]
    """For each stage, the distinct peak rates of its parameters. 0 stands for those that the stage does not train."""


def list_parts(
    recipe: Location, shards: Location, overrides: Mapping[str, Any], init: Location | None, depth: int
) -> list[Part]:
    """Down to `depth` names. A tensor that two parts share counts in the first."""
    loaded = recipe_for(recipe, overrides, init, None)
    model = first_model(loaded, ShardSet(shards), init)
    sizes: dict[str, int] = {}
    rates: defaultdict[str, defaultdict[str, set[float]]] = defaultdict(lambda: defaultdict(set))
    for stage_name in loaded.stage_steps():
        stage, sizes = loaded.stages[stage_name], defaultdict(int)
        check_scales(stage, model.weights)
        network = trainable_network(model, loaded, stage_name)
        scales = rate_scales(network, stage)
        for name, parameter in network.named_parameters():
            path = name.split(".")
            for part in (".".join(path[:stop]) for stop in range(1, min(depth + 1, max(2, len(path))))):
                sizes[part] += parameter.numel()
                rates[part][stage_name].add(stage.learning_rate * scales[name] * parameter.requires_grad)
    return [Part(part, size, {n: sorted(found) for n, found in rates[part].items()}) for part, size in sizes.items()]
