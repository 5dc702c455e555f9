"""Headroom as stand-in workloads, so that a slot counts only if it really fits on a node."""

from collections.abc import Iterable
from datetime import datetime

from dunnage.engine.rules.placements import placed_on
from dunnage.engine.shape import Shape, shape_of
from dunnage.engine.state import State
from dunnage_schemas.records import WorkloadRecord

# Starts the names of things that exist only inside a speculation.
IMAGINED = "\0"


def slots(state: State, now: datetime) -> list[WorkloadRecord]:
    """Largest first, so that the order of the policy's entries does not matter."""
    entries = sorted(
        enumerate(state.policy.headroom), key=lambda entry: list(entry[1].requests.items()), reverse=True
    )
    return [
        WorkloadRecord(
            name=f"{IMAGINED}{entry}/{number}",
            requests=headroom.requests,
            selector=headroom.selector,
            traits=headroom.traits,
            tolerations=headroom.tolerations,
            state="pending",
            arrival=0,
            arrived_at=now,
        )
        for entry, headroom in entries
        for number in range(headroom.count)
    ]


def seat(state: State, workloads: Iterable[WorkloadRecord]) -> list[WorkloadRecord]:
    """Place what fits, in a speculation that the caller holds, and return the rest."""
    misfits: set[Shape] = set()
    left = []
    for workload in workloads:
        shape = shape_of(workload)
        if shape not in misfits and (node := state.pipeline.choose(shape)):
            state.put("workloads", workload.name, placed_on(state, workload, node))
        else:
            misfits.add(shape)
            left.append(workload)
    return left


def waiting(state: State) -> list[WorkloadRecord]:
    """The workloads that need room. A successor has its own."""
    return [one for name in state.backlog.names() if (one := state.workloads[name]).target is None]


def unseated(state: State, now: datetime) -> int:
    """How many waiting workloads and headroom slots have no room on the open nodes."""
    with state.speculation():
        return len(seat(state, waiting(state) + slots(state, now)))
