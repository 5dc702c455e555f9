"""Moves in which the platform starts a new workload in place of the one that leaves.

The reserved room passes to a new workload of the same lineage once the old one is seen to be leaving, and so
does the history, which keeps cool-downs and the cycle breaker working. If the old one is removed first, its
record stays as `departed` to hold the room. The move has succeeded when the new one runs and the old is gone.
One that is shutting down on a node that is down counts as gone, since the platform may never remove it.
"""

from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.mobility import planned_in
from dunnage.engine.rules import Facts, moves
from dunnage.engine.rules.seating import reseated
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, MoveAdvanced
from dunnage_schemas.records import Move, WorkloadRecord


def advance(state: State, move_id: str, now: datetime) -> Facts:
    """Draw the conclusions for a running move from the workloads of its lineage."""
    if not state.moves[move_id].successor:
        yield from _find_successor(state, state.moves[move_id], now)
    move = state.moves.get(move_id)
    if move and move.successor:
        yield from _conclude(state, move, now)


def _is_gone(state: State, old: WorkloadRecord | None) -> bool:
    if old is None or old.state == "departed":
        return True
    node = state.nodes.get(old.node or "")
    return bool(old.lineage and old.ending and not (node and node.ready))


def _find_successor(state: State, move: Move, now: datetime) -> Facts:
    holder = state.workloads[move.holder]
    gone = _is_gone(state, holder)
    if not (gone or (holder.lineage and (holder.ending or holder.migrating))):
        return
    kin = (state.workloads[name] for name in state.workloads_by_lineage.of(holder.lineage or ""))
    fresh = [
        one
        for one in kin
        if one.arrival > planned_in(move) and one.name not in state.moves_by_workload and not one.ending
    ]
    if fresh:
        yield hand_over(state, move, min(fresh, key=lambda one: (one.node is not None, one.arrival)))
    elif gone and move.left_at is None:
        yield MoveAdvanced(**moves.head(move), changes=Changes(moves={move.id: replace(move, left_at=now)}))
    elif move.left_at and now - move.left_at > state.policy.moves.patience:
        yield from moves.end(state, move, "failed", "nothing came to replace the workload", now)


def hand_over(state: State, move: Move, successor: WorkloadRecord) -> MoveAdvanced:
    """One that is already on a node takes only the move, and the room is free."""
    old, successor = state.workloads[move.holder], replace(successor, move=move.id)
    if successor.node is None:
        successor = replace(
            successor, state="pending", reason=None, target=move.to, target_devices=old.target_devices
        )
    left = None if old.state == "departed" else replace(old, move=None, target=None, target_devices={})
    with state.speculation():
        state.put("workloads", old.name, left)
        successor = reseated(state, successor)
    move = replace(move, successor=successor.name)
    changes = Changes(
        workloads={old.name: left} | {successor.name: successor},
        moves=moves.bequeathed(state, move, successor.name),
    )
    return MoveAdvanced(**moves.head(move), successor=successor.name, changes=changes)


def _conclude(state: State, move: Move, now: datetime) -> Facts:
    successor = state.workloads[move.holder]
    predecessor = state.workloads.get(move.workload) if move.workload != successor.name else None
    if successor.state == "unschedulable":
        yield from moves.end(state, move, "failed", f"its successor {successor.name} fits nowhere", now)
    elif successor.state == "running" and successor.node == move.source:
        yield from moves.end(state, move, "failed", f"its successor went back to {move.source}", now)
    elif successor.node and successor.state == "running" and _is_gone(state, predecessor):
        detail = None if successor.node == move.to else f"it was meant for {move.to}"
        yield from moves.end(state, replace(move, to=successor.node), "succeeded", detail, now)
    elif successor.target and now - successor.arrived_at > state.policy.moves.patience:
        yield from moves.end(state, move, "failed", f"its successor {successor.name} was not placed", now)
