"""Reads stored facts and records, whether they come from a stream, from Redis or from a file.

Data of a later format is refused. So is a table that this build does not know, since it would be dropped.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from msgspec import Raw, Struct

from dunnage_schemas.codec import decode
from dunnage_schemas.facts import FACTS, FORMAT, TABLES, Fact

# Records as JSON, by table and key. An empty record stands for a deletion.
Records = dict[tuple[str, str], bytes]


class NewerFormat(Exception):
    """Stored data was written by a later Dunnage."""


def check_format(written: int | str | bytes) -> None:
    if int(written) > FORMAT:
        raise NewerFormat(f"the data is in format {int(written)} and this Dunnage reads {FORMAT}: upgrade it")


def check_tables(tables: Iterable[str]) -> None:
    for table in tables:
        if table not in TABLES:
            raise NewerFormat(f"the data has a table {table!r:.60} that this Dunnage lacks: upgrade it")


class _Fact(Struct):
    inbox: int = 0
    explanation: Raw = Raw()
    changes: dict[str, dict[str, Raw]] = {}


class _Event(Struct):
    data: _Fact
    time: datetime | None = None


class _Envelope(Struct):
    data: Raw
    type: str = ""


class _Tables(Struct):
    changes: dict[str, Raw] = {}


class _Explained(Struct):
    workload: str


class Effect(NamedTuple):
    """What one fact changes, in the records that `State.apply` would store."""

    inbox: int
    at: datetime | None
    records: Records


def effect_of(event: bytes) -> Effect:
    """Read a fact's CloudEvent without decoding its records, which is several times faster."""
    logged, records = decode(event, _Event), {}
    check_tables(logged.data.changes)
    for table, changed in logged.data.changes.items():
        for key, record in changed.items():
            written = bytes(record)
            records[table, key] = b"" if written == b"null" else written
    if explanation := logged.data.explanation:
        records["explanations", decode(explanation, _Explained).workload] = bytes(explanation)
    return Effect(logged.data.inbox, logged.time, records)


def read_fact(event: bytes) -> tuple[str, Fact]:
    """Decode a fact's CloudEvent, and return its type with it. An unknown type gives a plain `Fact`."""
    logged = decode(event, _Envelope)
    check_tables(decode(logged.data, _Tables).changes)
    return logged.type, decode(logged.data, FACTS.get(logged.type, Fact))
