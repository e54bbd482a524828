"""`initialise`, `prune` and `objectives`: commands that make or examine a model without training it."""

import json
from dataclasses import asdict
from typing import Any


def initialise_command(options: Any) -> None:
    from launch.subcommands.training import overrides_of
    from pipeline.training.starting import initialise

    model = initialise(options.recipe, options.shards, options.out, overrides_of(options))
    print(f"Wrote an untrained {model.spec.architecture} of {model.parameters:,} parameters to {options.out}")


def prune_command(options: Any) -> None:
    from pipeline.pruning import prune

    settings = {key: options[key] for key in ("records", "best", "device", "workers")}
    model = prune(options.model, options.shards, options.out, options.head_share, **settings)
    print(f"Wrote a {model.spec.architecture} of {model.parameters:,} parameters to {options.out}")


def objectives_command(options: Any) -> None:
    from pipeline.measuring.objectives import score_objectives

    settings = {key: options[key] for key in ("records", "best", "device", "workers")}
    scores = score_objectives(options.run, options.shards, **settings)
    if options.json:
        print(json.dumps({"objectives": [asdict(score) for score in scores]}))
        return
    print(f"{'objective':22}", *(f"{title:>10}" for title in ("loss", "chance", "accuracy", "chance")))
    for score in scores:
        cells = (score.loss, ".3f"), (score.chance, ".3f"), (score.accuracy, ".1%"), (score.chance_accuracy, ".1%")
        print(
            f"{score.objective:22}", *(f"{'-' if value is None else format(value, form):>10}" for value, form in cells)
        )
