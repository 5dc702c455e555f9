"""Keeps a state's records as JSON, like `EncodedState`, but spills all except a few to a temporary file."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import finalize

from dunnage.files.storage.folds import Fold, Part
from dunnage.files.storage.formats import Records

_RECORDS_AT_ONCE = 2000
_MEMORY_KIB = 16 * 1024


class Spool(Fold):
    """One thread at a time may use it. It raises `OSError` if the file cannot be written."""

    def __init__(self) -> None:
        super().__init__()
        self._fresh: Records = {}
        # A database without a name has no file until it outgrows its cache, and leaves none behind.
        self._spilt = sqlite3.connect("", check_same_thread=False)
        finalize(self, self._spilt.close)
        self._spilt.executescript(
            f"PRAGMA cache_size = -{_MEMORY_KIB}; PRAGMA journal_mode = OFF;"
            "CREATE TABLE records (name TEXT, key TEXT, record BLOB, PRIMARY KEY (name, key))"
        )

    def write(self, records: Records) -> None:
        self._fresh |= records
        if len(self._fresh) >= _RECORDS_AT_ONCE:
            self._spill()

    def sizes(self) -> dict[str, int]:
        self._spill()
        with _on_disk():
            return dict(self._spilt.execute("SELECT name, count(*) FROM records GROUP BY name"))

    def parts(self) -> Iterator[Part]:
        for table in self.sizes():
            with _on_disk():
                rows = self._spilt.execute("SELECT key, record FROM records WHERE name = ?", [table])
                while part := dict(rows.fetchmany(_RECORDS_AT_ONCE)):
                    yield table, part

    def _spill(self) -> None:
        fresh, self._fresh = self._fresh.items(), {}
        with _on_disk():
            written = [(*place, record) for place, record in fresh if record]
            self._spilt.executemany("REPLACE INTO records VALUES (?, ?, ?)", written)
            deleted = [place for place, record in fresh if not record]
            self._spilt.executemany("DELETE FROM records WHERE name = ? AND key = ?", deleted)


@contextmanager
def _on_disk() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise OSError(f"cannot use a temporary file ({error}); set TMPDIR to a folder with room") from None
