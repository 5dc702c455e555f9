"""The loops do not fight, on fleets that are larger than Hypothesis makes."""

from itertools import product
from random import Random

import pytest
from msgspec.structs import replace

from tests.support import audit
from tests.support.fleets import Fleet, anti, node, policy, pool, workload

SHAPES = {"small": {"cpu": 8, "memory": "32Gi"}, "large": {"cpu": 32, "memory": "96Gi"}}


def random_fleet(seed, mending):
    chance = Random(seed)
    pick, maybe = chance.choice, lambda share: chance.random() < share
    rules = policy(
        pipeline=pick(["pack", "spread", "peak"]),
        watermark=pick([0.6, 0.75, 0.9]),
        consolidate=True,
        fixViolations=True,
        packLeft={"numAvoid": pick([1, 2])},
        overcommit=[{"hasTrait": "T", "overcommit": {"cpu": pick([1.5, 2])}}],
        headroom=[{"count": pick([0, 1, 3]), "requests": {"cpu": pick([2, 6])}}],
        moves={"perFleet": pick([2, 10])},
        balance={"above": pick([50, 80]), "after": 0} if mending else None,
    )
    pools = [
        pool(
            name,
            template={"capacity": shape, "traits": pick([[], ["T"]])},
            min=pick([0, 1]),
            max=20,
            cost=pick([1, 3]),
        )
        for name, shape in SHAPES.items()
    ]
    machines = [
        node(f"n{number}", **SHAPES[kind], pool=kind if maybe(0.7) else None, traits=pick([[], ["T"]]))
        for number, kind in enumerate(chance.choices(list(SHAPES), k=chance.randint(4, 14)))
    ]
    load = [
        workload(
            f"w{number}",
            pick([0.5, 1, 2, 4, 6]),
            pick(["1Gi", "4Gi", "12Gi"]),
            on=pick(machines).name if maybe(0.7) else None,
            migratable=maybe(0.9),
            group=anti(pick("abc"), 2) if maybe(0.2) else None,
            traits=["T"] * maybe(0.1),
            **({"step": {"cpu": 0.5}, "reserved": {"cpu": 1}} if maybe(0.2) else {}),
        )
        for number in range(chance.randint(10, 50))
    ]
    if mending:
        machines = [replace(machine, labels={"zone": pick("abc")}) for machine in machines]
        load = [replace(each, **wishes(each, chance)) for each in load]
    return Fleet(rules, pools, machines, load)


def wishes(old, chance):
    """Spread rules whose peers overlap, preferred zones, and affinity groups."""
    pick, maybe = chance.choice, lambda share: chance.random() < share
    peers = pick([{"key": "app", "values": [app := pick("xy")]}, {"key": "app", "operator": "Exists"}])
    spread = {"peers": {"labels": [peers]}, "topologyKey": pick(["zone", "@name"]), "maxSkew": pick([1, 2])}
    preferred = {"anyOf": [[{"key": "zone", "values": [pick("abc")]}]], "weight": 50}
    new = workload(
        old.name,
        labels={"app": app} if maybe(0.5) else {},
        spread=[spread | {"toleratedOnly": maybe(0.3)}] * maybe(0.4),
        nodeAffinity=[preferred] * maybe(0.4),
        group={"name": f"on-{old.node}", "policy": "affinity"} if old.node and maybe(0.2) else None,
    )
    return {name: getattr(new, name) for name in ("labels", "spread", "node_affinity", "group")}


@pytest.mark.parametrize(("seed", "mending"), [*product(range(20), [False]), *product(range(1, 4), [True])])
def test_with_every_worker_acting_on_frozen_demand_actions_reach_zero_and_stay_there(seed, mending):
    fleet, chance = random_fleet(seed, mending), Random(seed)
    use = {name: chance.choice([10, 60, 100]) for name in fleet.state.workloads}

    def cycle(minutes):
        fleet.wait(seconds=1)
        if mending:
            fleet.measure(use)
        return fleet.cycle(minutes)

    for _ in range(30):
        cycle(6)
    # The cycle breaker's history expires after a day, so it cannot be what keeps the peace.
    busy = [day for day in range(16) if cycle(25 * 60)]
    assert max(busy, default=0) < 8
    audit.assert_no_double_booking(fleet.facts)
    audit.assert_counters_equal_a_recount(fleet.state)
