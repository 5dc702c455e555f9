"""Whether a workload may move, and where to. The ledger and the planners ask the same questions."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from msgspec.structs import replace

from dunnage.engine.model.amounts import charge, discounted, largest
from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.rules.availability import (
    beside_itself,
    can_start_first,
    why_drain_waits,
    why_service_waits,
    worse_spread,
)
from dunnage.engine.scoring.columns import Mask, Rows
from dunnage.engine.scoring.steps.weighers import above_watermark
from dunnage.engine.state import State
from dunnage_schemas.quantities import NOTHING
from dunnage_schemas.records import Move, WorkloadRecord

# A workload that must leave for one of these causes may take its destination above the watermark.
URGENT = frozenset({"operator", "drain", "violation"})
# A move for one of these causes is an operator's order. Any other is Dunnage's own idea.
ORDERED = frozenset({"operator", "drain"})
# A move for one of these causes holds only while its source is closed.
EMPTYING = frozenset({"drain", "consolidation", "scale-down"})
SOURCE = "where it is now"
CANCELLED_BY_OPERATOR = "an operator cancelled it"


def in_order(moves: Iterable[Move]) -> list[Move]:
    """Oldest first."""
    return sorted(moves, key=planned_in)


def planned_in(move: Move) -> int:
    """The revision that planned a move."""
    return int(move.id[1:])


def history(state: State, workload: str) -> list[Move]:
    return in_order(state.moves[move_id] for move_id in state.moves_by_workload.of(workload))


def why_cannot_move(workload: WorkloadRecord) -> str | None:
    """Why a workload cannot start a move, if it cannot."""
    if workload.state != "running":
        return "it has not been seen running on a node"
    if workload.move or workload.migrating:
        return "it is already moving"
    return "it is shutting down" if workload.ending else why_pinned(workload)


def why_pinned(workload: WorkloadRecord) -> str | None:
    """Why a workload is not of a kind that moves, if it is not."""
    if workload.migratable and not (workload.blocked or workload.daemon):
        return None
    why = workload.blocked or ("it belongs to its node" if workload.daemon else workload.pinned)
    return f"it is not migratable: {why}" if why else "it is not migratable"


def over_budget(state: State, workload: WorkloadRecord, to: str | None = None) -> str | None:
    """Which part of the disruption budget one more move would exceed, if any."""
    budget, active = state.policy.moves, state.active_moves()
    if len(active) >= budget.per_fleet:
        return f"the fleet's budget of {budget.per_fleet} moves at once is used"
    for node in filter(None, (workload.node, to)):
        if sum(node in (move.source, move.to) for move in active) >= budget.per_node:
            return f"the budget of {budget.per_node} moves at once on {node} is used"
    if group := workload.group:
        groups = (state.workloads[move.holder].group for move in active)
        if sum(other is not None and other.name == group.name for other in groups) >= budget.per_group:
            return f"the budget of {budget.per_group} moves at once in the group {group.name} is used"
    return f"another replica of {workload.service} is moving" if service_is_moving(state, workload) else None


def service_is_moving(state: State, workload: WorkloadRecord) -> bool:
    """A service's replicas move one at a time, and a move that failed counts until it is undone."""
    if workload.service is None:
        return False
    moving = (*(move.holder for move in state.active_moves()), *state.flagged.of("detached"))
    others = (state.workloads[name] for name in moving)
    return any(other.service == workload.service and (other.move or not other.ending) for other in others)


def would_start_first(state: State, workload: WorkloadRecord, to: str) -> bool:
    """Whether a move to this node would start the workload's successor before it ends the workload."""
    return can_start_first(workload) and to in state.nodes and _may_overlap(state, workload, to)


def _may_overlap(state: State, workload: WorkloadRecord, to: str) -> bool:
    """Whether its successor could run on a node while the workload still runs on its own."""
    with state.speculation():
        if workload.target:
            state.put("workloads", workload.name, replace(workload, target=None, target_devices={}))
        allowed = beside_itself(state, workload, _row_of(state, to))
        return allowed is None or bool(allowed[0])


def why_wait(state: State, workload: WorkloadRecord, cause: str, *, starts_first: bool) -> str | None:
    """Why a move has to wait for the sake of the workload's service, if it does."""
    if cause in ORDERED:
        return why_drain_waits(state, workload, starts_first=starts_first) if cause == "drain" else None
    return why_service_waits(state, workload, starts_first=starts_first)


def _row_of(state: State, node: str) -> Rows:
    return np.array([state.columns.row_of[node]])


@contextmanager
def without_workload(state: State, workload: WorkloadRecord) -> Iterator[Shape]:
    """Take a workload off its nodes for a moment, so that it does not stand in its own way.

    One that is running already has nothing to gain from a node that is not ready.
    """
    with state.speculation():
        state.put("workloads", workload.name, None)
        shape = shape_of(workload)
        yield shape._replace(tolerates_unready=False) if workload.state == "running" else shape


def overloaded_by(state: State, workload: WorkloadRecord, rows: Rows) -> Mask | None:
    """The rows that the workload, at the size that it wishes, would take above their watermark."""
    wished = NOTHING if workload.ballast else charge(workload)
    if workload.step:
        wished = largest(wished, discounted(workload, workload.requests))
    return above_watermark(state.columns, Shape(wished), rows)


def why_unfit(state: State, workload: WorkloadRecord, to: str, *, soft: bool) -> str | None:
    """Why a node cannot be a workload's destination, if it cannot.

    With `soft`, its watermark and the spread of the workload's service count.
    """
    if to == workload.node:
        return f"it is already on {to}"
    with without_workload(state, workload) as shape:
        if refusal := state.pipeline.refusal(shape, to):
            return refusal
        above = overloaded_by(state, workload, _row_of(state, to)) if soft else None
    if workload.overlaps and not _may_overlap(state, workload, to):
        return f"its successor could not run on {to} while it still runs"
    if above is not None and above[0]:
        return f"{to} would be above its watermark"
    if soft and workload.node and spreads_worse(state, workload, workload.node, to):
        return f"its service would be worse spread with it on {to}"
    return None


def spreads_worse(state: State, workload: WorkloadRecord, source: str, to: str) -> bool:
    """Whether more of the peers that a workload would rather avoid are near `to` than near `source`."""
    if to not in state.nodes or not (
        workload.service or workload.spread or workload.peer_affinity or workload.group
    ):
        return False
    with without_workload(state, workload):
        worse = worse_spread(state, workload, source, _row_of(state, to))
    return worse is not None and bool(worse[0])


def why_cancel(
    state: State, workload: WorkloadRecord, to: str, cause: str, *, soft: bool = False
) -> str | None:
    """Why a move that has disturbed nothing yet does not hold, if so.

    The watermark and spread count only with `soft`. They are no reason to cancel, since the platform may
    have begun.
    """
    if state.status.paused:
        return "the fleet was paused"
    if why_pinned(workload):
        return "the workload is no longer migratable"
    source = state.nodes.get(workload.node or "")
    if cause in EMPTYING and source and source.drain is None:
        return f"{source.name} is no longer being emptied"
    first = (
        state.moves[workload.move].starts_first if workload.move else would_start_first(state, workload, to)
    )
    if first and not can_start_first(workload):
        return "its successor can no longer start first"
    return why_wait(state, workload, cause, starts_first=first) or why_unfit(state, workload, to, soft=soft)


def fits_reservation(state: State, workload: WorkloadRecord) -> bool:
    """Whether a waiting successor can have the room that a move reserved for it."""
    if workload.target is None:
        return False
    with without_workload(state, workload) as shape:
        return state.pipeline.refusal(shape, workload.target) is None


def awaits_predecessor(state: State, workload: WorkloadRecord) -> bool:
    """Whether all that keeps a successor from its room is the workload that is shutting down for it."""
    if workload.target is None or workload.move is None:
        return False
    predecessor = state.workloads.get(state.moves[workload.move].workload)
    if predecessor is None or not predecessor.ending or fits_reservation(state, workload):
        return False
    with without_workload(state, predecessor):
        return fits_reservation(state, workload)
