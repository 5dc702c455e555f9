"""Room that is reserved for a waiting workload or gang before it is free.

It is freed by evictions, by moves, by another scheduler, or just by the passing of time. The reservations
are logged first and the evictions after them, so nothing is evicted for a taker whose room is not kept.
The last reservation names the victims, and a ledger that takes over evicts the rest from that.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from dunnage.engine.rules import Facts, Refused, disclosure, evictions, gangs, quotas, set_aside
from dunnage.engine.rules.admission import Applicant, admit
from dunnage.engine.rules.evictions import Claimant
from dunnage.engine.rules.mobility import why_cannot_move
from dunnage.engine.rules.reservations import ended, reserve, with_devices
from dunnage.engine.state import State
from dunnage.engine.usage.backlog import QueueKey, queue_key
from dunnage.engine.usage.gangs import gang_of
from dunnage.engine.usage.tenancy import may_be_evicted
from dunnage_schemas.facts import Changes, RecordsKept, RoomReleased, RoomReserved
from dunnage_schemas.model import CRITICAL
from dunnage_schemas.policy import Preemption
from dunnage_schemas.proposals import FreeRoom, Spot
from dunnage_schemas.records import Explanation, WorkloadRecord
from dunnage_schemas.reservations import Freeing, Reservation

# After this, a nomination is no longer believed, and the queue may change to better nodes.
_LONGEST_WAIT = timedelta(minutes=10)
_LONGEST_GRACE = timedelta(hours=6)
# A taker's patience doubles with each setback, so that victims which never end cost few further evictions.
_MOST_DOUBLINGS = 6
# The lower comes first: what is critical, then what is guaranteed, and then by the queue's order.
Precedence = tuple[bool, bool, QueueKey]


def timers_of(state: State) -> Preemption:
    timers = state.policy.preemption
    return timers if isinstance(timers, Preemption) else Preemption()


def all_rooms(state: State) -> list[Reservation]:
    return [state.reservations[key] for key in sorted(state.reservations_by_purpose.of("freed"))]


def rooms_of(state: State, taker: WorkloadRecord) -> list[Reservation]:
    """The room that is being freed for a workload and the rest of its gang, which ends together."""
    takers = gangs.members(state, taker) if gangs.lacking(state, taker) > 1 else [taker]
    return list(filter(None, (state.reservation("freed", each.name) for each in takers)))


def is_on_its_way(state: State, taker: WorkloadRecord) -> bool:
    """Whether room is being freed for a workload, and not only kept for it by the queue."""
    room = state.reservation("freed", taker.name)
    return bool(room and room.freeing and not room.is_for_queue)


def may_displace(
    state: State, claimant: Claimant, takers: Sequence[WorkloadRecord], room: Reservation
) -> bool:
    """Whether room that is kept for another workload has to be given up.

    It passes only forward in one order, so it goes round no circle. Unless the queue keeps it, the claimant
    must also be one that could evict its taker.
    """
    if room.freeing is None or room.name in {taker.name for taker in takers}:
        return False
    if room.gang and gang_of(room) == gang_of(takers[0]):
        return False
    rooms = rooms_of(state, state.workloads[room.name]) or [room]
    if precedence(claimant, max(map(queue_key, takers))) >= precedence_of(state, rooms):
        return False
    return room.is_for_queue or evictions.may_take(state, claimant, rooms, ())


def precedence(claimant: Claimant, key: QueueKey) -> Precedence:
    is_ordinary = claimant.priority < CRITICAL
    return is_ordinary, is_ordinary and not claimant.standing.is_guaranteed, key


def precedence_of(state: State, rooms: Sequence[Reservation]) -> Precedence:
    """The precedence of the workload or gang for which some rooms are kept."""
    holders = [state.workloads[room.name] for room in rooms]
    return precedence(evictions.claimant_of(state, holders), min(map(queue_key, holders)))


def on_their_way_out(state: State, node: str) -> list[WorkloadRecord]:
    return [workload for workload in state.residents(node) if workload.ending and not workload.overdue]


def take_away(state: State, workloads: Iterable[WorkloadRecord]) -> None:
    """Show workloads as if they had ended. `state` must be in a speculation."""
    for workload in list(workloads):
        state.put("workloads", workload.name, None)


def simulate_room(state: State, taker: WorkloadRecord, node: str) -> Reservation | str:
    """Reserve room in the caller's speculation, or say why the node would not admit its taker."""
    if (admission := admit(state, Applicant("freed", taker), node)).refusal:
        return admission.refusal
    state.change(Changes(reservations=ended(state, taker.name)))
    room = reserve(taker, "freed", node, standby=admission.standby or ())
    room = with_devices(state, set_aside.with_slot(state, room))
    state.put("reservations", room.key, room)
    return room


def _taker(state: State, spot: Spot) -> WorkloadRecord:
    taker = state.workloads.get(spot.workload)
    if taker is None or taker.arrival != spot.arrival or taker.node or taker.foreign or taker.move:
        raise Refused(f"{spot.workload} no longer waits for room")
    if is_on_its_way(state, taker):
        raise Refused(f"room is already being freed for {taker.name}")
    return taker


def _require_allowed(state: State, proposal: FreeRoom, takers: Sequence[WorkloadRecord]) -> None:
    if len({taker.name for taker in takers}) < max(len(takers), gangs.lacking(state, takers[0])):
        raise Refused("too few of the gang would get room")
    if len(takers) > 1 and {gang_of(taker) for taker in takers} != {gang_of(takers[0]) or ""}:
        raise Refused("the workloads are not of one gang")
    if proposal.victims and not all(taker.preempts for taker in takers):
        raise Refused("the workload does not preempt")
    if proposal.victims and (obstacle := evictions.why_forbidden(state)):
        raise Refused(obstacle)
    if proposal.cause == "queue" and (obstacle := quotas.why_over(state, takers)):
        raise Refused(obstacle)


def _clear(state: State, proposal: FreeRoom, takers: Sequence[WorkloadRecord]) -> list[Reservation]:
    """Take away all that a proposal counts on being rid of, and return the reservations among that."""
    claimant, displaced = evictions.claimant_of(state, takers), list[Reservation]()
    for room in filter(None, (state.reservation("freed", name) for name in proposal.displaced)):
        if not may_displace(state, claimant, takers, room):
            raise Refused(f"the room of {room.name} may not be taken")
        for lost in rooms_of(state, state.workloads[room.name]):
            displaced.append(lost)
            state.put("reservations", lost.key, None)
    for unit in proposal.victims:
        victims = [victim for name in unit.workloads if (victim := state.workloads.get(name))]
        if len(victims) < len(unit.workloads) or not all(map(may_be_evicted, victims)):
            raise Refused("a victim has changed")
        if not evictions.may_take(state, claimant, victims, unit.short_of):
            raise Refused(f"{victims[0].name} may not be evicted for it")
        if obstacle := evictions.why_not_whole(state, victims):
            raise Refused(obstacle)
        take_away(state, victims)
    for name in proposal.movers:
        mover = state.workloads.get(name)
        if obstacle := why_cannot_move(state, mover) if mover else "it is gone":
            raise Refused(f"{name} cannot move aside: {obstacle}")
        take_away(state, [state.workloads[name]])
    for node in {spot.node for spot in proposal.spots}:
        take_away(
            state, state.residents(node) if proposal.cause == "queue" else on_their_way_out(state, node)
        )
    return displaced


def free(state: State, proposal: FreeRoom, now: datetime) -> Facts:
    takers = [_taker(state, spot) for spot in proposal.spots]
    _require_allowed(state, proposal, takers)
    rooms = []
    with state.speculation():
        for taker in takers:
            state.change(Changes(reservations=ended(state, taker.name)))
        displaced = _clear(state, proposal, takers)
        for taker, spot in zip(takers, proposal.spots, strict=True):
            if isinstance(room := simulate_room(state, taker, spot.node), str):
                raise Refused(f"{taker.name} would not fit even so: {room}")
            # Unless they are evicted, the node's workloads keep the failover room that this took as free.
            rooms.append(room if proposal.cause == "eviction" else replace(room, standby=()))
    for room in displaced:
        yield released(state, room, f"{takers[0].name} comes first")
    victims = tuple(name for unit in proposal.victims for name in unit.workloads)
    until = _deadline(state, proposal, takers, victims, now)
    for taker, room in zip(takers, rooms, strict=True):
        freeing = Freeing(
            cause=proposal.cause,
            reason=proposal.reason,
            victims=victims if room is rooms[-1] else (),
            movers=tuple(name for name in proposal.movers if state.workloads[name].node == room.node),
            expected_at=proposal.expected_at if proposal.cause == "queue" else None,
        )
        yield _reserved(state, taker, replace(room, until=until, freeing=freeing), now)
    yield from finish(state, now)


def _deadline(
    state: State, proposal: FreeRoom, takers: Sequence[WorkloadRecord], victims: Sequence[str], now: datetime
) -> datetime:
    if proposal.cause == "queue":
        return now + _LONGEST_WAIT
    graces = (state.workloads[name].grace_period or timedelta() for name in victims)
    doublings = min(max(taker.setbacks for taker in takers), _MOST_DOUBLINGS)
    grace, patience = max(graces, default=timedelta()), timers_of(state).patience
    return (
        now
        + min(grace, _LONGEST_GRACE)
        + min(min(patience, _LONGEST_GRACE) * (1 << doublings), _LONGEST_GRACE)
    )


def described(room: Reservation) -> str:
    """Why a taker waits, for operators. It names the workloads that are to leave."""
    assert room.freeing is not None
    return f"room on {room.node} is kept for it: {room.freeing.reason}"


def _reserved(state: State, taker: WorkloadRecord, room: Reservation, now: datetime) -> RoomReserved:
    assert room.node is not None
    reason, revision = described(room), state.revision + 1
    explanation = Explanation(
        workload=taker.name, reason=reason, pipeline=state.policy.pipeline, nodes=0, revision=revision, at=now
    )
    record = replace(taker, state="unschedulable", reason=disclosure.why_waiting(room), not_before=None)
    changes = Changes(
        workloads={taker.name: record}, reservations=ended(state, taker.name) | {room.key: room}
    )
    return RoomReserved(
        workload=taker.name,
        uid=taker.uid,
        node=room.node,
        reason=reason,
        explanation=explanation,
        changes=changes,
    )


def finish(state: State, now: datetime) -> Facts:
    """Log the evictions that are left. They are not judged again, so nothing else may come before this."""
    for key in sorted(state.flagged.of("evicting")):
        room = state.reservations[key]
        assert room.freeing is not None
        takers = {each.node: each.name for each in reversed(rooms_of(state, state.workloads[room.name]))}
        left = [name for name in room.freeing.victims if not state.workloads[name].eviction]
        done = replace(room, freeing=replace(room.freeing, victims=()))
        for victim in map(state.workloads.__getitem__, left):
            taker = takers.get(victim.node, room.name)
            why = "has a higher priority" if victim.priority < room.priority else "is owed borrowed room"
            fact = evictions.evicted(state, victim, taker, f"{taker} {why} and takes its place", now)
            if victim.name == left[-1]:
                fact.changes.reservations[key] = done
            yield fact
        if not left:
            yield _kept(done)


def _kept(room: Reservation) -> RecordsKept:
    return RecordsKept(changes=Changes(reservations={room.key: room}))


def released(state: State, room: Reservation, reason: str, *, setback: bool = False) -> RoomReleased:
    """The taker is decided anew."""
    assert room.node is not None
    old = state.workloads[room.name]
    taker = replace(old, state="pending", reason=None, setbacks=old.setbacks + setback)
    changes = Changes(workloads={taker.name: taker}, reservations={room.key: None})
    return RoomReleased(workload=room.name, uid=room.uid, node=room.node, reason=reason, changes=changes)


def nomination(state: State, workload: WorkloadRecord, now: datetime) -> dict[str, Reservation | None]:
    """The changes that keep the room which another scheduler has nominated for a waiting workload."""
    if workload.node or workload.move:
        return {}
    freeing = Freeing(cause="nomination", reason="another scheduler has nominated it there")
    room = with_devices(state, reserve(workload, "freed", workload.nominated, freeing=freeing))
    return ended(state, workload.name) | {room.key: replace(room, until=now + _LONGEST_WAIT)}


def review(state: State, now: datetime, judged_until: datetime) -> Facts:
    """Give up the room that has not come in time, or whose node has closed."""
    yield from _review_gangs(state)
    for key in sorted(state.reservations_by_purpose.of("freed")):
        # A gang's rooms end together, so this one may have gone with an earlier one.
        if room := state.reservations.get(key):
            yield from _review_room(state, room, now, judged_until)
    yield from evictions.review(state, judged_until, timers_of(state).patience)


def _review_gangs(state: State) -> Facts:
    ours = (room for room in all_rooms(state) if room.gang and not room.foreign)
    for taker in {gang_of(room): state.workloads[room.name] for room in ours}.values():
        if len(rooms_of(state, taker)) < gangs.lacking(state, taker):
            yield from _give_up(state, taker, "too few of its gang have room")


def _review_room(state: State, room: Reservation, now: datetime, judged_until: datetime) -> Facts:
    """Room lasts for as long as workloads are moving out of it."""
    assert room.until is not None
    taker, patience, is_due = (
        state.workloads[room.name],
        timers_of(state).patience,
        room.until <= judged_until,
    )
    if why := _why_useless(state, room, is_due=is_due):
        yield from _give_up(state, taker, why)
    elif room.until - now < patience / 2 and _has_movers_under_way(state, room):
        yield from (_kept(replace(each, until=now + patience)) for each in rooms_of(state, taker))
    elif is_due and not room.is_for_queue:
        yield from _lapse(state, taker)


def _has_movers_under_way(state: State, room: Reservation) -> bool:
    movers = map(state.workloads.get, room.freeing.movers if room.freeing else ())
    return any(mover and mover.move for mover in movers)


def _why_useless(state: State, room: Reservation, *, is_due: bool) -> str | None:
    """A nomination may be seen before its node is."""
    assert room.freeing is not None
    node = state.nodes.get(room.node or "")
    if node is None and room.freeing.cause == "nomination" and not is_due:
        return None
    if node is None or (not room.daemon and (node.drain or node.cordoned or not node.ready)):
        return f"{room.node} is gone or closed"
    if not room.is_for_queue:
        return None
    if state.policy.queue.hold_after is None:
        return "the policy no longer keeps room for the queue"
    return _why_never(state, room, state.workloads[room.name]) if is_due else None


def _why_never(state: State, room: Reservation, taker: WorkloadRecord) -> str | None:
    """Why kept room would be of no use to its taker even without the node's workloads, if so."""
    assert room.node is not None
    with state.speculation():
        take_away(state, state.residents(room.node))
        return admit(state, Applicant("freed", taker), room.node).refusal or None


def _lapse(state: State, taker: WorkloadRecord) -> Facts:
    """What has not ended by now is no longer counted on."""
    rooms = rooms_of(state, taker)
    names = {room.name for room in rooms}
    late = {each.name for room in rooms for each in on_their_way_out(state, room.node or "")}
    for victim in map(state.workloads.__getitem__, state.flagged.of("evicted")):
        if victim.eviction and victim.eviction.taker in names and not victim.overdue:
            late.add(victim.name)
    for name in sorted(late):
        yield RecordsKept(changes=Changes(workloads={name: replace(state.workloads[name], overdue=True)}))
    why = f"{min(late)} did not end in time" if late else "the room did not become free in time"
    yield from _give_up(state, taker, why, setback=True)


def _give_up(state: State, taker: WorkloadRecord, reason: str, *, setback: bool = False) -> Facts:
    for room in rooms_of(state, taker):
        yield released(state, room, reason, setback=setback)
