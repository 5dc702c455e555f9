"""The autoscaler: gives up lost launches, grows pools for waiting workloads, and replaces or removes nodes.

This package may import the modules of `planners`, and every lower layer of the engine.
"""

from collections import defaultdict
from datetime import datetime

from dunnage.engine.planners import Plan
from dunnage.engine.planners.autoscaler.growth import Growth, give_up_launches
from dunnage.engine.planners.autoscaler.replacement import Replacer, Searches
from dunnage.engine.planners.autoscaler.unneeded import unneeded_for_long
from dunnage.engine.planners.consolidation import Consolidation, Memory, least_needed_first
from dunnage.engine.planners.mover import Mover
from dunnage.engine.planners.removable import dispensable, why_kept, why_stay
from dunnage.engine.rules.failover import simulate_closing
from dunnage.engine.rules.pool_size import may_remove, size_of
from dunnage.engine.scoring.node_rows import Mask
from dunnage.engine.state import State
from dunnage_schemas.codec import encode
from dunnage_schemas.proposals import Resize
from dunnage_schemas.records import NodeRecord

# A resize is one fact with the record of each node that goes, and must fit in a message of 1 MiB.
_MOST_BYTES = 400_000
_TOO_FAST = "more nodes may go later: the pools have shrunk as fast as the policy's brakes allow"


class Autoscaler:
    def __init__(self, *, overcommitting: bool = False) -> None:
        """With `overcommitting`, new nodes are expected to get the ratios that the policy maps."""
        self._overcommitting = overcommitting
        # A restart starts these timers anew, which only delays a removal.
        self.unneeded_since: dict[str, datetime] = {}
        self._memory, self._searches = Memory(), Searches()

    def plan(self, state: State, now: datetime) -> Plan:
        plan = Plan()
        with state.speculation():
            give_up_launches(state, plan, now)
            if Growth.is_called_for(state):
                Growth(state, now, overcommitting=self._overcommitting).add_to(plan)
            self._shrink(state, plan, now)
        if state.braked:
            plan.obstacles["fleet", "removals"] = f"no pool shrinks, because {state.braked}"
        return plan

    def _shrink(self, state: State, plan: Plan, now: datetime) -> None:
        mover = Mover(state, plan, now)
        consolidation = Consolidation(mover, "autoscaler", "scale-down", self._memory)
        emptied = list(consolidation.resume())
        due = unneeded_for_long(state, self.unneeded_since, now)
        replacer = Replacer(state, plan, now, consolidation, self._searches, due)
        replacer.resume()
        replacer.reuse()
        if emptied or due.any():
            wanted = state.columns.named(replacer.successors | consolidation.successors)
            self._remove(mover, consolidation, emptied, due & ~wanted)
            consolidation.begin(due)
        replacer.buy(overcommitting=self._overcommitting)

    @staticmethod
    def _remove(mover: Mover, consolidation: Consolidation, emptied: list[NodeRecord], due: Mask) -> None:
        """Remove the nodes that it has emptied, and those of `due` that are empty and can be spared."""
        state, plan, now = mover.state, mover.plan, mover.now
        empty = due & (state.columns.population == 0)
        idle = empty & dispensable(state, now, occupied=False)
        for name in state.columns.names(empty & ~idle):
            if reason := why_kept(state.nodes[name]):
                plan.obstacles["node", name] = f"{name} is not removed, because {reason}"
        leaving: dict[str, list[str]] = defaultdict(list)
        allowed, room, put_off = may_remove(state, now), _MOST_BYTES, set[str]()
        with state.speculation():
            if state.policy.headroom and idle.any():
                consolidation.simulate_drains_under_way()
            for node in [*emptied, *least_needed_first(state, idle)]:
                if node.pool not in state.pools or (not node.drain and why_stay(state, node, now)):
                    continue
                if not allowed:
                    plan.obstacles["fleet", "shrinking"] = _TOO_FAST
                if not allowed or room < 0:
                    put_off.add(node.name)
                    if not node.drain:
                        break
                elif not node.drain and (need := consolidation.why_needed(node)):
                    if state.accounts.of(node.name).standby:
                        plan.obstacles["node", node.name] = f"{node.name} is not removed, because {need}"
                else:
                    allowed, room = allowed - 1, room - len(encode(node)) - 4 * len(node.name)
                    leaving[node.pool].append(node.name)
                    simulate_closing(state, [node.name])
        for pool, names in sorted(leaving.items()):
            size = size_of(state, state.pools[pool])
            remove = tuple(names[: max(0, size - state.pools[pool].min)])
            if remove:
                reason = f"{len(remove)} of its nodes {'is' if len(remove) == 1 else 'are'} not needed"
                plan.attempt(state, Resize(pool=pool, size=size, remove=remove, reason=reason), now)
        for node in emptied:
            if not (state.nodes[node.name].removing or node.name in put_off):
                consolidation.reopen(node, "its pool cannot do without it")
