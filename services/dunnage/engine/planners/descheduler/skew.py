"""Mends the hard spread rules that no longer hold, as after a zone's outage.

A workload goes from the fullest domain to the emptiest that can take it, which needs the fewest moves. Each
move lowers one rule's excess and raises no other's, so the mending ends.
"""

from collections.abc import Hashable, Iterator
from functools import cache, cached_property, partial

import numpy as np

from dunnage.engine.model.amounts import charge, is_leaving
from dunnage.engine.model.matching import PeersIndex, is_among, tags_of
from dunnage.engine.model.shape import shape_of, terms_of
from dunnage.engine.planners.descheduler.rationing import Ration
from dunnage.engine.planners.mover import NO_DESTINATION, Mover, age_of
from dunnage.engine.planners.together import Wish
from dunnage.engine.rules.disruption_budget import over_budget
from dunnage.engine.scoring.node_rows import Ints, Mask
from dunnage.engine.scoring.steps.topology import SpreadCount, spread_counts
from dunnage.engine.state import State
from dunnage_schemas.constraints import NAME_KEY, Spread
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import WorkloadRecord

_CAUSE = "spread"
# A rule is left as it is for this pass once so many of its workloads have found no destination.
_TO_TRY = 8


class Skew:
    """One hard rule, as the workloads that share it and count the same nodes for it see it."""

    def __init__(self, state: State, rule: Spread, holders: list[WorkloadRecord]) -> None:
        self._state, self.rule, self.holders = state, rule, holders

    def count(self) -> SpreadCount:
        counts = spread_counts(self._state.columns, shape_of(self.holders[0]), soft=False)
        return next(count for count in counts if count.rule == self.rule)

    def _ceiling(self, peers: Ints) -> int:
        """The most that a domain may have, given the peers in each of those that count."""
        return self.rule.max_skew + (int(peers.min()) if len(peers) >= self.rule.min_domains else 0)

    def _excess(self, peers: Ints) -> int:
        return int((peers - self._ceiling(peers)).clip(0).sum())

    def is_broken(self) -> bool:
        count = self.count()
        return self._excess(count.peers[count.domains]) > 0

    def can_be_undone(self) -> bool:
        """Whether emptying a node could break it: it counts no closed node, or binds only some peers."""
        count, peers = self.count(), self.rule.peers
        bound = sum(bool(each.node) and is_among(peers, tags_of(each)) for each in self.holders)
        return self.rule.tolerated_only or int(count.peers[count.domains].sum()) > bound

    def peers_by_row(self) -> tuple[Ints, int]:
        """The peers in each row's domain, or none if the row does not count, and the most allowed."""
        count, of_row = self.count(), self._state.columns.domains(self.rule.topology_key).of_row
        return count.peers[of_row] * count.counted, self._ceiling(count.peers[count.domains])

    def change(self, source: int) -> Ints:
        """By how much the rule's excess grows if one of its peers moves from this row to each other."""
        count, of_row = self.count(), self._state.columns.domains(self.rule.topology_key).of_row
        before, peers = self._excess(count.peers[count.domains]), count.peers.copy()
        peers[of_row[source]] -= count.counted[source]
        without = self._excess(peers[count.domains])
        after = without + (peers >= self._ceiling(peers[count.domains]))
        if len(count.domains):
            # Only an arrival in the emptiest domain can raise the ceiling.
            emptiest = count.domains[peers[count.domains].argmin()]
            peers[emptiest] += 1
            after[emptiest] = self._excess(peers[count.domains])
        return np.where(count.counted, after[of_row], without) - before


class Skews:
    """All the hard spread rules of a fleet, for one pass."""

    def __init__(self, state: State) -> None:
        self._state = state

    @cached_property
    def every(self) -> list[Skew]:
        alike: dict[Hashable, list[WorkloadRecord]] = {}
        for workload in self._state.workloads.values():
            if workload.spread and not workload.ending:
                key = (
                    workload.spread,
                    terms_of(workload.selector),
                    workload.node_affinity,
                    workload.tolerations,
                )
                alike.setdefault(key, []).append(workload)
        ordered = sorted(alike.values(), key=lambda holders: min(holder.name for holder in holders))
        return [Skew(self._state, rule, held) for held in ordered for rule in held[0].spread if not rule.soft]

    @cached_property
    def _by_peers(self) -> PeersIndex[Skew]:
        index = PeersIndex[Skew]()
        for skew in self.every:
            index.set_member(skew, skew.rule.peers, True)
        return index

    def counting(self, workload: WorkloadRecord) -> list[Skew]:
        """The rules that have a workload among their peers."""
        return list(self._by_peers.concerning(tags_of(workload)))

    def changes(self, workload: WorkloadRecord) -> dict[Skew, Ints]:
        source = self._state.columns.row_of[workload.node or ""]
        return {skew: skew.change(source) for skew in self.counting(workload)}


def worsened(changes: dict[Skew, Ints]) -> dict[str, Mask]:
    """The exclusion of the rows where a workload would add to some rule's excess."""
    masks = [change > 0 for change in changes.values()]
    return {"that would skew another spread": np.logical_or.reduce(masks)} if masks else {}


def mend_skews(mover: Mover, skews: Skews) -> None:
    """Rules with few domains come first, since a move between zones can mend a skew among nodes as well."""
    ration = Ration(mover)
    settled = (skew for skew in skews.every if not any(_is_coming(mover, each) for each in skew.holders))
    broken = sorted(filter(Skew.is_broken, settled), key=lambda skew: len(skew.count().domains))
    for skew in ration.serve(broken, _TO_TRY):
        while not mover.budget_is_used and _mend_by_one(mover, skews, skew, ration):
            pass


def _is_coming(mover: Mover, workload: WorkloadRecord) -> bool:
    """Whether it may soon be placed, and so mend its rule. Another scheduler does not say that it gave up."""
    is_overdue = workload.foreign and mover.now - workload.arrived_at > mover.state.policy.moves.patience
    return workload.state == "pending" and not is_overdue


def _mend_by_one(mover: Mover, skews: Skews, skew: Skew, ration: Ration) -> bool:
    """Plan one move, or note why the first in line cannot move. Waiting for the budget is no obstacle."""
    state, key, tried = mover.state, skew.rule.topology_key, 0
    reason = f"its spread over {'nodes' if key == NAME_KEY else key} is skewed"
    obstacles: dict[str, str] = {}
    for workload in _in_excess(state, skews, skew):
        if over_budget(state, workload):
            return False
        obstacle = mover.why_not_alone(workload, _CAUSE)
        if not obstacle:
            found = mover.proposal_alone(workload, _wish(mover, skews, skew, workload, reason))
            if not isinstance(found, str):
                return mover.plan.attempt(state, found, mover.now)
            obstacle, tried = f"{NO_DESTINATION}: {found}", tried + 1
            ration.spend()
        obstacles = obstacles or {workload.name: obstacle}
        if tried == _TO_TRY:
            break
    for name, obstacle in obstacles.items():
        mover.plan.obstacles.setdefault(
            ("workload", name), f"{name} should move because {reason}, but {obstacle}"
        )
    return False


def _in_excess(state: State, skews: Skews, skew: Skew) -> Iterator[WorkloadRecord]:
    """Those of the fullest domain come first, and then those that other rules can spare most.

    Then come the smallest, which leave the most room for further moves, and of those the newest.
    """
    row_of, (peers, ceiling) = state.columns.row_of, skew.peers_by_row()
    current = (state.workloads[holder.name] for holder in skew.holders)
    rows = {each.name: row_of[each.node] for each in current if each.node in row_of and not is_leaving(each)}
    over = [state.workloads[name] for name, row in rows.items() if peers[row] > ceiling]
    over = [workload for workload in over if is_among(skew.rule.peers, tags_of(workload))]
    if over:
        crowding = np.sum([other.peers_by_row()[0] for other in skews.counting(min(over, key=age_of))], 0)
        size = cache(partial(_size, state))
        yield from sorted(
            sorted(over, key=age_of, reverse=True),
            key=lambda each: (-peers[rows[each.name]], -crowding[rows[each.name]], size(charge(each))),
        )


def _size(state: State, asked: Resources) -> float:
    """The shares of the largest node, summed over the resources."""
    nodes, amounts = state.columns, asked.items()
    return sum(amount / max(int(nodes.resource(name).limit.max()), 1) for name, amount in amounts)


def _wish(mover: Mover, skews: Skews, skew: Skew, workload: WorkloadRecord, reason: str) -> Wish:
    state, changes, peers = mover.state, skews.changes(workload), skew.peers_by_row()[0]
    excluded = {"that would not help": changes[skew] >= 0, **worsened(changes)}
    if state.policy.consolidate and skew.can_be_undone():
        excluded["that are not in use"] = state.columns.population == 0
    rows = mover.destinations(workload, _CAUSE, excluded)
    for worth in (peers, np.sum(list(changes.values()), 0)) if rows.any() else ():
        rows = rows & (worth == worth[rows].min())
    return Wish(_CAUSE, reason, excluded, {"in a fuller domain": rows}, counting=False)
