"""The room that reservations and failover lack, as reservations for which nodes can be bought.

Nodes are bought for a reservation only if it can then be met, and for a protected workload only if it then
has its cover too. Such a workload is first packed as if it were not protected.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from heapq import nsmallest

from msgspec.structs import replace

from dunnage.engine.model.amounts import charge
from dunnage.engine.planners import Obstacles
from dunnage.engine.rules import cover, failover, slot_layout, slots
from dunnage.engine.rules.prediction import SIMULATED
from dunnage.engine.rules.reservations import wanted_slot
from dunnage.engine.state import State
from dunnage.engine.usage.standby import Domain
from dunnage_schemas.constraints import NodeRule, Requirement
from dunnage_schemas.reservations import Occupant, Reservation

# A pass seeks cover for this many workloads, and leaves the rest to the next.
_MOST_COVERED = 1000
# After so many plans, all the workloads that still lack their cover are left out at once.
_PLANS = 8


def is_lacking(state: State) -> bool:
    return bool(failover.lacking(state)) or any(each.reason for each in state.capacity_reservations.values())


def subject_of(wanted: Occupant) -> str:
    """The name of the capacity reservation or the workload that wanted room is for."""
    return wanted.name.removeprefix(SIMULATED).rpartition("/")[0]


def lacking_slots(state: State) -> Iterator[Reservation]:
    """Yield the slots that reservations in force lack, unless a quota is what stops them."""
    for name, record in sorted(state.capacity_reservations.items()):
        if not record.reason:
            continue
        terms = slots.wanted_terms(record)
        if terms != record.met and slots.why_over_quota(state, terms):
            if record.met is None:
                continue
            terms = record.met
        size = slot_layout.size_of(state, terms)
        is_alike = record.met and (record.size, record.met.selector) == (size, terms.selector)
        for number in range(sum(record.nodes.values()) if is_alike else 0, terms.count):
            yield wanted_slot(terms, size, f"{SIMULATED}{name}/{number}")


class SetAside:
    """Serves one pass. Each plan is made for `waiters`, and holds if it `is_settled` afterwards."""

    def __init__(self, state: State) -> None:
        self._state, self._slots, self._plans = state, list(lacking_slots(state)), 0
        self.obstacles: Obstacles = {}
        # The waiting workloads of this plan that need cover, and those for which nothing is bought.
        self._protected: list[str] = []
        self._left_out = set[str]()
        # The workloads, each with a domain, for which room was last wanted, and for which none can be had.
        self._wanted, self._hopeless = set[tuple[Domain, str]](), set[tuple[Domain, str]]()

    def waiters(self, others: Sequence[Occupant]) -> list[Occupant]:
        """The waiters for the next plan. None of them is protected, in the state either."""
        state, waiters = self._state, [each for each in others if each.name not in self._left_out]
        self._protected = [each.name for each in waiters if cover.keys_for(state, each)]
        for place, waiter in enumerate(waiters) if self._protected else ():
            if waiter.protected:
                waiters[place] = replace(waiter, protected=False)
                state.put("workloads", waiter.name, waiters[place])
        return [*waiters, *self._slots]

    def may_fit_already(self, waiters: Sequence[Occupant]) -> set[str]:
        """The names of the waiters that have not been tried on the real nodes in their present form."""
        return {
            *self._protected,
            *(each.name for each in self._slots),
            *(each.name for each in waiters if each.gang),
        }

    def lacking_cover(self) -> list[Occupant]:
        """Find standbys on the nodes that there are by now, and return the room that the worst domain lacks.

        The room that one domain gets serves the others too, so theirs is not bought at the same time.
        """
        state = self._state
        for workload in map(state.workloads.__getitem__, self._protected):
            if workload.node and not workload.protected:
                state.put("workloads", workload.name, replace(workload, protected=True))
        bought = map(state.reservations.__getitem__, state.reservations_by_purpose.of("purchase"))
        holders = [cover.holder_of(room) for room in bought if failover.missing(state, room)]
        holders += [("workloads", name) for name in failover.lacking(state)]
        lacking = defaultdict[Domain, list[Occupant]](list)
        for holder in nsmallest(_MOST_COVERED, holders, key=partial(cover.precedence, state)):
            if record := failover.renewed(state, holder):
                state.put(*holder, record)
            occupant = state.tables[holder[0]][holder[1]]
            for domain in failover.missing(state, occupant):
                if (domain, occupant.name) not in self._hopeless:
                    lacking[domain].append(occupant)
        worst = sorted(lacking, key=lambda domain: (-len(lacking[domain]), domain))[:1]
        self._wanted = {(domain, occupant.name) for domain in worst for occupant in lacking[domain]}
        return [_standby_for(occupant, domain) for domain in worst for occupant in lacking[domain]]

    def give_up_cover(self) -> None:
        """No node can be had for the room that `lacking_cover` last gave, so the next domain has its turn."""
        self._hopeless |= self._wanted

    def is_settled(self) -> bool:
        """Whether the plan buys nothing in vain. Otherwise the next is made without some of the waiters."""
        state, self._plans, self._hopeless = self._state, self._plans + 1, set()
        for name in sorted({subject_of(slot) for slot in self._slots if slot.key not in state.reservations}):
            record = state.capacity_reservations[name]
            # Whatever a reservation regains of the room that it had is of use.
            if record.met != slots.wanted_terms(record) and sum(record.nodes.values()) >= (
                record.met.count if record.met else 0
            ):
                self._slots = [slot for slot in self._slots if subject_of(slot) != name]
                self.obstacles["reservation", name] = (
                    f"no pool grows for the reservation {name}, since they cannot make room for all of it"
                )
                return False
        records = [state.workloads[name] for name in self._protected]
        if not (exposed := [each.name for each in records if failover.missing(state, each)]):
            return True
        dropped = exposed if self._plans >= _PLANS else exposed[len(exposed) * 3 // 4 :]
        for name in (*dropped, *(each.name for each in records if not each.node)):
            self._left_out.add(name)
            self.obstacles["workload", name] = (
                "no pool grows for it, since the pools cannot make room for it to run and to restart"
            )
        return False


def _standby_for(occupant: Occupant, domain: Domain) -> Reservation:
    key, value = domain
    outside = (
        Requirement(key=key, operator="NotIn", values=(value,))
        if value
        else Requirement(key=key, operator="Exists")
    )
    rule = NodeRule(any_of=((outside,),), imposed_by="failover")
    shape = cover.restart_shape(occupant)
    return Reservation(
        name=f"{SIMULATED}{occupant.name}/standby",
        purpose="failover",
        project=occupant.project,
        slot=shape.slot,
        requests=charge(occupant),
        selector=occupant.selector,
        traits=occupant.traits,
        forbidden_traits=occupant.forbidden_traits,
        tolerations=occupant.tolerations,
        node_affinity=(*occupant.node_affinity, rule),
        group=shape.group,
        peer_affinity=shape.peer_affinity,
        labels=occupant.labels,
        ports=occupant.ports,
        pipeline=occupant.pipeline,
        blocked=occupant.blocked,
    )
