"""Short ways to protect workloads, and to look at slots and standbys."""

from dunnage.engine.planners.offers import Offer, answer
from dunnage.engine.rules import failover
from dunnage_schemas.proposals import Claim
from dunnage_schemas.quantities import Duration
from tests.support.fleets import policy, vm


def covering(*keys, **fields):
    return policy(failover=[{"topologyKey": key} for key in keys or ["@name"]], **fields)


def protected(name, cpu, on=None, **fields):
    return vm(name, cpu, on, protected=True, **fields)


def standby(fleet, name, key="@name"):
    return failover.standby_nodes(fleet.state, name).get(key)


def slots(fleet, name="launch"):
    return fleet.state.capacity_reservations[name].nodes


def reason(fleet, name="launch"):
    return fleet.state.capacity_reservations[name].reason


def hold(fleet, wish):
    weights = dict.fromkeys(fleet.state.nodes, 0.0)
    offer = Offer(claim=Claim(workload=wish), purpose="a boot", weights=weights, hold_for=Duration(minutes=1))
    given = answer(fleet.state, offer, fleet.now)
    fleet.accept(given.proposal)
    return given.nodes
