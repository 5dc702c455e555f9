"""The things that stored records and facts are folded into.

`StateBuilder` decodes each record as it comes. `EncodedState` keeps the JSON, for work that only copies or
compares records, or that wants only the last version of each. `Spool` does that with little memory.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import get_args, get_type_hints
from weakref import finalize

from msgspec import DecodeError, Raw

from dunnage.engine.state import State
from dunnage.files.storage.formats import Records, effect_of
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.facts import TABLES, Changes

# A table's name, and some of its records.
Part = tuple[str, dict[str, bytes]]

_RECORD_TYPES = {table: get_args(hint)[1] for table, hint in get_type_hints(Changes).items()}
_RECORDS_AT_ONCE = 2000
_MEMORY_KIB = 16 * 1024


class DamagedRecord(DecodeError):
    """A stored record cannot be read."""


@dataclass
class Fold:
    """A position in the log. This base class drops the records, which serves to check a file."""

    revision: int = 0
    inbox: int = 0
    # When its last fact was logged, where that is known.
    at: datetime | None = field(default=None, compare=False, kw_only=True)

    def fold(self, event: bytes) -> None:
        """Advance by one fact, given as its CloudEvent."""
        effect = effect_of(event)
        self.revision, self.inbox, self.at = self.revision + 1, effect.inbox, effect.at
        self.write(effect.records)

    def write(self, records: Records) -> None:
        """Store and delete records of the current format."""


class StateBuilder(Fold):
    """Decodes records as they come, so that they are never held twice. Raises `DamagedRecord`."""

    def __init__(self, revision: int = 0, inbox: int = 0) -> None:
        super().__init__(revision, inbox)
        self._state = State()

    def write(self, records: Records) -> None:
        tables = defaultdict[str, dict[str, bytes]](dict)
        for (table, key), record in records.items():
            tables[table][key] = record
        for table, part in tables.items():
            self.load(table, part)

    def load(self, table: str, records: Mapping[str, bytes]) -> None:
        """Store and delete some records of one table."""
        state, kind, past = self._state, _RECORD_TYPES[table], dict[str, Raw]()
        # Only `explain` reads why a workload that runs was placed, so that is decoded when it is asked for.
        explained = state.workloads if table == "explanations" else {}
        for key, record in records.items():
            try:
                if record and (workload := explained.get(key)) and workload.state == "running":
                    past[workload.name] = decode(record, Raw)
                else:
                    state.keep(table, key, decode(record, kind) if record else None)
            except DecodeError as error:
                raise DamagedRecord(f"the record {key!r:.80} of {table} is damaged: {error}") from None
        state.explanations.load(past)

    def state(self) -> State:
        self._state.revision, self._state.inbox = self.revision, self.inbox
        return self._state


@dataclass
class EncodedState(Fold):
    """A state whose records are kept as the JSON that was stored."""

    # Records as JSON, by table and key. No table is empty.
    tables: dict[str, dict[str, bytes]] = field(default_factory=dict)

    @classmethod
    def of(cls, state: State) -> "EncodedState":
        filled = ((name, records) for name, records in state.tables.items() if records)
        tables = {name: {key: encode(record) for key, record in records.items()} for name, records in filled}
        return cls(state.revision, state.inbox, tables)

    def write(self, records: Records) -> None:
        for (table, key), record in records.items():
            if record:
                self.tables.setdefault(table, {})[key] = record
            elif self.tables.get(table, {}).pop(key, None) and not self.tables[table]:
                del self.tables[table]

    def sizes(self) -> dict[str, int]:
        return {table: len(records) for table, records in self.tables.items()}

    def parts(self) -> Iterable[Part]:
        return self.tables.items()

    def state(self, only: str | None = None) -> State:
        """Decode every table, or `only` one. Raises `DamagedRecord`."""
        builder = StateBuilder(self.revision, self.inbox)
        for table in [only] if only else TABLES:
            builder.load(table, self.tables.get(table, {}))
        return builder.state()


class Spool(Fold):
    """Spills all but a few records to a temporary file, and raises `OSError` if that cannot be written.

    One thread at a time may use it.
    """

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
