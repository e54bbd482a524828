"""The page that shows what a view kept and dropped: the scores' histogram, and examples with their pictures."""

import random
from collections import Counter, defaultdict
from contextlib import closing
from functools import partial
from html import escape
from typing import Any, NamedTuple

import numpy as np

from datamodules.batches.clips import span_of
from datamodules.core.errors import BadSample
from datamodules.core.record import Span
from datamodules.media import open_video
from datamodules.workers.parallel import ordered_map
from pipeline.corpus.curation.selection import Fate, Selection, Verdict
from pipeline.corpus.html import document, image

_SHOWN, _FRAMES, _SIDE, _BINS = 12, 3, 96, 50
_KEPT, _MOVED, _LOW = "Captions that were kept", "Captions that were moved", "Captions whose score is too low"
_HEADINGS = {
    Fate.DUPLICATE: "Duplicates",
    Fate.IN_TEST_SET: "Videos that are in a test set",
    Fate.OFF_TOPIC: "Videos that do not fit the query",
    Fate.OTHER_CATEGORY: "Videos of other categories",
    Fate.UNREADABLE: "Videos that cannot be read",
}
_STYLE = """
h2 { font-size: 1.1rem; border-top: 2px solid #ccc; padding-top: 1rem } svg { max-width: 44rem; font-size: 12px }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(292px, 1fr)); gap: 1.2rem }
figure { margin: 0; overflow-wrap: anywhere } small { display: block; color: #555 } img { margin-right: 1px }
"""


class _Clip(NamedTuple):
    label: str
    number: int
    span: Span | None
    """None for the whole video."""


class _Example(NamedTuple):
    text: str
    note: str
    clips: list[_Clip]


class Examples:
    """A few for each heading, drawn evenly from all that are offered."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.drawn: defaultdict[str, list[tuple[Verdict, int | None]]] = defaultdict(list)
        self._rng = random.Random(0)

    def offer(self, verdict: Verdict) -> None:
        if verdict.fate in _HEADINGS:
            self._offer(_HEADINGS[verdict.fate], (verdict, None))
            return
        for index, one in enumerate(verdict.captions):
            self._offer(_LOW if not one.passes else _MOVED if one.shift else _KEPT, (verdict, index))

    def _offer(self, heading: str, example: tuple[Verdict, int | None]) -> None:
        self.counts[heading] += 1
        if len(drawn := self.drawn[heading]) < _SHOWN:
            drawn.append(example)
        elif (place := self._rng.randrange(self.counts[heading])) < _SHOWN:
            drawn[place] = example


def page(selection: Selection, report: dict[str, Any], scorer: str, examples: Examples, workers: int) -> str:
    headings = [heading for heading in (_KEPT, _MOVED, _LOW, *_HEADINGS.values()) if examples.counts[heading]]
    shown = {heading: [_example(selection, *one) for one in examples.drawn[heading]] for heading in headings}
    clips = [clip for some in shown.values() for example in some for clip in example.clips]
    with closing(ordered_map(partial(_pictures, selection), clips, workers)) as results:
        pictures = {clip: html for clip, html in zip(clips, results, strict=True) if isinstance(html, str)}
    body = [
        f"<p>The view keeps {report['kept_videos']:,} of {report['videos']:,} videos, and "
        f"{report['kept_captions']:,} of {report['captions']:,} captions. The examples are drawn at random.</p>"
    ]
    if report["captions"] and (chart := _histogram(selection)):
        body.append(f"<h2>Scores from {escape(scorer)}</h2>{chart}")
    for heading, some in shown.items():
        figures = "".join(_figure(example, pictures) for example in some)
        body.append(f"<h2>{heading} ({examples.counts[heading]:,})</h2><section>{figures}</section>")
    return document(f"Curation of {selection.source.location}", _STYLE, "\n".join(body))


def _example(selection: Selection, verdict: Verdict, index: int | None) -> _Example:
    record = verdict.record
    if record is None or index is None:
        clips = [_Clip("", verdict.number, None)] * (verdict.fate != Fate.UNREADABLE)
        if verdict.fate in (Fate.DUPLICATE, Fate.IN_TEST_SET):
            clips.append(_Clip("The other", int(selection.originals[verdict.number]), None))
        return _Example(record.video_id if record else verdict.key, verdict.reason, clips)
    caption, score, shift, _ = verdict.captions[index]
    clips = [_Clip("", verdict.number, span := span_of(caption, record.duration))]
    if shift:
        clips.append(_Clip(f"Before it moved by {shift:+g} s", verdict.number, (span[0] - shift, span[1] - shift)))
    scored = "" if score is None else f", score {score:.3f}"
    return _Example(caption.text, f"{record.video_id}, {span[0]:g} to {span[1]:g} s{scored}", clips)


def _figure(example: _Example, pictures: dict[_Clip, str]) -> str:
    strips = "".join(f"<small>{clip.label}</small>{pictures[clip]}" for clip in example.clips if pictures.get(clip))
    text = f'<figcaption dir="auto">{escape(example.text)}<small>{escape(example.note)}</small></figcaption>'
    return f"<figure>{strips}{text}</figure>"


def _pictures(selection: Selection, clip: _Clip) -> str:
    shards, stored = selection.locate(clip.number)
    if shards.video is None:
        return ""
    try:
        start, end = clip.span or (0, stored.record.duration)
        with open_video(stored.video_file()) as video:
            frames = video.frames_at(start + (np.arange(_FRAMES) + 0.5) * (end - start) / _FRAMES, _SIDE)
    except BadSample:
        return ""
    return "".join(image(frame, "frame") for frame in frames)


def _histogram(selection: Selection) -> str:
    """The scores are read twice, as all of them may not fit in memory."""
    shards = range(len(selection.source.shards)) if selection.has_scores else ()
    ends = [(s.min(), s.max()) for shard in shards if len(s := selection.scores(shard)[0].values)]
    if not ends:
        return ""
    edges = np.histogram_bin_edges(np.concatenate([np.ravel(ends), selection.mismatched]), _BINS)
    kept, dropped = np.zeros((2, _BINS))
    for shard in shards:
        scores, _, passes = (column.values for column in selection.scores(shard))
        kept, dropped = kept + np.histogram(scores[passes], edges)[0], dropped + np.histogram(scores[~passes], edges)[0]
    others = np.histogram(selection.mismatched, edges)[0] * (kept + dropped).sum() / max(1, len(selection.mismatched))
    scale, width = 180 / max((kept + dropped).max(), others.max()), 600 / _BINS
    marks = [
        f'<rect x="{20 + width * n:g}" y="{200 - (below + count) * scale:.1f}" width="{width - 1:g}" '
        f'height="{count * scale:.1f}" fill="{colour}"><title>{count:,.0f} from {edges[n]:.3g}</title></rect>'
        for n in range(_BINS)
        for below, count, colour in ((0, dropped[n], "#d9480f"), (dropped[n], kept[n], "#1971c2"))
        if count
    ]
    marks += [
        f'<text x="{20 + width * n:g}" y="216" text-anchor="middle">{edges[n]:.2g}</text>' for n in range(0, 51, 10)
    ]
    legend = "Blue captions pass" + ("." if selection.min_score is None else f", with {selection.min_score:g} or more.")
    if others.any():
        points = " ".join(f"{20 + width * (n + 0.5):g},{200 - count * scale:.1f}" for n, count in enumerate(others))
        marks.append(f'<polyline points="{points}" fill="none" stroke="#333" stroke-dasharray="4 3"/>')
        legend += " The dashed line shows how clips score with the captions of other videos."
    return f'<svg viewBox="0 0 640 224" role="img" aria-label="Histogram">{"".join(marks)}</svg><p>{legend}</p>'
