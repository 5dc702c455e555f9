"""The move that leads an affinity group to another node.

It names its companions, and room is reserved for all of them before it is planned. They follow by ordinary
moves once it has succeeded, so the disruption budget holds as ever. The leading move keeps their names until
they share a node again, wherever that is, so the descheduler always knows which groups it has parted.
"""

from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.model.amounts import planned_in
from dunnage.engine.rules import Facts, Refused, mobility, moves
from dunnage.engine.rules.reservations import reserve, with_devices
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, RecordsKept
from dunnage_schemas.proposals import PlanMove
from dunnage_schemas.records import Move, WorkloadRecord
from dunnage_schemas.reservations import Reservation, reservation_key

_PER_FACT = 32


def plan(state: State, proposal: PlanMove, now: datetime) -> Facts:
    """Plan any move. Room that is logged without its leading move is dropped by the next review."""
    if proposal.companions:
        with state.speculation():
            rooms = list(reserve_for_companions(state, proposal).items())
            next(iter(moves.plan(state, proposal, now)))
        for at in range(0, len(rooms), _PER_FACT):
            yield RecordsKept(changes=Changes(reservations=dict(rooms[at : at + _PER_FACT])))
    yield from moves.plan(state, proposal, now)


def reserve_for_companions(state: State, proposal: PlanMove) -> dict[str, Reservation | None]:
    """Reserve their room in the caller's speculation, and return the changes. Raises `Refused`."""
    to, names = proposal.to, (proposal.workload, *proposal.companions)
    if len(set(names)) < len(names) or not all(name in state.workloads for name in names):
        raise Refused("its affinity group has changed")
    members = [state.workloads[name] for name in names]
    rooms: dict[str, Reservation | None] = {}
    for member in members:
        key = reservation_key("companion", member.name)
        if member.node != to or key in state.reservations:
            rooms[key] = None if member.node == to else _room(state, member, to)
            state.put("reservations", key, rooms[key])
    for member in (member for member in members[1:] if member.node != to):
        cause, soft = proposal.cause, proposal.cause not in mobility.URGENT
        if obstacle := (
            mobility.why_cannot_move(state, member, cause)
            or mobility.why_cancel(state, member, to, cause)
            or (soft and mobility.why_unfit(state, member, to, soft=True))
        ):
            raise Refused(f"{member.name} could not follow it: {obstacle}")
    # The leader's room is that of its move.
    rooms.pop(reservation_key("companion", proposal.workload), None)
    return rooms


def _room(state: State, member: WorkloadRecord, to: str) -> Reservation:
    return with_devices(state, reserve(member, "companion", to))


def leading_move(state: State, workload: str) -> Move | None:
    """The move that has parted a workload's group, or is about to, if there is one."""
    ids = state.moves_by_companion.of(workload)
    return state.moves[max(ids, key=planned_in)] if ids else None


def leading_moves(state: State) -> list[Move]:
    """Oldest first."""
    return mobility.in_order(state.moves[move_id] for move_id in state.flagged.of("leading"))


def members_of(state: State, move: Move) -> list[WorkloadRecord]:
    """The leader and its companions, as far as they have a node and are not shutting down."""
    found = filter(None, map(state.workloads.get, (move.holder, *move.companions)))
    return [member for member in found if member.node and not member.ending]


def is_in_motion(state: State, move: Move) -> bool:
    """Whether the leader or a companion is moving, or has yet to start."""
    for name in (move.holder, *move.companions):
        member = state.workloads.get(name)
        if member and (member.move or member.migrating or member.state in ("pending", "placed")):
            return True
        if state.reservation("move", name):
            return True
    return False


def is_leading(state: State, move: Move) -> bool:
    """Whether the leader is on its way to the move's destination, or stays there."""
    leader = state.workloads.get(move.holder)
    return move.finished_at is None or bool(leader and leader.node == move.to and not leader.move)


def is_to_follow(state: State, workload: WorkloadRecord) -> bool:
    """Whether a workload has room beside its leader, and no move of its own yet."""
    return state.reservation("companion", workload.name) is not None


def cause_to_follow(state: State, member: WorkloadRecord) -> str:
    """A member of a drained node follows on the operator's order."""
    return "drain" if member.node in state.nodes_by_drainer.of("operator") else mobility.AFFINITY


def review(state: State, now: datetime) -> Facts:
    """Keep room for exactly the companions that have yet to follow, and forget the groups that are whole."""
    awaited: dict[str, str] = {}
    for move in leading_moves(state):
        if move.state == "planned" and (pinned := _pinned_companion(state, move)):
            yield from moves.end(state, move, "cancelled", pinned, now)
            move = state.moves[move.id]
        if (names := _companions_now(state, move)) != move.companions:
            move = replace(move, companions=names)
            yield RecordsKept(changes=Changes(moves={move.id: move}))
        for member in members_of(state, move) if names and is_leading(state, move) else ():
            if member.node != move.to and member.state == "running" and not member.move:
                awaited[member.name] = move.to
    for key in sorted(state.reservations_by_purpose.of("companion")):
        if awaited.get(state.reservations[key].name) != state.reservations[key].node:
            yield RecordsKept(changes=Changes(reservations={key: None}))
    # A companion whose move has failed gets its room back before anything else can be given it.
    for name, to in awaited.items():
        member = state.workloads[name]
        if not (is_to_follow(state, member) or mobility.why_unfit(state, member, to, soft=False)):
            room = _room(state, member, to)
            yield RecordsKept(changes=Changes(reservations={room.key: room}))


def _pinned_companion(state: State, move: Move) -> str | None:
    for member in members_of(state, move):
        method = mobility.method_of(state, member, move.cause)
        if member.node != move.to and mobility.why_pinned(member, method):
            return "a member of its affinity group is no longer migratable"
    return None


def _companions_now(state: State, move: Move) -> tuple[str, ...]:
    """A successor takes a companion's place, and one that an operator has moved is left alone."""
    if leading_move(state, move.holder) != move:
        return ()
    names = dict(zip(move.companions, move.companions, strict=True))
    for move_id in state.moves_by_node.of(move.source) | state.moves_by_node.of(move.to):
        if planned_in(move_id) > planned_in(move.id):
            later = state.moves[move_id]
            if later.cause == "operator" and later.state == "succeeded":
                if later.holder == move.holder:
                    return ()
                names.pop(later.holder, None)
            elif later.successor:
                names |= dict.fromkeys(names.keys() & {later.workload, later.successor}, later.holder)
    move = replace(move, companions=tuple(names.values()))
    is_whole = len({member.node for member in members_of(state, move)}) <= 1
    return () if is_whole and not is_in_motion(state, move) else move.companions
