"""TGIF (Li et al., 2016): an address and a sentence on each line. The id is the GIF's name, as in TGIF-QA."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Source
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.locating import annotation_files, folder_of, listed_in_split, side_files
from datamodules.formats.common.tables import read_headerless
from datamodules.formats.common.videos import VideoFolder, strip_video_suffix


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    drafts = Drafts()
    urls: dict[str, str] = {}
    for path in annotation_files(annotations, None, "tgif*.tsv"):
        for row in read_headerless(path, ("url", "sentence")):
            if "://" not in (url := row.name("url")):
                raise UserError(f"{row.where}: {url[:80]!r} is not a GIF's address; check the file and the format")
            urls[_name(url)] = url
            drafts[_name(url)].caption(row.where, row.get("sentence"))
    lists = side_files(annotations, "splits_*.txt")
    if (subfolder := folder_of(annotations) / "splits").is_dir() or annotations.is_dir():
        lists += side_files(annotations if annotations.is_dir() else subfolder, "train.txt", "val.txt", "test.txt")
    listed = listed_in_split(annotations, split, lists)
    folder = VideoFolder(videos, usual=".gif")
    by_url = folder.by_url()
    for name, draft in drafts.only(None if listed is None else map(_name, listed)).items():
        numbered = by_url.get(urls.get(name, ""))
        yield draft.to_source(name, videos / numbered if numbered else folder.find(name))


def _name(url: str) -> str:
    return strip_video_suffix(posixpath.basename(url))
