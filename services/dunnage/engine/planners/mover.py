"""Finds a workload a destination. Every planner that moves workloads does it through here."""

from collections.abc import Iterator, Mapping
from datetime import datetime

import numpy as np
from msgspec.structs import replace

from dunnage.engine.amounts import is_leaving
from dunnage.engine.backlog import turn_of
from dunnage.engine.columns import EVERY_ROW, Mask
from dunnage.engine.explain import decide
from dunnage.engine.mobility import (
    CANCELLED_BY_OPERATOR,
    SOURCE,
    URGENT,
    history,
    immobility,
    lifted,
    over_budget,
    overloaded_by,
    unsuitability,
)
from dunnage.engine.planners import Plan
from dunnage.engine.shape import shape_of
from dunnage.engine.state import State
from dunnage_schemas.model import Metric
from dunnage_schemas.proposals import PlanMove
from dunnage_schemas.records import Move, WorkloadRecord

Shunned = Mapping[str, Mask]

RESTLESS = "always-migrate"
# A workload that has to leave is tried this often within a cool-down.
_URGENT_TRIES = 3
# Making room looks at this many nodes.
_NODES_TO_CLEAR = 16


def oldest_first(state: State, node: str) -> list[WorkloadRecord]:
    """The workloads on a node that are not leaving it."""
    residents = (state.workloads[name] for name in state.accounts.of(node).residents)
    staying = (one for one in residents if not one.move and not is_leaving(one))
    return sorted(staying, key=lambda one: turn_of(one)[1:])


def stealing(state: State, now: datetime) -> Iterator[Metric]:
    """The fresh samples of CPU steal that are above the policy's limit, worst first."""
    if steal := state.policy.steal:
        high = [
            (-one.value, key)
            for key, one in state.metrics.items()
            if one.name == steal.metric
            and one.value > steal.above
            and one.at
            and now - one.at <= steal.max_age
        ]
        yield from (state.metrics[key] for _, key in sorted(high))


class Mover:
    """Adds moves to a plan, and applies them to a state that is in a speculation."""

    def __init__(self, state: State, plan: Plan, now: datetime) -> None:
        self.state, self.plan, self.now = state, plan, now
        self._contended = [one.node for one in stealing(state, now) if one.node and not one.workload]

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

    def _shunned(self, workload: WorkloadRecord, cause: str, also: Shunned) -> Shunned:
        """Where a lifted workload is not to go, filters aside. One that must leave takes what there is."""
        nodes, past = self.state.columns, history(self.state, workload.name)
        barred = {SOURCE: nodes.named([workload.node]), **also}
        above = overloaded_by(self.state, workload, EVERY_ROW)
        left = [] if cause == RESTLESS else self._left(workload)
        failed = [move.to for move in past if move.state == "failed" and self._is_recent(move)]
        shunned = barred | {
            "that it would take above the watermark": nodes.named(()) if above is None else above,
            "with high CPU steal": nodes.named(self._contended),
            "that it has left before": nodes.named(left),
            "that a move has just failed to reach": nodes.named(failed),
        }
        return barred if cause in URGENT and not self._has_choice(workload, shunned) else shunned

    def _left(self, workload: WorkloadRecord) -> list[str]:
        own = [move.source for move in history(self.state, workload.name) if move.state == "succeeded"]
        return own + [move.source for move in workload.past_moves]

    def _has_choice(self, workload: WorkloadRecord, shunned: Shunned) -> bool:
        fitting = self.state.pipeline.fitting(shape_of(workload))
        return bool((fitting & ~np.logical_or.reduce(list(shunned.values()))).any())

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
            shunned = self._shunned(workload, cause, shunned)
            if rather is not None and self._has_choice(
                workload, narrower := {**shunned, "passed over": ~rather}
            ):
                shunned = narrower
            explanation = decide(self.state.pipeline, workload.name, shape, shunned=shunned)
        if explanation.winner is None:
            return f"it has no destination: {explanation.reason}"
        return PlanMove(
            workload=workload.name,
            source=workload.node,
            to=explanation.winner.node,
            cause=cause,
            reason=reason,
            explanation=replace(explanation, reason=f"it was moved because {reason}; {explanation.reason}"),
        )

    def move(self, workload: WorkloadRecord, cause: str, reason: str, to: str | None = None) -> str | None:
        """Plan a move, or say what prevents it. Waiting for a turn in the budget does not count."""
        if hindrance := self.hindrance(workload, cause):
            return hindrance
        if over_budget(self.state, workload):
            return None
        elsewhere = {"that would not help": ~self.state.columns.named([to])} if to else {}
        proposal = self.proposal(workload, cause, reason, elsewhere)
        if isinstance(proposal, str):
            return proposal
        self.plan.attempt(self.state, proposal, self.now)
        return None

    def make_room(self, workload: WorkloadRecord, cause: str) -> bool:
        """Move another workload off a node that would then suit this one, which follows in a later plan."""
        state = self.state
        if self.hindrance(workload, cause):
            return False
        for node in self._short_of_room(workload, cause):
            for blocker in oldest_first(state, node):
                if self.hindrance(blocker, "make-room"):
                    continue
                with lifted(state, blocker):
                    if unsuitability(state, workload, node, soft=cause not in URGENT):
                        continue
                reason = f"{workload.name} needs its room on {node}"
                crowded = {"that is to be relieved": state.columns.named([workload.node])}
                proposal = self.proposal(blocker, "make-room", reason, crowded)
                if isinstance(proposal, PlanMove) and self.plan.attempt(
                    state, replace(proposal, makes_room_for=workload.name), self.now
                ):
                    return True
        return False

    def _short_of_room(self, workload: WorkloadRecord, cause: str) -> list[str]:
        """Nodes that refuse a workload for nothing but their load, those with the most room first."""
        state = self.state
        with lifted(state, workload) as shape:
            nodes, roomless = state.columns, state.pipeline.rank(shape).suited
            left = [] if cause in URGENT else self._left(workload)
            rows = np.flatnonzero(roomless & ~nodes.named([workload.node, *left, *self._contended]))
            use = nodes.use()[rows].tolist()
            return [
                name
                for _, name in sorted(zip(use, map(nodes.name, rows.tolist()), strict=True))[:_NODES_TO_CLEAR]
            ]

    def _is_recent(self, move: Move) -> bool:
        """Within two cool-downs, so that the first try after one goes elsewhere."""
        return (
            move.finished_at is not None
            and self.now - move.finished_at < 2 * self.state.policy.moves.cool_down
        )
