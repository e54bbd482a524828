"""`evaluate`, `index`, `search` and `caption`: the commands that use a trained model."""

from __future__ import annotations

import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datamodules.core.errors import UserError
from datamodules.core.files import json_text
from launch.processes.local import run_ranks
from pipeline.core.naming import is_index

if TYPE_CHECKING:
    from datamodules.shards.format.writer import Problem
    from pipeline.tasks.evaluation import Result

log = logging.getLogger("vidlang")

_OTHER_EXTRACTOR, _VIDEO_WEIGHTS = "video.allow_other_extractor", "video.weights"


def evaluate_command(options: Any) -> int:
    if options.devices > 1 and "RANK" not in os.environ:
        return run_ranks(options.arguments, options.devices)
    import torch.distributed as dist

    from pipeline.tasks.evaluation import evaluate

    sections = evaluation_keys(options)
    result = evaluate(
        options.task,
        options.model,
        options.shards,
        sections["task"],
        best=options.best,
        device=options.device,
        workers=options.workers,
        batch_size=options.batch_size,
        allow_other_extractor=sections["video"].get("allow_other_extractor", False),
        out=options.out,
        wandb=sections["wandb"],
        video_weights=video_weights_of(options),
        speed=options.speed,
    )
    if dist.is_initialized():
        dist.destroy_process_group()
    _warn_of(result.unreadable, "score")
    if os.environ.get("RANK", "0") == "0":
        print(json_text(result.to_dict()) if options.json else result_table(result))
    return 0


def result_table(result: Result) -> str:
    """Scores that share a prefix, such as `video_to_text/`, make one block."""
    unreadable = f" ({len(result.unreadable)} unusable videos left out)" if result.unreadable else ""
    lines = [f"{result.task}: {result.queries} examples over {result.clips} clips{unreadable}"]
    blocks: dict[str, list[str]] = {}
    for name in result.scores:
        blocks.setdefault(name.rpartition("/")[0], []).append(name)
    digits = 3 if result.task in ("captioning", "regression") else 1
    for prefix, names in blocks.items():
        rows = [("", [name.rpartition("/")[2] for name in names])]
        for label, values in (("model", result.scores), ("chance", result.chance)):
            rows.append((label, [f"{values[name]:.{digits}f}" if name in values else "-" for name in names]))
        widths, indent = [max(8, len(title) + 2) for title in rows[0][1]], "  " * bool(prefix)
        lines += [prefix.replace("_", " ")] * bool(prefix)
        lines += [f"{indent + label:8}" + "".join(map(str.rjust, cells, widths)) for label, cells in rows]
    lines.append(f"Chance is {result.baseline}.")
    if speed := result.protocol.get("examples_per_second"):
        lines.append(
            f"The model has {result.protocol['parameters']:,} parameters, and takes {speed:.1f} examples a second."
        )
    return "\n".join(lines)


def index_command(options: Any) -> None:
    from pipeline.hub.search_index import SearchIndex

    skipped: list[Problem] = []
    added = _model(options).index(videos_of(options), options.out, skipped)
    _warn_of(skipped, "read")
    if not (total := len(SearchIndex(options.out))):
        raise UserError(f"none of the videos could be read, so {options.out} is empty")
    facts = {"added": added, "videos": total, "unreadable": [*map(asdict, skipped)]}
    print(json_text(facts) if options.json else f"Added {added} videos to {options.out}, which now has {total}")


def search_command(options: Any) -> None:
    skipped: list[Problem] = []
    found = _model(options).search(options.query, videos_of(options), options.top, options.method, skipped)
    _print(options, [one._asdict() for one in found], [f"{score:8.3f}  {video}" for video, score in found], skipped)


def caption_command(options: Any) -> None:
    skipped: list[Problem] = []
    written = _model(options).named_captions(videos_of(options), skipped, **caption_keys(options))
    rows = [{"video": video, "caption": caption} for video, caption in written]
    _print(options, rows, [f"{video}\t{caption}" for video, caption in written], skipped)


def _model(options: Any) -> Any:
    from pipeline.inference import load

    file = video_weights_of(options)
    return load(options.model, best=options.best, device=options.device, workers=options.workers, video_weights=file)


def video_weights_of(options: Any) -> str | None:
    """A command that takes recipe keys finds it among those."""
    return options.overrides.get(_VIDEO_WEIGHTS, options[_VIDEO_WEIGHTS])


def videos_of(options: Any) -> Any:
    from datamodules.shards.format.manifest import MANIFEST_NAME
    from datamodules.shards.shardset import ShardSet

    first, *others = options.videos
    if not others and is_index(first):
        return first
    return ShardSet(first) if not others and (Path(first) / MANIFEST_NAME).is_file() else options.videos


def _print(options: Any, rows: list[dict[str, Any]], lines: list[str], skipped: list[Problem]) -> None:
    _warn_of(skipped, "read")
    print(json_text({"videos": rows, "unreadable": [*map(asdict, skipped)]}) if options.json else "\n".join(lines))


def _warn_of(problems: list[Problem], verb: str) -> None:
    for problem in problems:
        log.warning(f"could not {verb} {problem.key}: {problem.reason}")


def evaluation_keys(options: Any) -> dict[str, dict[str, Any]]:
    return _sections(options.overrides, "task.", "wandb.", _OTHER_EXTRACTOR, _VIDEO_WEIGHTS)


def caption_keys(options: Any) -> dict[str, Any]:
    return _sections(options.overrides, "task.", _VIDEO_WEIGHTS)["task"]


def _sections(overrides: dict[str, str], *allowed: str) -> dict[str, dict[str, Any]]:
    from pipeline.config.parsing import typed_values
    from pipeline.config.sections import VideoConfig, WandbConfig
    from pipeline.config.task import TaskConfig

    sections: dict[str, dict[str, str]] = {prefix.partition(".")[0]: {} for prefix in allowed}
    for key, value in overrides.items():
        if not key.startswith(allowed):
            choices = ", ".join(f"--{prefix}{'KEY' * prefix.endswith('.')}" for prefix in allowed)
            raise UserError(f"--{key} is fixed by the trained model; this command takes {choices}")
        section, _, name = key.partition(".")
        sections[section][name] = value
    classes = {"task": TaskConfig, "wandb": WandbConfig, "video": VideoConfig}
    return {name: typed_values(classes[name], values, name) for name, values in sections.items()}
