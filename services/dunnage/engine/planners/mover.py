"""Finds a workload a destination. Every planner that moves workloads does it through here."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from functools import cached_property

from msgspec.structs import replace

from dunnage.engine.model.amounts import is_leaving, total_charge
from dunnage.engine.model.shape import Shape, satisfies, shape_of
from dunnage.engine.planners import Plan
from dunnage.engine.planners.feasibility import Room
from dunnage.engine.planners.heat import Heat
from dunnage.engine.planners.together import Wish, with_company
from dunnage.engine.rules import mobility
from dunnage.engine.rules.admission import Applicant, admit
from dunnage.engine.rules.availability import beside_itself, can_start_first, worse_spread
from dunnage.engine.rules.companions import is_free_of_company
from dunnage.engine.rules.maintenance import needs_its_room
from dunnage.engine.rules.move_failures import FailureHistory, Penalties, back_off, exclusions
from dunnage.engine.rules.rejections import rejections_of
from dunnage.engine.rules.reservations import without_workload
from dunnage.engine.scoring.explain import explained
from dunnage.engine.scoring.node_rows import EVERY_ROW, Mask
from dunnage.engine.scoring.steps.filters import every, satisfying
from dunnage.engine.scoring.steps.weighers import above_watermark, crowds_devices
from dunnage.engine.state import State
from dunnage.engine.usage.backlog import queue_key
from dunnage_schemas.model import Metric
from dunnage_schemas.proposals import PlanMove
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import Explanation, Move, WorkloadRecord

# Rows that are ruled out, each under a reason that can follow a count of nodes.
Exclusions = Mapping[str, Mask]

ALWAYS_MIGRATE = "always-migrate"
MAKE_ROOM = "make-room"
PREFERENCE = "preference"
# These moves relieve nothing, so they stay well below the mark for measured use, lest noise undo them.
_OPTIONAL = frozenset({"consolidation", "scale-down", PREFERENCE})
NO_DESTINATION = "it has no destination"


def oldest_first(state: State, node: str) -> list[WorkloadRecord]:
    """The workloads on a node that are not leaving it."""
    staying = [workload for workload in state.residents(node) if not (workload.move or is_leaving(workload))]
    return sorted(staying, key=age_of)


def age_of(workload: WorkloadRecord) -> tuple[object, ...]:
    """Sorts the oldest first."""
    return queue_key(workload)[1:]


def left_before(state: State, workload: WorkloadRecord) -> list[str]:
    own = [move.source for move in mobility.history(state, workload.name) if move.state == "succeeded"]
    return own + [move.source for move in workload.past_moves]


def _less_preferred(state: State, workload: WorkloadRecord) -> Mask | None:
    """The rows outside an imposed preference that the workload's own node satisfies."""
    nodes, own = state.columns, state.nodes.get(workload.node or "")
    imposed = (rule for rule in workload.node_affinity if rule.weight and rule.imposed_by)
    kept = every(satisfying(nodes, rule, EVERY_ROW) for rule in imposed if own and satisfies(rule, own))
    return None if kept is None else ~kept


def _brief_refusal(fitting: Mask, excluded: Exclusions) -> str:
    causes = []
    for words, rows in excluded.items():
        if words != mobility.SOURCE and (fitting & rows).any():
            causes.append(words)
        fitting = fitting & ~rows
    return f"it fits only on nodes {' or '.join(causes)}" if causes else "it fits on no other node"


def _high_steal(state: State, now: datetime) -> list[Metric]:
    """The fresh samples of CPU steal that are above the policy's limit, worst first."""
    if (steal := state.policy.steal) is None:
        return []
    high = [
        (-sample.value, key)
        for key, sample in state.metrics.items()
        if sample.value > steal.above and sample.name == steal.metric
        if sample.at and now - sample.at <= steal.max_age
    ]
    return [state.metrics[key] for _, key in sorted(high)]


class Mover:
    """Adds moves to a plan, and applies them to a state that is in a speculation."""

    def __init__(self, state: State, plan: Plan, now: datetime) -> None:
        self.state, self.plan, self.now = state, plan, now
        self.high_steal = _high_steal(state, now)
        # The nodes that have high CPU steal themselves, and so are no destination.
        self.contended = [sample.node for sample in self.high_steal if sample.node and not sample.workload]
        self._room: tuple[int, Room] | None = None
        self._failures = FailureHistory(state)
        self.heat = Heat(state, state.policy.balance, now) if state.policy.balance else None

    @property
    def room(self) -> Room:
        """The room that the plan so far leaves."""
        if self._room is None or self._room[0] != self.state.generation():
            self._room = self.state.generation(), Room(self.state)
        return self._room[1]

    def kept_for_maintenance(self, cause: str) -> Mask | None:
        """The rows whose room a wave counts on. A move that can wait would take it, and be made again."""
        state = self.state
        if cause in mobility.URGENT or cause == MAKE_ROOM or not self._is_maintaining:
            return None
        return state.columns.derived(
            ("turns", state.generation("turns")), lambda: state.columns.named(state.turns)
        )

    @cached_property
    def _is_maintaining(self) -> bool:
        return needs_its_room(self.state)

    @property
    def budget_is_used(self) -> bool:
        moves = self.state.moves_by_state
        return len(moves.of("planned")) + len(moves.of("running")) >= self.state.policy.moves.per_fleet

    def why_not_now(self, workload: WorkloadRecord, cause: str) -> str | None:
        """Why a workload is not to be moved now, wherever to."""
        own = self.why_not_now_itself(workload, cause)
        return own or mobility.why_wait(self.state, workload, cause, starts_first=can_start_first(workload))

    def why_not_alone(self, workload: WorkloadRecord, cause: str) -> str | None:
        """Like `why_not_now`, for a move that is not worth moving others along."""
        if (obstacle := self.why_not_now(workload, cause)) or is_free_of_company(self.state, workload):
            return obstacle
        return "its affinity group would have to move too"

    def why_not_now_itself(self, workload: WorkloadRecord, cause: str) -> str | None:
        """The part of `why_not_now` that does not come from the workload's service."""
        budget = self.state.policy.moves
        if self.state.status.paused:
            return "the fleet is paused"
        if not (budget.per_fleet and budget.per_node and (budget.per_group or not workload.group)):
            return "the disruption budget allows no moves"
        has_moved = workload.past_moves or workload.name in self.state.moves_by_workload
        if (obstacle := mobility.why_cannot_move(self.state, workload, cause)) or not has_moved:
            return obstacle
        past = mobility.history(self.state, workload.name)
        recent = [move for move in past if self._ended_within(move, budget.cool_down)]
        cancelled = mobility.CANCELLED_BY_OPERATOR
        setbacks = [move for move in recent if move.state == "failed" or move.detail == cancelled]
        if setbacks and (setbacks[-1].cause, setbacks[-1].detail) == (cause, cancelled):
            return f"an operator cancelled its move {setbacks[-1].id}"
        urgent = cause in mobility.URGENT or cause == ALWAYS_MIGRATE
        if (wait := back_off(self.state, workload, urgent=urgent)) and self.now < wait.until:
            count, last = len(wait.failures), wait.failures[-1]
            moves = f"its last {count} moves" if count > 1 else "its last move"
            return (
                f"it is cooling down until {wait.until:%H:%M:%S} UTC, since {moves} came to nothing: "
                f"{last.detail or f'the move {last.id} failed'}"
            )
        if urgent:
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

    def _undesirable(self, workload: WorkloadRecord, shape: Shape, cause: str) -> Exclusions:
        """Where a workload should not move although it fits, with the weightiest reason first."""
        assert workload.node is not None
        state = self.state
        nodes, past = state.columns, mobility.history(state, workload.name)
        left = [] if cause == ALWAYS_MIGRATE else left_before(self.state, workload)
        # Two cool-downs count, so that the first try after a cool-down goes elsewhere.
        period = 2 * self.state.policy.moves.cool_down
        failed = [move.to for move in past if move.state == "failed" and self._ended_within(move, period)]
        worse = worse_spread(state, workload, workload.node, EVERY_ROW)
        # To any other move, such a node is only less attractive.
        shuns_due = cause in mobility.URGENT or cause in mobility.EMPTYING
        masks = {
            "whose room is kept for failover": ~state.pipeline.fitting(shape._replace(urgent=False))
            if shape.urgent
            else None,
            "that a move has just failed to reach": nodes.named(failed),
            "that have just rejected one like it": nodes.named(rejections_of(state, workload)),
            "that its platform prefers less than its own": _less_preferred(state, workload),
            "that would leave its service worse spread": worse,
            "that it would take above the watermark": mobility.overloaded_by(state, workload, EVERY_ROW),
            "whose measured use it would take too high": self._heated_by([workload], cause),
            "with high CPU steal": nodes.named(self.contended),
            "whose free devices need the room": crowds_devices(nodes, shape, EVERY_ROW),
            "that are still to be maintained": nodes.due if shuns_due and nodes.due_nodes else None,
            "whose room the maintenance needs": self.kept_for_maintenance(cause),
            "that it has left before": nodes.named(left),
        }
        return {words: mask for words, mask in masks.items() if mask is not None}

    def undesirable_for_all(self, members: Sequence[WorkloadRecord], cause: str) -> Exclusions:
        """Where workloads should not move together, although each of them alone might."""
        total = Resources(total_charge(member for member in members if not member.ballast))
        above = above_watermark(self.state.columns, Shape(total), EVERY_ROW)
        masks = {
            "that its affinity group would take above the watermark": above,
            "whose measured use its affinity group would take too high": self._heated_by(members, cause),
        }
        return {words: mask for words, mask in masks.items() if mask is not None}

    def _heated_by(self, workloads: Sequence[WorkloadRecord], cause: str) -> Mask | None:
        return self.heat.heated_by(workloads, with_margin=cause in _OPTIONAL) if self.heat else None

    def _ruled_out(
        self, workload: WorkloadRecord, cause: str, excluded: Exclusions
    ) -> tuple[Penalties, Penalties]:
        """The nodes that a move does without, and those that it takes only if it has no other choice."""
        state = self.state
        barred, avoided = {mobility.SOURCE: state.columns.named([workload.node]), **excluded}, Penalties()
        early = workload.overlaps or can_start_first(workload)
        if early and (beside := beside_itself(state, workload, EVERY_ROW)) is not None:
            must = workload.overlaps or mobility.why_wait(state, workload, cause, starts_first=False)
            (barred if must else avoided)["where its successor could not start first"] = ~beside
        return barred, avoided

    def destinations(self, workload: WorkloadRecord, cause: str, excluded: Exclusions) -> Mask:
        """The rows that `proposal` chooses among for a move that is not urgent."""
        barred, shape = self._ruled_out(workload, cause, excluded)[0], shape_of(workload)
        with without_workload(self.state, workload.name):
            rows = self.state.pipeline.fitting(shape)
            for ruled_out in barred.values():
                rows = rows & ~ruled_out
            for undesirable in self._undesirable(workload, shape, cause).values() if rows.any() else ():
                rows &= ~undesirable
        return rows

    def proposal(
        self,
        workload: WorkloadRecord,
        cause: str,
        reason: str,
        excluded: Exclusions,
        preferred: Mapping[str, Mask] = {},
        *,
        counting: bool = True,
    ) -> PlanMove | str:
        """The best move whatever the budget, or why there is none.

        Each of `preferred` narrows the choice if it can, and its key describes the nodes that it leaves out.
        With `counting`, the reason for no move says how many nodes refuse the workload for each cause.
        If others have to move with the workload, this is the move of whichever of them goes first.
        """
        return with_company(self, workload, Wish(cause, reason, excluded, preferred, counting))

    def proposal_alone(self, workload: WorkloadRecord, wish: Wish) -> PlanMove | str:
        """Like `proposal`, whatever becomes of the workloads that need this one beside them."""
        assert workload.node is not None
        state, (cause, reason, excluded, preferred, counting) = self.state, wish
        barred, avoided = self._ruled_out(workload, cause, excluded)
        evidence, hints = self._failures.of(workload)

        def search(shape: Shape) -> Explanation:
            ranking, penalties = state.pipeline.rank(shape), evidence | avoided
            undesirable = self._undesirable(workload, shape, cause)
            (penalties if cause in mobility.URGENT else barred).update(undesirable)
            penalties |= hints | {words: ~rows for words, rows in preferred.items()}
            ruled_out = exclusions(ranking.passed, barred, penalties)
            decision = explained(state.pipeline, workload.name, shape, ranking, excluded=ruled_out)
            if decision.winner or counting:
                return decision
            return replace(decision, reason=_brief_refusal(ranking.passed, ruled_out))

        to, refusal, explanation, _ = admit(
            state, Applicant("move", workload, urgent=cause in mobility.ORDERED), search
        )
        if to is None or explanation is None:
            return f"{NO_DESTINATION}: {refusal}" if counting else refusal
        return PlanMove(
            workload=workload.name,
            source=workload.node,
            to=to,
            cause=cause,
            reason=reason,
            explanation=replace(explanation, reason=f"it was moved because {reason}; {explanation.reason}"),
        )

    def _ended_within(self, move: Move, period: timedelta) -> bool:
        return move.finished_at is not None and self.now - move.finished_at < period
