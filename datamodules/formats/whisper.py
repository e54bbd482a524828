"""Whisper's transcripts in JSON, paired with the videos by name: `talk.json` belongs to `talk.mp4`."""

import logging
import posixpath
from collections.abc import Iterator
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Source, Span
from datamodules.formats.common.drafts import Draft
from datamodules.formats.common.files import content_suffix, list_files
from datamodules.formats.common.rows import Row, read_document, read_entries
from datamodules.formats.common.splits import refuse_split
from datamodules.formats.common.times import parse_seconds
from datamodules.formats.common.videos import AUDIO_SUFFIXES, VIDEO_SUFFIXES, VideoFolder, strip_video_suffix

_log = logging.getLogger(__name__)

_SUFFIXES = (".json", ".jsonl")
_WINDOW_SECONDS = 30.0
_SILENCE = "[BLANK_AUDIO]"


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    refuse_split(split, annotations)
    is_folder = annotations.is_dir()
    root = annotations if is_folder else annotations.parent
    names = sorted(filter(_is_json, list_files(root))) if is_folder else [annotations.name]
    folder, with_sounds = VideoFolder(videos), VideoFolder(videos, also=AUDIO_SUFFIXES)
    transcripts: dict[str, tuple[Path, str | None]] = {}
    others = []
    for name in names:
        path, stem = root / name, _stem(name)
        video = _video(stem, root, folder) or _video(stem, root, with_sounds)
        if video is None and is_folder and not _is_transcript(path):
            others.append(path)
            continue
        video_id = posixpath.splitext(video)[0] if video else stem
        first, _ = transcripts.setdefault(video_id, (path, video))
        if first != path and path != first.with_suffix(".jsonl"):  # `--output_format all` writes both.
            raise UserError(f"both {first} and {path} are transcripts of {video_id!r}; keep one")
    if others:
        _log.warning("%d JSON files, such as %s, are not transcripts and are ignored", len(others), others[0])
    if not transcripts:
        raise UserError(f"found no Whisper transcripts at {annotations}; name a .json file, or a folder of them")
    for video_id, (path, video) in transcripts.items():
        yield _draft(path).to_source(video_id, videos / (video or f"{video_id}.mp4"))
    # So that `prepare` names the videos that were never transcribed.
    untranscribed = {strip_video_suffix(name): name for name in folder.names()} if is_folder else {}
    yield from (Draft().to_source(key, videos / name) for key, name in untranscribed.items() if key not in transcripts)


def _is_json(name: str) -> bool:
    return content_suffix(Path(name)) in _SUFFIXES and not name.endswith(".info.json")  # yt-dlp's notes.


def _stem(name: str) -> str:
    """whisper.cpp keeps the recording's extension: `talk.wav.json`."""
    stem = posixpath.splitext(name.removesuffix(".gz"))[0]
    bare, suffix = posixpath.splitext(stem)
    return bare if suffix.lower() in VIDEO_SUFFIXES or suffix.lower() in AUDIO_SUFFIXES else stem


def _video(stem: str, root: Path, folder: VideoFolder) -> str | None:
    """Beside the transcript, or in the same subfolder. If either tree is flat, the name must do."""
    subfolder, name = posixpath.split(stem)
    here, top = (root / subfolder).resolve(), folder.root.resolve()
    places: list[str | None] = ["/".join(here.relative_to(top).parts)] if here.is_relative_to(top) else []
    if root.resolve() != top:
        places += [subfolder, "" if subfolder else None]
    elif not subfolder:
        places.append(None)
    return next(filter(None, (folder.match(name, place) for place in places)), None)


def _is_transcript(path: Path) -> bool:
    try:
        _draft(path)
    except UserError:
        return False
    return True


def _draft(path: Path) -> Draft:
    draft = Draft()
    for row, span in _segments(path):
        if str(text := row.get("text")).strip() == _SILENCE:
            draft.drop(row.where, "the segment is silence")
        else:
            draft.caption(row.where, text, span)
    return draft


def _segments(path: Path) -> Iterator[tuple[Row, Span]]:
    if content_suffix(path) == ".jsonl":
        return ((row, row.span()) for row in read_entries(path))
    document = read_document(path)
    keys = document.cells if isinstance(document.cells, dict) else {}
    if "segments" in keys:
        return ((row, row.span()) for row in document.rows("segments"))
    if "chunks" in keys:
        return ((row, _chunk_span(row)) for row in document.rows("chunks"))
    if "transcription" in keys:
        return ((row, _offsets(row)) for row in document.rows("transcription"))
    raise UserError(
        f"{path} is not a timed transcript, which has 'segments', 'chunks' or 'transcription'; "
        "save Whisper's result with its timestamps, or move this file away"
    )


def _chunk_span(row: Row) -> Span:
    """transformers gives no end where the recording stops within a sentence, which lies in Whisper's last window."""
    if len(times := row.get("timestamp", list)) == 2 and times[1] is None:
        start = parse_seconds(times[0], row.where)
        return start, start + _WINDOW_SECONDS
    return row.pair("timestamp")


def _offsets(row: Row) -> Span:
    """whisper.cpp counts milliseconds."""
    start, end = Row(row.where, row.get("offsets")).span("from", "to")
    return start / 1000, end / 1000
