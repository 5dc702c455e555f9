"""Finds a workload a destination. Every planner that moves workloads does it through here."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

import numpy as np
from msgspec.structs import replace

from dunnage.engine.amounts import is_leaving
from dunnage.engine.backlog import turn_of
from dunnage.engine.columns import EVERY_ROW, Mask
from dunnage.engine.explain import explained
from dunnage.engine.mobility import (
    CANCELLED_BY_OPERATOR,
    SOURCE,
    URGENT,
    history,
    immobility,
    lifted,
    overloaded_by,
)
from dunnage.engine.planners import Plan
from dunnage.engine.planners.prospects import Room
from dunnage.engine.state import State
from dunnage_schemas.model import Metric
from dunnage_schemas.proposals import PlanMove
from dunnage_schemas.records import Move, WorkloadRecord

Shunned = Mapping[str, Mask]

RESTLESS = "always-migrate"
NO_DESTINATION = "it has no destination"
# A workload that has to leave is tried this often within a cool-down.
_URGENT_TRIES = 3


def oldest_first(state: State, node: str) -> list[WorkloadRecord]:
    """The workloads on a node that are not leaving it."""
    residents = map(state.workloads.__getitem__, state.accounts.of(node).residents)
    return sorted([one for one in residents if not (one.move or is_leaving(one))], key=age_of)


def age_of(workload: WorkloadRecord) -> tuple[object, ...]:
    """Sorts the oldest first."""
    return turn_of(workload)[1:]


def left_before(state: State, workload: WorkloadRecord) -> list[str]:
    own = [move.source for move in history(state, workload.name) if move.state == "succeeded"]
    return own + [move.source for move in workload.past_moves]


def _has_choice(fitting: Mask, shunned: Shunned) -> bool:
    return bool((fitting & ~np.logical_or.reduce(list(shunned.values()))).any())


class Mover:
    """Adds moves to a plan, and applies them to a state that is in a speculation."""

    def __init__(self, state: State, plan: Plan, now: datetime, stealing: Sequence[Metric]) -> None:
        self.state, self.plan, self.now = state, plan, now
        self.contended = [one.node for one in stealing if one.node and not one.workload]
        self._room: tuple[tuple[int, int], Room] | None = None

    @property
    def step(self) -> tuple[int, int]:
        """It differs after each action of the plan, and each change to a node."""
        return self.state.revision, self.state.refits

    @property
    def room(self) -> Room:
        """As the plan so far leaves it. It is not to be asked while a workload is lifted or on trial."""
        if self._room is None or self._room[0] != self.step:
            self._room = self.step, Room(self.state)
        return self._room[1]

    @property
    def budget_is_used(self) -> bool:
        moves = self.state.moves_by_state
        return len(moves.of("planned")) + len(moves.of("running")) >= self.state.policy.moves.per_fleet

    def next_timer(self, workloads: Iterable[WorkloadRecord]) -> datetime | None:
        """When time alone next changes whether these may move, or where to."""
        state, rest = self.state, self.state.policy.moves.cool_down
        if not (moved := [one.name for one in workloads if one.name in state.moves_by_workload]):
            return None
        past = (state.moves[key] for name in moved for key in state.moves_by_workload[name])
        ends = (move.finished_at + wait for move in past if move.finished_at for wait in (rest, 2 * rest))
        return min((end for end in ends if end > self.now), default=None)

    def hindrance(self, workload: WorkloadRecord, cause: str) -> str | None:
        """Why a workload is not to be moved now, wherever to."""
        budget = self.state.policy.moves
        if self.state.status.paused:
            return "the fleet is paused"
        if not (budget.per_fleet and budget.per_node and (budget.per_group or not workload.group)):
            return "the disruption budget allows no moves"
        has_moved = workload.past_moves or workload.name in self.state.moves_by_workload
        if (obstacle := immobility(workload)) or not has_moved:
            return obstacle
        past = history(self.state, workload.name)
        recent = [
            move for move in past if move.finished_at and self.now - move.finished_at < budget.cool_down
        ]
        setbacks = [move for move in recent if move.state == "failed" or move.detail == CANCELLED_BY_OPERATOR]
        if setbacks and (setbacks[-1].cause, setbacks[-1].detail) == (cause, CANCELLED_BY_OPERATOR):
            return f"an operator cancelled its move {setbacks[-1].id}"
        if cause in URGENT or cause == RESTLESS:
            if len(setbacks) >= _URGENT_TRIES:
                return (
                    f"its last {len(setbacks)} moves came to nothing: {setbacks[-1].detail or 'they failed'}"
                )
            return None
        if setbacks or any(move.state == "succeeded" for move in recent):
            return f"it is cooling down after the move {recent[-1].id}"
        # The platform's history overlaps Dunnage's own, so each is read by itself.
        for route in ([move for move in past if move.state == "succeeded"], workload.past_moves):
            left: set[str] = set()
            for move in route:
                if move.to in left:
                    return f"it has been moved in a cycle, back to {move.to}"
                left.add(move.source)
        return None

    def _shunned(self, workload: WorkloadRecord, cause: str, also: Shunned, fitting: Mask) -> Shunned:
        """Where a lifted workload is not to go, filters aside. One that must leave takes what there is."""
        nodes, past = self.state.columns, history(self.state, workload.name)
        barred = {SOURCE: nodes.named([workload.node]), **also}
        above = overloaded_by(self.state, workload, EVERY_ROW)
        left = [] if cause == RESTLESS else left_before(self.state, workload)
        failed = [move.to for move in past if move.state == "failed" and self._is_recent(move)]
        shunned = barred | {
            "that it would take above the watermark": nodes.named(()) if above is None else above,
            "with high CPU steal": nodes.named(self.contended),
            "that it has left before": nodes.named(left),
            "that a move has just failed to reach": nodes.named(failed),
        }
        return barred if cause in URGENT and not _has_choice(fitting, shunned) else shunned

    def proposal(
        self,
        workload: WorkloadRecord,
        cause: str,
        reason: str,
        shunned: Shunned,
        rather: Mask | None = None,
    ) -> PlanMove | str:
        """The best move, to one of `rather` if possible and whatever the budget, or why there is none."""
        assert workload.node is not None
        with lifted(self.state, workload) as shape:
            ranking = self.state.pipeline.rank(shape)
            shunned = self._shunned(workload, cause, shunned, ranking.passed)
            if rather is not None and _has_choice(
                ranking.passed, narrower := {**shunned, "passed over": ~rather}
            ):
                shunned = narrower
            explanation = explained(self.state.pipeline, workload.name, shape, ranking, shunned=shunned)
        if explanation.winner is None:
            return f"{NO_DESTINATION}: {explanation.reason}"
        return PlanMove(
            workload=workload.name,
            source=workload.node,
            to=explanation.winner.node,
            cause=cause,
            reason=reason,
            explanation=replace(explanation, reason=f"it was moved because {reason}; {explanation.reason}"),
        )

    def _is_recent(self, move: Move) -> bool:
        """Within two cool-downs, so that the first try after one goes elsewhere."""
        return (
            move.finished_at is not None
            and self.now - move.finished_at < 2 * self.state.policy.moves.cool_down
        )
