"""Moves in which the platform starts a new workload in place of the one that leaves.

The reserved room passes to a new workload of the same lineage once the old one is seen to be leaving, and so
does the history, which keeps cool-downs and the cycle breaker working. If the old one is removed first, its
reservation stays to keep the room. The move has succeeded when the new one is ready and the old is
gone. One that is shutting down on a node that is down counts as gone, since the platform may never remove it.

A successor may be `blocked` at first, as while its claims are being made. Until it is not, or the move's
patience is over, the room keeps the old one's requests and claims.

In a move that starts first, the old one is seen as `migrating` and goes on serving until the new one is
ready. If such a move fails, the platform keeps the old one and ends the new.

A workload that `overlaps` hands its work over while both run, so it has not moved if it ends before that.
"""

from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.model.amounts import planned_in
from dunnage.engine.rules import Facts, moves
from dunnage.engine.rules.availability import is_serving
from dunnage.engine.rules.mobility import URGENT, spreads_worse
from dunnage.engine.rules.reservations import (
    destination_of,
    ended,
    holder_of,
    is_blocked_successor,
    reserve,
    with_devices,
)
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, MoveAdvanced
from dunnage_schemas.records import Move, WorkloadRecord


def advance(state: State, move_id: str, now: datetime, judged_until: datetime) -> Facts:
    """Hand over or end a running move, according to the workloads of its lineage.

    Time-outs go by `judged_until`, before which every event has been judged.
    """
    if not state.moves[move_id].successor:
        yield from _find_successor(state, state.moves[move_id], now, judged_until)
    move = state.moves.get(move_id)
    if move and move.successor:
        yield from _conclude(state, move, now, judged_until)


def _is_gone(state: State, old: WorkloadRecord | None) -> bool:
    if old is None:
        return True
    node = state.nodes.get(old.node or "")
    return bool(old.lineage and old.ending and not (node and node.ready))


def _find_successor(state: State, move: Move, now: datetime, judged_until: datetime) -> Facts:
    holder, gone = holder_of(state, move), _is_gone(state, state.workloads.get(move.holder))
    if not (gone or (holder.lineage and (holder.ending or holder.migrating))):
        return
    names = state.workloads_by_lineage.of(holder.lineage or "")
    unmoved = (state.workloads[name] for name in names if name not in state.moves_by_workload)
    fresh = [other for other in unmoved if other.arrival > planned_in(move.id) and not other.ending]
    if fresh:
        yield hand_over(state, move, min(fresh, key=lambda other: (other.node is not None, other.arrival)))
    elif holder.overlaps and (gone or holder.ending):
        yield from moves.end(state, move, "failed", "the workload ended before it had moved", now)
    elif (gone or holder.overlaps or (move.starts_first and not holder.ending)) and move.left_at is None:
        yield MoveAdvanced(**moves.head(move), changes=Changes(moves={move.id: replace(move, left_at=now)}))
    elif move.left_at and judged_until - move.left_at > state.policy.moves.patience:
        yield from moves.end(state, move, "failed", "nothing came to replace the workload", now)


def hand_over(state: State, move: Move, successor: WorkloadRecord) -> MoveAdvanced:
    """Pass a move to a successor. One that has a node or a hold takes only the move, and the room is free."""
    room, reservations = state.reservation("move", move.holder), ended(state, move.holder)
    successor = replace(successor, move=move.id)
    if room and successor.state in ("pending", "unschedulable"):
        successor = replace(successor, state="pending", reason=None)
        if is_blocked_successor(successor):
            room = replace(room, name=successor.name, uid=successor.uid, version=successor.version)
        else:
            with state.speculation():
                state.put("reservations", room.key, None)
                kept = {"devices": room.devices, "slot": room.slot, "standby": room.standby}
                room = with_devices(state, reserve(successor, "move", move.to, **kept))
        reservations[room.key] = room
    old = state.workloads.get(move.holder)
    move = replace(move, successor=successor.name)
    changes = Changes(
        workloads={**({old.name: replace(old, move=None)} if old else {}), successor.name: successor},
        reservations=reservations,
        moves=moves.passed_history(state, move, successor.name),
    )
    return MoveAdvanced(**moves.head(move), successor=successor.name, changes=changes)


def _predecessor(state: State, move: Move) -> WorkloadRecord | None:
    return state.workloads.get(move.workload) if move.workload != move.holder else None


def _is_up(state: State, move: Move) -> bool:
    successor = state.workloads[move.holder]
    return is_serving(state, successor) if move.awaits_ready else successor.state == "running"


def _awaiting_retirement(state: State, move: Move) -> WorkloadRecord | None:
    """The old workload of a move that starts first, for as long as it could still be kept."""
    old = _predecessor(state, move) if move.starts_first else None
    return old if old and old.migrating and not old.ending else None


def due_to_retire(state: State, move: Move) -> WorkloadRecord | None:
    """The old workload of a running move that starts first, once its successor serves in its place."""
    old = _awaiting_retirement(state, move)
    return old if old and _is_up(state, move) and not _why_successor_fails(state, move) else None


def _why_successor_fails(state: State, move: Move) -> str | None:
    """Why a move's successor is no good, if it is not."""
    successor = state.workloads[move.holder]
    keeps_room = is_blocked_successor(successor) and destination_of(state, successor.name)
    if successor.state == "unschedulable" and not keeps_room:
        return f"its successor {successor.name} fits nowhere"
    if successor.ending:
        return f"its successor {successor.name} is shutting down"
    if successor.state != "running" or successor.node is None:
        return None
    if successor.node == move.source:
        return f"its successor went back to {move.source}"
    may_choose = move.cause not in URGENT and _awaiting_retirement(state, move)
    if may_choose and spreads_worse(state, successor, move.source, successor.node):
        return f"its successor went to {successor.node}, which would leave its service worse spread"
    return None


def _is_handing_over(state: State, move: Move) -> bool:
    """Whether a move that overlaps can no longer be undone, so that only the platform can end it."""
    old = _predecessor(state, move)
    return bool(old and old.overlaps and old.migrating and not old.detached_for)


def _why_overdue(state: State, move: Move, now: datetime) -> str | None:
    successor, limits = state.workloads[move.holder], state.policy.moves
    waited = now - successor.arrived_at
    if destination_of(state, successor.name) and waited > limits.patience:
        cause = f", since {successor.blocked}" if successor.blocked else ""
        return f"its successor {successor.name} was not placed{cause}"
    if _is_handing_over(state, move):
        return None
    if move.awaits_ready and not _is_up(state, move) and waited > limits.ready_within:
        return f"its successor {successor.name} was not ready within {limits.ready_within}"
    if _awaiting_retirement(state, move) and waited > limits.ready_within + limits.patience:
        return "the platform did not end the workload, although its successor is ready"
    return None


def _conclude(state: State, move: Move, now: datetime, judged_until: datetime) -> Facts:
    node, failure = state.workloads[move.holder].node, _why_successor_fails(state, move)
    if not failure and node and _is_up(state, move) and _is_gone(state, _predecessor(state, move)):
        detail = None if node == move.to else f"it was meant for {move.to}"
        yield from moves.end(state, replace(move, to=node), "succeeded", detail, now)
    elif failure := failure or _why_overdue(state, move, judged_until):
        yield from moves.end(state, move, "failed", failure, now)
