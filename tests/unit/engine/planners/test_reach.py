"""The bound on what a tenant could get only saves work: it never rules out what a search would find."""

import os
from random import Random

import pytest

from dunnage.engine.planners.scheduler import Scheduler, ladder, preemption, reach
from dunnage.engine.planners.scheduler.ladder import Ladder
from dunnage_schemas.inbound import WorkloadRemoval
from dunnage_schemas.proposals import Park
from tests.support.fleets import Fleet, gang, nodes, policy, quota, workload


def any_arrival(random, name):
    fields = {
        "project": random.choice("aabbcd"),
        "priority": random.choice([0, 0, 0, 1]),
        "preempts": random.random() < 0.8,
        "gpu": random.choice([None, None, 1, 2]),
    }
    cpu = random.choice([1, 1, 2, 4, 8])
    return gang(f"{name}-", 2, cpu, **fields) if random.random() < 0.2 else workload(name, cpu, **fields)


@pytest.mark.parametrize("seed", range(int(os.environ.get("REACH_SEEDS", "4"))))
def test_search_without_the_bound_finds_nothing_more(seed, monkeypatch):
    random = Random(seed)
    quotas = [
        quota("a", guaranteed={"cpu": 8}, weight=random.choice([1, 3])),
        quota("b", guaranteed={"cpu": 4, "gpu": 2}, max={"cpu": 16}),
        quota("c", guaranteed=random.choice([{}, {"gpu": 2}])),
    ]
    fleet = Fleet(policy(queue={"holdAfter": "1m" if seed % 2 else None}), nodes(4, cpu=8, gpu=2), quotas)
    for step in range(40):
        fleet.see(any_arrival(random, f"w{step}"))
        if random.random() < 0.4:
            fleet.see(WorkloadRemoval(name=random.choice(sorted(fleet.state.workloads))))
        fleet.wait(seconds=20)
        fleet.schedule()
        with monkeypatch.context() as patch:
            for module in ladder, preemption, reach:
                patch.setattr(module, "is_plain", lambda _: False)
            actions = Scheduler().plan(fleet.state, fleet.now).actions
        assert [action for action in actions if not isinstance(action, Park)] == []
        fleet.confirm()
        if random.random() < 0.7:
            fleet.end_victims(requeue=True)


def test_queue_that_is_owed_nothing_is_not_searched_for(monkeypatch):
    quotas = [quota(name, guaranteed={"cpu": 10}) for name in "ab"]
    running = [workload(name, 10, on=node, project=name) for name, node in (("a", "n1"), ("b", "n2"))]
    fleet = Fleet(
        nodes(2), quotas, running, gang("g", 2, project="a"), workload("w", project="b", preempts=True)
    )
    fleet.schedule()
    monkeypatch.setattr(Ladder, "decide", lambda *_: pytest.fail("a workload was decided again"))
    assert fleet.schedule() == []


def test_only_the_holder_is_decided_again_while_the_queue_keeps_room(monkeypatch):
    quotas = [quota(name, guaranteed={"gpu": 2}) for name in "ab"]
    running = [
        workload(name, cpu, gpu=2, on=node, project=name)
        for name, cpu, node in (("a", 1, "n1"), ("b", 9, "n2"))
    ]
    waiting = [workload(f"w{cpu}", cpu, gpu=1, project="a", preempts=True) for cpu in range(1, 5)]
    fleet, decided = Fleet(policy(queue={"holdAfter": "1m"}), nodes(2, gpu=2), quotas, running, waiting), []
    fleet.wait(minutes=1)
    fleet.schedule()
    monkeypatch.setattr(Ladder, "decide", lambda _, workload: decided.append(workload.name))
    assert (fleet.schedule(), decided) == ([], ["w1"])
