"""Makes room for a workload that has no destination, by moving another one first."""

from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from dunnage.engine.model.amounts import charge, unmet
from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners.mover import Mover, left_before, oldest_first
from dunnage.engine.rules.mobility import URGENT, why_unfit
from dunnage.engine.rules.reservations import without_workload
from dunnage.engine.state import State
from dunnage_schemas.proposals import PlanMove
from dunnage_schemas.records import WorkloadRecord

_CAUSE = "make-room"
# For each workload, this many nodes are looked at.
_NODES_TO_CLEAR = 16


def make_room(mover: Mover, stuck: Iterable[tuple[WorkloadRecord, str]]) -> WorkloadRecord | None:
    """Plan one move that frees room for a stuck workload, and return that workload, which moves later."""
    state = mover.state
    blockers: dict[str, list[WorkloadRecord]] = {}
    for workload, cause in stuck:
        soft = cause not in URGENT
        for node in _short_of_room(mover, workload, soft):
            if node not in blockers:
                blockers[node] = _may_leave(mover, node)
            for blocker in _large_enough(state, blockers[node], workload, node, soft):
                with without_workload(state, blocker.name):
                    if why_unfit(state, workload, node, soft=soft):
                        continue
                reason = f"{workload.name} needs its room on {node}"
                crowded = {"that is to be relieved": state.columns.named([workload.node])}
                proposal = mover.proposal(blocker, _CAUSE, reason, crowded)
                if isinstance(proposal, PlanMove) and mover.plan.attempt(
                    state, replace(proposal, makes_room_for=workload.name), mover.now
                ):
                    return workload
    return None


def _short_of_room(mover: Mover, workload: WorkloadRecord, soft: bool) -> list[str]:
    """Nodes that refuse a workload for nothing but their load, those with the most room first."""
    state = mover.state
    with without_workload(state, workload.name):
        nodes, suited = state.columns, state.pipeline.rank(shape_of(workload)).suited
        left = left_before(state, workload) if soft else []
        rows = np.flatnonzero(suited & ~nodes.named([workload.node, *left, *mover.contended]))
    use = state.columns.use()[rows]
    if len(rows) > _NODES_TO_CLEAR:
        least = use <= np.partition(use, _NODES_TO_CLEAR)[_NODES_TO_CLEAR]
        rows, use = rows[least], use[least]
    ranked = sorted(zip(use.tolist(), map(nodes.name, rows.tolist()), strict=True))
    return [name for _, name in ranked[:_NODES_TO_CLEAR]]


def _may_leave(mover: Mover, node: str) -> list[WorkloadRecord]:
    free = (other for other in oldest_first(mover.state, node) if not mover.why_not_now(other, _CAUSE))
    return [other for other in free if not mover.room.is_short(node, [other], soft=True)]


def _large_enough(
    state: State, blockers: list[WorkloadRecord], workload: WorkloadRecord, node: str, soft: bool
) -> list[WorkloadRecord]:
    """The blockers whose leaving would free as much as the node lacks."""
    nodes = state.columns
    row = nodes.row_of[node]
    for name, amount in charge(workload).items() if blockers else ():
        column = nodes.resource(name)
        lacking = column.reserved.item(row) - column.limit.item(row) + amount
        if soft and not workload.ballast:
            lacking = max(lacking, column.load.item(row) - column.watermark.item(row) + amount)
        if amount and lacking > 0:
            freed = ((other, charge(other).get(name, 0) + unmet(other).get(name, 0)) for other in blockers)
            blockers = [other for other, room in freed if room >= lacking]
    return blockers
