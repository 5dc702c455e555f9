"""Decides a waiting workload with its gang: places it, or else takes the first rung of a ladder that helps.

The rungs are to wait for room that is on its way, to move others aside, to evict, to grow a pool, and to
keep the room that becomes free. The descheduler takes the second and the autoscaler the fourth, so here they
are only reasons to wait.
"""

from collections.abc import Hashable, Iterable, Iterator
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.model.stopwatch import Stopwatch
from dunnage.engine.planners import Plan
from dunnage.engine.planners.gang_placement import Unit, place_together, unit_of
from dunnage.engine.planners.mover import Mover
from dunnage.engine.planners.moving_aside import awaits_moves, moves_for
from dunnage.engine.planners.scheduler.growing import only_observes, pool_for, why_two_rungs
from dunnage.engine.planners.scheduler.holding import hold_for
from dunnage.engine.planners.scheduler.parties import Parties
from dunnage.engine.planners.scheduler.placing import briefly_if_many, try_placing, without_nodes
from dunnage.engine.planners.scheduler.preemption import NO_VICTIMS, Preemptor
from dunnage.engine.planners.scheduler.reach import Reaches, is_plain
from dunnage.engine.planners.scheduler.rivals import Rivals
from dunnage.engine.planners.ways import Ways
from dunnage.engine.rules import evictions, freed_room, gangs, placements, quotas
from dunnage.engine.rules.rejections import is_backing_off, rejections_of
from dunnage.engine.rules.reservations import backfilling, needs_room
from dunnage.engine.scoring.node_rows import Mask
from dunnage.engine.state import State
from dunnage_schemas.proposals import AtomicPlan, Disband, FreeRoom, Park, Place
from dunnage_schemas.records import WorkloadRecord

# A workload whose placements have failed or been rejected so often in a row evicts nobody.
_FAILURES = 3


class Rung(NamedTuple):
    name: str
    # Whether it is being taken, or would be.
    taken: bool
    reason: str


class Ladder:
    """Serves one pass. It adds to a plan, and applies what it decides to a state that is in a speculation."""

    def __init__(
        self,
        state: State,
        plan: Plan,
        now: datetime,
        waiting: Iterable[WorkloadRecord] = (),
        *,
        own_rows: Mask | None = None,
        stopwatch: Stopwatch | None = None,
        frees_room: bool = True,
        reaches: Reaches | None = None,
        ways: Ways | None = None,
    ) -> None:
        """`waiting` are those that will be decided. Only one replica `frees_room`, so that budgets add up."""
        self._state, self._plan, self._now = state, plan, now
        self._own_rows, self._stopwatch, self._frees_room = own_rows, stopwatch, frees_room
        self._reaches, self._ways = reaches or Reaches(), ways or Ways(state)
        self._parties = Parties(state, waiting)
        self.decided: set[str] = set()
        # The kinds of workload that the ladder has not helped in this pass.
        self._hopeless: set[Hashable] = set()
        self._pools: dict[Hashable, str | None] = {}
        self._rivals = Rivals(state, now, self._reaches)

    @cached_property
    def _preemptor(self) -> Preemptor:
        return Preemptor(self._state, self._reaches)

    def decide(self, workload: WorkloadRecord) -> bool:
        """Returns whether the workload, or enough of its gang, was placed."""
        state, unit = self._state, self._unit_of(workload)
        self.decided.update(member.name for member in unit.members)
        stranding = workload.gang is not None and evictions.strands_its_gang(state, workload)
        parks = [] if stranding else self._place(unit) if unit.need == 1 else self._place_gang(unit)
        if parks is None:
            return True
        if self._frees_room and unit.is_complete and self._climb(unit):
            parks = [park for park in parks if not state.reservation("freed", park.workload)]
        elif stranding:
            self._plan.attempt(state, Disband(workload=workload.name), self._now)
        self._rivals.note(unit)
        self._plan.actions += parks
        return False

    def _unit_of(self, workload: WorkloadRecord) -> Unit:
        if (unit := unit_of(self._state, workload)).need == 1:
            return unit
        ready = [each for each in unit.members if not is_backing_off(self._state, each, self._now)]
        return unit._replace(members=ready)

    def _try(self, workload: WorkloadRecord, rows: Mask | None, *, together: bool) -> Place | Park:
        return try_placing(
            self._state,
            workload,
            self._own_rows,
            self._stopwatch,
            now=self._now,
            within=rows,
            together=together,
        )

    def _place(self, unit: Unit) -> list[Park] | None:
        """Returns None if a lone workload was placed, and otherwise what is to be said of it."""
        state, (workload,) = self._state, unit.members
        if workload.state == "unschedulable":
            with backfilling(state, workload, self._now):
                is_stuck = not placements.fits_somewhere(state, workload)
            if is_stuck:
                return None if self._place_by_rearranging(workload) else []
        decision = self._try(workload, self._parties.rows_for(workload), together=False)
        if isinstance(decision, Park):
            return None if self._place_by_rearranging(workload) else [decision]
        self._plan.actions.append(decision)
        return None

    def _place_by_rearranging(self, workload: WorkloadRecord) -> bool:
        if not (way := self._ways.find(workload)):
            return False
        with self._state.speculation() as speculation:
            way.shifts.simulate(self._state)
            if isinstance(decision := try_placing(self._state, workload, cleared=way.node), Place):
                self._plan.actions.append(decision)
                speculation.commit()
        return speculation.committed

    def _place_gang(self, unit: Unit) -> list[Park] | None:
        state, refusals = self._state, list[Park]()

        def place(member: WorkloadRecord, rows: Mask | None) -> Place | None:
            if isinstance(decision := self._try(member, rows, together=True), Park):
                refusals.append(decision)
                return None
            reason = f"{alone}; {decision.explanation.reason}"
            if (room := rooms.get(member.name)) and room.node == decision.node and room.freeing:
                reason = f"{alone}, and room on {room.node} was kept for it: {room.freeing.reason}"
            return replace(decision, explanation=replace(decision.explanation, reason=reason))

        if not unit.members:
            return []
        alone = gangs.why_not_alone(state, unit.members[0]) or ""
        rooms = {member.name: state.reservation("freed", member.name) for member in unit.members}
        if places := place_together(state, unit, place):
            self._plan.actions.append(AtomicPlan(actions=briefly_if_many(places), reason=alone))
            self.decided -= {member.name for member in unit.members} - {each.workload for each in places}
            return None
        if not unit.is_complete:
            stem = f"{alone}, and fewer are ready"
        elif over := quotas.why_over(state, unit.members[: unit.need]):
            stem = f"{alone}, and {over}"
        else:
            stem = f"{alone}, and {f'no one {unit.key} has' if unit.key else 'there is no'} room for so many"
        explanation = without_nodes(state, "", stem)
        if refusals and stem.endswith("so many"):
            last = refusals[-1].explanation
            explanation = replace(last, reason=f"{stem}; for {last.workload}, {last.reason}")
        return [
            Park(
                workload=each.name, arrival=each.arrival, explanation=replace(explanation, workload=each.name)
            )
            for each in unit.members
            if each.state == "pending"
            or not ((each.reason or "").startswith(stem) or state.reservation("freed", each.name))
        ]

    def may_help(self, workload: WorkloadRecord) -> bool:
        """Whether the ladder has anything to offer a workload that fits nowhere. This is quick."""
        state = self._state
        if workload.foreign or workload.blocked or workload.move or freed_room.is_on_its_way(state, workload):
            return False
        return self._may_keep_room() or (workload.preempts and self._preemptor.has_victims(workload))

    def may_help_any(self) -> bool:
        return self._may_keep_room() or self._state.backlog.preemptors > 0

    def _may_keep_room(self) -> bool:
        state = self._state
        return state.policy.queue.hold_after is not None or "freed" in state.reservations_by_purpose

    def has_failed(self, shape: Shape, priority: int) -> bool:
        """Whether it has not helped such a workload in this pass, though that one asked to preempt."""
        return (shape, priority, True) in self._hopeless

    def _climb(self, unit: Unit) -> bool:
        state, first = self._state, unit.members[0]
        if not all(map(self.may_help, unit.members[: unit.need])):
            return False
        if (kind := (shape_of(first), first.priority, first.preempts)) in self._hopeless:
            return False
        proposal = "" if unit.need == 1 and self._is_out_of_reach(first, kind[0]) else self._take_room(unit)
        if isinstance(proposal, FreeRoom) and proposal.victims and self._why_wait(unit):
            return False
        if isinstance(proposal, str) and all(needs_room(state, name) for name in _names(unit)):
            proposal = hold_for(state, unit, self._now) if state.policy.queue.hold_after is not None else ""
        if isinstance(proposal, FreeRoom) and self._plan.attempt(state, proposal, self._now):
            self._preemptor.count(proposal)
            return True
        self._hopeless.add(kind)
        return False

    def _take_room(self, unit: Unit) -> FreeRoom | str:
        """A unit that may not evict may still take room that is kept for one which comes after it."""
        state, evicting = self._state, self._why_not_evict(unit) is None
        rooms = () if evicting else freed_room.all_rooms(state)
        if evicting or any(room.priority <= unit.members[0].priority or state.quotas for room in rooms):
            return self._plan_evictions(unit, evicting=evicting)
        return ""

    def _is_out_of_reach(self, workload: WorkloadRecord, shape: Shape) -> bool:
        state = self._state
        if not state.quotas or workload.name in state.reservations_by_taker or not is_plain(shape):
            return False
        return self._reaches.of(state).outlook(workload, shape.charge).is_hopeless

    def _why_not_evict(self, unit: Unit) -> str | None:
        if not all(member.preempts for member in unit.members):
            return "it does not ask to preempt"
        for member in unit.members:
            streaks = (rejection.streak for rejection in rejections_of(self._state, member).values())
            if max(len(member.failed_on), max(streaks, default=0)) >= _FAILURES:
                return "its placements keep failing, so evictions would be in vain"
        if not self._preemptor.has_victims(unit.members[0]):
            return "nothing that can be evicted has a lower priority"
        return evictions.why_forbidden(self._state)

    def _why_wait(self, unit: Unit) -> str | None:
        """Why evictions that would help are put off."""
        state, after = self._state, freed_room.timers_of(self._state).after
        if awaits_moves(state, unit, self._now):
            return "moves can make room"
        waited = self._now - max(member.arrived_at for member in unit.members)
        if waited < after and (pool := self._pool_for(unit)):
            return f"evictions wait for {after}, since the pool {pool} can help"
        return None

    def _pool_for(self, unit: Unit) -> str | None:
        """Like workloads get one answer in a pass, unless a node is being bought for one already."""
        state = self._state
        if not all(needs_room(state, name) for name in _names(unit)):
            return pool_for(state, unit, self._now)
        if (kind := (tuple(map(shape_of, unit.members)), unit.need)) not in self._pools:
            self._pools[kind] = pool_for(state, unit, self._now)
        return self._pools[kind]

    def _why_no_pool(self, unit: Unit) -> str:
        if not self._state.pools:
            return "the fleet has no pools"
        if only_observes(self._state):
            return "the autoscaler only observes"
        return "moves can make room" if awaits_moves(self._state, unit, self._now) else "no pool can help it"

    def _plan_evictions(self, unit: Unit, *, evicting: bool = True) -> FreeRoom | str:
        found = self._preemptor.plan(unit, evicting=evicting)
        if not (isinstance(found, FreeRoom) and found.victims):
            return found
        if rival := self._rivals.who_would_take(found, self._why_not_evict):
            return f"{rival} would evict it as soon as it had started, so evictions for it would be in vain"
        return found

    def rungs(self, workload: WorkloadRecord) -> Iterator[Rung]:
        """Yield each rung for a waiting workload, with why it is or is not taken. This changes nothing."""
        state, unit = self._state, unit_of(self._state, workload)
        room = state.reservation("freed", workload.name)
        freeing = room.freeing if room else None
        bought = state.reservation("purchase", workload.name)

        def rung(name: str, cause: str, found: FreeRoom | str, put_off: str | None = None) -> Rung:
            if room and freeing and freeing.cause == cause:
                return Rung(name, True, f"{freeing.reason}, so it gets room on {room.node}")
            if isinstance(found, str):
                return Rung(name, False, found)
            words = f"it would fit on {found.spots[0].node} once {found.reason}"
            return Rung(name, not put_off, f"{words}, but {put_off}" if put_off else words)

        coming = "room is already on its way" if freed_room.is_on_its_way(state, workload) else None
        if room and coming:
            yield Rung("wait", True, f"room on {room.node} is kept for it until {room.until:%H:%M:%S} UTC")
        else:
            yield Rung(
                "wait", bool(bought), "a node is being bought for it" if bought else "no room is on its way"
            )
        unmoved = coming or (None if state.policy.make_room else "the policy has no makeRoom")
        yield rung("move", "move", unmoved or moves_for(Mover(state, Plan(), self._now), unit))
        found = coming or self._why_not_evict(unit) or self._plan_evictions(unit)
        note = state.notes.get(f"autoscaler/obstacle/workload/{workload.name}")
        pool = None if coming or note else self._pool_for(unit)
        if found == NO_VICTIMS and unit.need > 1 and not pool:
            found = why_two_rungs(state, unit, self._now) or found
        yield rung("evict", "eviction", found, None if isinstance(found, str) else self._why_wait(unit))
        refusal = note.text if note else self._why_no_pool(unit)
        yield Rung("grow", pool is not None, coming or (f"the pool {pool} can help" if pool else refusal))
        held = coming or ("a node is being bought for it" if bought else hold_for(state, unit, self._now))
        yield rung("hold", "queue", held)


def _names(unit: Unit) -> list[str]:
    return [member.name for member in unit.members]
