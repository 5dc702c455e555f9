"""Prints a fleet's log in plain words as it is written, for the demo."""

import asyncio
from collections import Counter
from datetime import datetime

from msgspec import Raw

from dunnage.cli.base.terminal import counted, say
from dunnage.cli.output.tables import devices_text
from dunnage.engine.state import State
from dunnage.runtime.base.tasks import now, task_group
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.fleet.handles import Fleet
from dunnage_schemas import facts
from dunnage_schemas.codec import decode

_SUMMARY_SECONDS = 5


async def narrate(fleet: Fleet) -> None:
    async with fleet.log.reader(Tip()).opened() as reader, task_group(_summarise(fleet)):
        while True:
            for message in await reader.take():
                event = decode(message.data, facts.Event[Raw])
                if line := describe_fact(decode(event.data, facts.FACTS[event.type])):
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


def describe_fact(fact: facts.Fact) -> tuple[str, str] | None:
    """Returns a label and a sentence for a fact, or None if the demo does not show it."""
    match fact:
        case facts.WorkloadPlaced():
            return "placed", f"{fact.workload} on {fact.node} {devices_text(fact.devices)}".rstrip()
        case facts.WorkloadUnschedulable():
            return "unschedulable", f"{fact.workload}: {fact.reason}"
        case facts.WorkloadReleased():
            return "released", f"{fact.workload}: {fact.reason}"
        case facts.WorkloadGranted():
            return "granted", f"{fact.workload} has {fact.reserved}"
        case facts.MovePlanned():
            return "moving", f"{fact.workload} from {fact.source} to {fact.to}, because {fact.reason}"
        case facts.MoveFinished():
            return (
                ("not moved", f"{fact.workload}: {fact.detail}")
                if fact.detail
                else ("moved", f"{fact.workload} to {fact.to}")
            )
        case facts.PoolResized():
            return (
                "pool grows" if fact.add else "pool shrinks",
                f"{fact.pool} to {fact.target}, because {fact.reason}",
            )
        case facts.NodeOvercommitted():
            return "overcommit", f"{fact.node}: " + ", ".join(
                f"{name} times {ratio:g}" for name, ratio in fact.ratios.items()
            )
        case facts.NodeClosed():
            return "closed", f"{fact.node}, by the {fact.by}: {fact.reason}"
        case facts.NodeRemoved():
            return "node left", fact.node
        case facts.NodeUpdated():
            return "node seen", fact.node
    return None
