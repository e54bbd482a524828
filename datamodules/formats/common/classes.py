"""A dataset's list of classes."""

from collections.abc import Iterable
from pathlib import Path

from datamodules.core.errors import UserError
from datamodules.core.record import Label


class Classes:
    """Labels by the key that annotations use for them, in any letter case."""

    def __init__(self, kind: str, path: Path | None, entries: Iterable[tuple[str, str, int | None]] = ()) -> None:
        """`entries` has each class's key, name and index, as read from `path`."""
        self._kind, self._path = kind, path
        self._labels: dict[str, Label] = {}
        for key, name, index in entries:
            if key.casefold() in self._labels:
                raise UserError(f"{path} lists the class {key!r} twice; keep one")
            self._labels[key.casefold()] = Label(name, kind, index)

    def __len__(self) -> int:
        return len(self._labels)

    def __contains__(self, key: str) -> bool:
        return key.casefold() in self._labels

    def label(self, where: str, key: str, index: int | None = None) -> Label:
        """Without a list, the key serves as the name and `index` as the index."""
        if key not in self:
            if self._path:
                raise UserError(f"{where}: the class {key!r} is not in {self._path}; use the dataset's own list")
            self._labels[key.casefold()] = Label(key, self._kind, index)
        return self._labels[key.casefold()]
