"""A user's own callbacks and loggers: made from a recipe's entries, checked, and set back for each fit."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import jsonargparse
from lightning.pytorch import Callback, callbacks, loggers

from datamodules.core.errors import UserError
from pipeline.config.parsing import require_known
from pipeline.config.schema import Recipe
from pipeline.training.step import StepHooks
from pipeline.training.trainer_checks import check_callbacks


@dataclass
class Extras:
    callbacks: list[Callback]
    loggers: list[loggers.Logger]
    _first_states: list[dict[str, Any]] = field(init=False)

    def __post_init__(self) -> None:
        self._first_states = [copy.deepcopy(callback.state_dict()) for callback in self.callbacks]

    @classmethod
    def of(cls, recipe: Recipe, folder: Path, given: Sequence[Callback], validates: bool) -> Extras:
        """Nothing is written. A logger's `save_dir` is the run folder unless the recipe names another."""
        config = recipe.trainer
        listed = [_build(entry, "trainer.callbacks", callbacks, Callback, folder) for entry in config.callbacks]
        made = cls(
            [*listed, *given], [_build(e, "trainer.logger", loggers, loggers.Logger, folder) for e in config.logger]
        )
        for stage in recipe.stage_steps():
            check_callbacks(made.callbacks, recipe.stages[stage].weights, config.strategy != "ddp", validates)
        keys = [callback.state_key for callback in made.callbacks if callback.state_dict()]
        if twice := next((key for key in keys if keys.count(key) > 1), None):
            raise UserError(f"{twice} is given twice, and a checkpoint could not tell their states apart; keep one")
        for callback in made.callbacks:
            if isinstance(callback, StepHooks):
                raise UserError(
                    f"`vidlang train` has a {type(callback).__name__} already; set it with the recipe's keys"
                )
        if recipe.wandb.mode != "disabled" and any(isinstance(one, loggers.WandbLogger) for one in made.loggers):
            raise UserError("the run logs to W&B already; leave WandbLogger out, or add --wandb.mode disabled")
        return made

    def reset(self) -> None:
        """As in a new job, so that a fit depends only on its checkpoint."""
        for callback, state in zip(self.callbacks, self._first_states, strict=True):
            if state:
                callback.load_state_dict(copy.deepcopy(state))


def _build(entry: dict[str, Any], key: str, lightnings: Any, base: type, folder: Path) -> Any:
    path, arguments = entry["class_path"], dict(entry.get("init_args", {}))
    kind = _class_at(path, key, lightnings, base)
    if "save_dir" in inspect.signature(kind).parameters:
        arguments.setdefault("save_dir", str(folder))
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind, "init_args", fail_untyped=False)
    try:
        parsed = parser.parse_object({"init_args": arguments}).get("init_args", {})
    except jsonargparse.ArgumentError as error:
        raise UserError(f"in {key}, {path} cannot take its arguments: {' '.join(str(error).split())}") from None
    typed = {name: parsed[name] for name in arguments} | entry.get("dict_kwargs", {})
    if name := next((name for name, value in typed.items() if callable(value)), None):
        raise UserError(f"in {key}, {name} of {path} names a function, which a recipe may not have called")
    try:
        return kind(**typed)
    except Exception as error:  # Such as a package that a logger needs, or a value that it refuses.
        raise UserError(f"in {key}, {path} could not be made: {' '.join(str(error).split())}") from error


def _class_at(path: str, key: str, lightnings: Any, base: type) -> type:
    module, _, name = path.rpartition(".")
    if not module:
        require_known([name], lightnings.__all__, "", f"class for {key}")
    try:
        kind = getattr(import_module(module) if module else lightnings, name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"{key} names {path}, which cannot be imported ({error}); is it on PYTHONPATH?") from None
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise UserError(f"{key} names {path}, which is no subclass of lightning.pytorch's {base.__name__}")
    return kind
