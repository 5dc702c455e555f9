"""The rules of a move, which is planned, then running, and ends as succeeded, failed or cancelled."""

from datetime import datetime
from typing import Any

from msgspec.structs import replace

from dunnage.engine.model.claims import claims_of, keeping, unassigned, with_claims
from dunnage.engine.model.matching import is_among, tags_of
from dunnage.engine.model.shape import Shape
from dunnage.engine.rules import Facts, Refused, failover, mobility, set_aside
from dunnage.engine.rules.admission import Applicant, admit
from dunnage.engine.rules.move_failures import FailureHistory, exclusions
from dunnage.engine.rules.reservations import changes_for, departed, ended, reserve, with_devices
from dunnage.engine.scoring.explain import decide
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, MoveFinished, MovePlanned, MovePrepared, MoveStarted
from dunnage_schemas.inbound import CancelRequest, MoveFinish, MovePreparation, MoveRequest, MoveStart
from dunnage_schemas.model import Workload
from dunnage_schemas.proposals import PlanMove, StartMove
from dunnage_schemas.records import DEAD_NODE, Explanation, Move, Outcome, WorkloadRecord
from dunnage_schemas.reservations import Reservation

# A workload's history keeps this many moves.
MOVES_KEPT = 50
# A new move is checked against so many of the newest moves that depend on its workload.
_DEPENDENTS = 16


def head(move: Move) -> dict[str, Any]:
    """The fields that every fact about a move has."""
    names = "id", "workload", "source", "to", "state", "reason", "method"
    return {name: getattr(move, name) for name in names}


def _movable(state: State, name: str, cause: str) -> WorkloadRecord:
    if name not in state.workloads:
        raise Refused("there is no such workload")
    if state.status.paused:
        raise Refused("the fleet is paused")
    if obstacle := state.undecidable or mobility.why_cannot_move(state, state.workloads[name], cause):
        raise Refused(obstacle)
    return state.workloads[name]


def plan(state: State, proposal: PlanMove, now: datetime) -> Facts:
    workload = _movable(state, proposal.workload, proposal.cause)
    if workload.node != proposal.source:
        raise Refused(f"it is no longer on {proposal.source}")
    if obstacle := mobility.why_cancel(state, workload, proposal.to, proposal.cause, new=True):
        raise Refused(obstacle)
    fact = planned(state, proposal, now)
    if proposal.cause not in ("operator", DEAD_NODE) and (earlier := _undone_by(state, workload, fact)):
        raise Refused(f"it would cancel the move {earlier.id} of {earlier.workload}")
    yield fact


def _undone_by(state: State, workload: WorkloadRecord, fact: MovePlanned) -> Move | None:
    """An earlier move whose rules count on the workload staying where it is.

    The new move may count on the earlier one too. Both would then be cancelled and planned again for ever.
    """
    tags = tags_of(workload)

    def depends(move: Move) -> bool:
        if move.bookmark is not None or (other := state.workloads.get(move.workload)) is None:
            return False
        hard = [rule.peers for rule in other.spread if not rule.soft]
        hard += [rule.peers for rule in other.peer_affinity if not (rule.weight or rule.apart)]
        return other.move == move.id and any(is_among(peers, tags) for peers in hard)

    def holds(move: Move) -> bool:
        return not mobility.why_cancel(state, state.workloads[move.workload], move.to, move.cause)

    active = (state.moves[key] for stage in ("planned", "running") for key in state.moves_by_state.of(stage))
    if not (dependent := mobility.in_order(filter(depends, active))[-_DEPENDENTS:]):
        return None
    with state.speculation():
        state.change(fact.changes)
        undone = [move for move in dependent if not holds(move)]
    return next(filter(holds, undone), None)


def planned(state: State, proposal: PlanMove, now: datetime, room: Reservation | None = None) -> MovePlanned:
    """The fact that reserves an admitted move's destination. It takes over what `room` has, if given."""
    workload, to = state.workloads[proposal.workload], proposal.to
    standby = room.standby if room else None
    if (kept := state.reservation("companion", workload.name)) and kept.node == to:
        room = room or kept
    destination = reserve(workload, "move", to, devices=room.devices if room else {}, slot=workload.slot)
    destination = set_aside.with_standby(state, destination, standby)
    failover.note_arrival(state, destination)
    destination = with_devices(state, keeping(destination, room) if room else destination)
    devices = destination.devices
    revision, method = state.revision + 1, mobility.method_of(state, workload, proposal.cause)
    move = Move(
        id=f"m{revision}",
        workload=workload.name,
        source=proposal.source,
        to=to,
        state="planned",
        reason=proposal.reason,
        cause=proposal.cause,
        planned_at=now,
        method=method,
        devices=devices,
        makes_room_for=proposal.makes_room_for,
        companions=proposal.companions,
        starts_first=method == "live" and mobility.would_start_first(state, workload, to),
        awaits_ready=bool(workload.lineage and workload.ready),
        explanation=proposal.explanation and replace(proposal.explanation, revision=revision, at=now),
    )
    forgotten = dict.fromkeys(old.id for old in mobility.history(state, workload.name)[: 1 - MOVES_KEPT])
    changes = Changes(
        moves=forgotten | {move.id: move},
        workloads={workload.name: replace(workload, move=move.id, standby=())},
        reservations=ended(state, workload.name) | {destination.key: destination},
    )
    return MovePlanned(
        **head(move),
        uid=workload.uid,
        devices=devices,
        starts_first=move.starts_first,
        volume_claims=destination.volume_claims,
        device_claims=destination.device_claims,
        changes=changes,
    )


def simulate_move(state: State, move: PlanMove) -> None:
    """Show an admitted move, and those of its companions, as over. `state` must be in a speculation."""
    for name in (move.workload, *move.companions):
        workload = replace(unassigned(state.workloads[name]), node=move.to)
        state.put("workloads", name, with_devices(state, set_aside.with_standby(state, workload)))


def request(state: State, asked: MoveRequest, now: datetime) -> Facts:
    workload = _movable(state, asked.workload, "operator")
    assert workload.node is not None
    to, explanation = asked.to, None
    if to is None:
        evidence, hints = FailureHistory(state).of(workload)

        def search(shape: Shape) -> Explanation:
            source = {mobility.SOURCE: state.columns.named([workload.node])}
            excluded = exclusions(state.pipeline.fitting(shape), source, evidence | hints)
            return decide(state.pipeline, workload.name, shape, excluded=excluded)

        with mobility.without_fenced_peers(state, workload):
            to, refusal, explanation, _ = admit(state, Applicant("move", workload, urgent=True), search)
        if to is None:
            raise Refused(f"it has no destination: {refusal}")
    proposal = PlanMove(
        workload=workload.name,
        source=workload.node,
        to=to,
        cause="operator",
        reason="it was requested",
        explanation=explanation,
    )
    yield from plan(state, proposal, now)


def start(state: State, asked: MoveStart | StartMove, now: datetime) -> Facts:
    """Check a planned move once more, and start or cancel it."""
    move = state.moves.get(asked.id)
    if move is None or move.state != "planned":
        return
    if obstacle := mobility.why_cancel(state, state.workloads[move.workload], move.to, move.cause):
        yield from end(state, move, "cancelled", obstacle, now)
    else:
        yield _started(move)


def _started(move: Move) -> MoveStarted:
    move = replace(move, state="running")
    return MoveStarted(**head(move), changes=Changes(moves={move.id: move}))


def prepare(state: State, report: MovePreparation, now: datetime) -> Facts:
    """Store a move's first bookmark. Until it has one it has disturbed nothing, so it can still lapse."""
    move = state.moves.get(report.id)
    if move is None or move.state != "running" or move.bookmark is not None or departed(state, move.holder):
        return
    if obstacle := mobility.why_cancel(state, state.workloads[move.holder], move.to, move.cause):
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
    yield from end(state, state.moves[workload.move], "cancelled", mobility.CANCELLED_BY_OPERATOR, now)


def until_confirmed(move: Move, old: WorkloadRecord, report: Workload) -> Workload:
    """A workload counts as leaving its source for as long as its cold move can be undone."""
    if report.unconfirmed and (move.method, move.state, move.to) == ("cold", "running", report.node):
        return replace(report, node=old.node, devices=old.devices, migrating=True)
    return report


def follow(state: State, move: Move, report: Workload, now: datetime) -> Facts:
    """Start or end a move, according to the node on which its workload is reported."""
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
    workload = state.workloads.get(move.holder)
    if move.finished_at is None:
        yield from end(state, move, report.outcome, report.reason, now)
    elif workload and (move.state, report.outcome, workload.node) == ("cancelled", "succeeded", move.source):
        if move.heir:
            return
        # The platform had begun before it heard of the cancellation, and it knows where the workload is.
        if workload.move:
            yield from end(state, state.moves[workload.move], "cancelled", f"{move.id} took place", now)
        yield from end(state, move, "succeeded", "it took place although it was cancelled", now)


def end(state: State, move: Move, outcome: Outcome, detail: str | None, now: datetime) -> Facts:
    finished = replace(move, state=outcome, detail=detail, finished_at=now, explanation=None)
    changes = Changes(moves={move.id: finished}, workloads={}, reservations=ended(state, move.holder))
    if (workload := state.workloads.get(move.holder)) is None:
        # The workload has departed, and its history goes with the last trace of it.
        changes.moves.update(dict.fromkeys(sorted(state.moves_by_workload.of(move.holder))))
    elif move.successor:
        changes = changes_for(state, replace(workload, move=None), moves=changes.moves)
        if outcome != "succeeded" and move.workload in state.workloads:
            changes.moves.update(passed_history(state, finished, move.workload))
    elif outcome == "succeeded":
        destination = state.reservation("move", workload.name)
        devices = (destination and destination.devices) or move.devices
        record = replace(workload, move=None, state="running", node=move.to, devices=devices, migrating=False)
        record = with_claims(record, claims_of(destination or unassigned(workload)))
        record = replace(record, standby=destination.standby if destination else ())
        changes.workloads[workload.name] = with_devices(state, record)
        changes = replace(changes, explanations={workload.name: move.explanation})
    else:
        changes.workloads[workload.name] = replace(workload, move=None, migrating=bool(workload.detached_for))
    yield MoveFinished(**head(finished), outcome=outcome, detail=detail, changes=changes)


def passed_history(state: State, move: Move, heir: str) -> dict[str, Move | None]:
    """The changes that pass a move, and the rest of its holder's history, to another workload."""
    past = {earlier.id: earlier for earlier in mobility.history(state, move.holder)} | {move.id: move}
    return {key: replace(entry, heir=None if heir == entry.workload else heir) for key, entry in past.items()}
