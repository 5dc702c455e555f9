"""Finds standbys for some of a domain's workloads, also where the domain's other standbys must make way.

Domains do not compete for room, since only one fails at a time. So each is a packing problem of its own.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dunnage.engine.model.amounts import charge
from dunnage.engine.model.matching import is_among, tags_of
from dunnage.engine.rules import cover
from dunnage.engine.rules.cover import Holder
from dunnage.engine.scoring.node_rows import EVERY_ROW, RowNumbers
from dunnage.engine.state import State
from dunnage.engine.usage.devices import devices_needed
from dunnage.engine.usage.gangs import gang_of
from dunnage.engine.usage.standby import Domain, port_key
from dunnage_schemas.constraints import NAME_KEY
from dunnage_schemas.quantities import WHOLE
from dunnage_schemas.records import Standby, WorkloadRecord
from dunnage_schemas.reservations import Occupant

# At most this many standbys are packed together. Each tries the nodes that they have, and this many more.
_MOST_PACKED, _MORE_NODES = 24, 8
# Packing ends after this many tries, of which so many take as long as one step of an effort.
_MOST_TRIES, _TRIES_A_STEP = 2000, 40


@dataclass(slots=True)
class Effort:
    """Counts steps, each of which takes about as long as finding one standby."""

    spent: int = 0
    limit: int = 0

    def allow(self, steps: int) -> None:
        self.limit = self.spent + steps

    def spend(self, steps: int = 1) -> bool:
        """Returns whether that was still allowed."""
        self.spent += steps
        return self.spent <= self.limit


class _Item(NamedTuple):
    holder: Holder
    need: tuple[int, ...]
    # The rows that it may take, with the one that it has first.
    rows: list[int]
    # No two items that share one of these may have the same row.
    exclusive: frozenset[Hashable]


def simulate_covering(state: State, domain: Domain, holders: Sequence[Holder], effort: Effort) -> bool:
    """Give each holder a true standby for a domain, in the caller's speculation.

    The caller abandons the speculation if this fails.
    """
    left = []
    for holder in sorted(holders, key=partial(cover.precedence, state)):
        if not effort.spend():
            return False
        if not _may_shift(state, holder, domain):
            continue
        if not _settle(state, holder, domain, _node_of(cover.held(state, holder), domain)):
            left.append(holder)
    for holder in left:
        if not (_node_of(cover.held(state, holder), domain) or _regroup(state, holder, domain, effort)):
            return False
    left = [holder for holder in left if not _node_of(cover.held(state, holder), domain)]
    return not left or (len(left) <= _MOST_PACKED and _pack(state, domain, left, effort))


def _node_of(occupant: Occupant, domain: Domain) -> str | None:
    return next((each.node for each in occupant.standby if (each.key, each.domain) == domain), None)


def _may_shift(state: State, holder: Holder, domain: Domain) -> bool:
    """A standby stays if the workload is moving, or if other workloads would have to follow it."""
    occupant = cover.held(state, holder)
    if occupant.node not in state.nodes or cover.is_moving(state, occupant):
        return False
    rules = state.accounts.neighbours.rules_about(tags_of(occupant))
    is_followed = any(not (rule.apart or rule.weight) for rule, _ in rules)
    return not (is_followed and _node_of(occupant, domain))


def _store(state: State, holder: Holder, occupant: Occupant, key: str, standby: Standby | None) -> None:
    by_key = {each.key: each for each in occupant.standby} | {key: standby}
    in_order = (by_key.get(each) for each in cover.keys_for(state, occupant))
    state.put(*holder, replace(occupant, standby=tuple(filter(None, in_order))))


def _settle(state: State, holder: Holder, domain: Domain, wish: str | None) -> bool:
    """Give a holder the standby that it wishes for, or else the best one, or else none."""
    occupant = cover.held(state, holder)
    state.put(*holder, None)
    standby = cover.Search(state, occupant, occupant.node or "", domain[0]).standby([wish] if wish else [])
    _store(state, holder, occupant, domain[0], standby)
    return standby is not None


def _regroup(state: State, holder: Holder, domain: Domain, effort: Effort) -> bool:
    """Choose anew the standbys of all that must restart together with a holder, if there are any such."""
    fellows = [each for each in _fellows(state, cover.held(state, holder), domain) if each != holder]
    if not fellows:
        return True
    if not (all(_may_shift(state, each, domain) for each in fellows) and effort.spend(len(fellows))):
        return False
    for each in fellows:
        _store(state, each, cover.held(state, each), domain[0], None)
    return all(_settle(state, each, domain, None) for each in (*fellows, holder))


def _fellows(state: State, occupant: Occupant, domain: Domain) -> list[Holder]:
    """The members of its affinity group or its gang that have a standby for the domain."""
    members: list[WorkloadRecord] = []
    if occupant.group and occupant.group.policy == "affinity":
        members += (each for each in state.residents(occupant.node or "") if each.group == occupant.group)
    if occupant.gang and occupant.gang.topology_key and (gang := gang_of(occupant)):
        members += map(state.workloads.__getitem__, state.workloads_by_gang.of(gang))
    holders = {cover.holder_of(each) for each in members if _node_of(each, domain)}
    return sorted(holders, key=partial(cover.precedence, state))


def _pack(state: State, domain: Domain, lacking: Sequence[Holder], effort: Effort) -> bool:
    others = dict(islice(_others(state, domain, cover.held(state, lacking[0])), _MOST_PACKED - len(lacking)))
    holders = [*lacking, *others]
    if not (others and effort.spend(len(holders))):
        return False
    for holder in others:
        _store(state, holder, cover.held(state, holder), domain[0], None)
    nodes = state.columns
    resources = sorted({name for holder in holders for name in charge(cover.held(state, holder))})
    room = np.array([cover.room_for(nodes, domain, name, EVERY_ROW) for name in resources]).clip(0)
    roominess = (room / room.max(axis=1, keepdims=True).clip(1)).sum(axis=0)
    allowed, rows = {}, {nodes.row_of[node] for node in others.values()}
    for holder in holders:
        if not len(own := _allowed(state, holder, domain)):
            return False
        allowed[holder] = own[np.lexsort((nodes.name_order(own), -roominess[own]))].tolist()
        rows.update(allowed[holder][:_MORE_NODES])
    items = []
    for holder, own_rows in allowed.items():
        occupant, present = cover.held(state, holder), nodes.row_of.get(others.get(holder, ""))
        options = sorted((row for row in own_rows if row in rows), key=lambda row: row != present)
        need = tuple(_kept(state, name, charge(occupant).get(name, 0)) for name in resources)
        items.append(_Item(holder, need, options, frozenset(_exclusive(occupant))))
    packing = _Packing(items, {row: tuple(room[:, row].tolist()) for row in rows})
    is_found = packing.run()
    effort.spend(packing.tries // _TRIES_A_STEP)
    # The packing knows only some of the rules between workloads, so each standby is judged again.
    return is_found and all(
        _settle(state, holder, domain, nodes.name(packing.chosen[holder]))
        for holder in sorted(holders, key=partial(cover.precedence, state))
    )


def _allowed(state: State, holder: Holder, domain: Domain) -> RowNumbers:
    occupant = cover.held(state, holder)
    with state.speculation():
        state.put(*holder, None)
        return cover.Search(state, occupant, occupant.node or "", domain[0]).allowed(EVERY_ROW)


def _others(state: State, domain: Domain, lacking: Occupant) -> Iterator[tuple[Holder, str]]:
    """Yield the standbys that may make way, each with its node. First come those where `lacking` may go."""
    nodes, hosts = state.columns, state.accounts.standbys.needs.get(domain, {})
    suits = state.pipeline.fitting(cover.restart_shape(lacking))
    for node in sorted(hosts.keys() & nodes.row_of, key=lambda node: (not suits[nodes.row_of[node]], node)):
        for holder in sorted(cover.hosted(state, node)):
            occupant = cover.held(state, holder)
            if (
                _node_of(occupant, domain) == node
                and _may_shift(state, holder, domain)
                and not _is_bound(occupant)
            ):
                yield holder, node


def _is_bound(occupant: Occupant) -> bool:
    """Whether it must restart together with others."""
    if occupant.group and occupant.group.policy == "affinity":
        return True
    has_peers = any(not (rule.apart or rule.weight) for rule in occupant.peer_affinity)
    return has_peers or bool(occupant.gang and occupant.gang.topology_key)


def _kept(state: State, resource: str, amount: int) -> int:
    is_device = amount > 0 and resource in state.columns.device_resources
    return devices_needed(amount) * WHOLE if is_device else amount


def _exclusive(occupant: Occupant) -> Iterator[Hashable]:
    if (group := occupant.group) and group.policy == "anti-affinity" and group.max_per_node == 1:
        yield group.name
    yield from map(port_key, occupant.ports)
    for rule in occupant.peer_affinity:
        is_hard = rule.apart and not rule.weight and rule.topology_key == NAME_KEY
        if is_hard and is_among(rule.peers, tags_of(occupant)):
            yield rule


class _Packing:
    """Tries every way to give each item a row, with the fewest options and then the largest first."""

    def __init__(self, items: Sequence[_Item], room: dict[int, tuple[int, ...]]) -> None:
        totals = [max(sum(amounts), 1) for amounts in zip(*room.values(), strict=True)]

        def size(item: _Item) -> float:
            return sum(amount / total for amount, total in zip(item.need, totals, strict=True))

        self._items = sorted(items, key=lambda item: (len(item.rows), -size(item), item.holder))
        self._room, self._taken = room, dict.fromkeys(room, frozenset[Hashable]())
        self._takers = {row: tuple(row in item.rows for item in items) for row in room}
        self.chosen: dict[Holder, int] = {}
        self.tries = 0

    def run(self, first: int = 0) -> bool:
        if first == len(self._items):
            return True
        if not self._may_hold(self._items[first:]):
            return False
        item, seen = self._items[first], set[Hashable]()
        for row in item.rows:
            room, taken = self._room[row], self._taken[row]
            left = tuple(free - amount for free, amount in zip(room, item.need, strict=True))
            if (
                min(left) < 0
                or taken & item.exclusive
                or (likeness := (room, taken, self._takers[row])) in seen
            ):
                continue
            seen.add(likeness)
            self.tries += 1
            self._room[row], self._taken[row], self.chosen[item.holder] = left, taken | item.exclusive, row
            if self.tries <= _MOST_TRIES and self.run(first + 1):
                return True
            self._room[row], self._taken[row] = room, taken
        return False

    def _may_hold(self, items: Sequence[_Item]) -> bool:
        """Whether the rows that could still take the smallest need have the sum of all needs."""
        needs = list(zip(*(item.need for item in items), strict=True))
        least = list(map(min, needs))
        usable = [room for room in self._room.values() if all(map(int.__ge__, room, least))]
        return all(sum(room[place] for room in usable) >= sum(need) for place, need in enumerate(needs))
