"""A move's life: planned, running, then succeeded, failed or cancelled."""

from datetime import datetime
from typing import Any

from msgspec.structs import replace

from dunnage.engine.model.amounts import charge
from dunnage.engine.rules import Facts, Refused
from dunnage.engine.rules.device_assignment import with_devices
from dunnage.engine.rules.mobility import (
    CANCELLED_BY_OPERATOR,
    SOURCE,
    URGENT,
    history,
    over_budget,
    why_cancel,
    why_cannot_move,
    without_workload,
    would_start_first,
)
from dunnage.engine.rules.move_failures import Lessons, narrowed
from dunnage.engine.scoring.explain import decide
from dunnage.engine.state import State
from dunnage.engine.usage.devices import assign
from dunnage_schemas.facts import Changes, MoveFinished, MovePlanned, MovePrepared, MoveStarted
from dunnage_schemas.inbound import CancelRequest, MoveFinish, MovePreparation, MoveRequest
from dunnage_schemas.model import Workload
from dunnage_schemas.proposals import PlanMove
from dunnage_schemas.records import Move, Outcome, WorkloadRecord

# For each workload.
MOVES_KEPT = 50


def head(move: Move) -> dict[str, Any]:
    return {name: getattr(move, name) for name in ("id", "workload", "source", "to", "state", "reason")}


def _movable(state: State, name: str) -> WorkloadRecord:
    if name not in state.workloads:
        raise Refused("there is no such workload")
    if state.status.paused:
        raise Refused("the fleet is paused")
    if obstacle := state.undecidable or why_cannot_move(state.workloads[name]):
        raise Refused(obstacle)
    return state.workloads[name]


def plan(state: State, proposal: PlanMove, now: datetime) -> Facts:
    """Reserve the destination. An operator's own move uses the budget, but is not held back by it."""
    workload, to = _movable(state, proposal.workload), proposal.to
    if workload.node != proposal.source:
        raise Refused(f"it is no longer on {proposal.source}")
    held_back = None if proposal.cause == "operator" else over_budget(state, workload, to)
    if obstacle := held_back or why_cancel(
        state, workload, to, proposal.cause, soft=proposal.cause not in URGENT
    ):
        raise Refused(obstacle)
    devices = assign(state.nodes[to], state.accounts.of(to), charge(workload), {})
    revision = state.revision + 1
    move = Move(
        id=f"m{revision}",
        workload=workload.name,
        source=proposal.source,
        to=to,
        state="planned",
        reason=proposal.reason,
        cause=proposal.cause,
        planned_at=now,
        devices=devices,
        makes_room_for=proposal.makes_room_for,
        starts_first=would_start_first(state, workload, to),
        awaits_ready=bool(workload.lineage and workload.ready),
        explanation=proposal.explanation and replace(proposal.explanation, revision=revision, at=now),
    )
    record = replace(workload, move=move.id, target=to, target_devices=devices)
    forgotten: dict[str, Move | None] = {
        one.id: None for one in history(state, workload.name)[: 1 - MOVES_KEPT]
    }
    changes = Changes(moves=forgotten | {move.id: move}, workloads={workload.name: record})
    yield MovePlanned(
        **head(move), uid=workload.uid, devices=devices, starts_first=move.starts_first, changes=changes
    )


def request(state: State, asked: MoveRequest, now: datetime) -> Facts:
    workload = _movable(state, asked.workload)
    assert workload.node is not None
    to, explanation = asked.to, None
    if to is None:
        founded, hints = Lessons(state).of(workload)
        with without_workload(state, workload) as shape:
            source = {SOURCE: state.columns.named([workload.node])}
            shunned = narrowed(state.pipeline.fitting(shape), source, founded | hints)
            explanation = decide(state.pipeline, workload.name, shape, shunned=shunned)
        if explanation.winner is None:
            raise Refused(f"it has no destination: {explanation.reason}")
        to = explanation.winner.node
    proposal = PlanMove(
        workload=workload.name,
        source=workload.node,
        to=to,
        cause="operator",
        reason="it was requested",
        explanation=explanation,
    )
    yield from plan(state, proposal, now)


def start(state: State, move_id: str, now: datetime) -> Facts:
    """Check a planned move once more, and start or cancel it."""
    move = state.moves.get(move_id)
    if move is None or move.state != "planned":
        return
    if obstacle := why_cancel(state, state.workloads[move.workload], move.to, move.cause):
        yield from end(state, move, "cancelled", obstacle, now)
    else:
        yield _started(move)


def _started(move: Move) -> MoveStarted:
    move = replace(move, state="running")
    return MoveStarted(**head(move), changes=Changes(moves={move.id: move}))


def prepare(state: State, report: MovePreparation, now: datetime) -> Facts:
    """Store a move's first bookmark. Until it has one it has disturbed nothing, so it can still lapse."""
    move = state.moves.get(report.id)
    if move is None or move.state != "running" or move.bookmark is not None:
        return
    if obstacle := why_cancel(state, state.workloads[move.holder], move.to, move.cause):
        yield from end(state, move, "cancelled", obstacle, now)
    else:
        move = replace(move, bookmark=report.bookmark)
        yield MovePrepared(**head(move), changes=Changes(moves={move.id: move}))


def cancel(state: State, asked: CancelRequest, now: datetime) -> Facts:
    workload = state.workloads.get(asked.workload)
    if workload is None or workload.move is None:
        raise Refused("it has no move under way" if workload else "there is no such workload")
    if state.moves[workload.move].state == "running":
        raise Refused(f"its move {workload.move} has started, and only the platform can end it")
    yield from end(state, state.moves[workload.move], "cancelled", CANCELLED_BY_OPERATOR, now)


def follow(state: State, move: Move, report: Workload, now: datetime) -> Facts:
    """Draw the conclusion from where a moving workload is seen."""
    if move.successor:
        return
    if report.node == move.to:
        yield from end(state, move, "failed" if report.fault else "succeeded", report.fault, now)
    elif report.node != move.source:
        outcome: Outcome = "cancelled" if move.state == "planned" else "failed"
        yield from end(state, move, outcome, f"the workload was seen on {report.node or 'no node'}", now)
    elif report.migrating and move.state == "planned":
        yield _started(move)


def finish(state: State, report: MoveFinish, now: datetime) -> Facts:
    move = state.moves.get(report.id)
    if move is None:
        return
    workload = state.workloads[move.holder]
    if move.finished_at is None:
        yield from end(state, move, report.outcome, report.reason, now)
    elif (move.state, report.outcome, workload.node) == ("cancelled", "succeeded", move.source):
        if move.heir:
            return
        # The platform had begun before it heard of the cancellation, and it knows where the workload is.
        if workload.move:
            yield from end(state, state.moves[workload.move], "cancelled", f"{move.id} took place", now)
        yield from end(state, move, "succeeded", "it took place although it was cancelled", now)


def end(state: State, move: Move, outcome: Outcome, detail: str | None, now: datetime) -> Facts:
    workload = state.workloads[move.holder]
    record = replace(workload, move=None, target=None, target_devices={})
    ended = replace(move, state=outcome, detail=detail, finished_at=now, explanation=None)
    changes = Changes(moves={move.id: ended}, workloads={workload.name: record})
    if workload.state == "departed":
        gone: dict[str, Move | None] = dict.fromkeys(sorted(state.moves_by_workload.of(workload.name)))
        changes = Changes(moves=gone, workloads={workload.name: None})
    elif move.successor:
        if outcome != "succeeded" and move.workload in state.workloads:
            changes.moves.update(bequeathed(state, ended, move.workload))
    elif outcome == "succeeded":
        devices = workload.target_devices or move.devices
        record = replace(record, state="running", node=move.to, devices=devices, migrating=False)
        changes.workloads[workload.name] = with_devices(state, record)
        changes = replace(changes, explanations={workload.name: move.explanation})
    else:
        changes.workloads[workload.name] = replace(record, migrating=bool(record.detached_for))
    yield MoveFinished(**head(ended), outcome=outcome, detail=detail, changes=changes)


def bequeathed(state: State, move: Move, heir: str) -> dict[str, Move | None]:
    """A move, and the rest of its holder's history, as another workload's."""
    past = {one.id: one for one in history(state, move.holder)} | {move.id: move}
    return {key: replace(one, heir=None if heir == one.workload else heir) for key, one in past.items()}
