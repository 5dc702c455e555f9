"""Writes each fact as a line for people."""

from msgspec.structs import asdict

from dunnage.cli.base.terminal import counted
from dunnage.cli.output.narration import describe_fact
from dunnage.files.storage.formats import read_fact
from dunnage.runtime.admin.log_range import Logged, format_time
from dunnage_schemas import facts
from dunnage_schemas.facts import Fact
from dunnage_schemas.kinds import KINDS


def line(logged: Logged) -> str:
    kind, fact = read_fact(logged.event)
    return f"{format_time(logged.at)}  {logged.revision:>6}  {kind:<22}  {_text(fact)}".rstrip()


def _text(fact: Fact) -> str:
    changes = fact.changes
    match fact:
        case facts.WorkloadUpdated() if record := changes.workloads.get(fact.workload):
            where = f" on {record.node}" if record.node else ""
            return f"{fact.workload} is {record.state}{where}, and asks for {record.requests or 'nothing'}"
        case facts.MetricRecorded():
            metrics = filter(None, changes.metrics.values())
            return "; ".join(
                f"{metric.name} of {metric.workload or metric.node or metric.project} is {metric.value:g}"
                for metric in metrics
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
    if narrated := describe_fact(fact):
        return narrated[1]
    fields = asdict(fact)
    words = (
        ("", "workload"),
        ("on " * ("workload" in fields), "node"),
        *(("", kind.name) for kind in KINDS if kind.name not in ("workload", "node")),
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
