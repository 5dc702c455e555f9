"""A fleet's state as opaque records, which is how checkpoints, exports and Redis hold it.

Nothing is decoded on the way, so the tables and fields of a later version pass through unharmed.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, get_args, get_type_hints

from msgspec import DecodeError, Raw, Struct

from dunnage.engine.state import State
from dunnage_schemas.codec import decode
from dunnage_schemas.facts import FORMAT, Changes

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
    """What one fact does, as `State.apply` would store it. An empty record deletes."""

    inbox: int
    at: datetime | None
    records: dict[tuple[str, str], bytes]


def effect_of(event: bytes) -> Effect:
    logged, records = decode(event, _Event), {}
    for table, changed in logged.data.changes.items():
        for key, record in changed.items():
            written = bytes(record)
            records[table, key] = b"" if written == b"null" else written
    if explanation := logged.data.explanation:
        records["explanations", decode(explanation, _Explained).workload] = bytes(explanation)
    return Effect(logged.data.inbox, logged.time, records)


@dataclass(slots=True)
class Image:
    revision: int = 0
    inbox: int = 0
    # JSON by table and key. No table is empty.
    tables: dict[str, dict[str, bytes]] = field(default_factory=dict)
    # When its last fact was logged, where that is known.
    at: datetime | None = field(default=None, compare=False)

    def fold(self, event: bytes) -> None:
        """Advance by one fact, given as its CloudEvent."""
        effect = effect_of(event)
        self.revision, self.inbox, self.at = self.revision + 1, effect.inbox, effect.at
        self.write(effect.records)

    def write(self, records: dict[tuple[str, str], bytes]) -> None:
        for (table, key), record in records.items():
            if record:
                self.tables.setdefault(table, {})[key] = record
            elif self.tables.get(table, {}).pop(key, None) and not self.tables[table]:
                del self.tables[table]

    def state(self, only: str | None = None) -> State:
        """With all of its tables, or `only` one. Raises `DamagedRecord`."""
        state = State()
        for table, kind in _RECORD_TYPES.items() if only is None else [(only, _RECORD_TYPES[only])]:
            for key, record in self.tables.get(table, {}).items():
                try:
                    state.put(table, key, decode(record, kind))
                except DecodeError as error:
                    raise DamagedRecord(f"the record {key!r:.80} of {table} is damaged: {error}") from None
        state.revision, state.inbox = self.revision, self.inbox
        return state
