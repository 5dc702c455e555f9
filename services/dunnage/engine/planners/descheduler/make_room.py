"""Makes room for a workload that has no destination, by moving others first."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import islice

import numpy as np
from msgspec.structs import replace

from dunnage.engine.model.amounts import charge, unmet
from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners.mover import Mover, left_before, oldest_first
from dunnage.engine.planners.moving_aside import CAUSE, moves_off
from dunnage.engine.rules.companions import beside, company_of
from dunnage.engine.rules.mobility import URGENT, why_unfit
from dunnage.engine.rules.reservations import without_workload
from dunnage.engine.scoring.node_rows import Mask
from dunnage.engine.state import State
from dunnage_schemas.proposals import PlanMove
from dunnage_schemas.quantities import NOTHING, Resources
from dunnage_schemas.records import WorkloadRecord

# For each workload, this many nodes are looked at.
_NODES_TO_CLEAR = 16
# Several moves are sought for this many kinds of workload.
_KINDS_TO_CLEAR_FOR = 4

# Gives the workloads that may leave a node.
_Blockers = Callable[[str], list[WorkloadRecord]]


def make_room(mover: Mover, stuck: Sequence[tuple[WorkloadRecord, str]]) -> WorkloadRecord | None:
    """Plan moves that free room for a stuck workload, and return that workload, which moves later.

    Only a workload that must leave is worth more than one move.
    """
    blockers = cache(partial(_may_leave, mover))
    if helped := _by_one_move(mover, stuck, blockers):
        return helped
    takers = filter(None, (_as_one(mover, workload, cause) for workload, cause in stuck if cause in URGENT))
    kinds = {shape_of(taker): taker for taker in takers}
    first = islice(kinds.values(), _KINDS_TO_CLEAR_FOR)
    return next((workload for workload in first if _by_several_moves(mover, workload, blockers)), None)


def _as_one(mover: Mover, workload: WorkloadRecord, cause: str) -> WorkloadRecord | None:
    """A workload with the size of its whole affinity group, if the members differ in nothing but size."""
    company = company_of(mover.state, workload)
    if len(company) == 1:
        return workload
    kinds = {shape_of(member)._replace(charge=NOTHING) for member in company}
    if len(kinds) > 1 or any(mover.why_not_now(member, cause) for member in company):
        return None
    total = sum((Counter(member.requests) for member in company), Counter[str]())
    return replace(beside(mover.state, workload, company), requests=Resources(total), group=None)


def _by_several_moves(mover: Mover, workload: WorkloadRecord, blockers: _Blockers) -> bool:
    """Clear the node that takes the fewest moves. Those beyond the budget are found again by a later pass."""
    state, ways = mover.state, list[list[PlanMove]]()

    def fits(node: str) -> bool:
        return why_unfit(state, workload, node, soft=False) is None

    for node in _short_of_room(mover, workload, soft=False):
        able = blockers(node)
        with state.speculation():
            if (moves := moves_off(mover, node, able, workload, partial(fits, node))) is not None:
                ways.append(moves)
    fewest = (replace(move, makes_room_for=workload.name) for move in min(ways, key=len, default=[]))
    return sum(mover.plan.attempt(state, move, mover.now) for move in fewest) > 0


def _by_one_move(
    mover: Mover, stuck: Sequence[tuple[WorkloadRecord, str]], blockers: _Blockers
) -> WorkloadRecord | None:
    state = mover.state
    for workload, cause in stuck:
        soft = cause not in URGENT
        for node in _short_of_room(mover, workload, soft, mover.kept_for_maintenance(cause)):
            for blocker in _large_enough(state, blockers(node), workload, node, soft):
                with without_workload(state, blocker.name):
                    if why_unfit(state, workload, node, soft=soft):
                        continue
                reason = f"{workload.name} needs its room on {node}"
                crowded = {"that is to be relieved": state.columns.named([workload.node])}
                proposal = mover.proposal(blocker, CAUSE, reason, crowded)
                if isinstance(proposal, PlanMove) and mover.plan.attempt(
                    state, replace(proposal, makes_room_for=workload.name), mover.now
                ):
                    return workload
    return None


def _short_of_room(
    mover: Mover, workload: WorkloadRecord, soft: bool, barred: Mask | None = None
) -> list[str]:
    """Nodes that refuse a workload for nothing but their load, those with the most room first."""
    state = mover.state
    with without_workload(state, workload.name):
        nodes, suited = state.columns, state.pipeline.rank(shape_of(workload)).suited
        suited = suited if barred is None else suited & ~barred
        left = left_before(state, workload) if soft else []
        rows = np.flatnonzero(suited & ~nodes.named([workload.node, *left, *mover.contended]))
    use = state.columns.use()[rows]
    if len(rows) > _NODES_TO_CLEAR:
        least = use <= np.partition(use, _NODES_TO_CLEAR)[_NODES_TO_CLEAR]
        rows, use = rows[least], use[least]
    ranked = sorted(zip(use.tolist(), map(nodes.name, rows.tolist()), strict=True))
    return [name for _, name in ranked[:_NODES_TO_CLEAR]]


def _may_leave(mover: Mover, node: str) -> list[WorkloadRecord]:
    free = (other for other in oldest_first(mover.state, node) if not mover.why_not_now(other, CAUSE))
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
