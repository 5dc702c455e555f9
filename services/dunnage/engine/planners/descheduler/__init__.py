"""The descheduler: drains first, then the detectors in order of need, then consolidation."""

from collections.abc import Iterator
from datetime import datetime
from typing import cast

from dunnage.engine.planners import Plan
from dunnage.engine.planners.descheduler.detector import Candidate, Detector
from dunnage.engine.planners.descheduler.restless import AlwaysMigrate
from dunnage.engine.planners.descheduler.steal import HighSteal
from dunnage.engine.planners.descheduler.violations import Violations
from dunnage.engine.planners.descheduler.watermark import AboveWatermark, excess, hot_nodes
from dunnage.engine.planners.mover import Mover, oldest_first
from dunnage.engine.planners.vacating import Vacating
from dunnage.engine.rules.judge import attempt
from dunnage.engine.state import State
from dunnage.engine.steps.catalog import DETECTORS
from dunnage_schemas.policy import Policy
from dunnage_schemas.records import WorkloadRecord

# Room is sought for this many of the workloads that found no destination.
_STUCK_TO_HELP = 16


class _Drained(Detector, frozen=True):
    name = "drain"

    def detect(self, state: State, now: datetime) -> Iterator[Candidate]:
        for node in sorted(state.nodes_by_drainer.of("operator")):
            for workload in oldest_first(state, node):
                yield Candidate(workload, f"{node} is being drained")


def plan_drains(state: State, now: datetime) -> Plan:
    """The moves that an operator's drains call for. They are carried out in any mode."""
    plan = Plan()
    with state.speculation():
        _relieve(Mover(state, plan, now), [_Drained()])
    return plan


def plan_moves(state: State, now: datetime, drains: Plan | None = None) -> Plan:
    """The moves that the policy calls for, once those of `drains` have had their share of the budget."""
    plan = Plan()
    with state.speculation():
        for action in drains.actions if drains else ():
            attempt(state, action, now)
        mover = Mover(state, plan, now)
        _relieve(mover, _detectors(state.policy))
        for node in [] if state.active_moves() else hot_nodes(state):
            above = " and ".join(excess(state, node))
            plan.obstacles["node", node] = (
                f"{node} is above its watermark for {above}, and no move was found to relieve it"
            )
        vacating = Vacating(mover, "descheduler", "consolidation")
        for empty in vacating.go_on():
            vacating.reopen(empty, "it is empty")
        if state.policy.consolidate:
            vacating.begin(state.accounts.keys() & state.nodes.keys())
    return plan


def _detectors(policy: Policy) -> list[Detector]:
    built_in = [Violations()] if policy.fix_violations else []
    plugged_in = [cast(Detector, DETECTORS.build(step)) for step in policy.detectors]
    return [*built_in, AboveWatermark(), HighSteal(), *plugged_in, AlwaysMigrate()]


def _relieve(mover: Mover, detectors: list[Detector]) -> None:
    state, plan = mover.state, mover.plan
    stuck: list[tuple[WorkloadRecord, str]] = []
    for detector in detectors:
        for candidate, reason, to in detector.detect(state, mover.now):
            workload = state.workloads[candidate.name]
            if workload.move or workload.migrating:
                continue
            if obstacle := mover.move(workload, detector.name, reason, to):
                plan.obstacles["workload", workload.name] = (
                    f"{workload.name} should move because {reason}, but {obstacle}"
                )
                if detector.name in (_Drained.name, AboveWatermark.name) and workload.migratable:
                    stuck.append((workload, detector.name))
    # A move under way may free the room by itself.
    for workload, cause in [] if state.active_moves() else stuck[:_STUCK_TO_HELP]:
        if mover.make_room(workload, cause):
            del plan.obstacles["workload", workload.name]
            break
