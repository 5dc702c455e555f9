"""Lets tenants take turns, in the order in which they may also take room from each other.

What is critical goes first, then what stays within its guarantee, and then the rest by priority. Among
equals the tenant that borrows the least goes first, and a project without a quota is a tenant by itself.
"""

import heapq
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, islice

from dunnage.engine.model.amounts import charge
from dunnage.engine.rules import gangs, quotas
from dunnage.engine.rules.quotas import Standing
from dunnage.engine.state import State
from dunnage.engine.usage.backlog import QueueKey
from dunnage_schemas.model import CRITICAL, Quota
from dunnage_schemas.records import WorkloadRecord

_Turn = tuple[int, int, float, QueueKey]
_CRITICAL, _GUARANTEED, _OWED, _BORROWING = range(4)
_LOOKAHEAD = 16


class _Standings:
    """Serves one pass, most of whose turns place nothing and so leave every standing as it was."""

    def __init__(self, state: State) -> None:
        self._state, self._fingerprint = state, 0
        self._known: dict[Hashable, Standing] = {}

    def of(self, workload: WorkloadRecord) -> Standing:
        state = self._state
        if self._fingerprint != (fingerprint := state.accounts.tenancy.fingerprint):
            self._fingerprint, self._known = fingerprint, {}
        need, has_room = max(1, gangs.lacking(state, workload)), workload.name in state.reservations_by_taker
        if (
            kind := (workload.project, charge(workload), need, has_room and workload.name)
        ) not in self._known:
            self._known[kind] = quotas.standing_of(state, [workload] * need)
        return self._known[kind]


def in_fair_order(state: State, queues: Iterable[Iterable[QueueKey]]) -> Iterator[QueueKey]:
    """Merge sorted queues, each of one project. What the caller places counts for the turns that follow."""
    by_tenant: dict[object, list[Iterable[QueueKey]]] = {}
    for queue in map(iter, queues):
        if (first := next(queue, None)) is None:
            continue
        workload = state.workloads[first.name]
        quota = quotas.quota_of(state, workload)
        by_tenant.setdefault(quota.name if quota else (workload.project,), []).append(chain([first], queue))
    lines = [heapq.merge(*own) for own in by_tenant.values()]
    if len(lines) == 1:
        yield from lines[0]
        return
    windows = [deque(islice(line, _LOOKAHEAD)) for line in lines]
    standings = _Standings(state)
    heads = [(_turn(state, window, standings), number) for number, window in enumerate(windows)]
    heapq.heapify(heads)
    while heads:
        _, number = heapq.heappop(heads)
        yield (window := windows[number]).popleft()
        window.extend(islice(lines[number], 1))
        if window:
            heapq.heappush(heads, (_turn(state, window, standings), number))


def _turn(state: State, window: deque[QueueKey], standings: _Standings) -> _Turn:
    """A tenant goes before other borrowers if a workload behind its first could evict them."""
    key = window[0]
    if (workload := _waiting(state, key)) is None or -key.negated_rank >= CRITICAL:
        return _CRITICAL, key.negated_rank, 0, key
    standing = standings.of(workload)
    if standing.is_guaranteed:
        return _GUARANTEED, key.negated_rank, standing.share_before, key
    if standing.quota is None and workload.project:
        alone = Quota(name=workload.project, projects=(workload.project,))
        return (
            _BORROWING,
            key.negated_rank,
            quotas.share_of(state, alone, quotas.used(state, alone, staying=True)),
            key,
        )
    later = (
        (each for key in window if (each := _waiting(state, key)) and each.preempts) if standing.quota else ()
    )
    kinds = {(each.requests, each.gang and each.gang.min): each for each in later}
    is_owed = any(standings.of(each).is_guaranteed for each in kinds.values())
    return _OWED if is_owed else _BORROWING, key.negated_rank, standing.share_before, key


def _waiting(state: State, key: QueueKey) -> WorkloadRecord | None:
    """A workload in the queue may have been placed with its gang meanwhile."""
    workload = state.workloads.get(key.name)
    return workload if workload and not workload.node else None
