"""Finds every workload of some nodes a destination, as if the moves were made one after another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from dunnage.engine.model.amounts import charge, limits
from dunnage.engine.planners.demand import demand_met
from dunnage.engine.planners.drain_search import Claims
from dunnage.engine.planners.feasibility import Reach, within
from dunnage.engine.planners.mover import Exclusions, Mover, oldest_first
from dunnage.engine.planners.repacking import Destinations
from dunnage.engine.rules.failover import simulate_closing
from dunnage.engine.rules.group_moves import is_to_follow
from dunnage.engine.rules.moves import simulate_move
from dunnage.engine.scoring.node_rows import Mask
from dunnage.engine.state import State
from dunnage_schemas.proposals import PlanMove
from dunnage_schemas.records import NodeRecord, WorkloadRecord


def reach_of(state: State, node: NodeRecord) -> Reach:
    return "pooled" if node.pool in state.pools else "unpooled"


def largest_first(state: State, node: NodeRecord) -> list[WorkloadRecord]:
    """The workloads that have yet to leave a node."""
    offered = limits(node)

    def size(workload: WorkloadRecord) -> float:
        return sum(amount / max(offered.get(name, 0), 1) for name, amount in charge(workload).items())

    return sorted(oldest_first(state, node.name), key=size, reverse=True)


class DrainSimulation:
    """Simulates drains for one pass. Workloads go to nodes in use, and first of all to a `successor` node."""

    def __init__(self, mover: Mover, cause: str) -> None:
        self._mover, self._state, self._cause = mover, mover.state, cause
        # How much of the demand has room, with the state's generation when that was counted.
        self._met: tuple[int, int] | None = None

    def why_busy(self, node: NodeRecord) -> str | None:
        """Why an open node cannot be closed now, if it cannot."""
        account = self._state.accounts.of(node.name)
        if (
            account.reservations
            or account.slots
            or len(oldest_first(self._state, node.name)) < len(account.residents)
        ):
            return "room is reserved on it, or a workload is leaving it"
        return None

    def why_held_up(self, node: NodeRecord) -> str | None:
        """Why one of a node's workloads is not to be moved now, wherever to."""
        for workload in largest_first(self._state, node):
            obstacle = self._mover.why_not_now(workload, self._cause)
            if obstacle and not self._may_pass(node, workload):
                return f"{workload.name} cannot leave: {obstacle}"
        return None

    def destinations(self, node: NodeRecord, successor: str | None = None) -> Iterator[tuple[str, Mask]]:
        """The rows that each workload of a node could move to, if nothing else arrived there.

        A replica's spread is judged as it will be once those before it have left the node.
        """
        state, excluded, gone = (
            self._state,
            self._idle(node, successor),
            defaultdict[str | None, list[str]](list),
        )
        for workload in largest_first(state, node):
            with state.speculation():
                for replica in gone[workload.service] if workload.service else ():
                    state.put("workloads", replica, None)
                rows = self._mover.destinations(workload, self._cause, excluded)
            gone[workload.service].append(workload.name)
            yield workload.name, rows

    def moves(
        self, nodes: Sequence[NodeRecord], advice: Destinations, successor: str | None = None
    ) -> list[PlanMove] | str:
        """The moves that are left to empty the nodes, or why it cannot be done.

        Where a workload has the choice, it leaves the room that `advice` means for others.
        """
        state, mover, claims = self._state, self._mover, Claims(self._state, advice)
        moves: list[PlanMove] = []
        with state.speculation():
            if isinstance(refusal := simulate_closing(state, [node.name for node in nodes]), str):
                return refusal
            for node in nodes:
                idle = self._idle(node, successor)
                reason = f"{node.name} is being {'replaced by a cheaper node' if successor else 'emptied'}"
                for workload in largest_first(state, node):
                    # It has gone with its affinity group, or has room to follow that.
                    has_left = state.workloads[workload.name].node != node.name
                    if has_left or is_to_follow(state, workload):
                        continue
                    preferred = {
                        "kept for other moves": claims.release(workload),
                        "other than the cheaper node": state.columns.named([successor]),
                        # A node that cannot be emptied will not pass the workload on again.
                        "passed over": state.columns.population > state.columns.movable,
                    }
                    move = mover.proposal(workload, self._cause, reason, idle, preferred, counting=False)
                    if isinstance(move, str):
                        return f"{workload.name} cannot leave: {move}"
                    moves.append(move)
                    simulate_move(state, move)
            met = demand_met(state)
        # With nothing waiting, the most that can be had is that no slot lacks room.
        if (met or state.backlog) and met < self._met_if_kept(nodes):
            return "its room is needed for waiting workloads or headroom"
        return moves

    def _idle(self, node: NodeRecord, successor: str | None) -> Exclusions:
        worth_filling = within(self._state, reach_of(self._state, node))
        return {"that are not worth filling": ~(worth_filling | self._state.columns.named([successor]))}

    def _met_if_kept(self, nodes: Sequence[NodeRecord]) -> int:
        """How much of the demand has room while the nodes stay open."""
        state = self._state
        if not any(node.drain for node in nodes):
            if self._met is None or self._met[0] != state.generation():
                self._met = state.generation(), demand_met(state)
            return self._met[1]
        with state.speculation():
            for node in nodes:
                state.put("nodes", node.name, replace(node, drain=None))
            return demand_met(state)

    def _may_pass(self, node: NodeRecord, workload: WorkloadRecord) -> bool:
        """Whether a workload of a closed node may be hindered only by an earlier move of the same drain."""
        state, mover = self._state, self._mover
        if node.drain is None or mover.why_not_now_itself(workload, self._cause):
            return False
        since, sources = mover.now - state.policy.moves.patience, state.nodes_by_drainer.of(node.drain.by)
        return any(
            move.source in sources
            and (move.finished_at is None or (move.state == "succeeded" and move.finished_at > since))
            for move in state.moves.values()
        )
