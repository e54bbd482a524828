"""Finding a video by its id."""

import posixpath
import re
from collections.abc import Container
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.lazy import lazy
from datamodules.formats.common.files import list_files, read_json

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".qt", ".mkv", ".webm", ".avi", ".divx", ".gif", ".flv", ".f4v", ".wmv", ".asf"),
    *(".mpg", ".mpeg", ".m2v", ".ts", ".mts", ".m2ts", ".vob", ".3gp", ".3g2", ".ogv", ".mxf", ".rm", ".rmvb", ".y4m"),
}
AUDIO_SUFFIXES = frozenset({".wav", ".mp3", ".m4a", ".flac", ".opus", ".ogg", ".aac"})
PICTURE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp"})
# What downloaders and feature extractors leave beside a video, under its name.
_SIDECAR_SUFFIXES = {
    *(".vtt", ".srt", ".ass", ".ttml", ".json", ".jsonl", ".csv", ".tsv", ".txt", ".xml", ".description", ".part"),
    *(".npy", ".npz", ".pt", ".pkl", *AUDIO_SUFFIXES, *PICTURE_SUFFIXES),
}
# By default yt-dlp writes "Title [id]" and youtube-dl "Title-id".
_AFTER_TITLE = re.compile(r".*(?: \[([\w-]{11})\]|-([\w-]{11}))")


def has_video_suffix(name: str) -> bool:
    return posixpath.splitext(name)[1].lower() in VIDEO_SUFFIXES


def strip_video_suffix(name: str) -> str:
    """Ids may hold dots, so only a known extension is removed."""
    return posixpath.splitext(name)[0] if has_video_suffix(name) else name


class VideoFolder:
    """The videos under a folder, which is listed once, on first use. Names are POSIX paths relative to it."""

    def __init__(self, root: Path, also: frozenset[str] = frozenset(), usual: str = ".mp4") -> None:
        """`also` has the extensions of sounds or pictures that count too. A missing file is given the `usual` one."""
        self.root = root
        self._ignored = _SIDECAR_SUFFIXES - also
        self._usual = usual

    def find(self, video_id: str, *aliases: str) -> Path:
        """The file of this id or alias in any subfolder and with any extension, or else where it was expected."""
        stem = strip_video_suffix(video_id)
        if found := self.first(stem, *aliases):
            return found
        titled = (self._one(name, self._by_id_after_title.get(name, [])) for name in (stem, *aliases))
        return self.root / next(filter(None, titled), video_id if stem != video_id else video_id + self._usual)

    def first(self, *stems: str) -> Path | None:
        """The file of the first of these stems that has one."""
        return next((self.root / name for name in map(self.match, stems) if name), None)

    def match(self, stem: str, folder: str | None = None) -> str | None:
        """The name of the one video with this stem, anywhere or directly in `folder` ("" is the top)."""
        if folder is None:
            return self._one(stem, self._by_stem.get(stem, []))
        return self._one(stem, self._by_folder_and_stem.get(posixpath.join(folder, stem), []))

    def search(self, stem: str, folder: str, taken: Container[str] = ()) -> str | None:
        """The one video with this stem, alone or else after a title, in a folder whose path ends with `folder`."""
        for index in (self._by_stem, self._by_id_after_title):
            names = [name for name in index.get(stem, []) if name not in taken]
            inside = [name for name in names if not folder or f"/{posixpath.dirname(name)}".endswith(f"/{folder}")]
            if inside:
                return self._one(stem, inside)
        return None

    def names(self) -> list[str]:
        """Every file with a video's extension."""
        return sorted(filter(has_video_suffix, self._candidates))

    def by_url(self) -> dict[str, str]:
        """Names by download address, where video2dataset has numbered the files and put a JSON file beside each."""
        notes = {name for name in list_files(self.root) if name.endswith(".json")}
        found: dict[str, str] = {}
        for name in self.names() if notes else ():
            if (note := f"{posixpath.splitext(name)[0]}.json") in notes:
                facts = read_json(self.root / note)
                if isinstance(facts, dict) and isinstance(facts.get("url"), str):
                    found.setdefault(facts["url"], name)
        return found

    def _one(self, stem: str, names: list[str]) -> str | None:
        if len(names) > 1:
            names = [name for name in names if has_video_suffix(name)] or names
        if len(names) > 1:
            raise UserError(
                f"{len(names)} files in {self.root} could be the video {stem!r} ({', '.join(sorted(names)[:5])}); "
                "keep one, or give --videos a folder that holds only one"
            )
        return names[0] if names else None

    @lazy
    def _candidates(self) -> list[str]:
        return [name for name in list_files(self.root) if posixpath.splitext(name)[1].lower() not in self._ignored]

    @lazy
    def _by_stem(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name in self._candidates:
            index.setdefault(posixpath.splitext(name.rpartition("/")[2])[0], []).append(name)
        return index

    @lazy
    def _by_id_after_title(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for stem, names in self._by_stem.items():
            if titled := _AFTER_TITLE.fullmatch(stem):
                index.setdefault(titled[1] or titled[2], []).extend(names)
        return index

    @lazy
    def _by_folder_and_stem(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name in self._candidates:
            index.setdefault(posixpath.splitext(name)[0], []).append(name)
        return index
