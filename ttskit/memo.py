"""Small values that are remembered between runs, in SQLite files in the cache."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from ttskit.files import cache_folder

_AT_ONCE = 900  # keys in one query; older SQLites take at most 999


class Memo:
    """A table from bytes to bytes that processes share. Use it in a `with` block.

    It is saved every second, so a kill loses little. A cache that cannot be read or written
    only makes the work slower, and is never an error.
    """

    def __init__(self, name: str) -> None:
        self.path = cache_folder() / f"{name}.sqlite"
        self._unsaved: dict[bytes, bytes] = {}
        self._saved_at = time.monotonic()

    def __enter__(self) -> "Memo":
        return self

    def __exit__(self, *_: object) -> None:
        self._save()

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Return the value of each key that has one."""
        found: dict[bytes, bytes] = {}
        with suppress(sqlite3.Error, OSError), self._open() as database:
            for first in range(0, len(keys), _AT_ONCE):
                some = keys[first : first + _AT_ONCE]
                marks = ",".join("?" * len(some))
                found.update(database.execute(f"SELECT * FROM memo WHERE key IN ({marks})", some))
        return found

    def put(self, key: bytes, value: bytes) -> None:
        self._unsaved[key] = value
        if time.monotonic() > self._saved_at + 1:
            self._save()

    def _save(self) -> None:
        if self._unsaved:
            with suppress(sqlite3.Error, OSError), self._open() as database:
                database.executemany("REPLACE INTO memo VALUES (?, ?)", self._unsaved.items())
        self._unsaved, self._saved_at = {}, time.monotonic()

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        """Connect for one transaction only, so that a fork or a cleared cache does no harm."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self.path)) as database, database:
                database.execute("PRAGMA synchronous = OFF")  # a kill is still safe
                database.execute("CREATE TABLE IF NOT EXISTS memo (key BLOB PRIMARY KEY, value)")
                yield database
        except sqlite3.DatabaseError as error:
            if type(error) is sqlite3.DatabaseError:  # damaged, not just busy or read-only
                self.path.unlink()
            raise
