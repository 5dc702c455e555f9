"""Whether a workload may move, and where to. The ledger and the planners ask the same questions."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from dunnage.engine.amounts import charge, discounted, largest
from dunnage.engine.columns import Mask, Rows
from dunnage.engine.shape import Shape, shape_of
from dunnage.engine.state import State
from dunnage.engine.steps.weighers import above_watermark
from dunnage_schemas.records import Move, WorkloadRecord

# A workload that must leave for one of these causes may take its destination above the watermark.
URGENT = frozenset({"operator", "drain", "violation"})
# A move for one of these causes holds only while its source is closed.
EMPTYING = frozenset({"drain", "consolidation", "scale-down"})
SOURCE = "where it is now"
CANCELLED_BY_OPERATOR = "an operator cancelled it"


def in_order(moves: Iterable[Move]) -> list[Move]:
    """Oldest first. An id holds the revision that planned the move."""
    return sorted(moves, key=lambda move: (len(move.id), move.id))


def history(state: State, workload: str) -> list[Move]:
    return in_order(state.moves[move_id] for move_id in state.moves_by_workload.of(workload))


def immobility(workload: WorkloadRecord) -> str | None:
    """Why a workload cannot start a move, if it cannot."""
    if workload.state != "running":
        return "it has not been seen running on a node"
    if workload.move or workload.migrating:
        return "it is already moving"
    return None if workload.migratable else "it is not migratable"


def over_budget(state: State, workload: WorkloadRecord, to: str | None = None) -> str | None:
    """Which part of the disruption budget one more move would exceed, if any."""
    budget, active = state.policy.moves, state.active_moves()
    if len(active) >= budget.per_fleet:
        return f"the fleet's budget of {budget.per_fleet} moves at once is used"
    for node in filter(None, (workload.node, to)):
        if sum(node in (move.source, move.to) for move in active) >= budget.per_node:
            return f"the budget of {budget.per_node} moves at once on {node} is used"
    if group := workload.group:
        groups = (state.workloads[move.workload].group for move in active)
        if sum(other is not None and other.name == group.name for other in groups) >= budget.per_group:
            return f"the budget of {budget.per_group} moves at once in the group {group.name} is used"
    return None


@contextmanager
def lifted(state: State, workload: WorkloadRecord) -> Iterator[Shape]:
    """Take a workload off its nodes for a moment, so that it does not stand in its own way."""
    with state.speculation():
        state.put("workloads", workload.name, None)
        yield shape_of(workload)


def overloaded_by(state: State, workload: WorkloadRecord, rows: Rows) -> Mask | None:
    """The rows that the workload, at the size that it wishes, would take above their watermark."""
    wished = charge(workload)
    if workload.step:
        wished = largest(wished, discounted(workload, workload.requests))
    return above_watermark(state.columns, Shape(wished), rows)


def unsuitability(state: State, workload: WorkloadRecord, to: str, *, soft: bool) -> str | None:
    """Why a node cannot be a workload's destination, if it cannot. With `soft`, its watermark counts."""
    if to == workload.node:
        return f"it is already on {to}"
    with lifted(state, workload) as shape:
        if refusal := state.pipeline.refusal(shape, to):
            return refusal
        above = overloaded_by(state, workload, np.array([state.columns.row_of[to]])) if soft else None
    return None if above is None or not above[0] else f"{to} would be above its watermark"
