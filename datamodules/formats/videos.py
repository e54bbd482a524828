"""A folder of videos with no annotations. Subtitles beside or inside a file become its captions."""

import posixpath
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from datamodules.core.errors import BadSample, UserError
from datamodules.core.record import Label, Source
from datamodules.formats import subtitles
from datamodules.formats.common.cues import add_cues, read_cues
from datamodules.formats.common.drafts import Draft, as_text
from datamodules.formats.common.files import list_files, read_json
from datamodules.formats.common.splits import refuse_split
from datamodules.formats.common.videos import AUDIO_SUFFIXES, VideoFolder, has_video_suffix

CAPTIONS_FROM = "captions_from"
"""The key of a record's `labels` which says that its captions are what is spoken: from `subtitles` or `speech`."""


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    refuse_split(split, annotations)
    if not annotations.is_dir():
        raise UserError(f"{annotations} is a file; for videos, leave out --annotations, or name a folder of subtitles")
    files = set(list_files(videos))
    stems = Counter(posixpath.splitext(name)[0] for name in files if has_video_suffix(name))
    if not stems:
        raise UserError(f"found no video files under {videos}; give --videos the folder that holds them")
    tracks = subtitles.choose_tracks(annotations, VideoFolder(videos))
    for name in sorted(files):
        stem, draft = posixpath.splitext(name)[0], Draft()
        # A sound that is named like a video is its sound track. Any other is named in the report.
        if not (has_video_suffix(name) or (_is_sound(Path(name)) and stem not in stems)):
            continue
        labels = {"file": name}
        if stem in tracks:
            read_cues(tracks[stem], draft.caption)
        if draft.has_items:
            labels[CAPTIONS_FROM] = "subtitles"
        if f"{stem}.info.json" in files:
            labels |= _notes(videos / f"{stem}.info.json", draft)
        yield draft.to_source(stem if stems[stem] == 1 and stem not in files else name, videos / name, labels=labels)


def with_own_subtitles(source: Source) -> Source:
    """With the subtitles inside its file, unless some lay beside it. This reads the whole file, so a worker does it."""
    from datamodules.media.subtitles import read_subtitles

    if _is_sound(source.path):
        raise BadSample("it is a sound with no picture")
    if source.record.captions:
        return source
    draft = Draft()
    try:
        with source.path.open("rb") as file:
            cues = read_subtitles(file)
    except (FileNotFoundError, PermissionError):
        return source  # Storing it says what is wrong.
    add_cues(((f"{source.path}, subtitle {n}", text, span) for n, (text, span) in enumerate(cues, 1)), draft.caption)
    found = draft.to_source(source.record.video_id, source.path)
    labels = source.record.labels | ({CAPTIONS_FROM: "subtitles"} if found.record.captions else {})
    record = replace(source.record, captions=found.record.captions, labels=labels)
    return Source(record, source.path, (*source.dropped, *found.dropped))


def _is_sound(path: Path) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES


def _notes(path: Path, draft: Draft) -> dict[str, str]:
    """From the file that `yt-dlp --write-info-json` leaves. Its categories and tags become labels."""
    notes = found if isinstance(found := read_json(path), dict) else {}
    for key, kind in (("categories", "category"), ("tags", "tag")):
        for name in notes[key] if isinstance(notes.get(key), list) else ():
            draft.label(str(path), Label(as_text(name) or "", kind))
    return {key: text for key in ("title", "description") if (text := as_text(notes.get(key)))}
