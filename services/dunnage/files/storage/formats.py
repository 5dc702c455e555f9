"""Reads stored facts and records, whether they come from a stream, from Redis or from a file.

Whatever format they were written in, they come out in the current one. A log keeps its facts as they were
written, so each fact tells its own format. A table that is absent is empty. Data of a later format is
refused, and so is a table that this build does not know, since it would be dropped.
"""

from collections.abc import Iterable
from datetime import datetime

from msgspec import UNSET, Raw, Struct, ValidationError

from dunnage.files.storage.format_1 import upgraded
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.facts import FACTS, FORMAT, TABLES, Changes, Event, Fact

# Records as JSON, by table and key. An empty record stands for a deletion.
Records = dict[tuple[str, str], bytes]
_KNOWN_TABLES = frozenset(TABLES)
# The field that names what each kind of fact is about, if it has one.
_ABOUT = ("workload", "node", "pool", "reservation", "volume", "quota", "budget", "name")
_SUBJECT_FIELDS: dict[type, str | None] = {
    kind: next((name for name in _ABOUT if name in kind.__struct_fields__), None) for kind in FACTS.values()
}


class NewerFormat(Exception):
    """Stored data was written by a later Dunnage."""


def check_format(written: int | str | bytes) -> None:
    if int(written) > FORMAT:
        raise NewerFormat(f"the data is in format {int(written)} and this Dunnage reads {FORMAT}: upgrade it")


def check_tables(tables: Iterable[str]) -> None:
    for table in tables:
        if table not in TABLES:
            raise NewerFormat(f"the data has a table {table!r:.60} that this Dunnage lacks: upgrade it")


def in_current_format(records: Records, written: int) -> Records:
    """Convert records from the format `written`. This is the only place where old data is migrated."""
    if written == FORMAT:
        return records
    check_format(written)
    return upgraded(records)


def cloud_event(
    fleet: str, event_id: str, kind: str, data: object, at: datetime, traceparent: str | None = None
) -> bytes:
    """Write a CloudEvent of the type `kind` in the current format."""
    field = _SUBJECT_FIELDS.get(type(data))
    event = Event(
        id=event_id,
        source=f"/dunnage/{fleet}",
        type=kind,
        subject=(field and getattr(data, field)) or UNSET,
        time=at,
        traceparent=traceparent or UNSET,
        dunnageformat=FORMAT,
        data=data,
    )
    return encode(event)


class _Fact(Struct):
    inbox: int = 0
    explanation: Raw = Raw()
    changes: dict[str, dict[str, Raw]] = {}


class _Event(Struct):
    data: _Fact
    time: datetime | None = None
    dunnageformat: int = 1


class _Typed(Struct):
    data: Raw
    type: str = ""


class _KnownChanges(Changes, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Decoding it fails if there is a table that this build does not know."""


class _PlainFact(Fact, frozen=True, kw_only=True):
    changes: _KnownChanges = _KnownChanges()


class _PlainEvent(Struct):
    data: _PlainFact
    dunnageformat: int = 1


class _Explained(Struct):
    workload: str


class Effect(Struct):
    """What one fact changes, in the records that `State.apply` would store."""

    inbox: int
    at: datetime | None
    records: Records


def format_of(event: bytes) -> int:
    logged = decode(event, _Event)
    check_tables(logged.data.changes)
    return logged.dunnageformat


def effect_of(event: bytes) -> Effect:
    """Read a fact's CloudEvent without decoding its records, which is several times faster."""
    logged = decode(event, _Event)
    records = _changed_records(logged)
    if explanation := logged.data.explanation:
        records["explanations", decode(explanation, _Explained).workload] = bytes(explanation)
    return Effect(logged.data.inbox, logged.time, records)


def plain_fact(event: bytes) -> Fact:
    """Decode only what `State.apply` needs. That takes one pass if the fact is of the current format."""
    try:
        logged = decode(event, _PlainEvent)
    except ValidationError:
        return read_fact(event)[1]
    return logged.data if logged.dunnageformat == FORMAT else read_fact(event)[1]


def read_fact(event: bytes) -> tuple[str, Fact]:
    """Decode a fact's CloudEvent, and return its type with it. An unknown type gives a plain `Fact`."""
    typed = decode(event, _Typed)
    if format_of(event) != FORMAT:
        changes: dict[str, dict[str, Raw]] = {}
        for (table, key), record in _changed_records(decode(event, _Event)).items():
            changes.setdefault(table, {})[key] = Raw(record or b"null")
        typed.data = Raw(encode(decode(typed.data, dict[str, Raw]) | {"changes": changes}))
    return typed.type, decode(typed.data, FACTS.get(typed.type, Fact))


def _changed_records(logged: _Event) -> Records:
    records = {}
    for table, changed in logged.data.changes.items():
        if table not in _KNOWN_TABLES:
            check_tables([table])
        for key, record in changed.items():
            written = bytes(record)
            records[table, key] = b"" if written == b"null" else written
    return in_current_format(records, logged.dunnageformat)
