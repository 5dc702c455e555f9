"""Filters the facts of a log by their type, and by the workload, node or pool that they name."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Raw

from dunnage.files.errors import BadValue, suggest
from dunnage.files.storage.formats import read_fact
from dunnage_schemas import facts
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.facts import FACTS, Event, Fact


def named_types(flag: str, words: Iterable[str]) -> frozenset[str]:
    """Return the fact types that words name. A word is a type, or a prefix such as `move`."""
    types: set[str] = set()
    for word in (word for listed in words for word in listed.split(",")):
        named = {name for name in FACTS if word.removesuffix(".*") in (name, name.partition(".")[0])}
        if not named:
            raise BadValue(f"{flag}: no fact has the type {word!r:.60}{suggest(word, FACTS)}")
        types |= named
    return frozenset(types)


class FactFilter(NamedTuple):
    """A fact must meet each part that is given."""

    types: frozenset[str]
    workload: str | None
    node: str | None
    pool: str | None

    def matches(self, event: bytes) -> bool:
        if self.types and decode(event, Event[Raw]).type not in self.types:
            return False
        wanted = self.names()
        if not all(may_name(event, name) for _, name in wanted):
            return False
        return not wanted or wanted <= named_by(event)

    def names(self) -> set[tuple[str, str]]:
        asked = {"workload": self.workload, "node": self.node, "pool": self.pool}
        return {(kind, name) for kind, name in asked.items() if name is not None}


def may_name(event: bytes, name: str) -> bool:
    """Most facts lack a name altogether and need not be decoded. Escapes could spell it in another way."""
    return encode(name) in event or b"\\" in event


def named_by(event: bytes) -> set[tuple[str, str | None]]:
    """Return the kind and name of each workload, node and pool that a fact is about."""
    return set(_named(read_fact(event)[1]))


def _named(fact: Fact) -> Iterable[tuple[str, str | None]]:
    changes = fact.changes
    yield "workload", getattr(fact, "taker", None)
    for kind, field in ("workload", "workload"), ("node", "node"), ("node", "source"), ("node", "to"):
        yield kind, getattr(fact, field, None)
    yield from (("pool", name) for name in changes.pools)
    yield from (("node", name) for name in changes.nodes)
    for name, workload in changes.workloads.items():
        yield from (("workload", name), ("node", workload.node if workload else None))
    holds = (room for room in changes.reservations.values() if room and room.purpose == "hold")
    yield from (("node", hold.node) for hold in holds)
    for metric in filter(None, changes.metrics.values()):
        yield from (("workload", metric.workload), ("node", metric.node))
    yield from ((note.about, note.name) for note in changes.notes.values() if note)
    if isinstance(fact, facts.RequestRefused):
        yield (
            "node"
            if fact.request.startswith(("node.", "cordon.", "drain.", "undrain.", "maintenance."))
            else "workload",
            fact.name,
        )
