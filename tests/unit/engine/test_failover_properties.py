"""Random histories of small fleets. `FAILOVER_SEEDS=500` tries more of them.

The oracle searches every way to restart a domain's protected workloads, and reads none of the standbys.
"""

import os
import random
from collections import Counter

import pytest
from msgspec.structs import replace

from dunnage.engine.rules import failover
from dunnage.engine.state import State
from dunnage_schemas.base import as_reported
from dunnage_schemas.inbound import DrainRequest, ReservationRemoval, UndrainRequest, WorkloadRemoval
from dunnage_schemas.model import Node, Workload
from tests.support import audit, topology
from tests.support.fleets import Fleet, anti, node, policy, pool, reservation, workload

APART = {"apart": True, "topologyKey": "rack", "peers": {"labels": [{"key": "app", "values": ["db"]}]}}
CONSTRAINTS = [
    *[{}] * 5,
    {"group": anti()},
    {"group": anti("pairs", 2)},
    {"selector": {"ssd": "yes"}},
    {"ports": [{"number": 80}]},
    {"labels": {"app": "db"}, "peerAffinity": [APART]},
    {"gpu": 1},
    {"gpu": 0.6},
    {"step": {"cpu": 1}},
]


def domain_of(host, key):
    return host.name if key == "@name" else host.labels.get(key, "")


def free_slots(state, everyone, host):
    free = Counter()
    for record in state.capacity_reservations.values():
        users = [one for one in everyone if one.node == host and one.slot == record.name]
        total = Counter({name: size * record.nodes.get(host, 0) for name, size in record.size.items()})
        free += total - audit.recount(users, host)[0]
    return free


def ways_to_start(state, everyone, one, host):
    """Yields the workload on a host, with each choice of device that has room for it."""
    reserved, devices = audit.recount(everyone, host.name)
    reserved += free_slots(state, everyone, host.name)
    asked, others = audit.charged(one), [other for other in everyone if other.node == host.name]
    if any(reserved[name] + amount > audit.limit(host, name) for name, amount in asked.items() if amount):
        return
    if any(audit.broken_constraints(one, host, others)) or any(
        topology.broken(one, host, state.nodes, everyone)
    ):
        return
    numbers = [
        n for n in range(host.devices.get("gpu", 0)) if devices["gpu", n] + asked.get("gpu", 0) <= 1000
    ]
    for held in [{"gpu": (number,)} for number in numbers] if "gpu" in asked else [{}]:
        yield replace(one, node=host.name, devices=held, slot=None)


def can_restart(state, everyone, displaced, hosts):
    if not displaced:
        return True
    started = (way for host in hosts for way in ways_to_start(state, everyone, displaced[0], host))
    return any(can_restart(state, [*everyone, way], displaced[1:], hosts) for way in started)


def assert_covered_domains_survive(state):
    everyone, uncovered = audit.occupants(state.workloads, state.reservations), failover.uncovered(state)
    # Room that is being freed is charged on top of its victims, which are about to be gone.
    everyone = [one for one in everyone if not getattr(one, "eviction", None)]
    for key in (entry.topology_key for entry in state.policy.failover):
        for value in {domain_of(host, key) for host in state.nodes.values()}:
            if (key, value) not in uncovered:
                hosts = [host for host in state.nodes.values() if domain_of(host, key) != value]
                left = {host.name for host in hosts}
                lost = [one for one in everyone if one.node and one.node not in left and one.protected]
                # A workload that moves counts where it is going.
                lost = [one for one in lost if not (one.migrating or one.ending)]
                lost.sort(key=lambda one: (-audit.charged(one).get("gpu", 0), -audit.charged(one)["cpu"]))
                names = {one.name for one in lost}
                staying = [
                    one for one in everyone if one.node in left and not (one.name in names and one.group)
                ]
                assert can_restart(state, staying, lost, hosts), (key, value)


def assert_slots_have_room(state):
    everyone = audit.occupants(state.workloads, state.reservations)
    for host in state.nodes.values():
        reserved = audit.recount([one for one in everyone if not getattr(one, "freeing", None)], host.name)[0]
        for name, free in free_slots(state, everyone, host.name).items():
            is_in_use = any(one.slot for one in everyone if one.node == host.name)
            assert is_in_use or reserved[name] + free <= audit.limit(host, name)
    for record in state.capacity_reservations.values():
        assert record.reason or sum(record.nodes.values()) == record.count
        assert record.met or not record.nodes


def random_event(chance, state, number):
    host, known = chance.choice(sorted(state.nodes)), sorted(state.workloads)
    fields = {"cpu": chance.randint(1, 6), "protected": chance.random() < 0.6, "migratable": True}
    fields |= {"project": chance.choice(["shop", "other"]), **chance.choice(CONSTRAINTS)}
    match chance.choices(range(8), [10, 2, 3, 1, 1, 1, 1, 2])[0]:
        case 1 if "gpu" not in fields:
            return workload(f"w{number}", on=host, **fields)
        case 2 if known:
            return WorkloadRemoval(name=chance.choice(known))
        case 3:
            return UndrainRequest(node=host) if state.nodes[host].drain else DrainRequest(node=host)
        case 4:
            old = as_reported(state.nodes[host], Node)
            return chance.choice([replace(old, ready=not old.ready), replace(old, cordoned=not old.cordoned)])
        case 5:
            return reservation(count=chance.randint(1, 3), cpu=chance.randint(2, 5))
        case 6:
            return ReservationRemoval(name="launch")
        case 7 if growing := [name for name in known if state.workloads[name].step]:
            wish = workload("wish", chance.randint(1, 9)).requests
            return replace(as_reported(state.workloads[chance.choice(growing)], Workload), requests=wish)
    return workload(f"w{number}", priority=chance.randint(0, 1), preempts=chance.random() < 0.2, **fields)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FAILOVER_SEEDS", "8"))))
def test_losing_a_covered_domain_strands_no_protected_workload(seed):
    chance = random.Random(seed)
    keys = chance.choice([["@name"], ["rack"], ["@name", "rack"]])
    hosts = [
        node(
            f"n{number}",
            chance.choice([8, 12, 16]),
            gpu=chance.choice([None, 2]),
            labels={"rack": "abc"[number % 3], "ssd": chance.choice(["yes", "yes", "no"])},
            pool=chance.choice([None, "general"]) if number else None,
        )
        for number in range(chance.randint(3, 5))
    ]
    rules = policy(failover=[{"topologyKey": key} for key in keys], consolidate=chance.random() < 0.5)
    general = pool(max=3, template={"capacity": {"cpu": 12}, "labels": {"rack": "c"}})
    fleet = Fleet(rules, hosts, general)
    for number in range(25):
        fleet.see(random_event(chance, fleet.state, number))
        assert_covered_domains_survive(fleet.state)
        for worker in (fleet.schedule, fleet.deschedule, fleet.scale):
            before = failover.lacking(fleet.state)
            worker()
            assert failover.lacking(fleet.state) <= before, "Dunnage itself gave up cover"
        assert_covered_domains_survive(fleet.state)
        assert_slots_have_room(fleet.state)
        fleet.confirm()
        fleet.end_victims()
        fleet.drain()
        fleet.finish_moves(chance.choice(["succeeded"] * 4 + ["failed"]))
        fleet.provide()
        fleet.wait(minutes=7)
    for _ in range(8):
        fleet.cycle(minutes=30)
    assert (fleet.cycle(minutes=30), fleet.see()) == ([], [])
    audit.assert_no_double_booking(fleet.facts)
    replayed = State()
    for fact in fleet.facts:
        replayed.apply(fact)
    assert replayed.accounts == fleet.state.accounts
