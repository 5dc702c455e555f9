"""The loops do not fight, on fleets that are larger than Hypothesis makes."""

from random import Random

import pytest

from tests.support import audit
from tests.support.fleets import Fleet, anti, node, policy, pool, workload

SHAPES = {"small": {"cpu": 8, "memory": "32Gi"}, "large": {"cpu": 32, "memory": "96Gi"}}


def random_fleet(seed):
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
    return Fleet(rules, pools, machines, load)


@pytest.mark.parametrize("seed", range(20))
def test_with_every_worker_acting_on_frozen_demand_actions_reach_zero_and_stay_there(seed):
    fleet = random_fleet(seed)
    for _ in range(30):
        fleet.cycle(minutes=6)
    # The cycle breaker's history expires after a day, so it cannot be what keeps the peace.
    busy = [day for day in range(16) if fleet.cycle(minutes=25 * 60)]
    assert max(busy, default=0) < 8
    audit.assert_no_double_booking(fleet.facts)
    audit.assert_counters_equal_a_recount(fleet.state)
