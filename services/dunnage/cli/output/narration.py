"""Puts a fleet's facts in plain words: the demo's running account, and the lines of `events`."""

import asyncio
from collections import Counter
from datetime import datetime

from msgspec import Raw
from msgspec.structs import asdict

from dunnage.cli.base.terminal import say
from dunnage.cli.output.tables import devices_text
from dunnage.engine.model.wording import counted
from dunnage.engine.state import State
from dunnage.files.storage.formats import read_fact
from dunnage.runtime.admin.log_range import Logged, format_time
from dunnage.runtime.base.tasks import now, task_group
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas import facts
from dunnage_schemas.codec import decode
from dunnage_schemas.kinds import KINDS

_SUMMARY_SECONDS = 5


async def narrate(fleet: Fleet) -> None:
    async with fleet.log.reader(Tip()).opened() as reader, task_group(_summarise(fleet)):
        while True:
            for message in await reader.take():
                event = decode(message.data, facts.Event[Raw])
                if line := _describe(decode(event.data, facts.FACTS[event.type])):
                    _print_line(event.time, *line)


async def _summarise(fleet: Fleet) -> None:
    while True:
        await asyncio.sleep(_SUMMARY_SECONDS)
        _print_line(now(), "-- fleet", _summary(fleet.mirror.state))


def _print_line(at: datetime, label: str, text: str) -> None:
    say(f"{at.astimezone():%H:%M:%S}  {label:<13} {text}")


def _summary(state: State) -> str:
    cpu, waiting = state.columns.resource("cpu"), len(state.backlog.names())
    packed = Counter(mark.pack_left for node in state.nodes.values() for mark in node.marks.values())
    states = ", ".join(f"{packed[mark]} {mark}" for mark in ("Use", "Avoid", "Deny"))
    return (
        f"{counted(len(state.nodes), 'node')} ({states}), "
        f"{counted(len(state.workloads) - waiting, 'workload')} on them and {waiting} waiting, "
        f"{cpu.reserved.sum() / max(cpu.limit.sum(), 1):.0%} of CPU reserved"
    )


def _describe(fact: facts.Fact) -> tuple[str, str] | None:
    """Returns a label and a sentence for a fact, or None if the demo does not show it."""
    match fact:
        case facts.WorkloadPlaced():
            return "placed", f"{fact.workload} on {fact.node} {devices_text(fact.devices)}".rstrip()
        case facts.WorkloadUnschedulable():
            return "unschedulable", f"{fact.workload}: {fact.reason}"
        case facts.WorkloadReleased():
            return "released", f"{fact.workload}: {fact.reason}"
        case facts.WorkloadEvicted():
            return "evicted", f"{fact.workload} from {fact.node}, since {fact.reason}"
        case facts.EvictionCancelled():
            return "spared", f"{fact.workload} is not evicted after all, since nothing waits for its room"
        case facts.RoomReserved():
            return "room kept", f"{fact.workload}: {fact.reason}"
        case facts.RoomReleased():
            return "room given up", f"{fact.workload} no longer has room kept on {fact.node}: {fact.reason}"
        case facts.WorkloadGranted():
            return "granted", f"{fact.workload} has {fact.reserved}"
        case facts.MovePlanned() if fact.method == "restart":
            return "restarting", f"{fact.workload} on {fact.to}, because {fact.reason}"
        case facts.MovePlanned():
            return "moving", f"{fact.workload} from {fact.source} to {fact.to}, because {fact.reason}"
        case facts.MoveFinished() if fact.detail:
            return "not moved", f"{fact.workload}: {fact.detail}"
        case facts.MoveFinished():
            return "moved", f"{fact.workload} to {fact.to}"
        case facts.PoolResized():
            label = "pool grows" if fact.add else "pool shrinks"
            return label, f"{fact.pool} to {fact.target}, because {fact.reason}"
        case facts.NodeOvercommitted():
            ratios = ", ".join(f"{name} times {ratio:g}" for name, ratio in fact.ratios.items())
            return "overcommit", f"{fact.node}: {ratios}"
        case facts.NodeClosed():
            return "closed", f"{fact.node}, by the {fact.by}: {fact.reason}"
        case facts.MaintenanceAdvanced():
            return "maintenance", ": ".join(filter(None, (f"{fact.node} is {fact.stage}", fact.reason)))
        case facts.NodeRemoved():
            return "node left", fact.node
        case facts.NodeUpdated():
            return "node seen", fact.node
    return None


def event_line(logged: Logged) -> str:
    kind, fact = read_fact(logged.event)
    return f"{format_time(logged.at)}  {logged.revision:>6}  {kind:<22}  {_event_text(fact)}".rstrip()


def _event_text(fact: facts.Fact) -> str:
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
    for quota in filter(None, changes.quotas.values()):
        owed, most = quota.guaranteed or "nothing", f"at most {quota.max}" if quota.max else "any amount"
        return f"{quota.name} is guaranteed {owed}, and may have {most}"
    for budget in filter(None, changes.budgets.values()):
        return f"{budget.name} allows {counted(budget.allowed, 'eviction')}"
    if narrated := _describe(fact):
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
    tables = (f"{counted(len(rows), 'record')} of {table}" for table, rows in asdict(changes).items() if rows)
    return ": ".join(filter(None, (subject, fields.get("reason")))) or ", ".join(tables)
