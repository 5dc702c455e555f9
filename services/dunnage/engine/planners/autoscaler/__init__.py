"""The autoscaler: gives up lost launches, grows pools for what waits, and removes what is not needed."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.planners import Plan
from dunnage.engine.planners.autoscaler.growth import Growth, GrowthMemory, give_up_launches
from dunnage.engine.planners.autoscaler.unneeded import Unneeded
from dunnage.engine.planners.dispensable import dispensable, why_stay
from dunnage.engine.planners.mover import Mover
from dunnage.engine.planners.stealing import Stealing
from dunnage.engine.planners.vacating import Vacating, VacatingMemory, least_needed_first
from dunnage.engine.sizing import size_of
from dunnage.engine.state import State
from dunnage_schemas.proposals import Resize
from dunnage_schemas.records import Drain

_LEAVING = Drain(by="autoscaler", reason="")


class Autoscaler:
    """Of all that it remembers only `unneeded_since` decides anything, so a restart only delays a removal."""

    def __init__(self, *, overcommitting: bool = False, unneeded_since: Mapping[str, datetime] = {}) -> None:
        self._overcommitting, self._unneeded = overcommitting, Unneeded(unneeded_since)
        self._growth, self._vacating, self._stealing = GrowthMemory(), VacatingMemory(), Stealing()

    @property
    def unneeded_since(self) -> Mapping[str, datetime]:
        return self._unneeded.since

    def plan(self, state: State, now: datetime) -> Plan:
        plan = Plan()
        with state.speculation():
            give_up_launches(state, plan, now)
            if Growth.is_called_for(state):
                Growth(state, now, self._growth, overcommitting=self._overcommitting).add_to(plan)
            self._shrink(state, plan, now)
        return plan

    def _shrink(self, state: State, plan: Plan, now: datetime) -> None:
        mover = Mover(state, plan, now, self._stealing.samples(state, now))
        vacating = Vacating(mover, "autoscaler", "scale-down", self._vacating)
        emptied = list(vacating.go_on())
        due = self._unneeded.due(state, now)
        if not (emptied or due.any()):
            return
        idle = due & (state.columns.population == 0)
        leaving: dict[str, list[str]] = defaultdict(list)
        with state.speculation():
            for node in [
                *emptied,
                *least_needed_first(state, idle & dispensable(state, now, occupied=False)),
            ]:
                if node.pool in state.pools and (
                    node.drain or (not why_stay(state, node, now) and vacating.is_spare(node))
                ):
                    leaving[node.pool].append(node.name)
                    state.put("nodes", node.name, replace(node, drain=_LEAVING))
        for pool, names in sorted(leaving.items()):
            size = size_of(state, state.pools[pool])
            remove = tuple(names[: max(0, size - state.pools[pool].min)])
            if remove:
                reason = f"{len(remove)} of its nodes {'is' if len(remove) == 1 else 'are'} not needed"
                plan.attempt(state, Resize(pool=pool, size=size, remove=remove, reason=reason), now)
        for node in emptied:
            if not state.nodes[node.name].removing:
                vacating.reopen(node, "its pool cannot do without it")
        vacating.begin(due)
