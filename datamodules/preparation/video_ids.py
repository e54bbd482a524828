"""Telling that two spellings name one video: `v_Ab3dEf6hIj9`, `val/Ab3dEf6hIj9.mp4` and `Ab3dEf6hIj9.mp4.npy` do."""

import re
from collections import defaultdict
from collections.abc import Iterable

from datamodules.formats.common.videos import VIDEO_SUFFIXES
from datamodules.media import PICTURE_EXTENSIONS, SOUND_EXTENSIONS

FEATURE_EXTENSIONS = frozenset({"npy", "npz", "h5", "hdf5"})
YOUTUBE_ID = r"[\w-]{11}"

_EXTENSIONS = {suffix[1:] for suffix in VIDEO_SUFFIXES} | PICTURE_EXTENSIONS | SOUND_EXTENSIONS | FEATURE_EXTENSIONS
# By its length, as a YouTube id may itself begin with "v_".
_ACTIVITYNET_ID = re.compile(f"v_{YOUTUBE_ID}")


def bare_id(name: str) -> str:
    """Without folders, known extensions and ActivityNet's prefix."""
    name = name.rpartition("/")[2]
    while (parts := name.rpartition("."))[0] and parts[2].lower() in _EXTENSIONS:
        name = parts[0]
    return name[2:] if _ACTIVITYNET_ID.fullmatch(name) else name


class NameIndex:
    """Finds names by any spelling. Folders count as far as both sides give them: `a/1` is `1` but not `b/1`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_id: defaultdict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_id[bare_id(name)].append(name)

    def find(self, spelling: str) -> list[str]:
        return [name for name in self._by_id.get(bare_id(spelling), ()) if _in_one_folder(name, spelling)]


def _in_one_folder(first: str, second: str) -> bool:
    return all(a == b for a, b in zip(first.split("/")[-2::-1], second.split("/")[-2::-1], strict=False))
