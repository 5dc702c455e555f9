"""Turns detectors' candidates into moves, and into obstacles for those that cannot move."""

from collections.abc import Iterable

from dunnage.engine.planners.descheduler.detector import Candidate, Detector
from dunnage.engine.planners.descheduler.drains import Drained, past_busy_nodes
from dunnage.engine.planners.descheduler.make_room import make_room
from dunnage.engine.planners.descheduler.regroup import regroup
from dunnage.engine.planners.mover import NO_DESTINATION, Mover
from dunnage.engine.rules.disruption_budget import over_budget
from dunnage.engine.rules.group_moves import leading_move
from dunnage.engine.rules.mobility import URGENT
from dunnage_schemas.records import WorkloadRecord

# Room is sought for this many of the workloads that found no destination for one of these causes.
_STUCK_TO_HELP = 16
_HELPED = ("drain", "watermark")
# These bound a pass. Each is divided by the number of nodes, so that a small fleet seldom meets it.
# This many stuck workloads get a full explanation. Of the others a pass says only that they are stuck.
_TO_EXPLAIN, _LEAST_EXPLAINED = 50_000, 8
# A detector gets no more searches once this many have found a node that is busy with other moves.
_TO_WAIT_FOR = 250_000


class MovePlanner:
    """Runs detectors, and plans a move for each candidate. An instance serves one pass."""

    def __init__(self, mover: Mover) -> None:
        self._mover, self._state = mover, mover.state
        # Why each candidate that was not moved cannot move.
        self.reasons: dict[str, str] = {}
        self._to_help: list[tuple[WorkloadRecord, str]] = []
        nodes = max(len(mover.state.nodes), 1)
        self._to_explain = max(_LEAST_EXPLAINED, _TO_EXPLAIN // nodes)
        self._patience = max(2 * mover.state.policy.moves.per_fleet, _TO_WAIT_FOR // nodes)
        self._to_wait_for = self._patience

    def run(self, detectors: Iterable[Detector], *, making_room: bool = True) -> None:
        mover = self._mover
        for detector in detectors:
            self._to_wait_for = self._patience
            for candidate in detector.detect(self._state, mover.now):
                if obstacle := self._try(candidate, detector.name):
                    name = candidate.workload.name
                    self.reasons[name] = obstacle
                    words = f"{name} should move because {candidate.reason}, but {obstacle}"
                    mover.plan.obstacles["workload", name] = words
        # A move under way may free the room by itself.
        if making_room and not self._state.active_moves() and (helped := make_room(mover, self._to_help)):
            del mover.plan.obstacles["workload", helped.name]

    def _try(self, candidate: Candidate, cause: str) -> str | None:
        """Plan a move, or say why there is none. Waiting for the disruption budget is no obstacle."""
        state, mover, workload = self._state, self._mover, self._state.workloads[candidate.workload.name]
        if workload.move or workload.migrating:
            return None
        if leading := leading_move(state, workload.name):
            return regroup(mover, leading).get(workload.name)
        obstacle = mover.why_not_now(workload, cause)
        if obstacle or mover.budget_is_used or not self._to_wait_for or over_budget(state, workload):
            return obstacle
        obstacle = self._search(workload, cause, candidate)
        if obstacle and cause in _HELPED and len(self._to_help) < _STUCK_TO_HELP:
            self._to_help.append((workload, cause))
        return obstacle

    def _search(self, workload: WorkloadRecord, cause: str, candidate: Candidate) -> str | None:
        state, mover = self._state, self._mover
        assert workload.node is not None
        if not self._to_explain and mover.room.is_short(workload.node, [workload], soft=cause not in URGENT):
            return NO_DESTINATION
        elsewhere = {"that would not help": ~state.columns.named([candidate.to])} if candidate.to else {}
        proposal = mover.proposal(workload, cause, candidate.reason, elsewhere)
        if not isinstance(proposal, str):
            if cause == Drained.name:
                proposal = past_busy_nodes(mover, proposal)
            self._to_wait_for -= not mover.plan.attempt(state, proposal, mover.now)
            return None
        if not self._to_explain:
            return NO_DESTINATION
        self._to_explain -= 1
        return proposal
