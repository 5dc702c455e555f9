"""A fleet's state as opaque records, which is how checkpoints, exports and Redis hold it.

Nothing is decoded on the way, so the tables and fields of a later version pass through unharmed.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, get_args, get_type_hints

from msgspec import DecodeError, Raw, Struct

from dunnage.engine.state import State
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.facts import FORMAT, Changes

# JSON by table and key. An empty record deletes.
Records = dict[tuple[str, str], bytes]
# A table's name, and some of its records.
Part = tuple[str, dict[str, bytes]]

_RECORD_TYPES = {table: get_args(hint)[1] for table, hint in get_type_hints(Changes).items()}


class NewerFormat(Exception):
    """Stored data was written by a later Dunnage."""


class DamagedRecord(DecodeError):
    """A stored record cannot be read."""


def check_format(written: int | str | bytes) -> None:
    if int(written) > FORMAT:
        raise NewerFormat(f"the data is in format {int(written)} and this Dunnage reads {FORMAT}: upgrade it")


class _Fact(Struct):
    inbox: int = 0
    explanation: Raw = Raw()
    changes: dict[str, dict[str, Raw]] = {}


class _Event(Struct):
    data: _Fact
    time: datetime | None = None


class _Explained(Struct):
    workload: str


class Effect(NamedTuple):
    """What one fact does, as `State.apply` would store it."""

    inbox: int
    at: datetime | None
    records: Records


def effect_of(event: bytes) -> Effect:
    logged, records = decode(event, _Event), {}
    for table, changed in logged.data.changes.items():
        for key, record in changed.items():
            written = bytes(record)
            records[table, key] = b"" if written == b"null" else written
    if explanation := logged.data.explanation:
        records["explanations", decode(explanation, _Explained).workload] = bytes(explanation)
    return Effect(logged.data.inbox, logged.time, records)


@dataclass
class Fold:
    """Something that records and facts are folded into."""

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
        """Here they are dropped, which serves to check that they can be read."""


class Stored(Fold):
    """A fold that keeps its records as they came."""

    def sizes(self) -> dict[str, int]:
        """Of the tables that are not empty."""
        raise NotImplementedError

    def parts(self) -> Iterable[Part]:
        raise NotImplementedError


class Decoding(Fold):
    """Decodes records as they come, so that they are never held twice. Raises `DamagedRecord`."""

    def __init__(self, revision: int = 0, inbox: int = 0) -> None:
        super().__init__(revision, inbox)
        self._state = State()

    def write(self, records: Records) -> None:
        for (table, key), record in records.items():
            self.put(table, key, record)

    def put(self, table: str, key: str, record: bytes) -> None:
        try:
            if kind := _RECORD_TYPES.get(table):
                self._state.keep(table, key, decode(record, kind) if record else None)
        except DecodeError as error:
            raise DamagedRecord(f"the record {key!r:.80} of {table} is damaged: {error}") from None

    def state(self) -> State:
        self._state.revision, self._state.inbox = self.revision, self.inbox
        return self._state


@dataclass
class Image(Stored):
    # JSON by table and key. No table is empty.
    tables: dict[str, dict[str, bytes]] = field(default_factory=dict)

    @classmethod
    def of(cls, state: State) -> "Image":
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
        """With `only`, just that table is read. Raises `DamagedRecord`."""
        decoding = Decoding(self.revision, self.inbox)
        for table in [only] if only else _RECORD_TYPES:
            for key, record in self.tables.get(table, {}).items():
                decoding.put(table, key, record)
        return decoding.state()
