"""Scale-up: places what lacks room on real nodes, then on those on their way, and then on new ones.

For the new ones, `selection` finds the `candidates` for each of the `items`, narrows them by the `expanders`
and by `zones`, and has the packer pack their `kinds`. `arrivals` then tries the result with the real filters.
"""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from datetime import datetime

import numpy as np
from msgspec.structs import replace

from dunnage.engine.model.matching import Tags, is_among
from dunnage.engine.planners import Plan
from dunnage.engine.planners.autoscaler.allowance import ON_TRIAL, Allowance
from dunnage.engine.planners.autoscaler.growth.arrivals import Arrivals
from dunnage.engine.planners.autoscaler.growth.candidates import Candidate, candidates_of
from dunnage.engine.planners.autoscaler.growth.eligibility import Demand
from dunnage.engine.planners.autoscaler.growth.obstacles import obstacles_of
from dunnage.engine.planners.autoscaler.growth.selection import Selection
from dunnage.engine.planners.autoscaler.growth.set_aside import SetAside, is_lacking
from dunnage.engine.planners.autoscaler.simulated_nodes import SimulatedNodes
from dunnage.engine.planners.consolidation import CONSOLIDATORS, closed_by
from dunnage.engine.planners.demand import simulate_placements, waiting, worth_trying
from dunnage.engine.planners.headroom import slots, slots_without_room
from dunnage.engine.planners.overcommit import plan_overcommit
from dunnage.engine.rules import pool_size
from dunnage.engine.rules.back_off import retry_at
from dunnage.engine.rules.judge import attempt
from dunnage.engine.state import State
from dunnage_schemas.proposals import Reserve, Resize
from dunnage_schemas.reservations import Occupant, Reservation, reservation_key

# A pass packs what is left over at most so many times, and leaves the rest to the next pass.
_ROUNDS = 12
# A packing is redone without the items that the filters refuse, at most so many times.
_REPACKS = 2


def give_up_launches(state: State, plan: Plan, now: datetime) -> None:
    """Restore the size of a pool whose launches failed or are overdue, which also makes it back off."""
    for name, pool in sorted(state.pools.items()):
        timeout = pool_size.timers_of(state, pool).provision_timeout
        lost = sum(pool.launches_failed or now - asked > timeout for asked in pool.launches)
        machines = tuple(pool_size.lost_machines(state, pool, now)[: pool_size.may_remove(state, now)])
        if lost or machines:
            failure = f"launching failed: {pool.error}"
            reason = failure if pool.launches_failed else "new nodes did not register in time"
            size = pool_size.size_of(state, pool)
            resize = Resize(pool=name, size=size, abandon=lost, machines=machines, reason=reason)
            plan.attempt(state, resize, now)


class Growth:
    """Plans growth for one pass. With `overcommitting`, new nodes get the ratios that the policy maps."""

    def __init__(self, state: State, now: datetime, *, overcommitting: bool) -> None:
        self._state, self._now, self._overcommitting = state, now, overcommitting
        self._pools = [pool for _, pool in sorted(state.pools.items())]
        self._allowance = Allowance(state, now)
        self._reasons: dict[str, str] = {}
        self._out_of_reach: set[Candidate] = set()

    @staticmethod
    def is_called_for(state: State) -> bool:
        """Whether anything waits, or a pool may be below its minimum.

        Nothing is bought while named removals are held, since they go through as soon as room is needed.
        """
        if any(named for _, named in state.held):
            return False
        if state.backlog or state.policy.headroom or is_lacking(state):
            return bool(state.pools)
        return any(pool.min and pool_size.size_of(state, pool) < pool.min for pool in state.pools.values())

    def add_to(self, plan: Plan) -> None:
        state, reservations = self._state, list[Reserve]()
        sizes = {pool.name: pool_size.size_of(state, pool) for pool in self._pools}
        for pool in self._pools:
            lacking = pool.min - sizes[pool.name]
            if lacking > 0 and (retry_at(state, pool) or self._now) <= self._now:
                self._allowance.take(pool.name, min(lacking, self._allowance.of(pool)[0]))
                self._reasons[pool.name] = f"it is below its minimum of {pool.min}"
        with state.speculation():
            lacks_room = is_lacking(state)
            left = self._place_on_real_nodes() if lacks_room or state.backlog or state.policy.headroom else []
            if left or lacks_room:
                reservations = self._grow_for(left, plan)
        for name, count in sorted((+self._allowance.added).items()):
            plan.attempt(
                state, Resize(pool=name, size=sizes[name], add=count, reason=self._reasons[name]), self._now
            )
        for reservation in reservations:
            plan.attempt(state, reservation, self._now)

    def pool_for(self, waiters: Sequence[Occupant]) -> str | None:
        """A pool whose new nodes would take some workloads, if no others were waiting. Nothing is planned."""
        with self._state.speculation():
            return next((each.party.pool for each in self._grow_for(list(waiters), Plan())), None)

    def _place_on_real_nodes(self) -> list[Occupant]:
        """Returns the workloads and slots that are left."""
        state = self._state
        # A node that is only being emptied to save cost is reopened for whatever needs it.
        for node in (node for by in CONSOLIDATORS for node in closed_by(state, by)):
            state.put("nodes", node.name, replace(node, drain=None))
        if self._overcommitting and state.policy.overcommit:
            for action in plan_overcommit(state, self._now).actions:
                attempt(state, action, self._now)
        if state.nodes:
            simulate_placements(state, worth_trying(state))
        # A daemon waits for its own node, and no new one can help it.
        left: list[Occupant] = [workload for workload in waiting(state) if not workload.daemon]
        # Where slots are placed matters only to a rule that counts them among its peers.
        rules = (rule for waiter in left for rules in (waiter.peer_affinity, waiter.spread) for rule in rules)
        if slots_without_room(state) == 0 and not any(is_among(rule.peers, Tags()) for rule in rules):
            return left
        return [*left, *simulate_placements(state, slots(state))]

    def _grow_for(self, waiters: list[Occupant], plan: Plan) -> list[Reserve]:
        """A plan that would leave a gang short of members is made again, without it or with it elsewhere."""
        state, demand = self._state, Demand(self._state, waiters, self._now)
        real, aside = set(state.nodes) if demand.has_gangs else (), SetAside(state)
        may_be_redone = demand.has_gangs or state.policy.failover or state.capacity_reservations
        while True:
            before = deepcopy(self._allowance) if may_be_redone else self._allowance, dict(self._reasons)
            with state.speculation():
                draft, left = Plan(), aside.waiters(demand.waiters())
                if untried := aside.may_fit_already(left):
                    tried = [each for each in left if each.name in untried]
                    unplaced = {each.name for each in simulate_placements(state, tried, piecemeal=True)}
                    left = [each for each in left if each.name not in untried or each.name in unplaced]
                is_needed = left or state.policy.failover
                reservations = self._place_on_new_nodes(left, aside, draft) if is_needed else []
                if demand.is_settled() and aside.is_settled():
                    plan.obstacles |= draft.obstacles | aside.obstacles | demand.obstacles
                    return list(demand.with_real_room(reservations, real))
            (self._allowance, self._reasons), self._out_of_reach = before, set()

    def _place_on_new_nodes(self, left: list[Occupant], aside: SetAside, plan: Plan) -> list[Reserve]:
        state = self._state
        simulator = SimulatedNodes(state, overcommitting=self._overcommitting)
        candidates = candidates_of(state, simulator, self._pools)
        arrivals = Arrivals(state, simulator, self._allowance, self._now)

        def buy_for(rest: list[Occupant]) -> list[Occupant]:
            for _ in range(_ROUNDS):
                bought, missed = len(arrivals.bought), len(self._out_of_reach)
                self._buy_for(rest, candidates, simulator, arrivals)
                if len(arrivals.bought) > bought:
                    rest = self._fill([each for each in rest if not self._has_room(each)])
                elif len(self._out_of_reach) == missed:
                    break
            return rest

        def serve(purpose: str | None) -> list[Occupant]:
            rest = [
                each for each in left if (each.purpose if isinstance(each, Reservation) else None) == purpose
            ]
            return buy_for(self._fill(rest) if arrivals.bought else rest)

        if arrivals.parties:
            left = self._fill(left)
        unhelped = [*serve(None), *serve("slot")]
        for _ in range(_ROUNDS if state.policy.failover else 0):
            if not (wanted := aside.lacking_cover()):
                break
            if len(rest := buy_for(wanted)) == len(wanted):
                unhelped += rest
                aside.give_up_cover()
            for room in wanted:
                state.put("reservations", reservation_key("failover", room.name), None)
        # Headroom gets what the others leave.
        unhelped += serve("headroom")
        for pool, nodes in _by_pool(arrivals).items():
            self._reasons[pool] = _need(state, nodes)
        reach = self._out_of_reach
        plan.obstacles |= obstacles_of(
            state, simulator, unhelped, candidates, reach, self._allowance, self._now
        )
        return list(arrivals.reservations())

    def _fill(self, workloads: list[Occupant]) -> list[Occupant]:
        """Place what fits on the nodes that there are by now, where one placement may allow another."""
        while len(workloads) > len(workloads := simulate_placements(self._state, workloads, piecemeal=True)):
            if not any(each.spread or each.peer_affinity or each.group for each in workloads):
                break
        return workloads

    def _has_room(self, waiter: Occupant) -> bool:
        if isinstance(waiter, Reservation):
            return waiter.key in self._state.reservations
        return self._state.workloads[waiter.name].node is not None

    def _buy_for(
        self,
        waiters: Sequence[Occupant],
        candidates: Sequence[Candidate],
        simulator: SimulatedNodes,
        arrivals: Arrivals,
    ) -> None:
        bounds = {pool.name: self._allowance.of(pool) for pool in self._pools} if waiters else {}
        # A pool on trial can soon help, so no workload turns to a pool that it likes less meanwhile.
        allowed = {pool for pool, (count, why) in bounds.items() if count or why == ON_TRIAL}
        candidates = [
            each for each in candidates if each.pool.name in allowed and each not in self._out_of_reach
        ]
        if not candidates:
            return
        sizes = np.array([arrivals.sizes[each.pool.name][each.domain] for each in candidates])
        selection = Selection(self._state, simulator, candidates, sizes, self._now)
        items, liked = selection.items(waiters)
        for tries in range(2 * _REPACKS):
            nodes, missed = arrivals.reachable(selection.nodes_for(items, liked, self._allowance))
            self._out_of_reach |= missed
            bought = len(arrivals.bought)
            refused = set(arrivals.buy(nodes, items, only_whole=tries < _REPACKS))
            if not nodes or len(arrivals.bought) > bought:
                return
            items = [item for item in items if item not in refused]


def _by_pool(arrivals: Arrivals) -> dict[str, list[str]]:
    nodes: dict[str, list[str]] = {}
    for node in arrivals.bought:
        nodes.setdefault(arrivals.parties[node].pool, []).append(node)
    return nodes


def _need(state: State, nodes: Sequence[str]) -> str:
    counts = Counter[str]()
    for account in map(state.accounts.of, nodes):
        counts["waiting workloads"] += len(account.residents)
        for key in sorted(account.reservations):
            counts["reserved slots" if state.reservations[key].purpose == "slot" else "headroom slots"] += 1
    needs = [f"{count} {what if count > 1 else what[:-1]}" for what, count in counts.items() if count]
    if not needs or any(state.accounts.of(node).standby for node in nodes):
        needs.append("failover")
    return "it needs room for " + " and ".join(needs)
