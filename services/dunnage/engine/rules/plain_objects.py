"""Stores and removes the objects of any kind that has no rules of its own. The record is the report."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from dunnage.engine.rules import Facts, Invalid
from dunnage.engine.rules.identity import (
    are_namesakes,
    is_stale,
    keep_tombstone,
    removes,
    reported_fields,
    tombstone_for,
)
from dunnage.engine.state import State
from dunnage_schemas.facts import FACTS, Changes, Fact
from dunnage_schemas.inbound import INBOUND, Removal
from dunnage_schemas.kinds import KINDS, VOLUMES, ObjectKind
from dunnage_schemas.limits import MAX_PLAIN_OBJECTS, MAX_VOLUMES

# The kind of object that each type of report or removal is about.
KIND_OF = {INBOUND[f"{kind.name}.{verb}"]: kind for kind in KINDS for verb in ("observed", "removed")}


def judge(state: State, data: Any, now: datetime) -> Facts:
    rule = _remove if isinstance(data, Removal) else observe
    return rule(state, KIND_OF[type(data)], data, now)


def observe(
    state: State,
    kind: ObjectKind,
    report: Any,
    now: datetime,
    record_of: Callable[[Any, Any], Any] = lambda report, _old: report,
) -> Facts:
    """A kind whose record has more than its report gives `record_of`, which also gets the stored record."""
    records = state.tables[kind.table]
    old = records.get(report.name)
    if is_stale(state, kind.name, report, old):
        return
    if old is None and len(records) >= (MAX_VOLUMES if kind is VOLUMES else MAX_PLAIN_OBJECTS):
        raise Invalid(f"the fleet has {len(records):,} {kind.plural}, which is the limit")
    if old and are_namesakes(report, old):
        yield _fact(
            kind, "updated", report.name, record_of(report, None), tombstone_for(state, kind.name, now, old)
        )
    elif (record := record_of(kind.report(**reported_fields(report, old)), old)) != old:
        yield _fact(kind, "updated", report.name, record, {})


def _remove(state: State, kind: ObjectKind, removal: Removal, now: datetime) -> Facts:
    old = state.tables[kind.table].get(removal.name)
    if old and removes(removal, old):
        yield _fact(kind, "removed", old.name, None, tombstone_for(state, kind.name, now, old, removal))
    else:
        yield from keep_tombstone(state, kind.name, now, removal)


def _fact(kind: ObjectKind, verb: str, name: str, record: object, tombstones: object) -> Fact:
    tables: dict[str, Any] = {kind.table: {name: record}, "tombstones": tombstones}
    fields: dict[str, Any] = {kind.name: name, "changes": Changes(**tables)}
    return FACTS[f"{kind.name}.{verb}"](**fields)
