"""The room that reservations and failover lack, as reservations for which nodes can be bought."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from heapq import nsmallest

from dunnage.engine.model.amounts import charge
from dunnage.engine.rules import cover, failover, slot_layout, slots
from dunnage.engine.rules.prediction import SIMULATED
from dunnage.engine.rules.reservations import wanted_slot
from dunnage.engine.state import State
from dunnage.engine.usage.standby import Domain
from dunnage_schemas.constraints import NodeRule, Requirement
from dunnage_schemas.reservations import Occupant, Reservation

# A pass seeks cover for this many workloads, and leaves the rest to the next.
_MOST_COVERED = 1000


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


def simulate_cover(state: State, holders: set[failover.Holder]) -> list[Reservation]:
    """Find standbys in the caller's speculation, and return the room that the worst domain still lacks.

    `holders` are the reservations that count beside the workloads which lack a standby. The room that one
    domain gets serves the others too, so theirs is not bought at the same time.
    """
    everyone = holders | {("workloads", name) for name in failover.lacking(state)}
    lacking = defaultdict[Domain, list[Occupant]](list)
    for holder in nsmallest(_MOST_COVERED, everyone, key=partial(failover.precedence, state)):
        if record := failover.renewed(state, holder):
            state.put(*holder, record)
        occupant = state.tables[holder[0]][holder[1]]
        for domain in failover.missing(state, occupant):
            lacking[domain].append(occupant)
    worst = sorted(lacking, key=lambda domain: (-len(lacking[domain]), domain))[:1]
    return [_standby_for(occupant, domain) for domain in worst for occupant in lacking[domain]]


def _standby_for(occupant: Occupant, domain: Domain) -> Reservation:
    key, value = domain
    outside = Requirement(key=key, operator="NotIn", values=(value,)) if value else Requirement(key=key, operator="Exists")
    rule = NodeRule(any_of=((outside,),), imposed_by="failover")
    shape = cover.restart_shape(occupant)
    return Reservation(
        name=f"{SIMULATED}{occupant.name}/0",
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
