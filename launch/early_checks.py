"""For each command, the checks that need no torch. Each calls the code that words the command's own message."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from datamodules.batches.video_files import VideoFiles
from datamodules.core.errors import UserError
from datamodules.core.files import make_writable_folder, nearest_existing, require_writable
from datamodules.formats import FORMATS, read_annotations
from datamodules.formats.common.files import open_text
from datamodules.io import storage
from datamodules.shards.format.job import Share
from datamodules.shards.format.manifest import MANIFEST_NAME
from datamodules.shards.naming import datasets_in, stores_in
from datamodules.shards.shardset import ShardSet
from datamodules.shards.stores import Store
from datamodules.workers.parallel import require_deadline
from launch.comparing.plan import DATA_KEYS, load_plan
from launch.processes.sharing import share_of_task
from launch.subcommands import slurm, using
from launch.subcommands.corpus import criteria_of
from launch.subcommands.training import overrides_of, require_paths
from pipeline.config.parsing import require_known
from pipeline.config.schema import Recipe
from pipeline.core import naming
from pipeline.models.common.registry import ARCHITECTURES, find_sections
from pipeline.recipe_loading import check_own_keys, parse_recipe
from pipeline.runs.run_folder import CONFIG_NAME, RunFolder, checkpoint_location, require_on_disk

_WEIGHTS_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")


def _train(options: Any) -> None:
    if not options.show_recipe:
        require_paths(options)
        require_on_disk(options.out)
    out = Path(options.out).expanduser().resolve() if options.out and not storage.is_remote(options.out) else None
    has_begun = bool(out and (out / CONFIG_NAME).exists())
    recipe = _recipe(options.recipe, overrides_of(options), options.init, init_may_be_gone=has_begun)
    if options.show_recipe:
        return
    for shards in (options.shards, options.val_shards):
        _shards(shards, whole=True)
    if out and (options.dry_run or "scheduler" in options):
        make_writable_folder(nearest_existing(out))
    elif out:
        require_writable(out)
    # A run that has a checkpoint of its own never reads --init.
    if recipe and out and not has_begun and not _may_hold_a_model(recipe.checkpoint.folder or str(out)):
        _model(options.init)


def _launch(options: Any) -> None:
    if options.recipe == "doctor":
        return
    if not (options.dry_run or options.show_recipe):
        require_paths(options)
        slurm.require_sbatch()
    _train(options)


def _over_shards(options: Any) -> None:
    Share(**share_of_task(options.rank, options.world_size, os.environ))
    require_deadline(options.decode_deadline)
    _shards(options.shards)
    naming.require_device(options.device)
    require_writable(Path(options.out))


def _curate(options: Any) -> None:
    criteria_of(options)
    _over_shards(options)
    for shards in options.test_shards or ():
        _shards(shards)


def _extract(options: Any) -> None:
    _over_shards(options)
    if options.backbone == "verbs" and options.verbs and not Path(options.verbs).exists():
        with open_text(Path(options.verbs)):
            pass
    if options.backbone == "caption_file" and options.annotations:
        format, annotations, videos = options.format or "table", Path(options.annotations), Path(options.videos or ".")
        if not (format in FORMATS and annotations.exists() and videos.is_dir()):
            read_annotations(format, annotations, videos)
    # These two take a Hub name or a folder, and that one none at all.
    takes_a_file = options.backbone not in ("detr", "captioner", "colours") and "+" not in options.backbone
    if takes_a_file and (options.weights or "").endswith(_WEIGHTS_SUFFIXES):
        naming.require_weights_file(options.weights)


def _vocabulary(options: Any) -> None:
    _recipe(options.recipe, options.overrides)
    _shards(options.shards)
    naming.require_absent(Path(options.out))
    require_writable(Path(options.out).parent)


def _preview(options: Any) -> None:
    recipe = _recipe(options.recipe, options.overrides, options.init)
    if recipe and options.stage:
        require_known([options.stage], recipe.stages, "", "stage")
    naming.require_page(Path(options.out))
    require_writable(Path(options.out).parent)
    _shards(options.shards)
    _model(options.init)


def _fetch(options: Any) -> None:
    _recipe(options.recipe, options.overrides)


def _bench(options: Any) -> None:
    _recipe(options.recipe, options.overrides, options.init)
    if options.shards:
        _shards(options.shards)
        _model(options.init)


def _evaluate(options: Any) -> None:
    using.evaluation_keys(options)
    naming.require_device(options.device)
    if options.out:
        naming.require_no_result(Path(options.out))
        require_writable(Path(options.out))
    _shards(options.shards, whole=True)
    _model(options.model)


def _search(options: Any) -> None:
    _model(options.model)
    naming.require_device(options.device)
    if not all(Path(video).exists() for video in options.videos):
        VideoFiles.of(options.videos)


def _caption(options: Any) -> None:
    using.caption_keys(options)
    _search(options)


def _compare(options: Any) -> None:
    data = {key: options[key] for key in DATA_KEYS}
    plan = load_plan(options.plan, data, options.steps, parse_recipe, options.weights, find=_model)
    trials = [trial for entry in plan.entries for trial in entry.trials]
    used = [trial.data.get(key) for trial in trials for key in (DATA_KEYS if trial.tuning else ["test_shards"])]
    for shards in dict.fromkeys([plan.shards, *used]):
        _shards(shards)
    if not (options.dry_run or options.slurm_job):
        require_writable(Path(options.out).expanduser().resolve())


def _export(options: Any) -> None:
    _model(options.run)
    _export_folder(Path(options.out))


def _initialise(options: Any) -> None:
    _recipe(options.recipe, options.overrides)
    _shards(options.shards)
    _export_folder(Path(options.out))


def _objectives(options: Any) -> None:
    _model(options.run)
    _shards(options.shards)


def _prune(options: Any) -> None:
    _model(options.model)
    _shards(options.shards)
    _export_folder(Path(options.out))


def _subset(options: Any) -> None:
    _shards(options.shards)
    require_writable(Path(options.out))


def _import(options: Any) -> None:
    if not naming.tensorflow_prefix(Path(options.checkpoint)):
        naming.require_weights_file(Path(options.checkpoint))
    with suppress(ImportError):
        find_sections(options.model)
    _export_folder(Path(options.out))


def _demo(options: Any) -> None:
    require_known([options.model], ARCHITECTURES, "", "architecture")
    require_writable(Path(options.out))


CHECKS: dict[str, Callable[[Any], None]] = {
    "train": _train,
    "launch": _launch,
    "transcribe": _over_shards,
    "curate": _curate,
    "extract": _extract,
    "vocabulary": _vocabulary,
    "preview": _preview,
    "fetch": _fetch,
    "bench": _bench,
    "evaluate": _evaluate,
    "parameters": _bench,
    "index": _search,
    "search": _search,
    "caption": _caption,
    "compare": _compare,
    "initialise": _initialise,
    "objectives": _objectives,
    "prune": _prune,
    "subset": _subset,
    "export": _export,
    "import": _import,
    "demo": _demo,
}


class _Inherits(Exception):
    """The recipe takes its model from saved weights."""


def _recipe(
    name: str, overrides: dict[str, str], init: str | None = None, init_may_be_gone: bool = False
) -> Recipe | None:
    """None if it takes torch to know all of it: its model is a saved one, or a plug-in's."""

    def inherited() -> dict[str, Any]:
        if init:
            raise _Inherits
        return {}

    with suppress(ImportError):
        try:
            return parse_recipe(name, overrides, inherited)
        except _Inherits:
            if not init_may_be_gone:
                _model(init)
            check_own_keys(name, overrides, _architecture_of(Path(init or "").expanduser()))
    return None


def _architecture_of(model: Path) -> str | None:
    with suppress(UserError, OSError, ValueError, LookupError, TypeError):
        if (model / naming.WEIGHTS_NAME).is_file():
            return json.loads((model / naming.CONFIG_NAME).read_bytes())["architecture"]
        return (RunFolder(model).read_config() or {})["architecture"]
    return None


def _shards(location: str | None, whole: bool = False) -> None:
    """Opens them only where that reads nothing but local manifests, or fails before any tar is indexed."""
    if location is None:
        return
    named = {dataset.pattern: stores_in(dataset.pattern) for dataset in datasets_in(location)}
    if all(map(_is_prepared, {store for some in named.values() for store, _ in some})):
        shards = ShardSet(location)
        if whole:
            shards.require_whole()
        return
    for pattern, some in named.items():
        if any(_is_absent(store, name) for store, name in some):
            ShardSet(pattern)


def _is_prepared(store: Store) -> bool:
    manifest = Path(store.locate(MANIFEST_NAME))
    return not store.is_remote and manifest.is_file() and b'"vidlang-shards"' in manifest.read_bytes()


def _is_absent(store: Store, name: str | None) -> bool:
    return not store.is_remote and not (Path(store.locate(name)).exists() if name else store.tar_names())


def _model(path: str | None) -> None:
    if path is None:
        return
    if naming.is_hub_name(path):
        naming.download(path, [naming.CONFIG_NAME])
    elif not _may_hold_a_model(path):
        raise naming.no_model_at(path)


def _may_hold_a_model(path: str) -> bool:
    if storage.is_remote(location := storage.absolute(path)) or naming.is_lightning_checkpoint(location):
        return True
    if any(Path(location, name).exists() for name in (naming.WEIGHTS_NAME, naming.TOKENIZER_NAME, "state.json")):
        return True
    checkpoints = checkpoint_location(location)
    return storage.is_remote(checkpoints) or any(Path(checkpoints).glob("step-*"))


def _export_folder(out: Path) -> None:
    naming.require_no_export(out)
    require_writable(out)
