"""Simulates a node's drain to its end, with the descheduler's own moves and the ledger's own rules."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from dunnage.engine.planners import Plan
from dunnage.engine.planners.descheduler.drains import Drained
from dunnage.engine.planners.descheduler.move_planner import MovePlanner
from dunnage.engine.planners.descheduler.watermark import excess
from dunnage.engine.planners.mover import Mover, oldest_first
from dunnage.engine.rules.ledger import Ledger
from dunnage.engine.rules.mobility import in_order, spreads_worse
from dunnage.engine.state import State
from dunnage_schemas.inbound import MoveFinish
from dunnage_schemas.records import Move

_WAITS = "it has to wait"


class Emptying(NamedTuple):
    moves: list[Move]
    # How many of them leave a service worse spread, or take a node above its watermark or make it hot.
    concessions: int = 0
    # Which workload cannot leave and why, if the node does not become empty.
    obstacle: str | None = None


class SimulatedDrains:
    """Changes a state that is in a speculation. The moves that are under way succeed first."""

    def __init__(self, state: State, now: datetime) -> None:
        self._state, self._now, self._ledger = state, now, Ledger(now)
        self._finish_moves()

    def empty(self, node: str, *, making_room: bool = True) -> Emptying:
        """Move everything off a drained node. What is only starting there is taken to run already."""
        self._prepare([node])
        mover = Mover(self._state, Plan(), self._now)
        for workload in oldest_first(self._state, node):
            if obstacle := mover.why_not_now_itself(workload, Drained.name):
                return Emptying([], obstacle=f"{workload.name} cannot leave: {obstacle}")
        emptying, reasons = self._move_off((node,), making_room=making_room)
        if staying := self._staying([node]):
            name, obstacle = next(iter(reasons.items()), (staying[0], _WAITS))
            return Emptying(emptying.moves, obstacle=f"{name} cannot leave: {obstacle}")
        return emptying

    def as_far_as_possible(self, nodes: tuple[str, ...]) -> tuple[list[Move], dict[str, str]]:
        """Move off some drained nodes whatever can leave. Returns the moves, and why each other one stays."""
        self._prepare(nodes)
        emptying, reasons = self._move_off(nodes, making_room=True)
        return emptying.moves, {name: reasons.get(name, _WAITS) for name in self._staying(nodes)}

    def _move_off(self, nodes: tuple[str, ...], *, making_room: bool) -> tuple[Emptying, dict[str, str]]:
        """Plan and finish moves until the nodes are empty or none is found. Also returns why none was."""
        state, moves, concessions = self._state, list[Move](), 0
        while self._staying(nodes):
            planner = MovePlanner(mover := Mover(state, Plan(), self._now))
            planner.run([Drained(nodes=nodes)], making_room=making_room)
            if not (planned := in_order(state.active_moves())):
                return Emptying(moves, concessions), planner.reasons
            moves += planned
            concessions += sum(_concedes(mover, move) for move in planned)
            self._finish_moves()
        return Emptying(moves, concessions), {}

    def _staying(self, nodes: Iterable[str]) -> list[str]:
        return [workload.name for node in nodes for workload in oldest_first(self._state, node)]

    def _prepare(self, nodes: Iterable[str]) -> None:
        for workload in [workload for node in nodes for workload in oldest_first(self._state, node)]:
            if workload.state == "placed":
                self._state.put("workloads", workload.name, replace(workload, state="running"))
        # The ledger's round takes the room that is kept for projects and for failover off the closed nodes.
        self._finish_moves()

    def _finish_moves(self) -> None:
        finished = [MoveFinish(id=move.id, outcome="succeeded") for move in self._state.active_moves()]
        self._ledger.judge(self._state, self._now, finished)


def why_not_emptied(state: State, node: str, now: datetime) -> str | None:
    """Why a drained node would not become empty even if every move succeeded."""
    with state.speculation():
        return SimulatedDrains(state, now).empty(node).obstacle


def _concedes(mover: Mover, move: Move) -> bool:
    """Whether a planned move gives up something that only an urgent move may."""
    state, workload = mover.state, mover.state.workloads[move.workload]
    if mover.heat and mover.heat.burden(workload) and mover.heat.room()[state.columns.row_of[move.to]] < 0:
        return True
    return bool(excess(state, move.to)) or spreads_worse(state, workload, move.source, move.to)
