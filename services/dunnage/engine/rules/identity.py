"""Decides which report of an object is the newest, and keeps tombstones against late reports.

Versions are compared only where both sides have one; a report without one is as new as its place in the
inbox. A different uid under the same name is a different object.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, Protocol

from msgspec.structs import asdict

from dunnage.engine.rules import Facts
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, RecordsKept
from dunnage_schemas.model import Node, Pool, Workload
from dunnage_schemas.records import Tombstone

STALE = "a later version is stored, or was removed"
# A time that is further ahead than this came from a wrong clock.
CLOCK_TOLERANCE = timedelta(seconds=5)
_REMEMBERED_UIDS = 16
# Keys are bounded in length, so this many always fit in one fact.
KEYS_PER_FACT = 50


class Identity(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def uid(self) -> str | None: ...
    @property
    def version(self) -> int | None: ...


def are_namesakes(first: Identity, other: Identity) -> bool:
    return first.uid is not None and other.uid is not None and first.uid != other.uid


def is_older(report: Identity, record: Identity) -> bool:
    return report.version is not None and record.version is not None and report.version < record.version


def was_created_before(report: Workload, record: Workload, seen_at: datetime) -> bool:
    """A record that claims to have been created after it was first seen has no age to compare."""
    if report.created_at is None or record.created_at is None:
        return False
    return report.created_at < record.created_at <= seen_at + CLOCK_TOLERANCE


def is_stale(state: State, kind: str, report: Identity, record: Identity | None) -> bool:
    """Whether an observation is older than the record, or than a removal."""
    if record and not are_namesakes(report, record):
        return is_older(report, record)
    tombstone = state.tombstones.get(f"{kind}/{report.name}")
    if tombstone is None:
        return False
    if record and report.uid in tombstone.versions:
        return True
    return report.version is not None and any(
        version is not None and report.version <= version and (not uid or report.uid in (None, uid))
        for uid, version in tombstone.versions.items()
    )


def removes(removal: Identity, record: Identity) -> bool:
    return not are_namesakes(removal, record) and not is_older(removal, record)


def tombstone_for(state: State, kind: str, now: datetime, *gone: Identity) -> dict[str, Tombstone | None]:
    """The tombstone to write for one object, given its record, its removal, or both."""
    uid = next((identity.uid for identity in gone if identity.uid), "")
    key = f"{kind}/{gone[0].name}"
    earlier = state.tombstones[key].versions if key in state.tombstones else {}
    stated = (earlier.get(uid), *(identity.version for identity in gone))
    known = [version for version in stated if version is not None]
    versions = earlier | {uid: max(known, default=None)}
    if versions == earlier or not (uid or known):
        return {}
    return {key: Tombstone(versions=dict(list(versions.items())[-_REMEMBERED_UIDS:]), at=now)}


def keep_tombstone(state: State, kind: str, now: datetime, removal: Identity) -> Facts:
    """Keep a tombstone for a removal that matches no record, since the report may still arrive late."""
    if tombstones := tombstone_for(state, kind, now, removal):
        yield RecordsKept(changes=Changes(tombstones=tombstones))


def forget(table: str, keys: Iterable[str]) -> Facts:
    """Delete any number of records."""
    keys = sorted(keys)
    for first in range(0, len(keys), KEYS_PER_FACT):
        deleted: dict[str, Any] = {table: dict.fromkeys(keys[first : first + KEYS_PER_FACT])}
        yield RecordsKept(changes=Changes(**deleted))


def reported_fields(report: Node | Workload | Pool, record: Identity | None) -> dict[str, Any]:
    """A report's fields. One that leaves out the uid or version does not erase them."""
    fields = asdict(report)
    if record:
        fields["uid"] = report.uid or record.uid
        fields["version"] = record.version if report.version is None else report.version
    return fields
