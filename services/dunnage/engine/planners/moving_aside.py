"""Finds the fewest workloads to move aside, so that a waiting workload or gang fits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import islice

import numpy as np

from dunnage.engine.model.amounts import charge
from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.planners import Plan
from dunnage.engine.planners.gang_placement import Unit, core_of, domains_of, place_within, unit_of
from dunnage.engine.planners.mover import MAKE_ROOM, Mover, oldest_first
from dunnage.engine.rules import quotas
from dunnage.engine.rules.admission import Applicant, admit
from dunnage.engine.rules.freed_room import simulate_room
from dunnage.engine.rules.moves import simulate_move
from dunnage.engine.rules.reservations import ended, needs_room
from dunnage.engine.scoring.node_rows import EVERY_ROW, Mask
from dunnage.engine.scoring.steps.filters import gaps, lacking
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes
from dunnage_schemas.proposals import FreeRoom, PlanMove, Spot
from dunnage_schemas.records import WorkloadRecord

CAUSE = MAKE_ROOM
# Evictions and purchases wait this long for the descheduler, which may be away or only observing.
_HEAD_START = timedelta(seconds=30)
# A search looks at this many nodes for a workload, at this many domains for a gang, and at this many units.
_NODES, _DOMAINS, _UNITS = 16, 8, 16


def _waiting_units(state: State) -> Iterator[Unit]:
    """Yield the first units that fit nowhere, and have no room on its way."""
    seen: set[str] = set()
    heads = (islice(queue, _UNITS) for queue in state.backlog.unschedulable.values())
    for key in sorted(key for head in heads for key in head):
        workload = state.workloads[key.name]
        if key.name not in seen and not workload.node and not (workload.foreign or workload.daemon):
            unit = unit_of(state, workload)
            seen.update(member.name for member in unit.members)
            if all(needs_room(state, member.name) for member in unit.members):
                yield unit


def first_units(state: State) -> Iterator[Unit]:
    return islice(_waiting_units(state), 4 * _UNITS)


def awaits_moves(state: State, unit: Unit, now: datetime) -> bool:
    """Whether a unit is new, and the descheduler is about to make room for it."""
    if not state.policy.make_room or now - max(member.arrived_at for member in unit.members) >= _HEAD_START:
        return False
    return isinstance(moves_for(Mover(state, Plan(), now), unit), FreeRoom)


def moves_for(mover: Mover, unit: Unit) -> FreeRoom | str:
    """The proposal that reserves a unit's room and names who must leave it, or why there is none."""
    state, unit = mover.state, core_of(unit)
    if not unit.is_complete:
        return "too few of its gang are there"
    if obstacle := quotas.why_over(state, unit.members):
        return obstacle
    best: list[tuple[Spot, list[str]]] = []
    for rows in islice(domains_of(state, unit, emptied=True), _DOMAINS):
        with state.speculation():
            for member in unit.members:
                state.change(Changes(reservations=ended(state, member.name)))
            found = place_within(state, unit, rows, _Search(mover).clear)
        if found and (not best or _count(found) < _count(best)):
            best = found
    if not (movers := [name for _, names in best for name in names]):
        return "it fits as things are" if best else "no workloads that may move would leave it room"
    reason = f"{abridged(movers)} {'moves' if len(movers) == 1 else 'move'} aside"
    return FreeRoom(spots=tuple(spot for spot, _ in best), cause="move", reason=reason, movers=tuple(movers))


def abridged(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def least_lacking(state: State, shape: Shape, rows: Mask) -> Iterator[tuple[str, float]]:
    """Yield the nodes of some rows with their gap to a shape, the smallest gap first and then by name."""
    nodes, numbers = state.columns, np.flatnonzero(rows)
    lack = gaps(nodes, shape, EVERY_ROW)[numbers]
    for place in np.lexsort((nodes.name_order(numbers), lack)).tolist():
        yield nodes.name(numbers[place]), lack[place]


def _count(found: list[tuple[Spot, list[str]]]) -> int:
    return sum(len(names) for _, names in found)


class _Search:
    """Serves one unit. No workload is counted on to move twice."""

    def __init__(self, mover: Mover) -> None:
        self._mover, self._state = mover, mover.state
        self._moved: set[str] = set()

    def clear(self, taker: WorkloadRecord, rows: Mask | None) -> tuple[Spot, list[str]] | None:
        state, best = self._state, None
        for node in self._nodes(shape_of(taker), rows):
            with state.speculation():
                moves = self._moves_off(taker, node)
            if moves is not None and (best is None or len(moves) < len(best[1])):
                best = node, moves
                if len(moves) <= 1:
                    break
        if best is None:
            return None
        node, moves = best
        for move in moves:
            simulate_move(state, move)
            self._moved.add(move.workload)
        simulate_room(state, taker, node)
        return Spot(workload=taker.name, arrival=taker.arrival, node=node), [move.workload for move in moves]

    def _nodes(self, shape: Shape, rows: Mask | None) -> list[str]:
        """The nodes that lack the least, of those that fit or have something that moves."""
        suitable = self._state.pipeline.suitable(shape)[0]
        ranked = least_lacking(self._state, shape, suitable if rows is None else suitable & rows)
        hopeful = (name for name, gap in ranked if not gap or self._state.accounts.of(name).movable)
        return list(islice(hopeful, _NODES))

    def _moves_off(self, taker: WorkloadRecord, node: str) -> list[PlanMove] | None:
        state, mover = self._state, self._mover
        unmoved = (each for each in oldest_first(state, node) if each.name not in self._moved)
        able = [each for each in unmoved if not mover.why_not_now(each, CAUSE)]
        applicant = Applicant("freed", taker)
        return moves_off(mover, node, able, taker, lambda: admit(state, applicant, node).node is not None)


def moves_off(
    mover: Mover, node: str, able: Sequence[WorkloadRecord], taker: WorkloadRecord, fits: Callable[[], bool]
) -> list[PlanMove] | None:
    """Simulate moves off a node until the taker `fits` there, in a speculation that the caller holds.

    Each takes the smallest workload that makes up for what is lacking, or else the one that does most.
    """
    state, moves, left = mover.state, list[PlanMove](), list(able)
    reason = f"{taker.name} needs its room on {node}"
    while not fits():
        lack = lacking(state.columns, shape_of(taker), state.columns.row_of[node])
        if not left or any(sum(charge(each).get(name, 0) for each in left) < lack[name] for name in lack):
            return None
        blocker = min(left, key=lambda each: usefulness(charge(each), lack))
        left.remove(blocker)
        if isinstance(move := mover.proposal(blocker, CAUSE, reason, {}, counting=False), PlanMove):
            simulate_move(state, move)
            moves.append(move)
    before = {each.name: each for each in able}
    for move in moves[-2::-1]:
        with state.speculation() as trial:
            state.put("workloads", move.workload, before[move.workload])
            if fits():
                trial.commit()
                moves.remove(move)
    return moves


def usefulness(freed: Mapping[str, int], lack: Mapping[str, int]) -> tuple[float, float]:
    """Sorts first what leaves the least still lacking, and among those what frees the least in excess."""
    parts = [freed.get(name, 0) / amount for name, amount in sorted(lack.items())]
    return sum(max(0, 1 - part) for part in parts), sum(parts)
