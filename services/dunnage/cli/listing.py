"""Which facts `events` shows, and each as a line for people."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Raw
from msgspec.structs import asdict

from dunnage.cli.errors import BadInput
from dunnage.cli.narration import line_of
from dunnage.cli.past import Logged, spelled
from dunnage.cli.terminal import counted
from dunnage.files.errors import suggest
from dunnage_schemas import facts
from dunnage_schemas.codec import decode
from dunnage_schemas.facts import FACTS, Event, Fact


def named_types(words: Iterable[str]) -> frozenset[str]:
    """A word is a type, or the part before the dot that several have."""
    types: set[str] = set()
    for word in (word for listed in words for word in listed.split(",")):
        named = {one for one in FACTS if word.removesuffix(".*") in (one, one.partition(".")[0])}
        if not named:
            raise BadInput(f"--type: no fact has the type {word!r:.60}{suggest(word, FACTS)}")
        types |= named
    return frozenset(types)


def _read(event: bytes) -> tuple[str, Fact]:
    logged = decode(event, Event[Raw])
    return logged.type, decode(logged.data, FACTS.get(logged.type, Fact))


class Choice(NamedTuple):
    """A fact must meet each part that is given."""

    types: frozenset[str]
    workload: str | None
    node: str | None
    pool: str | None

    def takes(self, event: bytes) -> bool:
        if self.types and decode(event, Event[Raw]).type not in self.types:
            return False
        asked = {"workload": self.workload, "node": self.node, "pool": self.pool}
        wanted = {(kind, name) for kind, name in asked.items() if name is not None}
        return not wanted or wanted <= set(_named(_read(event)[1]))


def _named(fact: Fact) -> Iterable[tuple[str, str | None]]:
    changes = fact.changes
    for kind, field in ("workload", "workload"), ("node", "node"), ("node", "source"), ("node", "to"):
        yield kind, getattr(fact, field, None)
    yield from (("pool", name) for name in changes.pools)
    yield from (("node", name) for name in changes.nodes)
    for name, workload in changes.workloads.items():
        yield from (("workload", name), ("node", workload.node if workload else None))
    for metric in filter(None, changes.metrics.values()):
        yield from (("workload", metric.workload), ("node", metric.node))
    yield from ((note.about, note.name) for note in changes.notes.values() if note)
    if isinstance(fact, facts.RequestRefused):
        yield "node" if fact.request.startswith(("node.", "drain.", "undrain.")) else "workload", fact.name


def line(logged: Logged) -> str:
    kind, fact = _read(logged.event)
    return f"{spelled(logged.at)}  {logged.revision:>6}  {kind:<22}  {_text(fact)}".rstrip()


def _text(fact: Fact) -> str:
    changes = fact.changes
    match fact:
        case facts.WorkloadUpdated() if record := changes.workloads.get(fact.workload):
            where = f" on {record.node}" if record.node else ""
            return f"{fact.workload} is {record.state}{where}, and asks for {record.requests or 'nothing'}"
        case facts.MetricRecorded():
            metrics = filter(None, changes.metrics.values())
            return "; ".join(
                f"{one.name} of {one.workload or one.node or one.project} is {one.value:g}" for one in metrics
            )
        case facts.NodeMarked():
            marks = (
                f"{group}: {' '.join(filter(None, (mark.assignment, mark.pack_left)))}"
                for group, mark in fact.marks.items()
            )
            return f"{fact.node} ({', '.join(marks) or 'no marks'})"
        case facts.OfferAnswered():
            return f"{fact.workload}: {fact.decision.reason}"
        case facts.NoteRaised():
            return f"the {fact.worker}: {fact.text}"
        case facts.NoteCleared() | facts.PolicyChanged():
            return ", ".join((*changes.notes, *changes.policy))
        case facts.RequestRefused():
            return f"{fact.request} for {fact.name}: {fact.reason}"
    if told := line_of(fact):
        return told[1]
    fields = asdict(fact)
    words = (
        ("", "workload"),
        ("on " * ("workload" in fields), "node"),
        ("", "pool"),
        ("from ", "source"),
        ("to ", "to"),
    )
    subject = " ".join(f"{word}{fields[name]}" for word, name in words if name in fields)
    tables = (
        f"{counted(len(records), 'record')} of {table}"
        for table, records in asdict(changes).items()
        if records
    )
    return ": ".join(filter(None, (subject, fields.get("reason")))) or ", ".join(tables)
