"""Returns workloads to the nodes that they prefer, once there is room.

A preference is the weakest reason to move, so the move may cost nothing else that anyone wishes for. Each one
raises a workload's preference, and under consolidation takes no further node into use, so the moves end.
"""

from collections.abc import Hashable

import numpy as np

from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners.demand import demand_met
from dunnage.engine.planners.descheduler.rationing import Ration
from dunnage.engine.planners.descheduler.skew import Skews, worsened
from dunnage.engine.planners.feasibility import Room, need_of
from dunnage.engine.planners.mover import PREFERENCE, Mover, age_of
from dunnage.engine.planners.together import Wish
from dunnage.engine.rules.disruption_budget import over_budget
from dunnage.engine.rules.mobility import why_cannot_move
from dunnage.engine.rules.moves import simulate_move
from dunnage.engine.rules.reservations import without_workload
from dunnage.engine.scoring.node_rows import EVERY_ROW, Ints, Mask
from dunnage.engine.scoring.steps.filters import satisfying
from dunnage.engine.scoring.steps.topology import SoftPeerAffinity
from dunnage.engine.scoring.steps.weighers import Maintained, PackLeft, SoftGroups, SoftTaints
from dunnage.engine.state import State
from dunnage_schemas.constraints import NodeRule
from dunnage_schemas.proposals import PlanMove
from dunnage_schemas.records import WorkloadRecord

_REASON = "a node that it prefers has room"
# No move for a preference may lower one of these scores.
_OTHER_WISHES = {
    "that pack-left is emptying": PackLeft(),
    "that are still to be maintained": Maintained(),
    "with a taint that it would rather avoid": SoftTaints(),
    "that suit its group less": SoftGroups(),
    "that suit its peer rules less": SoftPeerAffinity(),
}


def return_to_preferred(mover: Mover, skews: Skews) -> None:
    state, ration = mover.state, Ration(mover)
    hopeful = _Hopes(state)
    for workload in ration.serve(sorted(filter(hopeful.has_hope, state.workloads.values()), key=age_of)):
        if over_budget(state, workload) or not hopeful.has_hope(state.workloads[workload.name]):
            continue
        found: PlanMove | str | None = mover.why_not_alone(workload, PREFERENCE)
        if found is None:
            found = _proposal(mover, skews, workload)
            if isinstance(found, PlanMove) and mover.plan.attempt(state, found, mover.now):
                hopeful = _Hopes(state)
            else:
                ration.spend()
        if isinstance(found, str):
            words = f"{workload.name} should move because {_REASON}, but {found}"
            mover.plan.obstacles.setdefault(("workload", workload.name), words)


def _preference(state: State, rules: tuple[NodeRule, ...]) -> Ints:
    """The weight of the workload's own soft rules that each row meets."""
    nodes = state.columns
    own = (rule for rule in rules if rule.weight and not rule.imposed_by)
    return sum(
        (satisfying(nodes, rule, EVERY_ROW) * rule.weight for rule in own), np.zeros(len(nodes), np.int64)
    )


class _Hopes:
    """Tells quickly which workloads prefer a node that has room. It holds until the state changes."""

    def __init__(self, state: State) -> None:
        self._state, self._row_of, self._room = state, state.columns.row_of, Room(state)
        self._preferences: dict[tuple[NodeRule, ...], tuple[Ints, int]] = {}
        self._known: dict[Hashable, bool] = {}

    def has_hope(self, workload: WorkloadRecord) -> bool:
        state, rules = self._state, workload.node_affinity
        if not (rules and workload.migratable and workload.node in self._row_of):
            return False
        if (known := self._preferences.get(rules)) is None:
            preference = _preference(state, rules)
            known = self._preferences[rules] = preference, int(preference[state.columns.open].max(initial=0))
        preference, best = known
        if (own := preference.item(self._row_of[workload.node])) >= best:
            return False
        need = need_of(state, workload, soft=True)
        if (hope := self._known.get((need, own))) is None:
            hope = self._known[need, own] = bool((self._room.meeting(need) & (preference > own)).any())
        return hope and not why_cannot_move(state, workload)


def _proposal(mover: Mover, skews: Skews, workload: WorkloadRecord) -> PlanMove | str:
    state, shape = mover.state, shape_of(workload)
    own, preference = state.columns.row_of[workload.node or ""], _preference(state, workload.node_affinity)
    excluded: dict[str, Mask] = {"that it does not prefer": preference <= preference[own]}
    if state.policy.consolidate:
        excluded["that are not in use"] = state.columns.population == 0
    excluded |= worsened(skews.changes(workload))
    with without_workload(state, workload.name):
        for words, weigher in _OTHER_WISHES.items():
            if (scores := weigher.scores(state.columns, shape, EVERY_ROW)) is not None:
                excluded[words] = scores < scores[own]
    rows = mover.destinations(workload, PREFERENCE, excluded)
    best = {"that it prefers less": preference == preference[rows].max(initial=0)}
    found = mover.proposal_alone(workload, Wish(PREFERENCE, _REASON, excluded, best, counting=False))
    if isinstance(found, PlanMove) and (state.backlog or state.policy.headroom):
        met = demand_met(state)
        with state.speculation():
            simulate_move(state, found)
            if demand_met(state) < met:
                return "that room is needed for waiting workloads or headroom"
    return found
