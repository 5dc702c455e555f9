"""Scale-up: seats waiting workloads and headroom on real nodes, on those on their way, then on new ones."""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime

import numpy as np
from msgspec.structs import asdict, replace

from dunnage.engine.planners import Plan
from dunnage.engine.planners.autoscaler.expanders import Option, choose
from dunnage.engine.planners.headroom import IMAGINED, seat, slots, waiting
from dunnage.engine.planners.overcommit import mapped_ratios, plan_overcommit
from dunnage.engine.planners.vacating import SAVERS, held_closed
from dunnage.engine.rules.judge import attempt
from dunnage.engine.rules.placements import placed_on
from dunnage.engine.shape import Shape, shape_of
from dunnage.engine.sizing import (
    launched,
    lost_machines,
    members,
    naming_labels,
    size_of,
    standstill,
    timers_of,
)
from dunnage.engine.state import State
from dunnage_schemas.model import Template
from dunnage_schemas.proposals import Resize
from dunnage_schemas.quantities import WHOLE
from dunnage_schemas.records import NodeRecord, PoolRecord, WorkloadRecord

_NODES_AT_ONCE = 64


def give_up_launches(state: State, plan: Plan, now: datetime) -> None:
    """Restore the size of a pool whose launches failed or are overdue, which also makes it back off."""
    for name, pool in sorted(state.pools.items()):
        timeout = timers_of(state, pool).provision_timeout
        lost = sum(pool.launches_failed or now - asked > timeout for asked in pool.launches)
        machines = tuple(lost_machines(state, pool, now))
        if lost or machines:
            reason = (
                f"launching failed: {pool.error}"
                if pool.launches_failed
                else "new nodes did not register in time"
            )
            size = size_of(state, pool)
            plan.attempt(
                state, Resize(pool=name, size=size, abandon=lost, machines=machines, reason=reason), now
            )


class Growth:
    """One pass. With `overcommitting`, new nodes are expected to get the ratios that the policy maps."""

    def __init__(self, state: State, now: datetime, *, overcommitting: bool) -> None:
        self._state, self._now, self._overcommitting = state, now, overcommitting
        self._pools = [pool for _, pool in sorted(state.pools.items())]
        self._sizes = {pool.name: size_of(state, pool) for pool in self._pools}
        self._added: Counter[str] = Counter()
        self._imagined = 0
        # A label that holds some node's own name is expected to hold each new node's.
        self._naming = naming_labels(state.nodes.values())
        # What counts toward the fleet's limits: real nodes, and launches.
        self._offers: list[Template] = [node for node in state.nodes.values() if not node.removing]
        self._offers += [pool.template for pool in self._pools for _ in (*pool.launches, *pool.unjoined)]

    @staticmethod
    def is_called_for(state: State) -> bool:
        """Whether anything waits, or a pool may be below its minimum."""
        if state.backlog or state.policy.headroom:
            return bool(state.pools)
        return any(pool.min and size_of(state, pool) < pool.min for pool in state.pools.values())

    def add_to(self, plan: Plan) -> None:
        state, reasons = self._state, {}
        for pool in self._pools:
            if lacking := min(max(0, pool.min - self._sizes[pool.name]), self._allowance(pool)[0]):
                self._add(pool, lacking)
                reasons[pool.name] = f"it is below its minimum of {pool.min}"
        if needy := waiting(state) + slots(state, self._now):
            with state.speculation():
                left = self._seat_on_what_is_coming(needy)
                while option := self._best(
                    left, {pool.name: self._allowance(pool)[0] for pool in self._pools}
                ):
                    self._add(option.pool, option.nodes)
                    reasons[option.pool.name] = _need(option.helped)
                    left = self._take(option, left)
                self._explain(left, plan)
        for name, count in self._added.items():
            plan.attempt(
                state, Resize(pool=name, size=self._sizes[name], add=count, reason=reasons[name]), self._now
            )

    def _seat_on_what_is_coming(self, needy: list[WorkloadRecord]) -> list[WorkloadRecord]:
        state = self._state
        # A node that is only being emptied to save cost is reopened for whatever needs it.
        for node in (node for by in SAVERS for node in held_closed(state, by)):
            state.put("nodes", node.name, replace(node, drain=None))
        overcommitting = self._overcommitting and state.policy.overcommit
        for action in plan_overcommit(state, self._now).actions if overcommitting else ():
            attempt(state, action, self._now)
        left = seat(state, needy)
        coming = {pool.name: self._coming(pool) for pool in self._pools} if left else {}
        while option := self._best(left, coming):
            coming[option.pool.name] -= option.nodes
            left = self._take(option, left)
        return left

    def _coming(self, pool: PoolRecord) -> int:
        timeout = timers_of(self._state, pool).provision_timeout
        since = (*pool.unjoined.values(), *(node.joining_since for node in members(self._state, pool.name)))
        joining = sum(asked is not None and self._now - asked <= timeout for asked in since)
        return len(pool.launches) + joining + self._added[pool.name]

    def _add(self, pool: PoolRecord, count: int) -> None:
        self._added[pool.name] += count
        self._offers += [pool.template] * count

    def _allowance(self, pool: PoolRecord) -> tuple[int, str]:
        """How many more nodes a pool may have, and what sets that bound."""
        if hindrance := standstill(self._state, pool, self._now):
            return 0, hindrance
        if pool.back_off_until and self._now < pool.back_off_until:
            return 0, f"it is backing off ({pool.error})"
        rules = self._state.policy.autoscaler
        bounds = [
            (
                pool.max - self._sizes[pool.name] - self._added[pool.name],
                f"it is at its maximum of {pool.max}",
            )
        ]
        if rules.max_nodes is not None:
            bounds.append(
                (rules.max_nodes - len(self._offers), f"the fleet is at its limit of {rules.max_nodes} nodes")
            )
        for name, limit in rules.max_resources.items():
            if each := _offered(pool.template, name):
                left = limit - sum(_offered(offer, name) for offer in self._offers)
                bounds.append((left // each, f"the fleet is at its limit of {name}"))
        count, bound = min(bounds)
        return max(count, 0), bound

    def _best(self, needy: list[WorkloadRecord], most: Mapping[str, int]) -> Option | None:
        options = []
        for pool in self._pools if needy else ():
            if most[pool.name]:
                with self._state.speculation():
                    options.append(self._pack(pool, needy, most[pool.name]))
        options = [option for option in options if option.helped]
        return choose(options, self._state.policy.autoscaler.expanders, needy) if options else None

    def _take(self, option: Option, needy: list[WorkloadRecord]) -> list[WorkloadRecord]:
        helped = {workload.name for workload in self._pack(option.pool, option.helped, option.nodes).helped}
        return [workload for workload in needy if workload.name not in helped]

    def _pack(self, pool: PoolRecord, needy: list[WorkloadRecord], most: int) -> Option:
        """First fit, in the scheduler's order: what it does as the nodes come up one by one."""
        state, helped, used = self._state, [], 0
        names = [self._imagine(pool)]
        # The nodes only fill up, so each shape's search goes on from where it last ended.
        places: dict[Shape, int | None] = {}
        for workload in needy:
            shape = shape_of(workload)
            if (place := places.get(shape, 0)) is not None:
                place = places[shape] = self._first_fit(shape, names, place)
            if place is None:
                continue
            state.put("workloads", workload.name, placed_on(state, workload, names[place]))
            helped.append(workload)
            used = max(used, place + 1)
            if used == len(names) < most:
                names.append(self._imagine(pool))
        return Option(pool, state.nodes[names[0]], used, helped)

    def _first_fit(self, shape: Shape, names: list[str], start: int) -> int | None:
        row_of = self._state.columns.row_of
        for first in range(start, len(names), _NODES_AT_ONCE):
            rows = np.array([row_of[name] for name in names[first : first + _NODES_AT_ONCE]])
            if (fits := self._state.pipeline.fitting(shape, rows)).any():
                return first + int(fits.argmax())
        return None

    def _imagine(self, pool: PoolRecord) -> str:
        self._imagined += 1
        template, name = pool.delivered or pool.template, f"{IMAGINED}{self._imagined}"
        node = NodeRecord(**asdict(launched(template, name, self._state.policy, self._naming)))
        if self._overcommitting:
            node = replace(
                node, overcommit=node.overcommit | mapped_ratios(node, self._state.policy.overcommit)
            )
        self._state.put("nodes", node.name, node)
        return node.name

    def _explain(self, left: list[WorkloadRecord], plan: Plan) -> None:
        empty = {pool.name: self._imagine(pool) for pool in self._pools} if left else {}
        causes: dict[Shape, str] = {}
        for workload in left:
            shape = shape_of(workload)
            if shape not in causes:
                causes[shape] = "; ".join(
                    f"{pool.name}: {self._obstacle(pool, shape, empty[pool.name])}" for pool in self._pools
                )
            if workload.name.startswith(IMAGINED):
                entry = workload.name.removeprefix(IMAGINED).partition("/")[0]
                plan.obstacles["headroom", entry] = (
                    f"no pool can grow for headroom of {workload.requests} ({causes[shape]})"
                )
            else:
                plan.obstacles["workload", workload.name] = f"no pool can grow for it ({causes[shape]})"

    def _obstacle(self, pool: PoolRecord, shape: Shape, empty: str) -> str:
        refusal = self._state.pipeline.refusal(shape, empty)
        what = "its newest node, which has less than the template," if pool.delivered else "a new node"
        return refusal.replace(empty, what, 1) if refusal else self._allowance(pool)[1]


def _offered(template: Template, resource: str) -> int:
    return template.capacity.get(resource, 0) + template.devices.get(resource, 0) * WHOLE


def _need(helped: list[WorkloadRecord]) -> str:
    headroom = sum(workload.name.startswith(IMAGINED) for workload in helped)
    counts = {"waiting workloads": len(helped) - headroom, "headroom slots": headroom}
    return "it needs room for " + " and ".join(
        f"{count} {what if count > 1 else what[:-1]}" for what, count in counts.items() if count
    )
