"""Which records of a state differ from when a reader last looked.

A change that was undone meanwhile, as in an abandoned speculation, is not told. So a reader may look in the
middle of a speculation too, and is told of its end like of any other change.
"""

from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakSet

# By table and key, a record as it was. None stands for no record.
Before = dict[tuple[str, str], Any]
# A reader that is further behind is dropped from `readers`, so that an idle one holds no old records.
_MOST_UNREAD = 100_000


class Journal:
    """A state keeps one only for as long as it has a reader."""

    def __init__(self, tables: Mapping[str, Mapping[str, Any]]) -> None:
        self.tables = tables
        # What has been written since any reader last looked.
        self.written: Before = {}
        self.readers: WeakSet[Reader] = WeakSet()
        # The tables that some reader asked for.
        self.followed: set[str] = set()

    def before_write(self, table: str, key: str, old: Any) -> None:
        if table in self.followed:
            # Readers may all stop looking, for as long as a fleet syncs or a replica stands by.
            if len(self.written) >= _MOST_UNREAD:
                self.hand_out()
            self.written.setdefault((table, key), old)

    def hand_out(self) -> None:
        if not self.written:
            return
        written, self.written = self.written, {}
        now = ((key, old, self.tables[key[0]].get(key[1])) for key, old in written.items())
        changes = [(key, old, new) for key, old, new in now if old is not new]
        for reader in list(self.readers) if changes else ():
            for key, old, new in changes:
                if reader.unread.setdefault(key, old) is new:
                    del reader.unread[key]
            if len(reader.unread) > _MOST_UNREAD:
                self.readers.remove(reader)
                reader.unread = {}


class Reader:
    def __init__(self, journal: Journal, tables: Iterable[str]) -> None:
        """It is told of these tables, and of any that other readers follow."""
        journal.hand_out()
        journal.followed.update(tables)
        journal.readers.add(self)
        self.journal = journal
        self.unread: Before = {}

    def read(self) -> Before:
        self.journal.hand_out()
        unread, self.unread = self.unread, {}
        return unread
