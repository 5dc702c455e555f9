"""The descheduler: drains first, then the detectors in order of need, then consolidation."""

from datetime import datetime
from typing import cast

from dunnage.engine.planners import Plan
from dunnage.engine.planners.consolidation import Consolidation, VacatingMemory
from dunnage.engine.planners.cpu_steal import Stealing
from dunnage.engine.planners.descheduler.always_migrate import AlwaysMigrate
from dunnage.engine.planners.descheduler.detector import Detector
from dunnage.engine.planners.descheduler.drains import Drained
from dunnage.engine.planners.descheduler.move_planner import MovePlanner, Patrol
from dunnage.engine.planners.descheduler.steal import HighSteal
from dunnage.engine.planners.descheduler.violations import Violations
from dunnage.engine.planners.descheduler.watermark import AboveWatermark, excess, too_high
from dunnage.engine.planners.memory.inspection import Finding, Inspection
from dunnage.engine.planners.mover import Mover
from dunnage.engine.rules.judge import attempt
from dunnage.engine.scoring.steps.catalog import DETECTORS
from dunnage.engine.state import State
from dunnage_schemas.model import Metric


class Descheduler:
    def __init__(self) -> None:
        self._drained, self._violations, self._hot = map(Patrol, (Drained(), Violations(), AboveWatermark()))
        self._unrelieved = Inspection[None]()
        self._stealing, self._vacating = Stealing(), VacatingMemory()

    def drains(self, state: State, now: datetime) -> Plan:
        """The moves that an operator's drains call for. They are carried out in any mode."""
        plan = Plan()
        if state.nodes_by_drainer.of("operator"):
            with state.speculation():
                MovePlanner(Mover(state, plan, now, self._stealing.samples(state, now))).run([self._drained])
        return plan

    def plan(self, state: State, now: datetime, drains: Plan | None = None) -> Plan:
        """The moves that the policy calls for, once those of `drains` have had their share of the budget."""
        plan, stealing = Plan(), self._stealing.samples(state, now)
        with state.speculation():
            for action in drains.actions if drains else ():
                attempt(state, action, now)
            mover = Mover(state, plan, now, stealing)
            MovePlanner(mover).run(self._detectors(state, stealing))
            if state.policy.watermark is not None and not state.active_moves():
                suspects = self._hot.detector.suspects
                self._unrelieved.update(state, now, lambda node: _unrelieved(state, node), suspects)
                plan.obstacles |= self._unrelieved.obstacles
            vacating = Consolidation(mover, "descheduler", "consolidation", self._vacating)
            for empty in vacating.go_on():
                vacating.reopen(empty, "it is empty")
            if state.policy.consolidate:
                vacating.begin(state.columns.present)
        return plan

    def _detectors(self, state: State, stealing: list[Metric]) -> list[Detector | Patrol]:
        policy = state.policy
        return [
            *([self._violations] if policy.fix_violations else []),
            *([] if policy.watermark is None else [self._hot]),
            *([HighSteal(stealing)] if stealing else []),
            *(cast(Detector, DETECTORS.build(step)) for step in policy.detectors),
            AlwaysMigrate(),
        ]


def plan_drains(state: State, now: datetime) -> Plan:
    return Descheduler().drains(state, now)


def _unrelieved(state: State, node: str) -> Finding[None]:
    above = excess(state, node)
    words = f"{too_high(node, above)}, and no move was found to relieve it"
    return Finding({("node", node): words} if above else {})
