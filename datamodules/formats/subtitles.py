"""Videos with WebVTT or SubRip subtitles, paired by name: `talk.vtt` and `talk.en.vtt` belong to `talk.mp4`."""

import logging
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from datamodules.core.errors import UserError
from datamodules.core.record import Source
from datamodules.formats.common.cues import read_cues
from datamodules.formats.common.drafts import Draft
from datamodules.formats.common.files import list_files
from datamodules.formats.common.splits import refuse_split
from datamodules.formats.common.videos import VideoFolder, strip_video_suffix

_log = logging.getLogger(__name__)

_SUFFIXES = (".vtt", ".srt")
_TAGGED = re.compile(r"(.+?)\.((?:[a-z]{2,3}|english)(?:[-_][a-z0-9]+)*(?:\.(?:sdh|cc|forced))?)", re.IGNORECASE)
_ENGLISH = {"en", "eng", "english"}


class _Track(NamedTuple):
    path: Path
    tag: str
    """What stands between the video's name and the extension, such as `en-US`. May be empty."""

    @property
    def language(self) -> str:
        code = re.split(r"[-_.]", self.tag.lower())[0]
        return "en" if code in _ENGLISH else code


def read(annotations: Path, videos: Path, split: str | None) -> Iterator[Source]:
    refuse_split(split, annotations)
    folder = VideoFolder(videos)
    chosen = choose_tracks(annotations, folder)
    all_videos = map(strip_video_suffix, folder.names()) if annotations.is_dir() else ()
    for video_id in sorted({*chosen, *all_videos}):
        found = folder.match(posixpath.basename(video_id), posixpath.dirname(video_id))
        draft = Draft()
        if video_id in chosen:
            read_cues(chosen[video_id], draft.caption)
        yield draft.to_source(video_id, videos / (found or f"{video_id}.mp4"))


def choose_tracks(annotations: Path, folder: VideoFolder) -> dict[str, Path]:
    """One subtitle file for each video that has any, by the video's path without its extension."""
    if annotations.is_dir():
        root, names = annotations, sorted(list_files(annotations))
    else:
        root, names = annotations.parent, [annotations.name]
    names = [name for name in names if name.lower().endswith(_SUFFIXES)]
    is_beside = annotations.resolve() == folder.root.resolve()
    if not names and not is_beside:
        raise UserError(f"found no .vtt or .srt subtitles at {annotations}; name such a file, or a folder of them")

    tracks: defaultdict[str, list[_Track]] = defaultdict(list)
    for name in names:
        video_id, tag = _pair(root, name, folder, is_beside)
        tracks[video_id].append(_Track(root / name, tag))
    chosen = {video_id: _choose(video_id, candidates) for video_id, candidates in tracks.items()}
    languages = Counter(track.language for track in chosen.values() if track.language)
    if len(languages) > 1:
        counts = ", ".join(f"{count} {language}" for language, count in languages.most_common())
        _log.warning(
            "the subtitles are in several languages (%s); remove the files of any that you do not want", counts
        )
    return {video_id: track.path for video_id, track in chosen.items()}


def _pair(root: Path, name: str, folder: VideoFolder, is_beside: bool) -> tuple[str, str]:
    """The id of the video that a subtitle file belongs to, and the file's language tag."""
    subfolder, stem = posixpath.split(posixpath.splitext(name)[0])
    readings = [(strip_video_suffix(stem), "")]
    if (tagged := _TAGGED.fullmatch(stem)) and stem == strip_video_suffix(stem):
        readings.append((strip_video_suffix(tagged[1]), tagged[2]))

    places: list[str | None] = [subfolder]
    if not is_beside:
        subtitles_root, videos_root = root.resolve(), folder.root.resolve()
        if subtitles_root.is_relative_to(videos_root):
            places.insert(0, "/".join((subtitles_root / subfolder).relative_to(videos_root).parts))
        # When either tree is flat the name must do. Between two subfolders it would pair a/intro with b/intro.
        places.append("" if subfolder else None)
    for place in places:
        for video_stem, tag in readings:
            if found := folder.match(video_stem, place):
                return posixpath.splitext(found)[0], tag

    # With no video to confirm it, a three-letter ending (my.cat.vtt) is more likely part of the name.
    video_stem, tag = readings[-1] if len(_Track(root, readings[-1][1]).language) == 2 else readings[0]
    return posixpath.join(subfolder, video_stem), tag


def _choose(video_id: str, tracks: list[_Track]) -> _Track:
    """An untagged file, else English, else the only language. Then the shortest tag, and WebVTT before SubRip."""
    candidates = (
        [track for track in tracks if not track.tag] or [track for track in tracks if track.language == "en"] or tracks
    )
    if len({(track.language, track.path.parent) for track in candidates}) > 1:
        raise UserError(
            f"the video {video_id!r} has subtitles in several languages or folders "
            f"({', '.join(str(track.path) for track in candidates[:5])}); keep only the one to use"
        )
    return min(candidates, key=lambda track: (len(track.tag), _SUFFIXES.index(track.path.suffix.lower()), track.path))
