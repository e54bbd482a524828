"""YouCook2 (Zhou et al., 2018): the official JSON, and MIL-NCE's table of the validation clips."""

from collections.abc import Iterator
from pathlib import Path

from datamodules.core.record import Source
from datamodules.formats.common.classes import Classes
from datamodules.formats.common.drafts import Drafts
from datamodules.formats.common.files import content_suffix
from datamodules.formats.common.locating import annotation_files, side_file
from datamodules.formats.common.rows import read_document
from datamodules.formats.common.speech import with_subtitles
from datamodules.formats.common.splits import in_split
from datamodules.formats.common.tables import read_delimited, read_headerless


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    names = side_file(annotations, "label_foodtype.csv")
    entries = read_headerless(names, ("id", "name")) if names else ()
    recipes = Classes("recipe", names, ((row.name("id"), row.name("name"), None) for row in entries))
    drafts = Drafts()
    if content_suffix(annotations) in (".csv", ".tsv"):
        [path] = annotation_files(annotations, split, "*.csv")
        for row in read_delimited(path, ("video_id", "start", "end", "text")):
            draft = drafts[row.name("video_id")]
            draft.caption(row.where, row.get("text"), row.span())
            if row.has("task"):
                draft.label(row.where, recipes.label(row.where, row.name("task")))
        return with_subtitles(drafts, annotations, videos)

    paths = annotation_files(annotations, None, "youcookii_annotations*.json", "yc2_annotations*.json")
    members = (member for path in paths for member in read_document(path).members("database"))
    for video_id, entry in in_split(split, members, lambda member: [member[1].name("subset")], annotations):
        draft = drafts[video_id]
        draft.label(entry.where, recipes.label(entry.where, entry.name("recipe_type")))
        for clip in entry.rows("annotations"):
            if entry.name("subset") == "testing" and not clip.has("sentence"):
                draft.segment(clip.where, clip.pair("segment"), clip.optional_name("id"))
            else:
                draft.caption(clip.where, clip.get("sentence"), clip.pair("segment"))
    return with_subtitles(drafts, annotations, videos)
