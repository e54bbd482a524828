"""COCO Captions (Chen et al., 2015) and the region descriptions of Visual Genome (Krishna et al., 2017)."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Source
from datamodules.formats.common.drafts import Draft, Drafts
from datamodules.formats.common.locating import annotation_files
from datamodules.formats.common.rows import read_document, read_entries
from datamodules.formats.common.splits import refuse_split
from datamodules.formats.common.videos import PICTURE_SUFFIXES, VideoFolder


def read_coco(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    drafts = Drafts()
    for path in annotation_files(annotations, split, "captions_*.json"):
        document = read_document(path)
        stems: dict[str, str] = {}
        for picture in document.rows("images"):
            if picture.name("id") in stems:
                raise UserError(f"{picture.where}: the id {picture.name('id')} is repeated; list each picture once")
            stems[picture.name("id")] = stem = posixpath.splitext(posixpath.basename(picture.name("file_name")))[0]
            drafts.setdefault(stem, Draft())
        for row in document.rows("annotations"):
            if (number := row.name("image_id")) not in stems:
                raise UserError(f"{row.where}: {number} is not listed under 'images'; add it or remove its captions")
            drafts[stems[number]].caption(row.where, row.get("caption"))
    return drafts.sources(VideoFolder(videos, PICTURE_SUFFIXES, ".jpg"))


def read_visual_genome(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    """Each phrase becomes a caption of its whole picture. There are five million, so none is held."""
    refuse_split(split, annotations)
    [path] = annotation_files(annotations, None, "region_descriptions.json")
    folder = VideoFolder(videos, PICTURE_SUFFIXES, ".jpg")
    seen: set[str] = set()
    for picture in read_entries(path):
        if (number := picture.optional_name("image_id") or picture.name("id")) in seen:
            raise UserError(f"{picture.where}: the id {number} is repeated; list each picture once")
        seen.add(number)
        draft = Draft()
        for region in picture.rows("regions"):
            draft.caption(region.where, region.get("phrase"))
        yield draft.to_source(number, folder.find(number))
