"""`transcribe` and `curate`: the commands that give a set of videos better captions."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from datamodules.core.files import json_text
from launch.processes.sharing import local_rank_of, share_of_task
from pipeline.config.corpus import Criteria

_RUNNING = ("precision", "workers", "device", "devices", "decode_deadline")


def running_options(options: Any) -> dict[str, Any]:
    """How a command that runs a network over shards is to use this host, and which share it takes."""
    os.environ.update(local_rank_of(os.environ))
    return {key: options[key] for key in _RUNNING} | share_of_task(options.rank, options.world_size, os.environ)


def criteria_of(options: Any) -> Criteria:
    return Criteria(
        options.scorer,
        options.min_score,
        options.max_shift,
        options.keep_duplicates,
        tuple(options.category or ()),
        tuple(options.query or ()),
        options.keep_share,
    )


def curate_command(options: Any) -> None:
    from pipeline.corpus.curation.command import curate
    from pipeline.corpus.curation.view import PAGE_NAME

    report = curate(
        options.shards,
        options.out,
        test_shards=options.test_shards or (),
        measurements=options.measurements,
        **asdict(criteria_of(options)),
        **running_options(options),
    )
    if options.json:
        print(json_text(asdict(report)))
    elif not report.is_finished:
        print("Measured this host's share. Once every host has, run the command again on one, with --world_size 1")
    else:
        print(
            f"Kept {report.kept_videos} of {report.videos} videos and {report.kept_captions} of {report.captions} "
            f"captions in {options.out}, and moved {report.moved_captions} of those captions"
        )
        if report.min_score is not None:
            print(f"Captions that score under {report.min_score:g} were dropped")
        for reason, count in report.dropped_videos.items():
            print(f"  {count} videos dropped: {reason.replace('_', ' ')}")
        print(f"See {Path(options.out) / PAGE_NAME}")
