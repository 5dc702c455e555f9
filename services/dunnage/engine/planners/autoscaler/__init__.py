"""The autoscaler: gives up lost launches, grows pools for what waits, and removes what is not needed."""

from collections import defaultdict
from datetime import datetime

import numpy as np
from msgspec.structs import replace

from dunnage.engine.planners import Plan
from dunnage.engine.planners.autoscaler.growth import Growth, give_up_launches
from dunnage.engine.planners.mover import Mover
from dunnage.engine.planners.vacating import Vacating, least_needed_first
from dunnage.engine.sizing import has_settled, size_of, timers_of
from dunnage.engine.state import State
from dunnage_schemas.proposals import Resize
from dunnage_schemas.records import Drain

_LEAVING = Drain(by="autoscaler", reason="")


class Autoscaler:
    """It remembers since when each node has been unneeded, so a restart only delays a removal."""

    def __init__(self, *, overcommitting: bool = False) -> None:
        self._overcommitting = overcommitting
        self._unneeded_since: dict[str, datetime] = {}

    def plan(self, state: State, now: datetime) -> Plan:
        plan = Plan()
        with state.speculation():
            give_up_launches(state, plan, now)
            if Growth.is_called_for(state):
                Growth(state, now, overcommitting=self._overcommitting).add_to(plan)
            self._shrink(state, plan, now)
        return plan

    def _shrink(self, state: State, plan: Plan, now: datetime) -> None:
        vacating = Vacating(Mover(state, plan, now), "autoscaler", "scale-down")
        emptied = list(vacating.go_on())
        due = self._due(state, now)
        idle = least_needed_first(state, (name for name in due if state.accounts.of(name).empty))
        leaving: dict[str, list[str]] = defaultdict(list)
        with state.speculation():
            for node in emptied + idle:
                if node.pool in state.pools and (
                    node.drain or (vacating.may_go(node) and vacating.is_spare(node))
                ):
                    leaving[node.pool].append(node.name)
                    state.put("nodes", node.name, replace(node, drain=_LEAVING))
                    vacating.forget()
        for pool, names in sorted(leaving.items()):
            size = size_of(state, state.pools[pool])
            remove = tuple(names[: max(0, size - state.pools[pool].min)])
            if remove:
                reason = f"{len(remove)} of its nodes {'is' if len(remove) == 1 else 'are'} not needed"
                plan.attempt(state, Resize(pool=pool, size=size, remove=remove, reason=reason), now)
        vacating.forget()
        for node in emptied:
            if not state.nodes[node.name].removing:
                vacating.reopen(node, "its pool cannot do without it")
        vacating.begin(name for name in due if not state.accounts.of(name).empty)

    def _due(self, state: State, now: datetime) -> list[str]:
        """The nodes that have been empty, or with consolidation little used, for long enough."""
        nodes, since, due = state.columns, {}, []
        use = nodes.use()
        for pool in state.pools.values():
            timers = timers_of(state, pool)
            settled = has_settled(state, pool, now)
            unneeded = nodes.population == 0
            if state.policy.consolidate:
                unneeded |= use < timers.use_below
            for row in np.flatnonzero(unneeded).tolist():
                if (node := nodes.nodes[row]) and node.pool == pool.name:
                    since[node.name] = self._unneeded_since.get(node.name, now)
                    if settled and node.drain is None and now - since[node.name] >= timers.unneeded_for:
                        due.append(node.name)
        self._unneeded_since = since
        return due
