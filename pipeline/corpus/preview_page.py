"""Any collator's samples as HTML, told apart by their arrays' types and their fields' names.

| Field | Shown as |
|---|---|
| uint8 `(..., height, width, 3)` | Frames |
| Integers named `ids`, `labels` or the like | Tokens |
| bool | A mask. One over the words or the frames also marks those |
| Floats | A heat map |
"""

import re
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from html import escape
from typing import Any, NamedTuple

import numpy as np

from datamodules.core.record import Record
from datamodules.datamodule import Skip
from pipeline.corpus.html import document, image
from pipeline.tokenizer import TextTokenizer

_TOKEN_FIELDS = re.compile(r"(?!visual_)(\w+_)?ids|(?!action_)(\w+_)?labels|sentences|other_time")
_WORD_MASKS, _FRAME_MASKS = ("selected_words", "selected"), ("selected_frames", "masked_frames", "hidden_actions")
_MOST_FRAMES, _MOST_NUMBERS, _MOST_CAPTIONS, _MOST_COLUMNS = 64, 64, 8, 512
_STYLE = """
h2 { font-size: 1.05rem; margin: 0 } h2, dd, li { overflow-wrap: anywhere }
article { border-top: 2px solid #ccc; padding: 1rem 0 } ul { color: #555; margin: .3rem 0 .8rem }
dl { display: grid; grid-template-columns: 9rem minmax(0, 1fr); gap: .25rem .75rem; margin: 0 }
dl dl { grid-template-columns: 8rem minmax(0, 1fr) } dt { color: #555 } dd { margin: 0 }
dd > div + div { border-top: 1px dashed #ccc; margin-top: .4rem; padding-top: .4rem }
img { image-rendering: pixelated; vertical-align: top } img.heat { width: 100%; min-height: 2rem; max-height: 8rem }
.row { display: inline-flex; flex-wrap: wrap; gap: 1px; border: 3px solid transparent } .row img { height: 96px }
.row.chosen { border-color: #d9480f } .token { background: #eee; border-radius: 3px; padding: 0 .25rem }
.token.chosen { background: #ffd8a8; outline: 1px solid #d9480f } .mask { color: #d9480f; letter-spacing: 2px }
"""


class Previewed(NamedTuple):
    record: Record
    sample: Any


def page(title: str, facts: str, samples: Sequence[Previewed], skips: Sequence[Skip], tokenizer: TextTokenizer) -> str:
    skipped = "".join(f"<li>Replaced {escape(skip.key)}: {escape(skip.reason)}</li>" for skip in skips)
    articles = "".join(_article(one, tokenizer) for one in samples)
    legend = "Orange marks what is masked or predicted. Under each id are the record's own captions."
    return document(title, _STYLE, f"<p>{escape(facts)} {legend}</p>\n<ul>{skipped}</ul>\n{articles}")


def _article(one: Previewed, tokenizer: TextTokenizer) -> str:
    record = one.record
    lines = [
        caption.text if caption.start is None else f"{caption.start:g} to {caption.end:g} s: {caption.text}"
        for caption in record.captions[:_MOST_CAPTIONS]
    ]
    if len(record.captions) > _MOST_CAPTIONS:
        lines.append(f"and {len(record.captions) - _MOST_CAPTIONS} more")
    captions = "".join(f"<li>{escape(line)}</li>" for line in lines)
    heading = f"<h2>{escape(record.video_id)} ({record.duration:.1f} s)</h2>"
    return f"<article>{heading}<ul>{captions}</ul><dd>{_shown('', one.sample, {}, tokenizer)}</dd></article>\n"


def _shown(name: str, value: Any, beside: dict[str, Any], tokenizer: TextTokenizer) -> str:
    if (members := _members(value)) is not None:
        rows = ((key, _shown(key, item, members, tokenizer)) for key, item in members.items() if key != "key")
        return "<dl>" + "".join(f"<dt>{escape(key)}</dt><dd>{html}</dd>" for key, html in rows if html) + "</dl>"
    if name.startswith("mismatch") and isinstance(value, float):
        return "takes the text of another video in its group"
    if isinstance(value, list | tuple) and not all(isinstance(item, int) for item in value):
        return "".join(f"<div>{html}</div>" for item in value if (html := _shown(name, item, {}, tokenizer)))
    if not isinstance(value, np.ndarray):
        return "" if value is None else escape(str(value))
    if not value.size:
        return "none"
    if value.dtype == np.uint8 and value.ndim >= 4 and value.shape[-1] == 3:
        return _frames(value, _marks(value, _FRAME_MASKS, beside))
    if value.dtype == bool:
        return f'<span class="mask">{"".join("■" if flag else "□" for flag in value.flat)}</span>'
    if value.dtype.kind == "f":
        return f"{_heat_map(value)} {value.shape}, from {value.min():.3g} to {value.max():.3g}"
    if value.ndim == 1 and _TOKEN_FIELDS.fullmatch(name):
        return _tokens(value, _marks(value, _WORD_MASKS, beside), tokenizer)
    return " ".join(map(str, value.flat[:_MOST_NUMBERS])) + " …" * (value.size > _MOST_NUMBERS)


def _members(value: Any) -> dict[str, Any] | None:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value if isinstance(value, dict) else value._asdict() if hasattr(value, "_asdict") else None


def _marks(value: np.ndarray, names: Sequence[str], beside: dict[str, Any]) -> np.ndarray:
    # A mask may lie one level down, with the rest of a sample's corruption.
    near = beside | {k: v for item in beside.values() for k, v in (_members(item) or {}).items() if k in names}
    masks = (near[name] for name in names if name in near and np.shape(near[name]) == value.shape[:1])
    return next(masks, np.zeros(len(value), dtype=bool))


def _tokens(ids: np.ndarray, marks: np.ndarray, tokenizer: TextTokenizer) -> str:
    return " ".join(
        f'<span class="token{" chosen" * bool(mark or token == tokenizer.mask_id)}">'
        f"{escape(tokenizer.piece(token)) if token >= 0 else '·'}</span>"
        for token, mark in zip(ids.tolist(), marks, strict=True)
    )


def _frames(rows: np.ndarray, marks: np.ndarray) -> str:
    rows = rows.reshape(len(rows), -1, *rows.shape[-3:])
    step = -(-rows.shape[0] * rows.shape[1] // _MOST_FRAMES)
    kept = rows[:_MOST_FRAMES, ::step]
    strips = (
        f'<span class="row{" chosen" * bool(mark)}">{"".join(image(frame, "frame") for frame in row)}</span>'
        for row, mark in zip(kept, marks, strict=False)
    )
    shown = f"; {kept.shape[0] * kept.shape[1]} frames are shown" * (kept.size < rows.size)
    return f"{''.join(strips)}<br>{len(rows)} x {rows.shape[1]} frames of {rows.shape[3]} x {rows.shape[2]}{shown}"


def _heat_map(values: np.ndarray) -> str:
    rows = np.atleast_2d(values).astype(np.float32)
    rows = rows.reshape(len(rows), -1)
    rows = rows[:, :: -(-rows.shape[1] // _MOST_COLUMNS)]
    return image(np.uint8(255 * (rows - rows.min()) / (np.ptp(rows) or 1)), "heat")
