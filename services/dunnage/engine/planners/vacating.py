"""Emptying a node to save cost: close it, move everything away, and reopen it if that stops being possible.

A node is closed only after a rehearsal has found every workload a destination. Destinations are in use
already or cost nothing, so each node emptied lowers the count of nodes in use, and the process ends.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
from msgspec.structs import replace

from dunnage.engine.amounts import charge, limits
from dunnage.engine.columns import EVERY_ROW, Mask
from dunnage.engine.planners.headroom import unseated
from dunnage.engine.planners.mover import Mover, oldest_first
from dunnage.engine.planners.prospects import Room
from dunnage.engine.rules.seating import reseated
from dunnage.engine.sizing import has_settled, timers_of
from dunnage.engine.state import State
from dunnage.engine.steps.weighers import pack_penalty
from dunnage_schemas.proposals import Action, Close, PlanMove, Reopen
from dunnage_schemas.records import Drain, Drainer, NodeRecord, WorkloadRecord

SAVERS: tuple[Drainer, ...] = ("descheduler", "autoscaler")


def held_closed(state: State, by: Drainer) -> list[NodeRecord]:
    nodes = (state.nodes[name] for name in sorted(state.nodes_by_drainer.of(by)))
    return [node for node in nodes if not node.removing]


def reopen_all(state: State, by: Drainer) -> list[Action]:
    """For a worker that no longer acts."""
    return [
        Reopen(node=node.name, by=by, reason=f"the {by} no longer acts") for node in held_closed(state, by)
    ]


def least_needed_first(state: State, names: Iterable[str]) -> list[NodeRecord]:
    """Those that pack-left is emptying, then the least used, then the dearest."""
    nodes = state.columns
    use = nodes.use().tolist()

    def need(node: NodeRecord) -> tuple[int, float, float, str]:
        pool = state.pools.get(node.pool or "")
        cost = pool.cost or 0 if pool else 0
        return -pack_penalty(node) if node.marks else 0, use[nodes.row_of[node.name]], -cost, node.name

    return sorted((state.nodes[name] for name in names), key=need)


class Vacating:
    """One pass of one worker."""

    def __init__(self, mover: Mover, by: Drainer, cause: str) -> None:
        self._mover, self._state, self._by, self._cause = mover, mover.state, by, cause
        self._unseated: int | None = None

    def go_on(self) -> Iterator[NodeRecord]:
        """Plan the next moves off the nodes that this worker has closed, and give those that are empty."""
        state = self._state
        for node in held_closed(state, self._by):
            rehearsal = self._hindrance(node) or self._rehearse(node)
            if isinstance(rehearsal, str):
                self.reopen(node, rehearsal)
            elif state.accounts.of(node.name).empty:
                yield node
            else:
                self._carry_out(rehearsal)

    def reopen(self, node: NodeRecord, reason: str) -> None:
        self._attempt(Reopen(node=node.name, by=self._by, reason=reason))

    def begin(self, names: Iterable[str]) -> None:
        """Start on as many of these nodes as the budget allows.

        None is begun while another has moves left to plan, whose room it might take.
        """
        state = self._state
        if self._blocked():
            return
        room = self._room()
        for node in least_needed_first(state, filter(room.has_some_for, self._little_used(names))):
            if not (room.has_enough_for(node.name) and self.may_go(node)):
                continue
            moves = self._rehearse(node)
            drain = Drain(by=self._by, reason="its workloads fit on other nodes")
            if moves and not isinstance(moves, str) and self._attempt(Close(node=node.name, drain=drain)):
                self._carry_out(moves)
                if self._blocked():
                    return
                room = self._room()

    def may_go(self, node: NodeRecord) -> bool:
        """Whether a node is ours to give up, and its pool can do without one more."""
        state, pool = self._state, self._state.pools.get(node.pool or "")
        if node.keep or node.drain or node.fault or state.status.paused:
            return False
        if node.spared_at and self._mover.now - node.spared_at < state.policy.moves.cool_down:
            return False
        if pool is None:
            return True
        if pool.fault:
            return False
        if (
            node.joining_since
            and self._mover.now - node.joining_since < timers_of(state, pool).provision_timeout
        ):
            return False
        # Emptying one more is no gain while those that are empty already use up the pool's slack.
        occupied = not state.accounts.of(node.name).empty
        others = (name for name in state.nodes_by_pool[pool.name] if name != node.name)
        staying = (
            name
            for name in others
            if not state.nodes[name].drain and not (occupied and state.accounts.of(name).empty)
        )
        return sum(1 for _ in islice(staying, pool.min)) >= pool.min

    def is_spare(self, node: NodeRecord) -> bool:
        """Whether waiting workloads and headroom do as well without an empty node."""
        return not isinstance(self._rehearse(node), str)

    def forget(self) -> None:
        """Call after changing the state."""
        self._unseated = None

    def _attempt(self, action: Action) -> bool:
        self.forget()
        return self._mover.plan.attempt(self._state, action, self._mover.now)

    def _hindrance(self, node: NodeRecord) -> str | None:
        if self._state.status.paused:
            return "the fleet was paused"
        if node.keep or not self._state.policy.consolidate:
            return "it is no longer to be emptied"
        return None

    def _blocked(self) -> bool:
        state, budget = self._state, self._state.policy.moves
        if len(state.active_moves()) >= budget.per_fleet:
            return True
        return any(oldest_first(state, node.name) for by in SAVERS for node in held_closed(state, by))

    def _room(self) -> Room:
        return Room(self._state, self._state.columns.open & self._worth_filling(pooled=True))

    def _little_used(self, names: Iterable[str]) -> set[str]:
        """A pool's node is emptied only below `useBelow`, and not just after the pool has grown."""
        state, nodes, left = self._state, self._state.columns, set(names)
        use = nodes.use()
        for pool in state.pools.values():
            little = nodes.present & (use < timers_of(state, pool).use_below)
            rows = np.flatnonzero(little).tolist() if has_settled(state, pool, self._mover.now) else []
            left -= state.nodes_by_pool.of(pool.name).difference(map(nodes.name, rows))
        return left

    def _worth_filling(self, *, pooled: bool) -> Mask:
        """A pool's node may unload onto any node in use or outside the pools; another only onto its like."""
        nodes, pools = self._state.columns, frozenset(self._state.pools)
        fixed = nodes.where(("unpooled", pools), lambda node: node.pool not in pools, EVERY_ROW)
        in_use: Mask = nodes.population > 0
        return in_use | fixed if pooled else in_use & fixed

    def _rehearse(self, node: NodeRecord) -> list[PlanMove] | str:
        """The moves that are left to empty a node, largest first, or why it cannot be done."""
        state, mover, offered = self._state, self._mover, limits(node)

        def size(workload: WorkloadRecord) -> float:
            return sum(amount / max(offered.get(name, 0), 1) for name, amount in charge(workload).items())

        residents = sorted(oldest_first(state, node.name), key=size, reverse=True)
        for workload in residents:
            if hindrance := mover.hindrance(workload, self._cause):
                return f"{workload.name} cannot leave: {hindrance}"
        moves, needed = [], self._unseated_if_kept(node)
        with state.speculation():
            state.put("nodes", node.name, replace(node, drain=Drain(by=self._by, reason="")))
            for workload in residents:
                idle = {"not worth filling": ~self._worth_filling(pooled=node.pool in state.pools)}
                # A node that cannot be emptied will not pass the workload on again.
                anchored = state.columns.population > state.columns.movable
                reason = f"{node.name} is being emptied"
                move = mover.proposal(
                    workload, self._cause, reason, idle, anchored if anchored.any() else None
                )
                if isinstance(move, str):
                    return f"{workload.name} cannot leave: {move}"
                moves.append(move)
                state.put(
                    "workloads", workload.name, reseated(state, replace(workload, node=move.to, devices={}))
                )
            if unseated(state, mover.now) > needed:
                return "its room is needed for waiting workloads or headroom"
        return moves

    def _unseated_if_kept(self, node: NodeRecord) -> int:
        state = self._state
        if node.drain is None:
            if self._unseated is None:
                self._unseated = unseated(state, self._mover.now)
            return self._unseated
        with state.speculation():
            state.put("nodes", node.name, replace(node, drain=None))
            return unseated(state, self._mover.now)

    def _carry_out(self, moves: list[PlanMove]) -> None:
        for move in moves:
            if not self._attempt(move):
                return
