"""Random tenants, gangs and priorities keep the promises, by a recount that uses nothing of the engine."""

import os
import re
from collections import Counter
from random import Random

import pytest

from dunnage.engine.planners.scheduler import Scheduler
from dunnage.engine.rules.disclosure import why_moved
from dunnage.engine.state import State
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.facts import Fact
from dunnage_schemas.inbound import PlacementFailure, WorkloadRemoval
from dunnage_schemas.model import CRITICAL, Budget
from dunnage_schemas.proposals import Park
from tests.support.fleets import Fleet, anti, gang, node, policy, pool, quota, workload

SEEDS = int(os.environ.get("PRIORITY_SEEDS", "12"))
# In these fleets, three tenants' claims to one room form a circle unless they are put in one order.
CIRCLES = 136, 138, 161, 228
PROJECTS = "a", "b", "c", "free"


def any_fleet(random):
    rules = {"makeRoom": random.random() < 0.3, "queue": {"holdAfter": random.choice([None, None, "1m"])}}
    hosts = [
        node(f"n{n}", random.choice([8, 12]), gpu=random.choice([None, 2, 4]), labels={"rack": f"r{n % 2}"})
        for n in range(random.randint(2, 5))
    ]
    template = {"capacity": {"cpu": 8}, "devices": {"gpu": 2}, "labels": {"rack": "r0"}}
    pools = [pool(template=template, max=2)] if random.random() < 0.25 else []
    tenants = []
    for name in PROJECTS[:3] if random.random() < 0.8 else ():
        owed = {"cpu": random.randint(0, 12)} | (
            {"gpu": random.randint(0, 3)} if random.random() < 0.5 else {}
        )
        most = {"cpu": owed["cpu"] + random.randint(4, 16)} if random.random() < 0.5 else {}
        tenants.append(quota(name, guaranteed=owed, max=most, weight=random.randint(1, 3)))
    return Fleet(policy(**rules), hosts, pools, tenants, Budget(name="shared", allowed=1))


def any_arrival(random, name):
    fields = {
        "gpu": random.choice([None, None, None, 0.5, 1, 2]),
        "project": random.choice(PROJECTS),
        "priority": random.choice([0, 0, 0, 5, 5, 9, 9, CRITICAL]),
        "preempts": random.random() < 0.7,
        "preemptible": random.random() < 0.9,
        "migratable": random.random() < 0.5,
        "runtime": random.choice([None, "10m", "1h"]),
        "budgets": ["shared"] if random.random() < 0.2 else [],
        "group": anti() if random.random() < 0.1 else None,
    }
    if random.random() < 0.7:
        return [workload(name, random.randint(1, 7), **fields)]
    size, key = random.randint(2, 4), random.choice([None, "rack"])
    return gang(f"{name}-", size, random.randint(1, 4), least=random.randint(2, size), key=key, **fields)


def total(workloads, resource):
    return sum(each.requests.get(resource, 0) for each in workloads)


class Oracle:
    """Folds the log in plain dicts, and judges each placement and eviction by the records before it."""

    def __init__(self):
        self.tables = {name: {} for name in ("nodes", "workloads", "reservations", "quotas")}
        self.nodes, self.workloads, self.reservations, self.quotas = self.tables.values()
        self.seen, self.projects = Counter(), {}

    def placed(self, test=lambda _: True):
        return [each for each in self.workloads.values() if each.node and test(each)]

    def mates(self, workload):
        return self.placed(
            lambda each: each.gang and each.gang.name == workload.gang.name and not each.ending
        )

    def read(self, facts):
        """`facts` are those of whole rounds of the ledger."""
        for number, fact in enumerate(facts):
            following = facts[number + 1] if number + 1 < len(facts) else None
            if fact.TYPE == "workload.evicted" and fact.taker:
                self.check_eviction(self.workloads[fact.workload], self.workloads[fact.taker])
            for name, records in self.tables.items():
                for key, record in getattr(fact.changes, name).items():
                    records.pop(key, None) if record is None else records.update({key: record})
            self.check_secrecy(fact.changes)
            if fact.TYPE == "workload.placed":
                self.check_placement(self.workloads[fact.workload])
            if fact.TYPE in ("workload.placed", "workload.evicted") and (
                not following or following.TYPE != fact.TYPE
            ):
                self.check_gang(self.workloads[fact.workload])

    def check_secrecy(self, changes):
        """What a platform shows to a workload's owner names no workload of another project."""
        shown = [(each.name, each.reason) for each in changes.workloads.values() if each and each.reason]
        shown += [(move.workload, why_moved(move)) for move in changes.moves.values() if move]
        self.projects |= {each.name: each.project for each in changes.workloads.values() if each}
        for name, words in shown:
            named = re.findall(r"w\d+-[-\d]*\d", words)
            assert {self.projects.get(other) for other in named} <= {self.projects[name], None}

    def check_placement(self, workload):
        host, here = self.nodes[workload.node], self.placed(lambda each: each.node == workload.node)
        assert total(here, "cpu") <= host.capacity["cpu"]
        for number in workload.devices.get("gpu", ()):
            sharing = (each for each in here if number in each.devices.get("gpu", ()))
            assert sum(min(each.requests["gpu"], 1000) for each in sharing) <= 1000
        if (own := self.quotas.get(workload.project)) and own.max:
            assert total(self.placed(lambda each: each.project == own.name), "cpu") <= own.max["cpu"]
        if workload.gang and workload.gang.topology_key:
            assert len({self.nodes[each.node].labels["rack"] for each in self.mates(workload)}) == 1

    def check_gang(self, workload):
        if workload.gang:
            self.seen["gangs"] += 1
            assert not 0 < len(self.mates(workload)) < workload.gang.min

    def check_eviction(self, victim, taker):
        self.seen["evictions"] += 1
        assert (victim.preemptible, taker.preempts, f"freed/{taker.name}" in self.reservations) == (True,) * 3
        own = self.quotas.get(victim.project)
        if (
            victim.project == taker.project
            or not self.quotas
            or max(victim.priority, taker.priority) >= CRITICAL
        ):
            assert victim.priority < taker.priority
        elif own:
            self.seen["reclaims"] += 1

            # A gang that goes together is judged as it was before its first member went.
            def counts(each):
                return not each.ending or each.overdue or (victim.gang and each.gang == victim.gang)

            has = self.placed(lambda each: each.project == own.name and counts(each))
            has += [
                room
                for room in self.reservations.values()
                if room.project == own.name and room.purpose != "move" and room.node
            ]
            named = [name for name in own.guaranteed if victim.requests.get(name)]
            assert any(total(has, name) > own.guaranteed[name] for name in named)


def assert_no_eviction_was_in_vain(fleet, random):
    """Once the victims have ended, each taker starts, unless a better claim has taken its room over."""
    rooms = [
        room
        for room in fleet.state.reservations.values()
        if room.freeing and room.freeing.cause == "eviction"
    ]
    before = len(fleet.facts)
    for _ in range(10):
        if not fleet.end_victims(requeue=random.random() < 0.5) and not fleet.schedule():
            break
    lost = {
        fact.workload
        for fact in fleet.facts[before:]
        if fact.TYPE == "room.released" and "comes first" in fact.reason
    }
    started = {fact.workload for fact in fleet.facts[before:] if fact.TYPE == "workload.placed"}
    held = {room.node for room in fleet.state.reservations.values() if room.freeing}
    assert [room.name for room in rooms if room.name not in lost | started and room.node not in held] == []


def decisions(scheduler, fleet):
    """A scheduler's memory decides only when it rewords a reason."""
    return [
        action for action in scheduler.plan(fleet.state, fleet.now).actions if not isinstance(action, Park)
    ]


def play(seed):
    random, oracle = Random(seed), Oracle()
    fleet = any_fleet(random)
    for step in range(40):
        fleet.see([any_arrival(random, f"w{step}-{number}") for number in range(random.choice([0, 1, 1, 2]))])
        if (names := sorted(fleet.state.workloads)) and random.random() < 0.4:
            stem = random.choice(names).split("-")[:2]
            fleet.see([WorkloadRemoval(name=name) for name in names if name.split("-")[:2] == stem])
        assert decisions(fleet.scheduler, fleet) == decisions(Scheduler(), fleet)
        fleet.schedule()
        if (placed := sorted(fleet.state.flagged.of("placed"))) and random.random() < 0.1:
            fleet.see([PlacementFailure(workload=name) for name in placed[:1] if "-" not in name[-2:]])
        fleet.confirm()
        if random.random() < 0.6:
            assert_no_eviction_was_in_vain(fleet, random)
        for work in random.sample([fleet.deschedule, fleet.scale, fleet.finish_moves, fleet.provide], 2):
            work()
        fleet.wait(seconds=random.choice([1, 20, 20, 150]))
    for _ in range(25):
        fleet.cycle(minutes=11)
    before = len(fleet.facts)
    for _ in range(10):
        fleet.cycle(minutes=11)
    disturbing = ("workload.evicted", "workload.placed", "move.planned", "pool.resized", "room.reserved")
    assert [fact for fact in fleet.facts[before:] if fact.TYPE in disturbing] == []
    oracle.read(fleet.facts)
    folded = State()
    for fact in fleet.facts:
        folded.apply(decode(encode(fact), Fact))
    assert folded.tables == fleet.state.tables
    for staying in False, True:
        kept, counted = (
            each.accounts.tenancy.used(PROJECTS, staying=staying) for each in (fleet.state, folded)
        )
        assert kept == counted
    return oracle.seen


@pytest.mark.parametrize("part", range(4))
def test_no_partial_gang_no_quota_over_its_max_no_eviction_in_vain_and_then_rest(part):
    seen = sum(map(play, [*range(part, SEEDS, 4), CIRCLES[part]]), Counter())
    assert min(seen["gangs"], seen["evictions"], seen["reclaims"]) > 0
