"""A comparison's plan, checked in full before anything runs. docs/comparing.md describes each key."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

from datamodules.core.errors import UserError
from launch.comparing import controls
from launch.comparing.published import Published
from launch.comparing.weights import Weights, find_weights, named_paths
from pipeline.config.parsing import flatten, parse_section, require_known, require_mapping
from pipeline.config.schema import Recipe
from pipeline.config.sections import TrainerConfig, WandbConfig, require_at_least
from pipeline.config.task import TASKS, TaskConfig
from pipeline.models.common.registry import find_sections
from pipeline.recipe_loading import PLANS_FOLDER, load_recipe, read_yaml

DATA_KEYS = ("shards", "val_shards", "test_shards")
_PLAN_KEYS = (
    *("models", "weights", "architectures", "controls"),
    *("data", "budget", "seeds", "overrides", "tasks", "group"),
)
_MODEL_KEYS = ("recipe", "overrides", "seeds", "tasks")
_ARCHITECTURE_KEYS = ("seeds", "tasks")
_TASK_KEYS = ("recipe", "overrides", "budget", "settings", "data", "published")
_SET_BY_THE_PLAN = {"trainer.seed": "seeds", "trainer.steps": "budget", "wandb.group": "group"}
_Load = Callable[..., Recipe]


@dataclass(frozen=True)
class Budget:
    """With neither key, each recipe keeps its own length."""

    steps: int | None = None
    records: int | None = None

    def __post_init__(self) -> None:
        require_at_least(self, "budget.", steps=1, records=1)
        if self.steps and self.records:
            raise UserError("a budget gives steps or records, not both")

    def steps_for(self, recipe: Recipe) -> int:
        steps = recipe.stage_steps()
        records = sum(count * recipe.stages[name].global_batch_size for name, count in steps.items())
        return self.steps or max(1, round(sum(steps.values()) * (self.records or records) / records))


@dataclass(frozen=True)
class Training:
    recipe: str
    overrides: dict[str, Any]
    steps: int
    """Zero only writes the model that the recipe starts from."""
    resolved: Recipe = field(repr=False)


@dataclass(frozen=True)
class Trial:
    """A task as one model meets it."""

    task: str
    tuning: Training | None
    """None scores the pre-trained model as it is."""
    settings: dict[str, Any]
    data: dict[str, str]
    published: Published | None = None


@dataclass(frozen=True)
class Entry:
    """A row of the table."""

    name: str
    seeds: list[int]
    pretraining: Training | None
    trials: list[Trial]
    weights: Weights | None = None
    """What it starts from, if it has no pre-training."""
    controls: dict[str, str] = field(default_factory=dict)
    """The names of the rows that it is measured against, each with its kind."""

    @property
    def trainer(self) -> TrainerConfig:
        """That of its first training, as is `wandb`."""
        return next((recipe.trainer for recipe in self._recipes), TrainerConfig())

    @property
    def wandb(self) -> WandbConfig:
        return next((recipe.wandb for recipe in self._recipes), WandbConfig())

    @property
    def _recipes(self) -> list[Recipe]:
        return [one.resolved for one in (self.pretraining, *(trial.tuning for trial in self.trials)) if one]


@dataclass(frozen=True)
class Plan:
    entries: list[Entry]
    shards: str | None
    group: str | None


def shipped_plans() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in (resources.files("recipes") / PLANS_FOLDER).iterdir())


def load_plan(
    plan: str,
    data: Mapping[str, str | None],
    steps: int | None = None,
    load: _Load = load_recipe,
    weights: Sequence[str] | None = None,
    find: Callable[[str], Weights | None] = find_weights,
) -> Plan:
    """`data` and `weights` replace the plan's own. `steps` is every pre-training's length, and the most of any
    fine-tuning. Weights for which `find` gives None are left out.
    """
    if not Path(plan).is_file():
        require_known([plan], shipped_plans(), "", "plan or missing file")
    source = Path(plan) if Path(plan).is_file() else resources.files("recipes") / PLANS_FOLDER / f"{plan}.yaml"
    values = _section(read_yaml(source, plan), _PLAN_KEYS, "")
    shared = _data(values.get("data"), "data.") | {key: value for key, value in data.items() if value}
    models, tasks = (require_mapping(values.get(key), key) for key in ("models", "tasks"))
    paths = named_paths(weights) if weights else require_mapping(values.get("weights"), "weights")
    architectures = _architectures(values)
    if architectures and not (models or paths):
        raise UserError(f"{plan} starts from trained models; name exports or runs with --weights")
    if not ((models or paths) and tasks):
        raise UserError("a plan needs `models`, such as {univl: univl/small}, and `tasks`, such as {retrieval: {}}")
    if models:
        _require_shards(shared)
    require_known(tasks, TASKS, "tasks.", "task")
    if both := [name for name in paths if name in models]:
        raise UserError(f"the plan already has a model called {both[0]}; name the weights, as in --weights own=PATH")
    entries = []
    for name, model in models.items():
        with _within(_place("models", name)):
            entries.append(_entry(name, model, values, shared, steps, load))
    with _within("controls"):
        entries = _with_controls(entries, values, shared, steps, load)
    for name, path in paths.items():
        with _within(_place("weights", name)):
            if found := find(str(path)):
                own = architectures.get(found.spec["architecture"], {})
                trials = _trials(own, values, found.spec, shared, steps, load)
                entries.append(Entry(name, _seeds(own, values), None, trials, found))
    return Plan(entries, shared.get("shards"), None if values.get("group") is None else str(values["group"]))


def _with_controls(
    entries: list[Entry], plan: dict[str, Any], data: dict[str, str], steps: int | None, load: _Load
) -> list[Entry]:
    """Models that have the same text weights and features share their baselines."""
    asked = plan.get("controls")
    kinds = dict.fromkeys(map(str, asked)) if isinstance(asked, list) else require_mapping(asked, "it")
    require_known(kinds, controls.CONTROLS, "", "control")
    rows: dict[str, Entry] = {}
    models = []
    for entry in entries:
        assert entry.pretraining is not None
        own = {}
        for kind, keys in kinds.items():
            keys = _section(keys, ("overrides", "tasks") if kind == controls.DUAL_ENCODER else (), f"{kind}.")
            if kind == controls.NO_PRETRAINING:
                identity, tuned = entry.name, [replace(t, published=None) for t in entry.trials if t.tuning]
                row = Entry(f"{entry.name}+no-pretraining", entry.seeds, replace(entry.pretraining, steps=0), tuned)
            elif baseline := controls.baseline_for(kind, entry.pretraining.resolved):
                name, identity = kind.replace("_", "-"), repr((kind, baseline))
                name += f"+{entry.name}" * any(other.name == name for other in rows.values())
                model = keys | {"recipe": baseline[0], "overrides": baseline[1] | _overrides(keys)}
                # Of the plan's overrides, only these mean the same for another recipe.
                shared = {
                    k: v for k, v in _overrides(plan).items() if k.startswith(("trainer.", "checkpoint.", "wandb."))
                }
                row = _entry(name, model, plan | {"overrides": shared}, data, steps, load)
                row = _untrained(row) if kind == controls.ZERO_SHOT else row
            else:
                continue
            if row.trials:
                own[rows.setdefault(identity, row).name] = kind
        models.append(replace(entry, controls=own))
    if taken := [row.name for row in rows.values() if any(row.name == entry.name for entry in entries)]:
        raise UserError(f"a control's row is called {taken[0]}; give that model another name")
    return [*models, *rows.values()]


def _untrained(entry: Entry) -> Entry:
    assert entry.pretraining is not None
    trials = [
        Trial(trial.task, None, {k: v for k, v in trial.settings.items() if k != "method"}, trial.data)
        for trial in entry.trials
        if trial.task in controls.ZERO_SHOT_TASKS
    ]
    return Entry(entry.name, entry.seeds[:1], replace(entry.pretraining, steps=0), trials)


def _architectures(plan: dict[str, Any]) -> dict[str, dict[str, Any]]:
    sections = {}
    for name, keys in require_mapping(plan.get("architectures"), "architectures").items():
        with _within(f"architectures.{name}"):
            find_sections(name)
            sections[name] = _section(keys, _ARCHITECTURE_KEYS, "")
            for task, own in require_mapping(sections[name].get("tasks"), "tasks").items():
                if quoted := _section(own, _TASK_KEYS, f"tasks.{task}.").get("published"):
                    Published.parse(quoted)
    return sections


def _place(section: str, name: Any) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.+-]{0,99}", name)):
        raise UserError(f"{section}.{name} names a folder; use letters, digits, dots, dashes and pluses")
    return f"{section}.{name}"


def _require_shards(data: dict[str, str]) -> None:
    if "shards" not in data:
        raise UserError("the plan names no shards to train on; add --shards")


def _entry(name: str, model: Any, plan: dict[str, Any], data: dict[str, str], steps: int | None, load: _Load) -> Entry:
    own = _section({"recipe": model} if isinstance(model, str) else model, _MODEL_KEYS, "")
    seeds, overrides = _seeds(own, plan), _overrides(plan) | _overrides(own)
    budget = Budget(steps) if steps else parse_section(Budget, plan.get("budget"), "budget")
    pretraining = _training(own.get("recipe"), overrides, budget, {}, load)
    return Entry(name, seeds, pretraining, _trials(own, plan, pretraining.resolved.to_dict(), data, steps, load))


def _seeds(own: dict[str, Any], plan: dict[str, Any]) -> list[int]:
    seeds = own.get("seeds", plan.get("seeds", [0]))
    numbers = isinstance(seeds, list) and all(type(seed) is int and seed >= 0 for seed in seeds)
    if not (numbers and 0 < len(seeds) == len(set(seeds))):
        raise UserError(f"seeds is {seeds!r}; list different whole numbers, as in [0, 1, 2]")
    return seeds


def _trials(
    own: dict[str, Any],
    plan: dict[str, Any],
    model: dict[str, Any],
    data: dict[str, str],
    steps: int | None,
    load: _Load,
) -> list[Trial]:
    own_tasks = require_mapping(own.get("tasks"), "tasks")
    require_known(own_tasks, plan["tasks"], "tasks.", "task")
    trials = []
    for task, common in plan["tasks"].items():
        with _within(f"tasks.{task}"):
            parts = [_section(part, _TASK_KEYS, "") for part in (common, own_tasks.get(task))]
            trials.append(_trial(task, parts, model, data, steps, load))
    return trials


def _trial(
    task: str, parts: list[dict[str, Any]], model: dict[str, Any], data: dict[str, str], steps: int | None, load: _Load
) -> Trial:
    """A model's own keys, the second of `parts`, go over the task's."""
    common, own = parts
    keys = common | own
    data = data | _data(common.get("data"), "data.") | _data(own.get("data"), "data.")
    if "test_shards" not in data:
        raise UserError("there are no shards to score; add --test_shards")
    settings = require_mapping(common.get("settings"), "settings") | require_mapping(own.get("settings"), "settings")
    parse_section(TaskConfig, settings | {"name": task}, "settings")
    published = None if keys.get("published") is None else Published.parse(keys["published"])
    if (recipe := keys.get("recipe")) is None:
        return Trial(task, None, settings, data, published)
    _require_shards(data)
    budget = parse_section(Budget, keys.get("budget"), "budget")
    tuning = _training(recipe, _overrides(common) | _overrides(own), budget, model, load)
    if not tuning.resolved.task or tuning.resolved.task.name != task:
        raise UserError(f"{recipe} does not fine-tune for {task}; use finetune/{task}")
    return Trial(task, replace(tuning, steps=min(tuning.steps, steps or tuning.steps)), settings, data, published)


def _training(recipe: Any, overrides: dict[str, Any], budget: Budget, model: dict[str, Any], load: _Load) -> Training:
    if not isinstance(recipe, str):
        raise UserError(f"recipe is {recipe!r}; name a shipped recipe such as univl/small, or a YAML file")
    resolved = load(recipe, overrides, lambda: copy.deepcopy(model))
    return Training(recipe, overrides, budget.steps_for(resolved), resolved)


def _overrides(section: dict[str, Any]) -> dict[str, Any]:
    overrides = flatten(require_mapping(section.get("overrides"), "overrides"))
    for key in overrides:
        if key in _SET_BY_THE_PLAN:
            raise UserError(f"the plan sets {key} itself; use its `{_SET_BY_THE_PLAN[key]}` key")
        if not re.fullmatch(r"\w+\.[^=\s]+", key):
            raise UserError(f"the override {key!r} is not a dotted recipe key, such as model.dropout")
    return overrides


def _data(values: Any, prefix: str) -> dict[str, str]:
    return {key: str(value) for key, value in _section(values, DATA_KEYS, prefix).items() if value is not None}


def _section(values: Any, keys: tuple[str, ...], prefix: str) -> dict[str, Any]:
    section = require_mapping(values, prefix.rstrip(".") or "it")
    require_known(section, keys, prefix, "plan key")
    return section


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"in {place}: {error}") from None
