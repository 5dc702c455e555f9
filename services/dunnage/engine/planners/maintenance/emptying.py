"""Simulates a node's drain to its end, with the descheduler's own moves and the ledger's own rules."""

from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from dunnage.engine.planners import Plan
from dunnage.engine.planners.descheduler.drains import Drained
from dunnage.engine.planners.descheduler.move_planner import MovePlanner
from dunnage.engine.planners.mover import Mover, oldest_first
from dunnage.engine.rules.ledger import Ledger
from dunnage.engine.rules.mobility import in_order, spreads_worse
from dunnage.engine.state import State
from dunnage_schemas.inbound import MoveFinish
from dunnage_schemas.records import Move


class Emptying(NamedTuple):
    moves: list[Move]
    # How many of them leave a service worse spread.
    crowding: int = 0
    # Which workload cannot leave and why, if the node does not become empty.
    obstacle: str | None = None


class SimulatedDrains:
    """Changes a state that is in a speculation. The moves that are under way succeed first."""

    def __init__(self, state: State, now: datetime) -> None:
        self._state, self._now, self._ledger = state, now, Ledger(now)
        self._finish_moves()

    def empty(self, node: str) -> Emptying:
        """Move everything off a drained node. What is only starting there is taken to run already."""
        state, moves, crowding = self._state, list[Move](), 0
        for workload in oldest_first(state, node):
            if workload.state == "placed":
                state.put("workloads", workload.name, replace(workload, state="running"))
        # The ledger's round takes the room that is kept for projects and for failover off the closed node.
        self._finish_moves()
        mover = Mover(state, Plan(), self._now)
        for workload in oldest_first(state, node):
            if obstacle := mover.why_not_now_itself(workload, Drained.name):
                return Emptying(moves, obstacle=f"{workload.name} cannot leave: {obstacle}")
        while staying := oldest_first(state, node):
            planner = MovePlanner(Mover(state, Plan(), self._now))
            planner.run([Drained(nodes=(node,))])
            if not (planned := in_order(state.active_moves())):
                name, obstacle = next(iter(planner.reasons.items()), (staying[0].name, "it has to wait"))
                return Emptying(moves, obstacle=f"{name} cannot leave: {obstacle}")
            moves += planned
            crowding += sum(
                spreads_worse(state, state.workloads[move.workload], node, move.to) for move in planned
            )
            self._finish_moves()
        return Emptying(moves, crowding)

    def _finish_moves(self) -> None:
        finished = [MoveFinish(id=move.id, outcome="succeeded") for move in self._state.active_moves()]
        self._ledger.judge(self._state, self._now, finished)
