"""Bounds, by arithmetic alone, the room that a tenant's waiting workloads could get.

Under quotas, long queues wait while the fleet keeps changing, and any of them may be owed room at any time.
A bound rules most of them out, and most nodes for the rest, at a small part of the cost of a search.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import cached_property
from math import ceil, inf
from typing import NamedTuple

import numpy as np

from dunnage.engine.model.amounts import charge
from dunnage.engine.model.shape import Shape
from dunnage.engine.rules import evictions, freed_room, quotas
from dunnage.engine.rules.evictions import Claimant
from dunnage.engine.scoring.node_rows import Ints
from dunnage.engine.state import State
from dunnage.engine.usage.tenancy import Class, class_of
from dunnage_schemas.model import MAX_GANG, Quota
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import WorkloadRecord

_KEPT = 8


def is_plain(shape: Shape) -> bool:
    """Whether a workload of this shape needs its whole charge on whichever node it gets."""
    return not (shape.shared or shape.claims or shape.daemon)


class _Tenant(NamedTuple):
    """The classes that have something to lose under one quota, or under none."""

    quota: Quota | None
    classes: list[Class]
    lowest: int
    borrowed: dict[str, int]
    share: float


class Prey(NamedTuple):
    """Classes of one tenant from which a claimant might take something."""

    classes: tuple[Class, ...]
    # A resource, and the most of it that the tenant can lose before its share falls below the claimant's.
    limit: tuple[str, int] | None = None


class Outlook(NamedTuple):
    is_hopeless: bool
    # Whether a quota's max is in the way.
    is_over: bool


class Reach:
    """It holds only while the nodes and what each class has on them stay the same."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._rooms = freed_room.all_rooms(state)
        self._left: dict[str | None, dict[str, tuple[int, Quota]]] = {}
        self._room: dict[tuple[tuple[Prey, ...], str], Ints] = {}
        self._outlooks: dict[Hashable, Outlook] = {}

    @cached_property
    def _tenants(self) -> list[_Tenant]:
        state, by_project, by_quota = self._state, defaultdict(list), defaultdict[str, list[Class]](list)
        evictable = (each for classes in state.accounts.tenancy.evictable.values() for each in classes)
        for each in dict.fromkeys((*evictable, *map(class_of, self._rooms))):
            by_project[each.project].append(each)
        for project, classes in by_project.items():
            by_quota[min(state.quotas_by_project.of(project or ""), default="")] += classes
        tenants = []
        for name, classes in by_quota.items():
            quota, lowest = state.quotas.get(name), min(each.priority for each in classes)
            use = quotas.used(state, quota, staying=True) if quota else {}
            borrowed = quotas.borrowed(quota, use) if quota else {}
            share = quotas.share_of(state, quota, use) if quota and borrowed else 0
            tenants.append(_Tenant(quota, classes, lowest, borrowed, share))
        return tenants

    @cached_property
    def _lowest(self) -> float:
        """No claimant with this priority or less can take anything."""
        if any(tenant.quota is None or tenant.borrowed for tenant in self._tenants):
            return -inf
        return min((tenant.lowest for tenant in self._tenants), default=inf)

    def prey(self, claimant: Claimant) -> tuple[Prey, ...]:
        """It covers all that `evictions.may_take` would allow a claimant, and may cover more."""
        found = (self._prey_in(tenant, claimant) for tenant in self._tenants)
        return tuple(prey for prey in found if prey and prey.classes)

    def _prey_in(self, tenant: _Tenant, claimant: Claimant) -> Prey | None:
        ours, quota = claimant.standing, tenant.quota
        if ours.is_guaranteed and quota is not ours.quota and (quota is None or tenant.borrowed):
            return Prey(tuple(tenant.classes))
        by_share = quota is not ours.quota and ours.quota is not None and ours.share < tenant.share
        highest = claimant.priority if by_share else claimant.priority - 1
        if tenant.lowest > highest:
            return None
        classes = tuple(each for each in tenant.classes if each.priority <= highest)
        if tenant.lowest < claimant.priority or len(tenant.borrowed) > 1:
            return Prey(classes)
        ((name, borrowed),) = tenant.borrowed.items()
        most = ceil(borrowed * (1 - ours.share / tenant.share))
        return Prey(tuple(each for each in classes if each.charge.get(name, 0) <= most), (name, most))

    def slots(self, asked: Resources, prey: tuple[Prey, ...]) -> Ints:
        """For each row, how many workloads of one size it could take at most, once all the prey are gone."""
        slots = self._state.columns.present * MAX_GANG
        for name, amount in asked.items():
            if amount:
                slots = np.minimum(slots, self._room_without(prey, name) // amount)
        return slots

    def _room_without(self, prey: tuple[Prey, ...], resource: str) -> Ints:
        if (known := self._room.get((prey, resource))) is not None:
            return known
        state, nodes = self._state, self._state.columns
        column, gains = nodes.resource(resource), defaultdict[str | None, int](int)
        for classes, limit in prey:
            own = defaultdict[str, int](int)
            for each in classes:
                amount = each.charge.get(resource, 0)
                for node, count in (
                    state.accounts.tenancy.evictable.get(each.priority, {}).get(each, {}).items()
                ):
                    own[node] += amount * count
            for node, amount in own.items():
                gains[node] += min(amount, limit[1]) if limit and limit[0] == resource else amount
        rooms = (room for room in self._rooms if room.is_for_queue or class_of(room) in classes_of(prey))
        for occupant in (*map(state.workloads.__getitem__, state.flagged.of("ending")), *rooms):
            gains[occupant.node] += charge(occupant).get(resource, 0)
        free, row_of = (column.limit - column.reserved + column.set_aside).tolist(), nodes.row_of
        for name, amount in gains.items():
            if name in row_of:
                free[row_of[name]] += amount
        known = self._room[prey, resource] = np.maximum(np.array(free, np.int64), 0)
        return known

    def _limits_passed(self, first: WorkloadRecord, asked: Mapping[str, int], need: int) -> list[Quota]:
        if (left := self._left.get(first.project)) is None:
            left = self._left[first.project] = quotas.room_left(self._state, first, staying=True)
        return [quota for name, (room, quota) in left.items() if asked.get(name, 0) * need > max(room, 0)]

    def is_settled(self, shape: Shape, first: WorkloadRecord, waiting: int) -> bool:
        """Whether a shape's unschedulable workloads can get no room, and their reason is still true.

        `first` is the first of the `waiting` in their queue. A gang is judged only if all of it is there.
        """
        state, need = self._state, shape.gang.min if shape.gang else 1
        if first.name in state.reservations_by_taker or not is_plain(shape):
            return False
        if shape.gang:
            members = state.workloads_by_gang.of((first.project, shape.gang.name))
            if not need <= waiting == len(members) or any(map(state.reservations_by_taker.of, members)):
                return False
        outlook = self.outlook(first, shape.charge, need)
        return outlook.is_hopeless and outlook.is_over == (quotas.OVER in (first.reason or ""))

    def outlook(self, first: WorkloadRecord, asked: Resources, need: int = 1) -> Outlook:
        """For `need` workloads like the first, which is plain and has no reservation."""
        if (known := self._outlooks.get(key := (first.project, first.priority, asked, need))) is None:
            passed = self._limits_passed(first, asked, need)
            known = self._outlooks[key] = Outlook(self._is_hopeless(first, asked, need, passed), bool(passed))
        return known

    def _is_hopeless(self, first: WorkloadRecord, asked: Resources, need: int, passed: list[Quota]) -> bool:
        prey: tuple[Prey, ...] = ()
        if first.priority > self._lowest:
            prey = self.prey(evictions.claimant_of(self._state, [first] * need))
        if any(all(each.project not in quota.projects for each in classes_of(prey)) for quota in passed):
            return True
        return int(self.slots(asked, prey).sum()) < need


class Reaches:
    """Keeps the latest bounds of one state, since a full fleet keeps returning to the same use."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Reach] = {}

    def of(self, state: State) -> Reach:
        """Without quotas a bound is seldom asked for, and so is not worth the upkeep of a fingerprint."""
        if not state.quotas:
            return Reach(state)
        version = state.accounts.tenancy.fingerprint, state.generation("nodes", "policy", "quotas")
        reach = self._kept.pop(version) if version in self._kept else Reach(state)
        self._kept[version] = reach
        if len(self._kept) > _KEPT:
            del self._kept[next(iter(self._kept))]
        return reach


def classes_of(prey: tuple[Prey, ...]) -> set[Class]:
    return {each for tenant in prey for each in tenant.classes}
