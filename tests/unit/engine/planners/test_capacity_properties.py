"""The answers about capacity on random fleets. `CAPACITY_SEEDS=2000` tries more of them.

The oracle recounts from the records alone, and the real scheduler and ledger then do what was answered.
"""

import os
from collections import Counter, defaultdict
from random import Random

import pytest
from msgspec.structs import replace

from dunnage.engine.planners.capacity import Question, answer
from dunnage.engine.planners.capacity.fit import NEWCOMER
from dunnage.engine.planners.evacuation import plan_evacuation
from dunnage.engine.rules import failover
from dunnage_schemas.base import as_reported
from dunnage_schemas.model import Node
from tests.support import audit
from tests.support.fleets import Fleet, anti, node, policy, quota, reservation, workload

SEEDS = range(int(os.environ.get("CAPACITY_SEEDS", "30")))
FENCE = {"name": "listed-projects", "params": {"label": "tenants"}}
DB = {"labels": [{"key": "app", "values": ["db"]}]}
HOSTS = [
    *[{}] * 3,
    *[{"traits": ["SSD"]}] * 3,
    {"overcommit": {"cpu": 1.5}},
    {"cordoned": True},
    {"maxRequest": {"cpu": 2}},
    {"taints": [{"key": "spot"}]},
]
RUNNING = [
    *[{}] * 4,
    {"gpu": 0.3},
    {"gpu": 1},
    {"group": anti()},
    {"group": {"name": "pair", "policy": "affinity"}},
    {"ports": [{"number": 80}]},
    {"traits": ["SSD"]},
    {"labels": {"app": "db"}, "peerAffinity": [{"apart": True, "topologyKey": "rack", "peers": DB}]},
]
ASKED = [
    *[{}] * 3,
    {"selector": {"rack": ["a", "b"]}},
    {"tolerations": [{"operator": "Exists"}]},
    {"traits": ["SSD"]},
    {"forbiddenTraits": ["SSD"]},
]


def sized(chance):
    return chance.choice([1, 1.5, 2, 3]), chance.choice([None, 2, 3, 5])


def random_fleet(chance, keys):
    hosts = [
        node(
            f"n{number}",
            chance.randint(4, 12),
            chance.randint(6, 24),
            chance.choice([None, 2]),
            labels={"rack": "abc"[number % 3], "tenants": chance.choice(["", "", "", "a", "b"])},
            **chance.choice(HOSTS),
        )
        for number in range(chance.randint(3, 6))
    ]
    reservations = [
        reservation(
            f"r{number}",
            chance.randint(2, 4),
            chance.choice([None, 3, 5]),
            chance.choice([None, None, None, 0.5, 1]),
            project=chance.choice("aab"),
            count=chance.randint(1, 3),
        )
        for number in range(chance.randint(0, 3))
    ]
    workloads = [
        workload(
            f"w{number}",
            *sized(chance),
            project=chance.choice([None, "a", "b"]),
            protected=chance.random() < 0.5,
            **chance.choice(RUNNING),
        )
        for number in range(chance.randint(3, 12))
    ]
    rules = policy(fences=[FENCE], failover=[{"topologyKey": key} for key in keys])
    fleet = Fleet(rules, hosts, quota("a", max={"cpu": chance.randint(10, 40)}), reservations, workloads)
    fleet.schedule()
    fleet.confirm()
    return fleet


def unused_slots(state, host):
    """What is unused of each reservation's slots on a node."""
    unused = {}
    for record in state.capacity_reservations.values():
        users = [each for each in state.workloads.values() if each.slot == record.name]
        total = Counter({name: size * record.nodes.get(host.name, 0) for name, size in record.size.items()})
        unused[record.name] = total - audit.recount(users, host.name)[0]
    return unused


def failover_room(state, host):
    """The most that any one domain needs on a node. A share of a device takes a whole one."""
    needs, most = defaultdict(Counter), Counter()
    for each in state.workloads.values():
        for standby in (standby for standby in each.standby if standby.node == host.name):
            whole = {name: 1000 for name, amount in each.requests.items() if name == "gpu" and amount < 1000}
            needs[standby.key, standby.domain].update(audit.charged(each) | whole)
    for need in needs.values():
        most |= need
    return most


def fits_in_a_slot(asked, record):
    needs = [(asked.requests.get(name, 0), size) for name, size in record.size.items()]
    is_own = record.project == asked.project
    return is_own and any(need for need, _ in needs) and all(need <= size for need, size in needs)


def is_allowed(asked, host):
    is_fenced_off = host.labels["tenants"] not in ("", asked.project)
    too_large = any(asked.requests.get(name, 0) > most for name, most in host.max_request.items())
    return not (is_fenced_off or too_large or any(audit.broken_constraints(asked, host, [])))


def has_room(state, asked, host, aside):
    used, devices = audit.recount(state.workloads.values(), host.name)
    if any(
        used[name] + aside[name] + size > audit.limit(host, name) for name, size in asked.requests.items()
    ):
        return False
    in_use = [devices["gpu", number] for number in range(host.devices.get("gpu", 0))]
    share, spare = asked.requests.get("gpu", 0), in_use.count(0) * 1000 - aside["gpu"]
    return not share or spare >= 1000 or any(0 < amount <= 1000 - share for amount in in_use)


def takes_one_more(state, asked, host):
    """A workload that fits in the slots of several reservations may use those of any one."""
    unused = unused_slots(state, host)
    aside = sum(unused.values(), failover_room(state, host))
    own = [name for name, record in state.capacity_reservations.items() if fits_in_a_slot(asked, record)]
    choices = [aside - unused[name] for name in own] or [aside]
    return is_allowed(asked, host) and all(has_room(state, asked, host, choice) for choice in choices)


def quota_left(state):
    placed = [each for each in state.workloads.values() if each.project == "a" and each.node]
    return state.quotas["a"].max["cpu"] - sum(each.requests["cpu"] for each in placed)


def promises(state):
    slots = {name: sum(record.nodes.values()) for name, record in state.capacity_reservations.items()}
    return slots, failover.uncovered(state)


@pytest.mark.parametrize("seed", SEEDS)
def test_as_many_are_placed_as_fit_and_not_one_more(seed):
    chance = Random(seed)
    keys = chance.choice([[], ["@name"], ["rack"], ["@name", "rack"]])
    fleet = random_fleet(chance, keys)
    state, before = fleet.state, promises(fleet.state)
    asked = workload(
        NEWCOMER,
        *sized(chance),
        chance.choice([None, None, None, 0.25, 0.6, 1]),
        project=chance.choice([None, "a", "a", "b"]),
        protected=bool(keys) and chance.random() < 0.25,
        **chance.choice(ASKED),
    )
    fleet.see(workload("waiting", *sized(chance)))
    count = answer(state, Question(asked)).fit
    fleet.schedule()
    newcomers = [replace(asked, name=f"new{number}") for number in range(count + 1)]
    fleet.see(newcomers)
    fleet.schedule()

    hosts = [state.nodes[name] for each in newcomers if (name := fleet.where(each.name))]
    assert len(hosts) == count
    assert all(is_allowed(asked, host) for host in hosts)
    assert (quota_left(state) >= 0, promises(state)) == (True, before)
    audit.assert_no_double_booking(fleet.facts)
    for host in hosts:
        used = audit.recount(state.workloads.values(), host.name)[0]
        taken = sum(unused_slots(state, host).values(), used + failover_room(state, host))
        assert all(amount <= audit.limit(host, name) for name, amount in taken.items())
    if not (asked.protected or (asked.project == "a" and quota_left(state) < asked.requests["cpu"])):
        assert not any(takes_one_more(state, asked, host) for host in state.nodes.values())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_covered_domain_strands_no_protected_workload_in_the_answer_or_when_it_fails(seed):
    chance = Random(seed)
    keys = chance.choice([["@name"], ["rack"], ["@name", "rack"], ["rack", "@name"]])
    fleet, key = random_fleet(chance, keys), chance.choice(keys)
    state = fleet.state
    fleet.see([workload(f"filler{number}", 1) for number in range(20)])
    fleet.schedule()
    fleet.confirm()
    assert failover.uncovered(state) == {}
    protected = {name for name, each in state.workloads.items() if each.protected}
    domains = answer(state, Question(lose_each=key)).domains
    assert not any(protected.intersection(domain.stranded) for domain in domains)

    lost = max(domains, key=lambda domain: len(protected.intersection(domain.displaced)))
    hosts = [host for host in state.nodes.values() if host.labels.get(key, host.name) == lost.value]
    fleet.see([replace(as_reported(host, Node), ready=False, fenced=True) for host in hosts])
    restarted = {move.workload for move in fleet.carry_out(plan_evacuation(state, fleet.now)).actions}
    assert protected.intersection(lost.displaced) <= restarted
    assert lost.stranded or restarted == set(lost.displaced)
