"""50Salads (Stein and McKenna, 2013): the authors' files of clock values, or the one label a frame of MS-TCN."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Label, Source
from datamodules.formats.common.classes import Classes
from datamodules.formats.common.drafts import Draft, Drafts
from datamodules.formats.common.files import read_lines
from datamodules.formats.common.locating import annotation_files, needed_file, side_file, side_files
from datamodules.formats.common.rows import read_matches
from datamodules.formats.common.splits import fold_names, in_split, refuse_split
from datamodules.formats.common.videos import VideoFolder

_FPS = 30
_SUFFIX = "-activityAnnotation.txt"
_PHASE = re.compile(r"(.+)_(?:prep|core|post)")
_BACKGROUND = ("action_start", "action_end")


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    paths = annotation_files(annotations, None, f"*{_SUFFIX}" if _is_original(annotations) else "rgb-*.txt")
    names = side_file(annotations, "mid_level_actions.txt")
    entries = enumerate(read_lines(names)) if names else ()
    actions = Classes("action", names, ((name, name, index) for index, (_, name) in entries))
    bundles = side_files(annotations, "*.split?.bundle") if split else []
    if not bundles:
        refuse_split(split, annotations, "or put its train.split1.bundle and the like with it")
    listed = {line for path in in_split(split, bundles, _splits_of, annotations) for _, line in read_lines(path)}
    drafts = Drafts()
    for path in paths:
        if not (session := re.search(r"\d+-\d+", path.name)):
            raise UserError(f"{path} does not tell its video; keep the distributed name, such as 01-1{_SUFFIX}")
        if split is None or f"rgb-{session[0]}.txt" in listed:
            draft = drafts[f"rgb-{session[0]}"]
            if _is_original(path):
                frames = _read_clocked(path, needed_file(annotations, f"timestamps-{session[0]}.txt"), draft)
            else:
                frames = [(where, name, frame, frame + 1) for frame, (where, name) in enumerate(read_lines(path))]
            for where, name, first, stop in _joined(frames):
                label = Label(name, "action") if name in _BACKGROUND else actions.label(where, name)
                draft.label(where, label, (first / _FPS, stop / _FPS))
    return drafts.sources(VideoFolder(videos, usual=".avi"))


def _is_original(annotations: Path) -> bool:
    if annotations.is_dir():
        return bool(side_files(annotations, f"*{_SUFFIX}")) or not side_files(annotations, "rgb-*.txt")
    return not annotations.name.lower().startswith("rgb-")


def _read_clocked(path: Path, timestamps: Path, draft: Draft) -> list[tuple[str, str, int, int]]:
    """Add the activities and the phases, and return each phase's action with its frames.

    The camera's clock does not start with the video, so only the list of each frame's clock value gives the times.
    """
    clock = [row.integer("clock") for row in read_matches(timestamps, r"(?P<clock>\d+)(?:\s.*)?", "53704269 a.png")]
    if not clock or clock != sorted(clock):
        raise UserError(f"{timestamps} is empty or not in order of time; download it again")
    slack = (clock[-1] - clock[0]) / len(clock)
    phases = []
    for row in read_matches(path, r"(?P<start>\d+)\s+(?P<end>\d+)\s+(?P<name>\S+)", "53704269 76774251 add_oil_prep"):
        values = row.integer("start"), row.integer("end")
        if min(values) < clock[0] - slack or max(values) > clock[-1] + slack:
            raise UserError(f"{row.where}: its clock values lie outside {timestamps}; use that recording's own file")
        first, stop = (bisect_left(clock, value) for value in values)
        phase = _PHASE.fullmatch(row.name("name"))
        draft.label(row.where, Label(row.name("name"), "phase" if phase else "activity"), (first / _FPS, stop / _FPS))
        if phase and first < stop:
            phases.append((row.where, phase[1], first, stop))
    return sorted(phases, key=lambda phase: phase[2])


def _joined(parts: list[tuple[str, str, int, int]]) -> list[tuple[str, str, int, int]]:
    """Parts of one action that touch become one."""
    joined: list[tuple[str, str, int, int]] = []
    for where, name, first, stop in parts:
        if joined and joined[-1][1] == name and first <= joined[-1][3]:
            where, _, first, earlier_stop = joined.pop()
            stop = max(stop, earlier_stop)
        joined.append((where, name, first, stop))
    return joined


def _splits_of(bundle: Path) -> list[str]:
    part, fold = bundle.name.lower().rsplit(".split", 1)
    return fold_names(part, int(fold[0])) if fold[0].isdecimal() else []
