"""ActivityNet Captions (Krishna et al., 2017). `val_1` and `val_2` are two annotations of the same videos."""

import re
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.locating import annotation_files
from datamodules.formats.common.rows import read_members
from datamodules.formats.common.splits import splits_in_name
from datamodules.formats.common.times import parse_span
from datamodules.formats.common.videos import VideoFolder

_ANNOTATION = re.compile(r"val_[12]")


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    drafts = Drafts()
    for path in annotation_files(annotations, split, "train.json", "val_[12].json", splits_of=_splits_of):
        for video_id, entry in read_members(path):
            spans, sentences = entry.get("timestamps", list), entry.get("sentences", list)
            if len(spans) != len(sentences):
                raise UserError(
                    f"{entry.where}: found {len(spans)} timestamps and {len(sentences)} sentences; give each its span"
                )
            draft = drafts[video_id]
            kind = found[0] if (found := _ANNOTATION.search(path.name.lower())) else None
            for index, (span, sentence) in enumerate(zip(spans, sentences, strict=True)):
                where = f"{entry.where}, sentences[{index}]"
                draft.caption(where, sentence, parse_span(span, where), kind=kind)
    return drafts.sources(VideoFolder(videos), lambda video_id: [video_id.removeprefix("v_")])


def _splits_of(path: Path) -> list[str]:
    return splits_in_name(path) + _ANNOTATION.findall(path.name.lower())
