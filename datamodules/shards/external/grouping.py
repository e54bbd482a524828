"""Which members of another program's tar make a record, and why the others make none.

A group is what `webdataset` takes for one: the members whose names agree up to the first dot. Its `group_by_keys` is
not used, as it joins only neighbours, which `tar -c` does not leave side by side, and stops at a repeated name.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Literal, NamedTuple

from datamodules.core.errors import BadSample
from datamodules.core.limits import require_size
from datamodules.formats.common.videos import VIDEO_SUFFIXES
from datamodules.media import PICTURE_EXTENSIONS, SOUND_EXTENSIONS
from datamodules.shards.format.index import Members
from datamodules.shards.format.writer import Problem, key_for

Kind = Literal["visual", "features", "sound"]

STREAM = "features"
ARRAY_MEMBER = f"{STREAM}.npy"
TEXT_MEMBERS = ("txt", "json", "caption", "other-json", "other-text")
"""What a record calls the members that may hold its captions, the most trusted first. The last three are numbered."""

_VIDEOS = frozenset(suffix[1:] for suffix in VIDEO_SUFFIXES)
_EXTENSIONS: dict[Kind, frozenset[str]] = {
    "visual": _VIDEOS | PICTURE_EXTENSIONS,
    "features": frozenset({"npy", "npz"}),
    "sound": frozenset(SOUND_EXTENSIONS),
}
MEDIA_EXTENSIONS = _EXTENSIONS["visual"] | _EXTENSIONS["sound"]
_TEXTS, _JSONS, _CLASSES = ("txt", "text", "transcript"), ("json", "jsn"), ("cls", "cls2", "class")
_DESCRIBING = frozenset({*_CLASSES, *_TEXTS, *_JSONS, *(f"{extension}.gz" for extension in _TEXTS + _JSONS)})
_CAPTION_TAGS = ("", "caption", "captions", "text")
_OF_MACOS = re.compile(r"^__MACOSX/|(^|/)\.(_[^/]*|DS_Store)$")
_METADATA = re.compile(r"__[^/]*__($|/)")
_SUFFIXES_SHOWN = 8


class Member(NamedTuple):
    name: str
    span: tuple[int, int]
    """The offset and the size of its bytes."""
    fault: str | None = None


class Groups(NamedTuple):
    records: dict[str, Members]
    left_out: list[Problem]
    fault: str | None
    """What is wrong with the tar as a whole. The records lie before that place."""
    kind: Kind


class _File(NamedTuple):
    stem: str
    extension: str
    member: Member

    def tag(self, stem: str) -> str:
        """What stands between a shorter stem and the extension: `en` in `key.en.txt`."""
        return self.stem[len(stem) + 1 :].lower()


def group(
    members: Sequence[Member],
    fault: str | None = None,
    kinds: Sequence[Kind] = ("visual", "features", "sound"),
    array: str | None = None,
) -> Groups:
    """All records are of the first of `kinds` that the tar has: a sound among videos is what a failed download left.

    `array` chooses among a record's arrays, as `rgb` does `key.rgb.npy`.
    """
    from webdataset.tariterators import base_plus_ext  # It imports torch.

    groups: defaultdict[str, list[_File]] = defaultdict(list)
    places: dict[str, int] = {}
    reasons: dict[str, str] = {}
    for member in members:
        name = posixpath.normpath(member.name)
        if _OF_MACOS.search(name) or base_plus_ext(member.name)[0] is None:
            continue
        file = _File(*_split(name), member)
        if _METADATA.match(member.name):
            if file.extension in MEDIA_EXTENSIONS:
                reasons[file.stem] = "WebDataset keeps folders with names like __name__ for metadata; rename it"
        elif posixpath.basename(name).startswith("."):
            reasons[file.stem] = "its name starts with a dot, which marks a hidden file"
        else:
            groups[base_plus_ext(name)[0]].append(file)
            places.setdefault(file.stem, len(places))

    present = {file.extension for files in groups.values() for file in files}
    kind = next((kind for kind in kinds if present & _EXTENSIONS[kind]), kinds[0])
    last = members[-1] if fault and members else None
    records: dict[str, Members] = {}
    for key, files in groups.items():
        unused = dict.fromkeys(files)
        for stem, media, texts, others in _candidates(key, files, kind):
            for file in (*media, *texts, *others):
                unused.pop(file, None)
            if not media:
                continue
            try:
                if any(file.member is last for file in (*media, *texts)) or (last and _stem_of(last) == stem):
                    raise BadSample(f"it is the last record of a tar that {fault}")
                records[stem] = _spans(_medium(stem, media, kind, array) | _describers(stem, texts))
                places[stem] = min(places.get(stem, len(places)), places[media[0].stem])
            except BadSample as error:
                reasons[stem] = str(error)
        for stem, reason in _leftovers(key, list(unused), len(unused) == len(set(files)), kind):
            is_cut = any(file.member is last and file.stem == stem for file in unused)
            reasons.setdefault(stem, f"it is the last record of a tar that {fault}" if is_cut else reason)
    ordered = {_key(stem): records[stem] for stem in sorted(records, key=places.__getitem__)}
    return Groups(ordered, [Problem(_key(stem), reason) for stem, reason in reasons.items()], fault, kind)


def _split(name: str) -> tuple[str, str]:
    """The stem and the extension, which includes a `.gz`."""
    stem, extension = posixpath.splitext(name)
    if extension.lower() == ".gz" and (inner := posixpath.splitext(stem))[1]:
        stem, extension = inner[0], inner[1] + extension
    return stem, extension[1:].lower()


def _stem_of(member: Member) -> str:
    return _split(posixpath.normpath(member.name))[0]


def _key(stem: str) -> str:
    return key_for(stem.encode(errors="backslashreplace").decode())


def _nearest(stem: str, among: Container[str]) -> str | None:
    """The longest that `stem` is, or starts with up to a dot."""
    while stem not in among:
        stem, tag = posixpath.splitext(stem)
        if not tag:
            return None
    return stem


_Candidate = tuple[str, list[_File], list[_File], list[_File]]
"""A record's name, its media, the members that describe it, and those that belong to it and are not read."""


def _candidates(key: str, files: list[_File], kind: Kind) -> Iterator[_Candidate]:
    """A group holds several records where ids have dots in them: `a.1.mp4`, `a.1.txt`, `a.2.mp4`, `a.2.txt`."""
    described = {file.stem for file in files if file.extension in _DESCRIBING}
    media: defaultdict[str, list[_File]] = defaultdict(list)
    for file in files:
        if file.extension in _EXTENSIONS[kind]:
            media[(_nearest(file.stem, described) or key) if kind == "features" else file.stem].append(file)
    texts: defaultdict[str | None, list[_File]] = defaultdict(list)
    others: defaultdict[str | None, list[_File]] = defaultdict(list)
    for file in files:
        (texts if file.extension in _DESCRIBING else others)[_nearest(file.stem, media)].append(file)
    videos = [stem for stem, some in media.items() if any(file.extension in _VIDEOS for file in some)]
    # In `key.video.mp4` with `key.caption.txt` the words are roles. Beside other records they are more likely ids.
    main = videos or list(media)
    sole = main[0] if len(main) == 1 and not texts.get(main[0]) else None
    shared = [] if key in videos else texts[key] or [file for file in texts[None] if file.stem == key]
    for stem, own in media.items():
        is_complete = any(file.stem == stem and file.extension in ("txt", "json") for file in texts[stem])
        borrowed = [] if is_complete or stem == key else texts[None] if stem == sole and not texts[key] else shared
        found, unread = texts[stem] + borrowed, others[stem] + (others[None] if borrowed else [])
        is_thumbnail = not found and stem not in videos and (key in videos or len(videos) == 1)
        yield stem, [] if is_thumbnail else own, found, unread + (texts[None] if borrowed else [])


def _medium(stem: str, media: list[_File], kind: Kind, array: str | None) -> dict[str, list[_File]]:
    if kind != "features":
        best = min(
            media, key=lambda file: (file.extension not in _VIDEOS, file.extension not in ("jpg", "jpeg", "png"))
        )
        return {best.extension: [file for file in media if file.extension == best.extension]}
    tags = sorted({file.tag(stem) for file in media})
    wanted = array.lower() if array and array.lower() in tags else tags[0]
    if wanted and wanted != (array or "").lower() and (array or len(tags) > 1):
        raise BadSample(f"it has the arrays {tags[:_SUFFIXES_SHOWN]}; choose one with `prepare webdataset --array`")
    return {ARRAY_MEMBER: [file for file in media if file.tag(stem) == wanted]}


def _describers(stem: str, texts: list[_File]) -> dict[str, list[_File]]:
    """By a few fixed names, as an index has a column for each name."""
    if not texts:
        raise BadSample("it has no .txt or .json member to give its caption")
    same: defaultdict[tuple[str, str], list[_File]] = defaultdict(list)
    for file in sorted(texts, key=lambda file: (-len(file.stem), file.stem, file.extension)):
        same[file.stem, file.extension].append(file)
    named: dict[str, list[_File]] = {}
    extras: list[tuple[str, list[_File]]] = []
    for (name, extension), files in same.items():
        is_plain = _nearest(stem, {name}) is not None
        tag = "" if is_plain else name.rpartition(".")[2].lower()
        if extension in _CLASSES:
            named.setdefault("cls", files)
        elif is_plain and extension in ("txt", "json"):
            named.setdefault(extension, files)
        elif extension.startswith(_JSONS):
            extras.append(("other-json", files))
        else:
            extras.append(("caption" if tag in _CAPTION_TAGS else "other-text", files))
    if "txt" not in named:
        for number, (role, files) in enumerate(extras):
            named[f"{role}.{number}.{files[0].extension}"] = files
    return dict(sorted(named.items(), key=lambda item: (item[0] != "txt", item[0] != "json")))


def _spans(named: dict[str, list[_File]]) -> Members:
    for first, *more in named.values():
        if more:
            raise BadSample(f"the tar has {1 + len(more)} .{first.extension} members of this name")
        if first.member.fault:
            raise BadSample(f"its .{first.extension} member {first.member.fault}")
        require_size(first.member.span[1])
    return {name: files[0].member.span for name, files in named.items()}


def _leftovers(key: str, files: list[_File], is_whole_group: bool, kind: Kind) -> Iterator[tuple[str, str]]:
    by_stem: defaultdict[str, list[_File]] = defaultdict(list)
    is_one = is_whole_group and len({file.stem for file in files}) > 1
    for file in files:
        by_stem[key if is_one else file.stem].append(file)
    lacked = {"visual": "video or picture", "features": "array", "sound": "sound"}[kind]
    for stem, some in by_stem.items():
        suffixes = list(dict.fromkeys(f"{file.stem[len(stem) :]}.{file.extension}" for file in some))
        shown = " and ".join(suffixes[:_SUFFIXES_SHOWN]).encode(errors="backslashreplace").decode()
        yield stem, f"it has no {lacked}, only {shown}"
