"""Decides from failed moves when to try again, and which destinations to try first.

A platform seldom says whether it refused the workload, the destination or the way between them. So a failure
holds back only its own workload, and never for good. To other workloads it is only a reason to prefer another
destination. All of this is read from the moves in the state, so it survives restarts and ages out with them.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from functools import cached_property
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dunnage.engine.model.amounts import planned_in
from dunnage.engine.rules.mobility import history, in_order
from dunnage.engine.scoring.node_rows import EVERY_ROW
from dunnage.engine.state import State
from dunnage_schemas.records import Move, NodeRecord, WorkloadRecord

# A number for each row, or a mask. A move prefers the rows with the lowest, and the words describe the rest.
Penalties = dict[str, NDArray[Any]]

# A workload that must leave gets this many tries between two waits. Those that fail on one node share theirs.
_TRIES, _TRIES_PER_NODE = 3, 6
_SHORTEST_WAIT, _LONGEST_WAIT = timedelta(seconds=1), timedelta(hours=4)
# A workload that waits for a restart is down, so its waits are short.
_FIRST_RESTART_WAIT, _LONGEST_RESTART_WAIT = timedelta(seconds=10), timedelta(minutes=10)
# One workload's failure may be its own fault. This many point to the destination.
_ENOUGH_FAILURES = 2


class BackOff(NamedTuple):
    """The failed moves in a row that make a workload wait, oldest first, and the end of its wait."""

    failures: list[Move]
    until: datetime


def back_off(state: State, workload: WorkloadRecord, *, urgent: bool) -> BackOff | None:
    """A workload waits a cool-down after its first round of tries, and twice as long after each further one.

    A round is one try unless the move is `urgent`. After the first round, it also ends with a try at a
    destination that had refused before, since that means that no other is left.
    """
    source = state.nodes.get(workload.node or "")
    forgiven = source.drain.retries_after if source and source.drain else 0
    past = history(state, workload.name)
    failures = [move for move in _failed_in_a_row(past) if planned_in(move.id) > forgiven]
    if not failures or (last := failures[-1]).finished_at is None:
        return None
    departures = _moves_from(state, last.source)
    # A neighbour that has found a new way out ends the wait.
    if _reached_after(departures, last) - {move.to for move in past}:
        return None
    sharers = {move.holder for move in _failed_in_a_row(departures) if planned_in(move.id) > forgiven}
    allowed = min(_TRIES, ceil(_TRIES_PER_NODE / max(len(sharers), 1))) if urgent else 1
    rounds, tries, refused = 0, 0, set()
    for move in failures:
        tries += 1
        if tries == allowed or (rounds and move.to in refused):
            rounds, tries = rounds + 1, 0
        refused.add(move.to)
    if tries:
        return None
    cool_down = state.policy.moves.cool_down
    doubled = max(min(cool_down, _LONGEST_WAIT), _SHORTEST_WAIT) * 2 ** min(rounds - 1, 20)
    return BackOff(failures, last.finished_at + max(cool_down, min(doubled, _LONGEST_WAIT)))


def failed_restarts(state: State, workload: WorkloadRecord) -> list[Move]:
    return [move for move in _failed_in_a_row(history(state, workload.name)) if move.method == "restart"]


def restart_back_off(state: State, workload: WorkloadRecord) -> BackOff | None:
    """The first tries follow each other at once. After that each wait is twice as long as the one before."""
    failures = failed_restarts(state, workload)
    if len(failures) < _TRIES or (ended := failures[-1].finished_at) is None:
        return None
    doubled = _FIRST_RESTART_WAIT * 2 ** min(len(failures) - _TRIES, 20)
    return BackOff(failures, ended + min(doubled, _LONGEST_RESTART_WAIT))


def _failed_in_a_row(moves: Iterable[Move]) -> list[Move]:
    """The moves that have failed since the last one that succeeded."""
    failed: list[Move] = []
    for move in moves:
        if move.state == "succeeded":
            failed.clear()
        elif move.state == "failed":
            failed.append(move)
    return failed


def _moves_at(state: State, node: str) -> Iterator[Move]:
    return map(state.moves.__getitem__, state.moves_by_node.of(node))


def _moves_from(state: State, node: str) -> list[Move]:
    return in_order(move for move in _moves_at(state, node) if move.source == node)


def _reached_after(moves: Iterable[Move], failure: Move) -> set[str]:
    """The destinations that these moves first reached after the failure had ended."""
    first: dict[str, Move] = {}
    for move in moves:
        if move.state == "succeeded":
            first.setdefault(move.to, move)
    moment = failure.finished_at, planned_in(failure.id)
    return {to for to, move in first.items() if (move.finished_at, planned_in(move.id)) > moment}


class FailureHistory:
    """Ranks destinations by what became of earlier moves. No move may end while it is in use."""

    def __init__(self, state: State) -> None:
        self._state = state

    def of(self, workload: WorkloadRecord) -> tuple[Penalties, Penalties]:
        """The penalties that rest on evidence, and mere hints. In each, the weightiest is first."""
        state, nodes = self._state, self._state.columns
        if "failed" not in state.moves_by_state or workload.node is None:
            return {}, {}
        own = Counter(move.to for move in history(state, workload.name) if move.state == "failed")
        evidence: Penalties = {"that have refused it": nodes.by_row(own)}
        hints: Penalties = {"that moves from several nodes have failed to reach": nodes.named(self._broken)}
        departures = _moves_from(state, workload.node)
        if not (failed := [move for move in departures if move.state == "failed"]):
            return evidence, hints
        routes: dict[str, list[Move]] = {}
        for move in departures:
            routes.setdefault(move.to, []).append(move)
        refused = {to: len({move.holder for move in _failed_in_a_row(moves)}) for to, moves in routes.items()}
        closed = {to: count for to, count in refused.items() if count >= _ENOUGH_FAILURES}
        evidence["that have refused several of its neighbours"] = nodes.by_row(closed)
        reached = {move.to for move in departures if move.state == "succeeded"} - closed.keys()
        under_way = Counter(move.to for move in departures if move.finished_at is None)
        # Workloads that search at once try different nodes.
        tried = {to: count + under_way[to] for to, count in refused.items() if to not in reached}
        hints["that a neighbour has tried"] = nodes.by_row(tried)
        if len(failed) >= _ENOUGH_FAILURES:
            hints["that no neighbour has reached"] = ~nodes.named(reached)
            refusers = {move.to for move in failed} - reached
            hints["like those that have refused"] = self._likeness(workload.node, refusers)
        return evidence, hints

    @cached_property
    def _broken(self) -> list[str]:
        """The nodes that moves from several others have failed to reach, since one last arrived."""
        state = self._state

        def sources(node: str) -> set[str]:
            arrivals = in_order(move for move in _moves_at(state, node) if move.to == node)
            return {move.source for move in _failed_in_a_row(arrivals)}

        suspects = {state.moves[move_id].to for move_id in state.moves_by_state.of("failed")}
        return [node for node in suspects if len(sources(node)) >= _ENOUGH_FAILURES]

    def _likeness(self, source: str, refusers: set[str]) -> NDArray[np.int8]:
        """In how many labels and traits each row differs from the source, of those in which a refuser does.

        What a platform does not report, such as which nodes can reach each other, often goes with those.
        """
        records = self._state.nodes
        usual = _features(records[source]) if source in records else frozenset()
        suspect = frozenset().union(*(_features(records[name]) ^ usual for name in refusers & records.keys()))
        return self._state.columns.of_nodes(
            ("likeness", usual, suspect), lambda node: len((_features(node) ^ usual) & suspect), EVERY_ROW
        )


def _features(node: NodeRecord) -> frozenset[object]:
    return frozenset((*node.labels.items(), *node.traits))


def exclusions(fitting: NDArray[np.bool_], barred: Penalties, avoided: Penalties) -> Penalties:
    """The rows to exclude: all `barred` ones, and then for each of `avoided` all but the best that remain."""
    excluded, left = dict(barred), fitting & ~np.logical_or.reduce(list(barred.values()))
    for words, penalties in avoided.items() if left.any() else ():
        worse = penalties > penalties[left].min()
        excluded[words], left = worse, left & ~worse
    return excluded
