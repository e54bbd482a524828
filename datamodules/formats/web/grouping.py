"""Bringing together what scattered rows say about each video, on disk, as the rows are too many to hold."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from typing import TypeVar

from datamodules.core.errors import UserError

T = TypeVar("T")


def grouped(pairs: Iterable[tuple[str, T]]) -> Iterator[tuple[str, list[T]]]:
    """Each key once, in sorted order, with its values in the order given."""
    stored = ((key.encode(errors="surrogatepass"), pickle.dumps(value)) for key, value in pairs)
    try:
        # Without a name, SQLite spills to a private file that is gone when the process ends, however it ends.
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.execute("PRAGMA temp_store = FILE")
            database.execute("CREATE TABLE pairs (key BLOB, value BLOB)")
            database.executemany("INSERT INTO pairs VALUES (?, ?)", stored)
            for key, rows in groupby(database.execute("SELECT * FROM pairs ORDER BY key, rowid"), itemgetter(0)):
                yield key.decode(errors="surrogatepass"), [pickle.loads(value) for _, value in rows]
    except sqlite3.OperationalError as error:
        raise UserError(
            f"the annotations cannot be sorted in a temporary file ({error}); "
            "set TMPDIR to a folder with room for five times their size"
        ) from error
