"""What each command does. Each imports what it needs when it runs."""

from __future__ import annotations

import logging
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datamodules.core.errors import UserError
from datamodules.core.files import json_text
from launch import exit_codes
from launch.processes.sharing import share_of
from launch.subcommands.corpus import curate_command, running_options

if TYPE_CHECKING:
    from datamodules.preparation.checking import CheckReport
    from datamodules.preparation.feature_files import Features
    from datamodules.shards.format.job import WriteReport

log = logging.getLogger("vidlang")

_PROBLEMS_SHOWN = 10


def run_prepare(options: Any) -> None:
    from datamodules.media import Encoding
    from datamodules.preparation.preparing import prepare

    chosen = {key: options[key] for key in ("short_side", "fps", "crf") if options[key] is not None}
    if options.keep_source and (chosen or options.recipe):
        raise UserError("--keep_source does not re-encode, so leave out --for, --short_side, --fps and --crf")
    if options.features and (chosen or options.recipe or options.keep_source):
        raise UserError("--features stores no video, so leave out --for, --keep_source, --short_side, --fps and --crf")
    encoding = Encoding()
    if options.recipe:
        from pipeline.recipe_loading import parse_recipe

        encoding = parse_recipe(options.recipe).video.encoding()
    report = prepare(
        options.format,
        options.annotations,
        options.videos,
        options.out,
        split=options.split,
        columns=_columns(options.columns or []),
        exclude=options.exclude,
        encoding=None if options.keep_source else replace(encoding, **chosen),
        features=_features(options),
        shard_records=options.shard_records,
        shard_megabytes=options.shard_megabytes,
        workers=options.workers,
        decode_deadline=options.decode_deadline,
        **share_of(options.rank, options.world_size, os.environ),
    )
    _print_written(report, options.out)
    if options.format == "videos":
        log.info(f"to caption the videos that have no subtitles, run `vidlang transcribe {options.out} --out DIR`")


def _columns(pairs: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for pair in pairs:
        field, _, column = map(str.strip, pair.partition("="))
        if not field or not column or "=" in column or columns.setdefault(field.lower(), column) != column:
            raise UserError(
                f"cannot use --columns {pair}; name each field once, as in --columns video=id caption=title"
            )
    return columns


def _features(options: Any) -> Features | None:
    from datamodules.preparation.feature_files import Features

    if not options.features:
        if given := [flag for flag in ("extractor", "rate", "array") if options[flag] is not None]:
            raise UserError(f"--{given[0]} describes features; name them with --features, or leave it out")
        return None
    if options.extractor is None or options.rate is None:
        raise UserError("--features needs --extractor, the name of what made them, and --rate, their rows a second")
    return Features(options.features, options.extractor, options.rate, options.array)


def run_extract(options: Any) -> None:
    from pipeline.corpus.extraction.command import extract

    keys = ["weights", "stream", "rate", "size", "window", "regions", "batch_frames"]
    keys += ["verbs", "annotations", "format", "videos", "from_stream"]
    settings: dict[str, Any] = {key: options[key] for key in keys} | running_options(options)
    _print_written(extract(options.shards, options.backbone, options.out, **settings), options.out)


def run_transcribe(options: Any) -> None:
    from pipeline.corpus.transcription.command import transcribe

    settings = {key: options[key] for key in ("model", "language", "into", "beams", "batch_size")}
    settings |= running_options(options)
    _print_written(transcribe(options.shards, options.out, **settings), options.out)


def run_curate(options: Any) -> None:
    curate_command(options)


def run_subset(options: Any) -> None:
    from pipeline.corpus.subsetting import NOT_DRAWN, subset

    report = subset(options.shards, options.out, options.share, options.seed)
    _print_written(replace(report, left_out=[one for one in report.left_out if one.reason != NOT_DRAWN]), options.out)


def _print_written(report: WriteReport, out: str) -> None:
    from datamodules.shards.format.job import LEFT_OUT_NAME

    named = f"{'to be' if report.unfinished_shards else 'all'} named in {Path(out) / LEFT_OUT_NAME}"
    for what, problems in (("videos", report.left_out), ("captions", report.dropped_captions)):
        if problems:
            shown = "".join(f"\n  {problem.key}: {problem.reason}" for problem in problems[:_PROBLEMS_SHOWN])
            log.warning(f"left out {len(problems)} {what}, {named}:{shown}")
    notes = [f"Wrote {report.videos} videos with {report.captions} captions to {report.shards} shards in {out}"]
    if report.left_out:
        notes.append(f"left out {len(report.left_out)} videos")
    if report.excluded:
        notes.append(f"excluded {report.excluded} videos")
    if report.unfinished_shards:
        notes.append(f"other ranks have {report.unfinished_shards} shards to finish, and the last writes the manifest")
    print("; ".join(notes))


def run_vocabulary(options: Any) -> None:
    from pipeline.corpus.visual_words import fit_vocabulary

    words = fit_vocabulary(options.recipe, options.shards, options.out, options.overrides)
    print(f"Wrote {words} visual words to {options.out}")


def run_check(options: Any) -> int:
    from datamodules.preparation.checking import check

    report = check(options.shards, options.workers, options.decode_deadline)
    if options.json:
        print(json_text(asdict(report)))
    else:
        _print_checked(report)
    if report.videos and report.bad_rate <= options.max_bad_rate:
        return 0
    remedy = f", which is over --max_bad_rate {options.max_bad_rate:g}; mend them, or raise that" * bool(report.videos)
    log.warning(f"{100 * report.bad_rate:.3g}% of the records are bad{remedy}")
    return exit_codes.GAVE_UP


def _print_checked(report: CheckReport) -> None:
    print(f"{report.videos} videos, {report.captions} captions and {report.seconds:.0f} s in {report.shards} shards")
    if report.items:
        print(", ".join(f"{count} {name}" for name, count in report.items.items()))
    if report.spreads:
        print(" " * 18 + "".join(f"{title:>10}" for title in ("min", "median", "p95", "max")))
    for name, spread in report.spreads.items():
        print(f"{name.replace('_', ' '):18}" + "".join(f"{value:10g}" for value in asdict(spread).values()))
    for name, extractor in report.streams.items():
        print(f"stream {name}: {extractor}" + ("" if extractor.holds_texts else f", {extractor.rate:g} a second"))
    print(f"{len(report.bad)} bad", *(f"  {problem.key}: {problem.reason}" for problem in report.bad), sep="\n")


def run_preview(options: Any) -> None:
    from pipeline.corpus.previewing import preview

    preview(
        options.recipe,
        options.shards,
        options.out,
        options.overrides,
        samples=options.samples,
        stage=options.stage,
        init=options.init,
    )
    print(f"Wrote {options.samples} samples to {options.out}")


def run_fetch(options: Any) -> None:
    from pipeline.recipe_loading import load_recipe
    from pipeline.training.starting import fetch

    fetched = fetch(load_recipe(options.recipe, options.overrides), backbone=not options.skip_backbone)
    print(f"Fetched {', '.join(fetched)}" if fetched else f"{options.recipe} needs no download")


def run_train(options: Any) -> int:
    from launch.subcommands.training import train_command

    return train_command(options)


def run_status(options: Any) -> None:
    from launch.subcommands.status import status_command

    status_command(options)


def run_launch(options: Any) -> None:
    from launch.subcommands.doctor import launch_doctor
    from launch.subcommands.slurm import launch_command

    if options.recipe == "doctor":
        launch_doctor(options)
    else:
        launch_command(options)


def run_doctor(options: Any) -> int:
    from launch.subcommands.doctor import doctor_command

    return doctor_command(options)


def run_bench(options: Any) -> None:
    from launch.subcommands.benching import bench_command

    bench_command(options)


def run_evaluate(options: Any) -> int:
    from launch.subcommands.using import evaluate_command

    return evaluate_command(options)


def run_compare(options: Any) -> int:
    from launch.comparing.command import compare_command

    return compare_command(options)


def run_index(options: Any) -> None:
    from launch.subcommands.using import index_command

    index_command(options)


def run_parameters(options: Any) -> None:
    from launch.subcommands.benching import parameters_command

    parameters_command(options)


def run_initialise(options: Any) -> None:
    from launch.subcommands.models import initialise_command

    initialise_command(options)


def run_objectives(options: Any) -> None:
    from launch.subcommands.models import objectives_command

    objectives_command(options)


def run_prune(options: Any) -> None:
    from launch.subcommands.models import prune_command

    prune_command(options)


def run_search(options: Any) -> None:
    from launch.subcommands.using import search_command

    search_command(options)


def run_caption(options: Any) -> None:
    from launch.subcommands.using import caption_command

    caption_command(options)


def run_export(options: Any) -> None:
    from pipeline.hub.exporting import export

    model = export(options.run, options.out, best=options.best, video_weights=options["video.weights"])
    print(f"Exported a {model.spec.architecture} that reads {model.spec.extractor} to {options.out}")


def run_import(options: Any) -> None:
    from pipeline.hub.importing import import_checkpoint

    report = import_checkpoint(
        options.model,
        options.checkpoint,
        options.out,
        heads=options.heads,
        tokenizer=options.tokenizer,
        allow_missing=options.allow_missing,
        video_weights=options["video.weights"],
    )
    if report.model.text is None:
        log.warning("the vocabulary is unknown, so the export cannot read text; name it with --tokenizer")
    print(f"Imported a {options.model} that expects features from {report.model.spec.extractor} to {options.out}")
    print(f"Missing: {', '.join(report.missing) or 'none'}\nUnexpected: {', '.join(report.unexpected) or 'none'}")


def run_demo(options: Any) -> int:
    from launch.subcommands.demo import demo
    from launch.subcommands.using import result_table

    result = demo(options.model, Path(options.out), options.steps)
    if result is None:
        return exit_codes.STOPPED
    print(result_table(result))
    return 0
