"""CrossTask (Zhukov et al., 2019): each task's ordered steps, and when the videos of the primary tasks show them."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Label, Source
from datamodules.formats.common.drafts import Draft
from datamodules.formats.common.files import read_lines
from datamodules.formats.common.locating import needed_file, side_file, side_files
from datamodules.formats.common.splits import in_split
from datamodules.formats.common.tables import read_headerless
from datamodules.formats.common.videos import VideoFolder

_TASK_LINES = 5


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    videos_list = needed_file(annotations, "videos.csv") if annotations.is_dir() else annotations
    listed = _read_list(videos_list)
    held_out = _read_list(path) if (path := side_file(annotations, "videos_val.csv")) else {}
    primary = _read_tasks(needed_file(annotations, "tasks_primary.txt"))
    tasks = primary | (_read_tasks(path) if (path := side_file(annotations, "tasks_related.txt")) else {})
    subfolder = videos_list.parent / "annotations"
    timings = {path.name: path for path in side_files(subfolder if subfolder.is_dir() else annotations, "*_*.csv")}

    def splits_of(pair: tuple[str, str]) -> list[str]:
        if split and pair[0] in primary and not held_out:
            needed_file(annotations, "videos_val.csv")
        return ["val" if pair in held_out else "train" if pair[0] in primary else "related"]

    counts = Counter(video_id for _, video_id in listed)
    folder = VideoFolder(videos)
    for task, video_id in in_split(split, listed, splits_of, annotations):
        name, steps = tasks.get(task, (task, ()))
        draft = Draft()
        timing = timings.get(f"{task}_{video_id}.csv")
        if timing or task not in primary:
            draft.label(listed[task, video_id], Label(name, "task"))
        else:
            draft.drop(listed[task, video_id], f"the steps are missing: no annotations/{task}_{video_id}.csv")
        for row in read_headerless(timing, ("step", "start", "end")) if timing else ():
            if not 1 <= (step := row.integer("step")) <= len(steps):
                raise UserError(f"{row.where}: step {step} is not among the task's {len(steps)}; count them from 1")
            draft.label(row.where, Label(steps[step - 1], "step", step - 1), row.span())
        yield draft.to_source(
            video_id if counts[video_id] == 1 else f"{task}_{video_id}", folder.find(video_id), steps=steps
        )


def _read_list(path: Path) -> dict[tuple[str, str], str]:
    rows = read_headerless(path, ("task", "video", "url"))
    return {(str(row.integer("task")), row.name("video")): row.where for row in rows}


def _read_tasks(path: Path) -> dict[str, tuple[str, tuple[str, ...]]]:
    lines = list(read_lines(path))
    tasks = {}
    for first in range(0, len(lines), _TASK_LINES):
        block = [text for _, text in lines[first : first + _TASK_LINES]]
        steps = tuple(step.strip() for step in block[-1].split(","))
        if len(block) < _TASK_LINES or block[3] != str(len(steps)):
            raise UserError(
                f"{lines[first][0]}: cannot read this task; give its id, name, URL, step count and steps on five lines"
            )
        tasks[block[0]] = block[1], steps
    return tasks
