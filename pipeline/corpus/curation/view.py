"""What `curate` leaves: a line for each caption, a page, a report, and last the shards of the view."""

import json
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from datamodules.core.files import json_text, parse_versioned, publish, published
from datamodules.core.progress import with_progress
from datamodules.shards.format.job import Made, Share
from datamodules.shards.format.writer import Problem
from pipeline.corpus.curation.page import Examples, page
from pipeline.corpus.curation.selection import Fate, Selection, Verdict
from pipeline.corpus.extraction.storing import mirroring

SCORES_NAME, PAGE_NAME, REPORT_NAME = "scores.jsonl", "curation.html", "curation.json"
_FORMAT, _VERSION = "vidlang-curation", 1


@dataclass(frozen=True)
class CurationReport:
    """How many videos and captions `curate` was given, and what became of them."""

    videos: int
    captions: int
    kept_videos: int = 0
    kept_captions: int = 0
    moved_captions: int = 0
    """Of those that were kept."""
    min_score: float | None = None
    dropped_videos: dict[str, int] = field(default_factory=dict)
    """By reason."""
    is_finished: bool = True
    """False from one of several hosts, which only measure."""

    @classmethod
    def read(cls, out: Path) -> "CurationReport":
        fields = parse_versioned((out / REPORT_NAME).read_bytes(), str(out / REPORT_NAME), _FORMAT, _VERSION)
        return cls(**fields["report"])


def write_view(selection: Selection, out: Path, settings: dict[str, Any], workers: int) -> CurationReport:
    source, examples = selection.source, Examples()
    fates, captions = Counter[Fate](), Counter[str]()
    verdicts = (verdict for shard in range(len(source.shards)) for verdict in selection.verdicts(shard))
    with published(out / SCORES_NAME) as file:
        for verdict in with_progress(verdicts, "Listing", len(source), transient=True):
            fates[verdict.fate] += 1
            examples.offer(verdict)
            for line in _lines(verdict):
                captions.update(all=1, kept=line["kept"], moved=line["kept"] and line["shift"] != 0)
                file.write(f"{json_text(line)}\n".encode())
    dropped = {fate.name.lower(): fates[fate] for fate in Fate if fates[fate] and fate != Fate.KEPT}
    counts = fates[Fate.KEPT], int(captions["kept"]), int(captions["moved"])
    report = CurationReport(len(source), captions["all"], *counts, selection.min_score, dropped)
    publish(out / PAGE_NAME, page(selection, asdict(report), settings["scorer"], examples, workers))
    publish(out / REPORT_NAME, json.dumps({"format": _FORMAT, "version": _VERSION, "report": asdict(report)}, indent=1))

    def make(shards: list[int]) -> Generator[Made | Problem, None, None]:
        return (_made(verdict) for shard in shards for verdict in selection.verdicts(shard))

    mirroring(source, out, settings, make, reads_media=False).run(Share(), "Writing")
    return report


def _lines(verdict: Verdict) -> Iterator[dict[str, Any]]:
    for caption, score, shift, passes in verdict.captions:
        assert verdict.record is not None
        reason = verdict.reason if passes else "its score is too low"
        line = {"video": verdict.record.video_id, "caption": caption.text, "score": score, "kept": not reason}
        yield line | {"start": caption.start, "end": caption.end, "shift": shift, "reason": reason or None}


def _made(verdict: Verdict) -> Made | Problem:
    if verdict.record is None or verdict.fate != Fate.KEPT:
        return Problem(verdict.record.video_id if verdict.record else verdict.key, verdict.reason)
    kept = [one.caption for one in verdict.captions if one.passes]
    if any(one.shift for one in verdict.captions):  # Neighbours in the list must be neighbours in time.
        kept.sort(key=lambda caption: -1.0 if caption.start is None else caption.start)
    return Made(replace(verdict.record, captions=tuple(kept)), {})
