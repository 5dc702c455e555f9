"""Emptying a node to save cost: close it, move everything away, and reopen it if that stops being possible.

A node is closed only after a rehearsal has found every workload a destination. Destinations are in use
already or cost nothing, so each node emptied lowers the count of nodes in use, and the process ends.
Every other node in use gets a note. Its words have no counts, so that it stands while its cause does.
"""

from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dunnage.engine.model.amounts import charge, limits
from dunnage.engine.model.matching import is_among, tags_of
from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners import Obstacles
from dunnage.engine.planners.demand import Demand
from dunnage.engine.planners.feasibility import Reach, drained, has_plug_in_filters, need_of, within
from dunnage.engine.planners.memory.inspection import Finding, Inspection
from dunnage.engine.planners.memory.results import (
    ANYTHING,
    Results,
    on_group,
    on_kin,
    on_neighbours,
    on_node,
    on_spread,
)
from dunnage.engine.planners.mover import Mover, Shunned, age_of, oldest_first
from dunnage.engine.planners.removable import in_pool, kept, why_stay
from dunnage.engine.rules.device_assignment import with_devices
from dunnage.engine.rules.mobility import service_is_moving, why_pinned
from dunnage.engine.scoring.columns import Mask
from dunnage.engine.scoring.steps.weighers import pack_penalty
from dunnage.engine.state import State
from dunnage_schemas.proposals import Action, Close, PlanMove, Reopen
from dunnage_schemas.records import Drain, Drainer, NodeRecord, WorkloadRecord

SAVERS: tuple[Drainer, ...] = ("descheduler", "autoscaler")
_LATER = "other moves come first"


def held_closed(state: State, by: Drainer) -> list[NodeRecord]:
    nodes = (state.nodes[name] for name in sorted(state.nodes_by_drainer.of(by)))
    return [node for node in nodes if not node.removing]


def reopen_all(state: State, by: Drainer) -> list[Action]:
    """For a worker that no longer acts."""
    return [
        Reopen(node=node.name, by=by, reason=f"the {by} no longer acts") for node in held_closed(state, by)
    ]


def least_needed_first(state: State, among: Mask, passing: Container[str] = ()) -> Iterator[NodeRecord]:
    """Those that pack-left is emptying, then those that take the fewest moves, the least used, the dearest.

    The order is that of the state at the start. A node is left out if it is in `passing` when its turn comes.
    """
    nodes, rows = state.columns, np.flatnonzero(among)
    if not len(rows):
        return
    cost = np.zeros(len(rows))
    for pool in state.pools.values():
        if pool.cost:
            cost[in_pool(nodes, pool.name)[rows]] = pool.cost
    penalty = nodes.of_nodes("pack-left", pack_penalty, rows)
    keys = -penalty, nodes.population[rows], nodes.use()[rows], -cost, nodes.name_order(rows)
    for row in rows[np.lexsort(keys[::-1])].tolist():
        if (node := nodes.nodes[row]) and node.name not in passing:
            yield node


class _Failure(NamedTuple):
    """Why a node cannot be emptied, and the workload that found no destination, if that is why."""

    reason: str
    stuck: WorkloadRecord | None = None
    # How many had found one before it.
    after: int = 0
    # The workload that may not move, if that is why.
    hindered: WorkloadRecord | None = None


@dataclass(slots=True)
class VacatingMemory:
    # The nodes that cannot be emptied.
    dead_ends: Results[str, None] = field(default_factory=Results)
    # Why each node was last passed over. That stands until the node has its turn again.
    reasons: dict[str, str] = field(default_factory=dict)
    pinned: Inspection[None] = field(default_factory=Inspection)
    demand: Demand = field(default_factory=Demand)


class Consolidation:
    """One pass of one worker."""

    def __init__(self, mover: Mover, by: Drainer, cause: str, memory: VacatingMemory) -> None:
        self._mover, self._state, self._by, self._cause, self._memory = mover, mover.state, by, cause, memory
        # How much of the demand has room, and at which step of the plan that was counted.
        self._met: tuple[tuple[int, int], int] | None = None

    def go_on(self) -> Iterator[NodeRecord]:
        """Plan the next moves off the nodes that this worker has closed, and give those that are empty."""
        state = self._state
        for node in held_closed(state, self._by):
            rehearsal = self._hindrance(node) or self._rehearse(node)
            if isinstance(rehearsal, _Failure):
                self.reopen(node, rehearsal.reason)
            elif state.accounts.of(node.name).empty:
                yield node
            else:
                self._carry_out(rehearsal)

    def reopen(self, node: NodeRecord, reason: str) -> None:
        self._attempt(Reopen(node=node.name, by=self._by, reason=reason))

    def begin(self, among: Mask) -> None:
        """Start on as many of these nodes as the budget allows, and say why each of the others stays."""
        state, now = self._state, self._mover.now
        nodes = state.columns
        if not (among := among & (nodes.population > 0) & ~drained(nodes)).any():
            return
        notes: Obstacles = {}
        for reason, rows in kept(state, now, occupied=True):
            notes.update(_note(nodes.name(row), reason) for row in np.flatnonzero(among & rows).tolist())
            among = among & ~rows
        pinned = self._memory.pinned
        pinned.update(state, now, lambda node: _pinned(state, node), lambda state: state.accounts)
        self._close_some(among & (nodes.population <= nodes.movable))
        turn, reasons = "the fleet is paused" if state.status.paused else _LATER, self._memory.reasons
        for name in map(nodes.name, np.flatnonzero(among & ~drained(state.columns)).tolist()):
            key, words = _note(name, reasons.get(name, turn))
            notes[key] = pinned.obstacles.get(key, words)
        for name in reasons.keys() - state.accounts.keys():
            del reasons[name]
        self._mover.plan.obstacles = notes | self._mover.plan.obstacles

    def _close_some(self, among: Mask) -> None:
        """None is begun while another has moves left to plan, whose room it might take."""
        state, mover, dead_ends = self._state, self._mover, self._memory.dead_ends
        if not among.any() or self._blocked():
            return
        dead_ends.catch_up(state, mover.now, mover.contended)
        if not (among & ~state.columns.named(dead_ends.known)).any():
            return
        for node in least_needed_first(state, among, passing=dead_ends.known):
            moves = why_stay(state, node, mover.now) or self._moves_to_empty(node)
            drain = Drain(by=self._by, reason="its workloads fit on other nodes")
            if isinstance(moves, str):
                self._memory.reasons[node.name] = moves
            elif self._attempt(Close(node=node.name, drain=drain)):
                self._memory.reasons.pop(node.name, None)
                self._carry_out(moves)
                if self._blocked():
                    return
                dead_ends.catch_up(state, mover.now, mover.contended)

    def is_spare(self, node: NodeRecord) -> bool:
        """Whether waiting workloads and headroom do as well without an empty node."""
        state = self._state
        return not (state.backlog or state.policy.headroom) or not isinstance(self._rehearse(node), _Failure)

    def _attempt(self, action: Action) -> bool:
        return self._mover.plan.attempt(self._state, action, self._mover.now)

    def _hindrance(self, node: NodeRecord) -> _Failure | None:
        if self._state.status.paused:
            return _Failure("the fleet was paused")
        if self._state.braked:
            return _Failure("removals are held")
        if node.keep or not self._state.policy.consolidate:
            return _Failure("it is no longer to be emptied")
        return None

    def _blocked(self) -> bool:
        state = self._state
        if state.status.paused or self._mover.budget_is_used:
            return True
        return any(oldest_first(state, node.name) for by in SAVERS for node in held_closed(state, by))

    def _reach(self, node: NodeRecord) -> Reach:
        return "pooled" if node.pool in self._state.pools else "unpooled"

    def _idle(self, node: NodeRecord) -> Shunned:
        return {"that are not worth filling": ~within(self._state, self._reach(node))}

    def _moves_to_empty(self, node: NodeRecord) -> list[PlanMove] | str:
        """With a reason instead, the node is remembered as a dead end."""
        state, mover, account = self._state, self._mover, self._state.accounts.of(node.name)
        residents = oldest_first(state, node.name)
        grounds: list[Hashable] = [on_node(node.name)]
        if account.incoming or len(residents) < len(account.residents):
            reason = "a workload is moving to or from it, or shutting down"
        elif needs := mover.room.shortage(node.name, residents, soft=True, reach=self._reach(node)):
            groups = (need.shape.group for need in needs)
            grounds += [*needs, *(on_group(one.name) for one in groups if one and one.policy == "affinity")]
            reason = "its workloads do not all fit on the other nodes in use"
        elif isinstance(rehearsal := self._rehearse(node), _Failure):
            reason, grounds = rehearsal.reason, [*grounds, *self._grounds(rehearsal, node, residents)]
        else:
            return rehearsal
        self._memory.dead_ends.add(node.name, None, grounds, mover.next_timer(residents))
        return reason

    def _grounds(
        self, failure: _Failure, node: NodeRecord, residents: list[WorkloadRecord]
    ) -> list[Hashable]:
        """What would have to change, beyond the node itself, for a rehearsal to end otherwise."""
        state, stuck = self._state, failure.stuck
        if failure.hindered:
            return list(on_kin(failure.hindered))
        if stuck and (not failure.after or self._is_stuck_in_any_case(stuck, node, residents)):
            need = need_of(state, stuck, soft=True, reach=self._reach(node))
            return [need, *on_neighbours(state, shape_of(stuck)), *on_spread(stuck)]
        return [ANYTHING]

    def _is_stuck_in_any_case(
        self, stuck: WorkloadRecord, node: NodeRecord, residents: list[WorkloadRecord]
    ) -> bool:
        """Whether it has no destination as things are, and none would come of its neighbours' moves."""
        if has_plug_in_filters(self._state) or any(
            _are_related(stuck, one) for one in residents if one is not stuck
        ):
            return False
        return isinstance(self._mover.proposal(stuck, self._cause, "", self._idle(node)), str)

    def _rehearse(self, node: NodeRecord) -> list[PlanMove] | _Failure:
        """The moves that are left to empty a node, largest first, or why it cannot be done."""
        state, mover, offered = self._state, self._mover, limits(node)

        def size(workload: WorkloadRecord) -> float:
            return sum(amount / max(offered.get(name, 0), 1) for name, amount in charge(workload).items())

        residents = sorted(oldest_first(state, node.name), key=size, reverse=True)
        for workload in residents:
            why_not_now = mover.why_not_now(workload, self._cause)
            if why_not_now and not self._may_pass(node, workload):
                return _Failure(f"{workload.name} cannot leave: {why_not_now}", hindered=workload)
        moves: list[PlanMove] = []
        idle = self._idle(node)
        with state.speculation():
            if node.drain is None:
                state.put("nodes", node.name, replace(node, drain=Drain(by=self._by, reason="")))
            for workload in residents:
                # A node that cannot be emptied will not pass the workload on again.
                anchored = state.columns.population > state.columns.movable
                reason = f"{node.name} is being emptied"
                rather = anchored if anchored.any() else None
                move = mover.proposal(workload, self._cause, reason, idle, rather, counting=False)
                if isinstance(move, str):
                    return _Failure(f"{workload.name} cannot leave: {move}", workload, len(moves))
                moves.append(move)
                state.put(
                    "workloads",
                    workload.name,
                    with_devices(state, replace(workload, node=move.to, devices={})),
                )
            met = self._memory.demand.met(state)
        # With nothing waiting, the most that can be had is that no slot lacks room.
        if (met or state.backlog) and met < self._met_if_kept(node):
            return _Failure("its room is needed for waiting workloads or headroom")
        return moves

    def _met_if_kept(self, node: NodeRecord) -> int:
        state, mover, demand = self._state, self._mover, self._memory.demand
        if node.drain is None:
            if self._met is None or self._met[0] != mover.step:
                self._met = mover.step, demand.met(state)
            return self._met[1]
        with state.speculation():
            state.put("nodes", node.name, replace(node, drain=None))
            return demand.met(state)

    def _may_pass(self, node: NodeRecord, workload: WorkloadRecord) -> bool:
        """Whether a workload of a closed node may be hindered only by an earlier move from there."""
        state, mover = self._state, self._mover
        if node.drain is None or mover.why_not_now_itself(workload, self._cause):
            return False
        since = mover.now - state.policy.moves.patience
        return any(
            move.source == node.name
            and (move.finished_at is None or (move.state == "succeeded" and move.finished_at > since))
            for move in state.moves.values()
        )

    def _carry_out(self, moves: list[PlanMove]) -> None:
        """No more is disturbed while a workload is held up by anything but its own service's move."""
        state, mover = self._state, self._mover
        free = [move for move in moves if not service_is_moving(state, state.workloads[move.workload])]
        if any(mover.why_not_now(state.workloads[move.workload], self._cause) for move in free):
            return
        for move in free:
            if not (service_is_moving(state, state.workloads[move.workload]) or self._attempt(move)):
                return


def _note(node: str, reason: str) -> tuple[tuple[str, str], str]:
    return ("node", node), f"{node} is not emptied, because {reason}"


def _pinned(state: State, node: str) -> Finding[None] | None:
    residents = map(state.workloads.__getitem__, state.accounts.of(node).residents)
    if (oldest := min(filter(why_pinned, residents), key=age_of, default=None)) is None:
        return None
    return Finding(dict([_note(node, f"{oldest.name} cannot leave: {why_pinned(oldest)}")]))


def _are_related(one: WorkloadRecord, other: WorkloadRecord) -> bool:
    """Whether where the other goes could open a node to the one."""
    if other.devices:
        return True
    if one.group and other.group and one.group.name == other.group.name:
        return True
    own = (rule.peers for rules in (one.peer_affinity, one.spread) for rule in rules)
    return any(is_among(peers, tags_of(other)) for peers in own) or any(
        is_among(rule.peers, tags_of(one)) for rule in other.peer_affinity
    )
