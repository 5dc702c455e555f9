"""Foresees that a waiting workload would evict a taker as soon as that had started.

A rival has had its turn, but may be unable to take the room from those that have it now. Or it is a gang's
spare member, whose turn comes once the gang has started. Evictions for the taker would then be in vain.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from datetime import datetime
from functools import partial
from itertools import islice

from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.planners.gang_placement import Unit, unit_of
from dunnage.engine.planners.scheduler.preemption import Preemptor
from dunnage.engine.planners.scheduler.reach import Reaches
from dunnage.engine.rules import evictions, freed_room, quotas
from dunnage.engine.rules.judge import attempt
from dunnage.engine.rules.placements import simulate_placement
from dunnage.engine.rules.reservations import needs_room
from dunnage.engine.state import State
from dunnage.engine.usage.backlog import queue_key
from dunnage.engine.usage.gangs import gang_of
from dunnage_schemas.proposals import FreeRoom
from dunnage_schemas.records import WorkloadRecord

# So many of the rivals that could evict a taker are tried.
_TRIED = 16
_Objection = Callable[[Unit], str | None]


class Rivals:
    """Serves one pass."""

    def __init__(self, state: State, now: datetime, reaches: Reaches) -> None:
        self._state, self._now, self._reaches = state, now, reaches
        # One of each kind that this pass has left waiting. The state may still show them as pending.
        self._passed_over: dict[Hashable, str] = {}

    def note(self, unit: Unit) -> None:
        """Remember the members of a unit that have had their turn and got no room."""
        for member in unit.members:
            if member.preempts and needs_room(self._state, member.name):
                self._passed_over[shape_of(member), member.priority] = member.name

    def who_would_take(self, proposal: FreeRoom, why_not_evict: _Objection) -> str | None:
        """The rival that would evict one of a proposal's takers, if there is one."""
        state = self._state
        takers = [state.workloads[spot.workload] for spot in proposal.spots]
        if not (rivals := sorted(self._waiting(takers), key=queue_key)):
            return None
        with state.speculation():
            if not attempt(state, proposal, self._now):
                return None
            victims = (name for unit in proposal.victims for name in unit.workloads)
            freed_room.take_away(state, map(state.workloads.__getitem__, victims))
            _start(state, takers[0])
            able = (rival for rival in rivals if _could_evict(state, rival, takers))
            tried = islice(able, _TRIED)
            return next((each.name for each in tried if self._evicts(each, takers, why_not_evict)), None)

    def _waiting(self, takers: Sequence[WorkloadRecord]) -> Iterator[WorkloadRecord]:
        """Yield the first of each kind that waits for room, and has a higher priority or may be owed it."""
        state, claimant = self._state, evictions.claimant_of(self._state, takers)
        own = gang_of(takers[0])

        def may_outrank(rival: WorkloadRecord) -> bool:
            if rival.priority > claimant.priority:
                return True
            quota = None if claimant.standing.is_guaranteed else quotas.quota_of(state, rival)
            return quota is not None and quota is not claimant.standing.quota

        names = dict.fromkeys(self._passed_over.values())
        for queue in state.backlog.unschedulable.values():
            if may_outrank(state.workloads[queue[0].name]):
                names |= dict.fromkeys(islice((key.name for key in queue if needs_room(state, key.name)), 1))
        for rival in filter(None, map(state.workloads.get, names)):
            is_free = not (rival.node or rival.foreign or rival.blocked or rival.move)
            if is_free and rival.preempts and may_outrank(rival) and not (own and gang_of(rival) == own):
                yield rival

    def _evicts(
        self, rival: WorkloadRecord, takers: Sequence[WorkloadRecord], why_not_evict: _Objection
    ) -> bool:
        state = self._state
        with state.speculation():
            _start(state, rival)
            unit = unit_of(state, state.workloads[rival.name])
            if state.workloads[rival.name].node or why_not_evict(unit):
                return False
            if not all(needs_room(state, member.name) for member in unit.members):
                return False
            found = Preemptor(state, self._reaches).plan(unit, evicting=True)
        victims = (
            {name for each in found.victims for name in each.workloads} if isinstance(found, FreeRoom) else ()
        )
        return any(taker.name in victims for taker in takers)


def _could_evict(state: State, rival: WorkloadRecord, takers: Sequence[WorkloadRecord]) -> bool:
    """It judges a gang by one member, which may ask for less and so have the better claim."""
    return evictions.may_take(state, evictions.claimant_of(state, [rival]), takers[:1], ())


def _start(state: State, taker: WorkloadRecord) -> None:
    """Show a workload and its gang in the room that is on its way, in a speculation that the caller holds."""
    rooms = [room for room in freed_room.rooms_of(state, taker) if not room.is_for_queue]
    for room in rooms:
        freed_room.take_away(state, freed_room.on_their_way_out(state, room.node or ""))
    for room in rooms:
        simulate_placement(state, state.workloads[room.name], partial(_on, room.node), together=True)


def _on(node: str | None, _: Shape) -> str | None:
    return node
