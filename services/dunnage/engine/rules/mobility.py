"""Whether a workload may move, and where to. The ledger and the planners ask the same questions."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from dunnage.engine.model.amounts import charge, discounted, largest, planned_in
from dunnage.engine.model.claims import claims_of
from dunnage.engine.model.matching import tags_of
from dunnage.engine.model.shape import Shape
from dunnage.engine.rules import availability
from dunnage.engine.rules.admission import Applicant, admit
from dunnage.engine.rules.reservations import ended, without_workload
from dunnage.engine.scoring.node_rows import Mask, Rows
from dunnage.engine.scoring.steps.weighers import above_watermark
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes
from dunnage_schemas.quantities import NOTHING
from dunnage_schemas.records import DEAD_NODE, Method, Move, WorkloadRecord

# The cause of the moves that bring an affinity group together again.
AFFINITY = "affinity"
# A workload that must leave for one of these causes may take its destination above the watermark.
URGENT = frozenset({"operator", "drain", "violation", AFFINITY, DEAD_NODE})
# A move for one of these causes is an operator's order, or ends an outage. Any other is Dunnage's own idea.
ORDERED = frozenset({"operator", "drain", DEAD_NODE})
# A move for one of these causes holds only while its source is closed.
EMPTYING = frozenset({"drain", "consolidation", "scale-down"})
SOURCE = "where it is now"
CANCELLED_BY_OPERATOR = "an operator cancelled it"
_STOPPED = "it is stopped, and leaves only by `dunnage maintain --cold`, `drain --cold` or `move`"


def in_order(moves: Iterable[Move]) -> list[Move]:
    """Oldest first."""
    return sorted(moves, key=lambda move: planned_in(move.id))


def history(state: State, workload: str) -> list[Move]:
    return in_order(state.moves[move_id] for move_id in state.moves_by_workload.of(workload))


def method_of(state: State, workload: WorkloadRecord, cause: str | None) -> Method:
    """How a workload would move for a cause. Only an operator moves a stopped one, or asks for a restart."""
    source = state.nodes.get(workload.node or "")
    if cause == DEAD_NODE or (cause == "operator" and source and source.fenced):
        return "restart"
    if workload.stopped and not workload.migratable:
        drains_cold = cause == "drain" and source and source.drain and source.drain.cold
        return "cold" if drains_cold or cause == "operator" else "live"
    return "live"


def why_cannot_move(state: State, workload: WorkloadRecord, cause: str | None = None) -> str | None:
    """Why a workload cannot start a move, if it cannot."""
    method = method_of(state, workload, cause)
    return why_busy(workload) or why_pinned(workload, method) or _why_source_refuses(state, workload, method)


def why_busy(workload: WorkloadRecord) -> str | None:
    """Why a workload cannot start a move of any kind for now, if it cannot."""
    if workload.state != "running":
        return "it has not been seen running on a node"
    if workload.move or workload.migrating:
        return "it is already moving"
    return "it is shutting down" if workload.ending else None


def why_pinned(workload: WorkloadRecord, method: Method = "live") -> str | None:
    """Why a workload is not of a kind that moves by a method, if it is not."""
    why = workload.blocked or ("it belongs to its node" if workload.daemon else None)
    if method == "restart":
        # A claim that the platform has not given would be met anew, and so lose what it holds.
        chosen = (claim for claim in claims_of(workload) if not (claim.own or claim.given))
        lost = next((f"its claim {claim.name} would stay behind" for claim in chosen), None)
        return why or workload.no_restart or lost
    movable = workload.stopped and not workload.pinned if method == "cold" else workload.migratable
    if movable and not why:
        kept = next((claim for claim in claims_of(workload) if not claim.own), None)
        return f"it is not migratable: its claim {kept.name} would stay behind" if kept else None
    why = why or workload.pinned or (_STOPPED if workload.stopped else None)
    return f"it is not migratable: {why}" if why else "it is not migratable"


def _why_source_refuses(state: State, workload: WorkloadRecord, method: Method) -> str | None:
    """A restart must never run a workload twice, and a migration needs a source that takes part in it."""
    source = state.nodes.get(workload.node or "")
    if method == "restart":
        return None if source and source.fenced else f"{workload.node} is not fenced"
    is_replaced = workload.lineage and not workload.overlaps
    if source is None or source.ready or is_replaced:
        return None
    return f"{source.name} is not ready, so nothing can be migrated off it"


def would_start_first(state: State, workload: WorkloadRecord, to: str) -> bool:
    """Whether a move to this node would start the workload's successor before it ends the workload."""
    return availability.can_start_first(workload) and to in state.nodes and _may_overlap(state, workload, to)


def _may_overlap(state: State, workload: WorkloadRecord, to: str) -> bool:
    """Whether its successor could run on a node while the workload still runs on its own."""
    with state.speculation():
        state.change(Changes(reservations=ended(state, workload.name)))
        allowed = availability.beside_itself(state, workload, _row_of(state, to))
        return allowed is None or bool(allowed[0])


def why_wait(state: State, workload: WorkloadRecord, cause: str, *, starts_first: bool) -> str | None:
    """Why a move has to wait for the sake of the workload's service, if it does."""
    if cause == "drain":
        return availability.why_drain_waits(state, workload, starts_first=starts_first)
    if cause in ORDERED:
        return None
    return availability.why_service_waits(state, workload, starts_first=starts_first)


def _row_of(state: State, node: str) -> Rows:
    return np.array([state.columns.row_of[node]])


def overloaded_by(state: State, workload: WorkloadRecord, rows: Rows) -> Mask | None:
    """The rows that the workload, at the size that it wishes, would take above their watermark."""
    wished = NOTHING if workload.ballast else charge(workload)
    if workload.step:
        wished = largest(wished, discounted(workload, workload.requests))
    return above_watermark(state.columns, Shape(wished), rows)


@contextmanager
def without_fenced_peers(state: State, workload: WorkloadRecord) -> Iterator[None]:
    """Take out, for a moment, the others on fenced nodes. They must not draw a restart or keep it away."""
    source, group = state.nodes.get(workload.node or ""), workload.group
    is_drawn = (
        workload.gang or workload.spread or workload.peer_affinity or (group and group.policy == "affinity")
    )
    if not (
        source
        and source.fenced
        and (is_drawn or any(state.accounts.neighbours.rules_about(tags_of(workload))))
    ):
        yield
        return
    fenced = (name for name in state.flagged.of("unready") if state.nodes[name].fenced)
    with state.speculation():
        for name in [name for node in fenced for name in state.accounts.of(node).residents - {workload.name}]:
            state.put("workloads", name, None)
        yield


def why_unfit(
    state: State, workload: WorkloadRecord, to: str, *, soft: bool, cause: str | None = None
) -> str | None:
    """Why a node cannot be a workload's destination, if it cannot.

    With `soft`, its watermark and the spread of the workload's service count. With the `cause` of a move that
    is to begin now, so does the disruption budget.
    """
    if to == workload.node:
        return f"it is already on {to}"
    with without_fenced_peers(state, workload):
        if refusal := admit(state, Applicant("move", workload, cause, urgent=cause in ORDERED), to).refusal:
            return refusal
    above = overloaded_by(state, workload, _row_of(state, to)) if soft else None
    source = state.nodes.get(workload.node or "")
    if workload.overlaps and not (source and source.fenced) and not _may_overlap(state, workload, to):
        return f"its successor could not run on {to} while it still runs"
    if above is not None and above[0]:
        return f"{to} would be above its watermark"
    if soft and workload.node and spreads_worse(state, workload, workload.node, to):
        return f"its service would be worse spread with it on {to}"
    return None


def spreads_worse(state: State, workload: WorkloadRecord, source: str, to: str) -> bool:
    """Whether more of the peers that a workload would rather avoid are near `to` than near `source`."""
    has_peers = workload.service or workload.spread or workload.peer_affinity or workload.group
    if to not in state.nodes or not has_peers:
        return False
    with without_workload(state, workload.name):
        worse = availability.worse_spread(state, workload, source, _row_of(state, to))
    return worse is not None and bool(worse[0])


def why_cancel(
    state: State, workload: WorkloadRecord, to: str, cause: str, *, new: bool = False
) -> str | None:
    """Why a move that has disturbed nothing yet does not hold, if so.

    The disruption budget, the watermark and spread count only for a `new` move. They are no reason to cancel
    one, since the platform may have begun.
    """
    if state.status.paused:
        return "the fleet was paused"
    move = state.moves[workload.move] if workload.move else None
    method = move.method if move else method_of(state, workload, cause)
    if pinned := why_pinned(workload, method):
        return pinned if method == "restart" else "the workload is no longer migratable"
    if refusal := _why_source_refuses(state, workload, method):
        return refusal
    source = state.nodes.get(workload.node or "")
    if cause in EMPTYING and source and not source.is_emptying:
        return f"{source.name} is no longer being emptied"
    if method == "cold" and method_of(state, workload, cause) != method:
        return "it is no longer to be moved cold"
    first = move.starts_first if move else method == "live" and would_start_first(state, workload, to)
    if first and not availability.can_start_first(workload):
        return "its successor can no longer start first"
    if waiting := why_wait(state, workload, cause, starts_first=first):
        return waiting
    return why_unfit(state, workload, to, soft=new and cause not in URGENT, cause=cause if new else None)
