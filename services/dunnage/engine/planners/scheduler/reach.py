"""Bounds, by arithmetic alone, the room that a tenant's waiting workloads could get.

Under quotas, long queues wait while the fleet keeps changing, and any of them may be owed room at any time.
A bound rules most of them out, and most nodes for the rest, at a small part of the cost of a search.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import cached_property
from math import ceil
from typing import NamedTuple

import numpy as np

from dunnage.engine.model.amounts import charge
from dunnage.engine.model.shape import Shape
from dunnage.engine.rules import evictions, freed_room, quotas
from dunnage.engine.rules.evictions import Claimant
from dunnage.engine.rules.freed_room import Precedence
from dunnage.engine.scoring.node_rows import Ints
from dunnage.engine.state import State
from dunnage.engine.usage.backlog import queue_key
from dunnage.engine.usage.tenancy import Class, class_of
from dunnage_schemas.model import CRITICAL, MAX_GANG, Quota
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
    # The classes that its guarantee does not shield from other tenants.
    exposed: list[Class]
    # Those of which it could lose one and still have a guarantee, each with the share that would be left.
    spare: dict[Class, float]


class Prey(NamedTuple):
    """Classes of one tenant from which a claimant might take something."""

    classes: tuple[Class, ...]
    # Resources, each with the most of it that the tenant can lose to the claimant.
    limits: tuple[tuple[str, int], ...] = ()


class Outlook(NamedTuple):
    is_hopeless: bool
    # Whether a quota's max is in the way.
    is_over: bool
    claimant: Claimant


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
        return [_tenant(state, state.quotas.get(name), classes) for name, classes in by_quota.items()]

    def prey(self, claimant: Claimant) -> tuple[Prey, ...]:
        """It covers all that `evictions.may_take` would allow a claimant, and may cover more."""
        found = (self._prey_in(tenant, claimant) for tenant in self._tenants)
        return tuple(prey for prey in found if prey.classes)

    def _prey_in(self, tenant: _Tenant, claimant: Claimant) -> Prey:
        ours, quota, priority = claimant.standing, tenant.quota, claimant.priority
        if quota is None and ours.is_guaranteed:
            return Prey(tuple(each for each in tenant.classes if each.priority <= priority))
        if quota is None or quota is ours.quota or priority >= CRITICAL:
            return Prey(tuple(each for each in tenant.classes if each.priority < priority))
        if ours.is_guaranteed:
            return Prey(tuple(tenant.exposed))
        by_share = ours.quota is not None and ours.share < tenant.share
        classes = tuple(
            each
            for each, left in tenant.spare.items()
            if each.priority < priority or (by_share and each.priority == priority and ours.share <= left)
        )
        if not classes:
            return Prey(())
        limits = {
            name: tenant.borrowed.get(name, 0) for name in quota.guaranteed if len(quota.guaranteed) == 1
        }
        if tenant.lowest >= priority and len(tenant.borrowed) == 1:
            ((name, borrowed),) = tenant.borrowed.items()
            limits[name] = ceil(borrowed * (1 - ours.share / tenant.share))
        return Prey(classes, tuple(limits.items()))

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
        for classes, limits in prey:
            most = dict(limits).get(resource)
            own = defaultdict[str, int](int)
            for each in classes:
                amount = each.charge.get(resource, 0)
                for node, count in (
                    state.accounts.tenancy.evictable.get(each.priority, {}).get(each, {}).items()
                ):
                    own[node] += amount * count
            for node, amount in own.items():
                gains[node] += amount if most is None else min(amount, most)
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

    def is_settled(
        self, shape: Shape, first: WorkloadRecord, waiting: int, holder: Precedence | None
    ) -> bool:
        """Whether a shape's unschedulable workloads can get no room, and their reason is still true.

        `first` is the first of the `waiting` in their queue. A gang is judged only if all of it is there.
        `holder` is the precedence of the unit for which the queue keeps room.
        """
        state, need = self._state, shape.gang.min if shape.gang else 1
        if first.name in state.reservations_by_taker or not is_plain(shape):
            return False
        if shape.gang:
            members = state.workloads_by_gang.of((first.project, shape.gang.name))
            if not need <= waiting == len(members) or any(map(state.reservations_by_taker.of, members)):
                return False
        outlook = self.outlook(first, shape.charge, need)
        if not outlook.is_hopeless or outlook.is_over != (quotas.OVER in (first.reason or "")):
            return False
        if state.policy.queue.hold_after is None or outlook.is_over:
            return True
        return holder is not None and holder <= freed_room.precedence(outlook.claimant, queue_key(first))

    def outlook(self, first: WorkloadRecord, asked: Resources, need: int = 1) -> Outlook:
        """For `need` workloads like the first, which is plain and has no reservation."""
        if (known := self._outlooks.get(key := (first.project, first.priority, asked, need))) is None:
            passed = self._limits_passed(first, asked, need)
            claimant = evictions.claimant_of(self._state, [first] * need)
            prey = self.prey(claimant)
            is_capped = any(
                all(each.project not in quota.projects for each in classes_of(prey)) for quota in passed
            )
            is_hopeless = is_capped or int(self.slots(asked, prey).sum()) < need
            known = self._outlooks[key] = Outlook(is_hopeless, bool(passed), claimant)
        return known


def _tenant(state: State, quota: Quota | None, classes: list[Class]) -> _Tenant:
    """A class may go with a gang that holds other resources, so each test looks at all that is guaranteed."""
    lowest = min(each.priority for each in classes)
    if quota is None:
        return _Tenant(None, classes, lowest, {}, 0, classes, {})
    use, owed = quotas.used(state, quota, staying=True), quota.guaranteed
    borrowed, exposed, spare = quotas.borrowed(quota, use), [], {}
    for each in classes:
        is_named = any(each.charge.get(name) for name in owed)
        if is_named and borrowed.keys().isdisjoint(owed):
            continue
        exposed.append(each)
        left = {name: amount - each.charge.get(name, 0) for name, amount in use.items()}
        if not is_named or any(left.get(name, 0) >= amount for name, amount in owed.items()):
            spare[each] = quotas.share_of(state, quota, left)
    return _Tenant(quota, classes, lowest, borrowed, quotas.share_of(state, quota, use), exposed, spare)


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
