"""Turns detectors' candidates into moves, and into obstacles for those that cannot move."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners import Obstacles
from dunnage.engine.planners.descheduler.detector import Candidate, Detector, NodeDetector
from dunnage.engine.planners.descheduler.make_room import make_room
from dunnage.engine.planners.feasibility import need_of
from dunnage.engine.planners.memory.inspection import Finding, Inspection
from dunnage.engine.planners.memory.results import (
    Results,
    on_group,
    on_neighbours,
    on_node,
    on_service,
    on_spread,
)
from dunnage.engine.planners.mover import NO_DESTINATION, Mover
from dunnage.engine.rules.mobility import URGENT, over_budget
from dunnage_schemas.records import WorkloadRecord

# Room is sought for this many of the workloads that found no destination for one of these causes.
_STUCK_TO_HELP = 16
_HELPED = ("drain", "watermark")
# Each of these is divided by the number of nodes, so that a small fleet seldom meets it.
# A pass says how every node refuses a workload for this many, and of the others only that they are stuck.
_TO_EXPLAIN, _LEAST_EXPLAINED = 50_000, 8
# A detector's turn ends once this many searches have found a node that is busy with other moves.
_TO_WAIT_FOR = 250_000


class _DeadEnd(NamedTuple):
    """A node's candidates that could move if they had a destination."""

    stuck: list[WorkloadRecord]
    obstacles: Obstacles


class Patrol:
    """A node detector, with what it has found so far."""

    def __init__(self, detector: NodeDetector) -> None:
        self.detector = detector
        # There is work on a node if it has a candidate that is free to move.
        self.inspection = Inspection[str]()
        self.dead_ends = Results[str, _DeadEnd]()


class MovePlanner:
    """One pass."""

    def __init__(self, mover: Mover) -> None:
        self._mover, self._state = mover, mover.state
        self._to_help: list[tuple[WorkloadRecord, str]] = []
        nodes = max(len(mover.state.nodes), 1)
        self._to_explain = max(_LEAST_EXPLAINED, _TO_EXPLAIN // nodes)
        self._patience = max(2 * mover.state.policy.moves.per_fleet, _TO_WAIT_FOR // nodes)
        self._to_wait_for = self._patience

    def run(self, detectors: Iterable[Detector | Patrol]) -> None:
        mover = self._mover
        for one in detectors:
            self._to_wait_for = self._patience
            if isinstance(one, Patrol):
                mover.plan.obstacles |= self._node_by_node(one)
            else:
                self._try(one.name, one.detect(self._state, mover.now), mover.plan.obstacles)
        # A move under way may free the room by itself.
        if not self._state.active_moves() and (helped := make_room(mover, self._to_help)):
            del mover.plan.obstacles["workload", helped.name]

    @property
    def _is_over(self) -> bool:
        """No more moves are sought, so only what hinders a workload by itself is left to report."""
        return self._mover.budget_is_used or not self._to_wait_for

    def _node_by_node(self, patrol: Patrol) -> Obstacles:
        state, mover, detector, inspection = self._state, self._mover, patrol.detector, patrol.inspection
        inspection.update(state, mover.now, lambda node: self._examine(detector, node), detector.suspects)
        obstacles, step = dict(inspection.obstacles), None
        for node in () if self._is_over else inspection.work.things:
            if not self._to_explain and step is None:
                patrol.dead_ends.catch_up(state, mover.now, mover.contended)
                step = mover.step
            if step and (known := patrol.dead_ends.known.get(node)):
                obstacles |= known.obstacles
                self._note(known.stuck, detector.name)
                continue
            finding, found = inspection.findings[node], Obstacles()
            stuck = self._try(detector.name, detector.detect_on(state, node), found)
            for key in finding.obstacles:
                del obstacles[key]
            obstacles |= found
            if step and stuck is not None:
                grounds = [
                    on_node(node),
                    *finding.grounds,
                    *self._grounds(stuck, detector.name),
                ]
                patrol.dead_ends.add(node, _DeadEnd(stuck, found), grounds, finding.until)
            if self._is_over:
                break
            if step != mover.step:
                step = None
        return obstacles

    def _examine(self, detector: NodeDetector, node: str) -> Finding[str]:
        grounds = set(map(on_group, detector.groups(self._state, node)))
        finding: Finding[str] = Finding({}, grounds=grounds)
        if candidates := list(detector.detect_on(self._state, node)):
            for workload, reason, _ in candidates:
                if workload.service:
                    grounds.add(on_service(workload.service))
                if why_not_now := self._mover.why_not_now(workload, detector.name):
                    finding.obstacles["workload", workload.name] = _words(workload, reason, why_not_now)
                else:
                    finding.work = node
            finding.until = self._mover.next_timer(one.workload for one in candidates)
        return finding

    def _grounds(self, stuck: list[WorkloadRecord], cause: str) -> Iterator[Hashable]:
        for workload in stuck:
            yield need_of(self._state, workload, soft=cause not in URGENT)
            yield from on_neighbours(self._state, shape_of(workload))
            yield from on_spread(workload)

    def _try(
        self, cause: str, candidates: Iterable[Candidate], obstacles: Obstacles
    ) -> list[WorkloadRecord] | None:
        """Returns those without a destination, unless another has moved or waits for its turn."""
        stuck, settled = [], True
        for candidate, reason, to in candidates:
            workload = self._state.workloads[candidate.name]
            if workload.move or workload.migrating:
                continue
            obstacle = self._mover.why_not_now(workload, cause)
            if not (obstacle or self._is_over or over_budget(self._state, workload)):
                obstacle = self._move(workload, cause, reason, to)
                stuck += [workload] if obstacle else []
            if obstacle:
                obstacles["workload", workload.name] = _words(workload, reason, obstacle)
            else:
                settled = False
        self._note(stuck, cause)
        return stuck if settled else None

    def _move(self, workload: WorkloadRecord, cause: str, reason: str, to: str | None) -> str | None:
        """Plan a move, or say why there is none. Waiting for a turn in the budget does not count."""
        state, mover = self._state, self._mover
        assert workload.node is not None
        if not self._to_explain and mover.room.shortage(workload.node, [workload], soft=cause not in URGENT):
            return NO_DESTINATION
        elsewhere = {"that would not help": ~state.columns.named([to])} if to else {}
        proposal = mover.proposal(workload, cause, reason, elsewhere)
        if not isinstance(proposal, str):
            self._to_wait_for -= not mover.plan.attempt(state, proposal, mover.now)
            return None
        if not self._to_explain:
            return NO_DESTINATION
        self._to_explain -= 1
        return proposal

    def _note(self, stuck: list[WorkloadRecord], cause: str) -> None:
        if cause in _HELPED and (wanted := _STUCK_TO_HELP - len(self._to_help)):
            self._to_help += [(workload, cause) for workload in stuck[:wanted]]


def _words(workload: WorkloadRecord, reason: str, obstacle: str) -> str:
    return f"{workload.name} should move because {reason}, but {obstacle}"
