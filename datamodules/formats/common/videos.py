"""Finding a video by its id."""

import posixpath
from functools import cached_property
from pathlib import Path

from datamodules.errors import UserError
from datamodules.formats.common.files import list_files

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".qt", ".mkv", ".webm", ".avi", ".divx", ".gif", ".flv", ".f4v", ".wmv", ".asf"),
    *(".mpg", ".mpeg", ".m2v", ".ts", ".mts", ".m2ts", ".vob", ".3gp", ".3g2", ".ogv", ".mxf", ".rm", ".rmvb", ".y4m"),
}
# What downloaders and feature extractors leave beside a video, under its name.
_SIDECAR_SUFFIXES = {
    *(".vtt", ".srt", ".ass", ".ttml", ".json", ".jsonl", ".csv", ".tsv", ".txt", ".xml", ".description", ".part"),
    *(".jpg", ".jpeg", ".png", ".webp", ".wav", ".mp3", ".m4a", ".flac", ".opus", ".npy", ".npz", ".pt", ".pkl"),
}


def has_video_suffix(name: str) -> bool:
    return posixpath.splitext(name)[1].lower() in VIDEO_SUFFIXES


def strip_video_suffix(name: str) -> str:
    """Ids may hold dots, so only a known extension is removed."""
    return posixpath.splitext(name)[0] if has_video_suffix(name) else name


class VideoFolder:
    """The videos under a folder, which is listed once, on first use. Names are POSIX paths relative to it."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, video_id: str) -> Path:
        """The file called `video_id` in any subfolder and with any extension, or else where it was expected."""
        expected = video_id if has_video_suffix(video_id) else f"{video_id}.mp4"
        return self.root / (self.match(strip_video_suffix(video_id)) or expected)

    def match(self, stem: str, folder: str | None = None) -> str | None:
        """The name of the one video with this stem, anywhere or directly in `folder` ("" is the top)."""
        if folder is None:
            names = self._by_stem.get(stem, [])
        else:
            names = self._by_folder_and_stem.get(posixpath.join(folder, stem), [])
        if len(names) > 1:
            names = [name for name in names if has_video_suffix(name)] or names
        if len(names) > 1:
            raise UserError(
                f"{len(names)} files in {self.root} could be the video {stem!r} ({', '.join(sorted(names)[:5])}); "
                "keep one, or give --videos a folder that holds only one"
            )
        return names[0] if names else None

    def names(self) -> list[str]:
        """Every file with a video's extension."""
        return sorted(filter(has_video_suffix, self._candidates))

    @cached_property
    def _candidates(self) -> list[str]:
        return [name for name in list_files(self.root) if posixpath.splitext(name)[1].lower() not in _SIDECAR_SUFFIXES]

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name in self._candidates:
            index.setdefault(posixpath.splitext(name.rpartition("/")[2])[0], []).append(name)
        return index

    @cached_property
    def _by_folder_and_stem(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name in self._candidates:
            index.setdefault(posixpath.splitext(name)[0], []).append(name)
        return index
