"""Emptying a node to save cost: close it, move everything away, and reopen it if that stops being possible.

A node is closed only after a rehearsal has found every workload a destination. Destinations are in use
already or cost nothing, so each node emptied lowers the count of nodes in use, and the process ends.
"""

from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dunnage.engine.amounts import charge, is_leaving, limits
from dunnage.engine.columns import EVERY_ROW, Columns, Mask
from dunnage.engine.matching import is_among, tags_of
from dunnage.engine.planners.demand import Demand
from dunnage.engine.planners.memory.results import ANYTHING, Results, on_group, on_neighbours, on_node
from dunnage.engine.planners.mover import Mover, Shunned, oldest_first
from dunnage.engine.planners.prospects import Reach, drained, has_plug_in_filters, need_of, within
from dunnage.engine.rules.seating import reseated
from dunnage.engine.shape import shape_of
from dunnage.engine.sizing import has_settled, timers_of
from dunnage.engine.state import State
from dunnage.engine.steps.weighers import pack_penalty
from dunnage_schemas.proposals import Action, Close, PlanMove, Reopen
from dunnage_schemas.records import Drain, Drainer, NodeRecord, PoolRecord, WorkloadRecord

SAVERS: tuple[Drainer, ...] = ("descheduler", "autoscaler")


def held_closed(state: State, by: Drainer) -> list[NodeRecord]:
    nodes = (state.nodes[name] for name in sorted(state.nodes_by_drainer.of(by)))
    return [node for node in nodes if not node.removing]


def reopen_all(state: State, by: Drainer) -> list[Action]:
    """For a worker that no longer acts."""
    return [
        Reopen(node=node.name, by=by, reason=f"the {by} no longer acts") for node in held_closed(state, by)
    ]


def in_pool(nodes: Columns, pool: str) -> Mask:
    return nodes.where(("pool", pool), lambda node: node.pool == pool, EVERY_ROW)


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


@dataclass(slots=True)
class VacatingMemory:
    # The nodes that cannot be emptied.
    dead_ends: Results[str, None] = field(default_factory=Results)
    demand: Demand = field(default_factory=Demand)


class Vacating:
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
        """Start on as many of these nodes as the budget allows.

        None is begun while another has moves left to plan, whose room it might take.
        """
        state, mover, dead_ends = self._state, self._mover, self._memory.dead_ends
        if self._blocked():
            return
        nodes = state.columns
        among = among & (nodes.population > 0) & (nodes.population <= nodes.movable)
        if not (among.any() and (among := among & self.dispensable(occupied=True)).any()):
            return
        dead_ends.catch_up(state, mover.now, mover.contended)
        if not (among & ~nodes.named(dead_ends.known)).any():
            return
        for node in least_needed_first(state, among, passing=dead_ends.known):
            moves = self.may_go(node) and self._moves_to_empty(node)
            drain = Drain(by=self._by, reason="its workloads fit on other nodes")
            if moves and self._attempt(Close(node=node.name, drain=drain)):
                self._carry_out(moves)
                if self._blocked():
                    return
                dead_ends.catch_up(state, mover.now, mover.contended)

    def dispensable(self, *, occupied: bool) -> Mask:
        """The nodes that may go as far as their pools are concerned.

        One that is occupied is emptied only below `useBelow`, and not just after its pool has grown.
        """
        state, nodes = self._state, self._state.columns
        rows = nodes.where("dispensable", lambda node: not (node.keep or node.drain or node.fault), EVERY_ROW)
        use = nodes.use()
        for pool in state.pools.values():
            kept = in_pool(nodes, pool.name)
            if self._has_slack(pool, occupied):
                if not occupied:
                    continue
                if has_settled(state, pool, self._mover.now):
                    kept = kept & (use >= timers_of(state, pool).use_below)
            rows = rows & ~kept
        return rows

    def may_go(self, node: NodeRecord) -> bool:
        """Whether a node is ours to give up, and its pool can do without one more."""
        state, pool = self._state, self._state.pools.get(node.pool or "")
        if node.keep or node.drain or node.fault or state.status.paused:
            return False
        if node.spared_at and self._mover.now - node.spared_at < state.policy.moves.cool_down:
            return False
        if pool is None:
            return True
        if (
            node.joining_since
            and self._mover.now - node.joining_since < timers_of(state, pool).provision_timeout
        ):
            return False
        return self._has_slack(pool, occupied=not state.accounts.of(node.name).empty)

    def _has_slack(self, pool: PoolRecord, occupied: bool) -> bool:
        if pool.fault or not pool.min:
            return not pool.fault
        nodes = self._state.columns
        staying = in_pool(nodes, pool.name) & ~drained(nodes)
        # Emptying one more is no gain while those that are empty already use up the pool's slack.
        return int(np.count_nonzero(staying & (nodes.population > 0) if occupied else staying)) > pool.min

    def is_spare(self, node: NodeRecord) -> bool:
        """Whether waiting workloads and headroom do as well without an empty node."""
        state = self._state
        return not (state.backlog or state.policy.headroom) or not isinstance(self._rehearse(node), _Failure)

    def _attempt(self, action: Action) -> bool:
        return self._mover.plan.attempt(self._state, action, self._mover.now)

    def _hindrance(self, node: NodeRecord) -> _Failure | None:
        if self._state.status.paused:
            return _Failure("the fleet was paused")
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
        return {"not worth filling": ~within(self._state, self._reach(node))}

    def _moves_to_empty(self, node: NodeRecord) -> list[PlanMove]:
        """With none, the node is remembered as a dead end."""
        state, mover, account = self._state, self._mover, self._state.accounts.of(node.name)
        residents = [state.workloads[name] for name in account.residents]
        grounds: list[Hashable] = [on_node(node.name)]
        if account.incoming or account.migrating or not all(one.migratable for one in residents):
            self._memory.dead_ends.add(node.name, None, grounds)
            return []
        residents = [one for one in residents if not one.move and not is_leaving(one)]
        if needs := mover.room.shortage(node.name, residents, soft=True, reach=self._reach(node)):
            groups = (need.shape.group for need in needs)
            grounds += [*needs, *(on_group(one.name) for one in groups if one and one.policy == "affinity")]
        elif residents and not any(mover.hindrance(one, self._cause) for one in residents):
            rehearsal = self._rehearse(node)
            if not isinstance(rehearsal, _Failure):
                return rehearsal
            stuck = rehearsal.stuck
            if stuck and (not rehearsal.after or self._is_stuck_in_any_case(stuck, node, residents)):
                need = need_of(state, stuck, soft=True, reach=self._reach(node))
                grounds += [need, *on_neighbours(state, shape_of(stuck))]
            else:
                grounds.append(ANYTHING)
        self._memory.dead_ends.add(node.name, None, grounds, mover.next_timer(residents))
        return []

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
            if hindrance := mover.hindrance(workload, self._cause):
                return _Failure(f"{workload.name} cannot leave: {hindrance}")
        moves: list[PlanMove] = []
        idle = self._idle(node)
        with state.speculation():
            if node.drain is None:
                state.put("nodes", node.name, replace(node, drain=Drain(by=self._by, reason="")))
            for workload in residents:
                # A node that cannot be emptied will not pass the workload on again.
                anchored = state.columns.population > state.columns.movable
                reason = f"{node.name} is being emptied"
                move = mover.proposal(
                    workload, self._cause, reason, idle, anchored if anchored.any() else None
                )
                if isinstance(move, str):
                    return _Failure(f"{workload.name} cannot leave: {move}", workload, len(moves))
                moves.append(move)
                state.put(
                    "workloads", workload.name, reseated(state, replace(workload, node=move.to, devices={}))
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

    def _carry_out(self, moves: list[PlanMove]) -> None:
        for move in moves:
            if not self._attempt(move):
                return


def _are_related(one: WorkloadRecord, other: WorkloadRecord) -> bool:
    """Whether where the other goes could open a node to the one."""
    if one.group and other.group and one.group.name == other.group.name:
        return True
    own = (rule.peers for rules in (one.peer_affinity, one.spread) for rule in rules)
    return any(is_among(peers, tags_of(other)) for peers in own) or any(
        is_among(rule.peers, tags_of(one)) for rule in other.peer_affinity
    )
