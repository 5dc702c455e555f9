"""The descheduler: plans moves for drains, for waiting workloads, for the detectors, and for consolidation.

This package may import the modules of `planners`, and every lower layer of the engine.
"""

from datetime import datetime
from typing import cast

from dunnage.engine.planners import Plan
from dunnage.engine.planners.consolidation import Consolidation, Memory
from dunnage.engine.planners.descheduler.always_migrate import AlwaysMigrate
from dunnage.engine.planners.descheduler.balance import Balancer
from dunnage.engine.planners.descheduler.cpu_steal import HighSteal
from dunnage.engine.planners.descheduler.detector import Detector
from dunnage.engine.planners.descheduler.drains import Drained
from dunnage.engine.planners.descheduler.move_planner import MovePlanner
from dunnage.engine.planners.descheduler.preferred_nodes import return_to_preferred
from dunnage.engine.planners.descheduler.regroup import regroup_all
from dunnage.engine.planners.descheduler.skew import Skews, mend_skews
from dunnage.engine.planners.descheduler.violations import Violations
from dunnage.engine.planners.descheduler.waiting import make_room_for
from dunnage.engine.planners.descheduler.watermark import AboveWatermark, excess, hot_nodes, too_high
from dunnage.engine.planners.mover import Mover
from dunnage.engine.planners.moving_aside import first_units
from dunnage.engine.rules.judge import attempt
from dunnage.engine.scoring.steps.catalog import DETECTORS
from dunnage.engine.state import State


def plan_drains(state: State, now: datetime) -> Plan:
    """The moves that parted groups and an operator's drains call for. They are carried out in any mode."""
    plan = Plan()
    if state.nodes_by_drainer.of("operator") or state.flagged.of("leading"):
        with state.speculation():
            regroup_all(mover := Mover(state, plan, now))
            MovePlanner(mover).run([Drained()])
    return plan


class Descheduler:
    def __init__(self) -> None:
        self._memory = Memory()

    def plan(self, state: State, now: datetime, drains: Plan | None = None) -> Plan:
        """The moves that the policy calls for, once those of `drains` have had their share of the budget."""
        plan = Plan()
        with state.speculation():
            for action in drains.actions if drains else ():
                attempt(state, action, now)
            mover = Mover(state, plan, now)
            regroup_all(mover)
            if state.policy.make_room:
                make_room_for(mover, first_units(state))
            MovePlanner(mover).run(_detectors(mover))
            skews = Skews(state)
            if state.policy.fix_violations:
                mend_skews(mover, skews)
            if mover.heat:
                Balancer(mover, mover.heat).run()
            if state.policy.watermark is not None and not state.active_moves():
                for node in hot_nodes(state):
                    words = f"{too_high(node, excess(state, node))}, and no move was found to relieve it"
                    plan.obstacles["node", node] = words
            consolidation = Consolidation(mover, "descheduler", "consolidation", self._memory)
            for empty in consolidation.resume():
                consolidation.reopen(empty, "it is empty")
            if state.policy.consolidate:
                consolidation.begin(state.columns.present)
            if state.policy.fix_violations and not consolidation.is_blocked():
                return_to_preferred(mover, skews)
        return plan


def _detectors(mover: Mover) -> list[Detector]:
    policy = mover.state.policy
    return [
        *([Violations()] if policy.fix_violations else []),
        *([] if policy.watermark is None else [AboveWatermark()]),
        *([HighSteal(mover.high_steal)] if mover.high_steal else []),
        *(cast(Detector, DETECTORS.build(step)) for step in policy.detectors),
        AlwaysMigrate(),
    ]
