"""Everything that a user's program may name. `python -m tests.compatibility.surface` pins it as released."""

import argparse
import dataclasses
import inspect
import json
from pathlib import Path

import datamodules
import launch
import pipeline
from launch import arguments
from pipeline.config.sections import FORMER_STAGE_KEYS
from pipeline.config.task import TASKS, TaskConfig
from pipeline.models.common.registry import ARCHITECTURES
from pipeline.recipe_loading import shipped_recipes

PINNED = Path(__file__).with_name("released.json")
OURS = ("datamodules", "pipeline")


def surface():
    """Lists of words by name. A callable's are its parameters, with `=` if optional and `*` if keyword-only."""
    found = {"tasks": list(TASKS), "formats": list(arguments.FORMATS), "recipes": shipped_recipes()}
    for package in (datamodules, pipeline):
        for name in package.__all__:
            found |= _callables(f"{package.__name__}.{name}", getattr(package, name))
    for command, (add_arguments, _) in arguments._COMMANDS.items():
        add_arguments(parser := arguments._Parser(print_config=None))
        actions = [action for action in parser._actions if action.help != argparse.SUPPRESS]
        found[f"vidlang {command}"] = [flag for action in actions for flag in action.option_strings or [action.dest]]
    sections = {"task": TaskConfig}
    for model in ARCHITECTURES:
        recipe = pipeline.load_recipe(f"{model}/tiny")
        sections |= {f"{model} model": recipe.model, f"{model} data": recipe.data}
    sections |= {
        name: getattr(recipe, name) for name in ("video", "optimizer", "trainer", "checkpoint", "wandb", "added")
    }
    sections["stages"] = next(iter(recipe.stages.values()))
    found |= {f"keys of {name}": [f.name for f in dataclasses.fields(keys)] for name, keys in sections.items()}
    found["keys of stages"] += FORMER_STAGE_KEYS
    return found | {f"modules of {package.__name__}": _modules(package) for package in (datamodules, pipeline, launch)}


def _modules(package):
    root = Path(package.__file__).parent
    files = [".".join(file.relative_to(root).with_suffix("").parts) for file in root.rglob("[!_]*.py")]
    return sorted({*files, *package._moved.PATHS})


def breaks(released, current):
    """What a program written against `released` could trip on."""
    for name, words in released.items():
        if name not in current:
            yield f"{name} is gone"
        elif not name.endswith("()"):
            yield from (f"{name} has lost {word}" for word in words if word not in current[name])
        else:
            places = [[word.rstrip("=") for word in some if word[0] != "*"] for some in (words, current[name])]
            if places[1][: len(places[0])] != places[0]:
                yield f"{name} has moved its parameters"
            before, now = ({word.strip("*="): word[-1] == "=" for word in some} for some in (words, current[name]))
            yield from (f"{name} has lost {word}" for word in before if word not in now)
            yield from (f"{name} now needs {w}" for w, optional in now.items() if not optional and before.get(w, True))


def _callables(name, value):
    if not inspect.isclass(value):
        return {f"{name}()": _parameters(value)}
    own = [kind for kind in value.__mro__ if kind.__module__.startswith(OURS)]
    members = {member for kind in own for member in (*vars(kind), *vars(kind).get("__annotations__", ()))}
    public = sorted(member for member in members if member[0] != "_")
    methods = [member for member in public if inspect.isroutine(getattr(value, member, None))]
    found = {name: public} | {f"{name}.{method}()": _parameters(getattr(value, method)) for method in methods}
    return found if issubclass(value, Exception) else found | {f"{name}()": _parameters(value)}


def _parameters(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # A lazy attribute.
        return []
    # A renamed parameter is listed as it was released, and its current name as one more keyword.
    renamed = getattr(function.__init__ if inspect.isclass(function) else function, "former_keywords", {})
    released = {current: former for former, current in renamed.items()}
    return [
        "*" * (p.kind >= p.VAR_POSITIONAL)
        + released.get(p.name, p.name)
        + "=" * (p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        for p in parameters
    ] + [f"*{current}=" for current in released]


if __name__ == "__main__":
    current = surface()
    if PINNED.exists() and (broken := list(breaks(json.loads(PINNED.read_text()), current))):
        raise SystemExit("\n".join(broken))
    PINNED.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in current.items()) + "\n}\n")
