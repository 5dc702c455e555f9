"""A batch that is decided while the ledger still judges the one before it."""

import pytest

from dunnage.engine.planners.scheduler import BATCH, Scheduler, can_be_followed
from dunnage_schemas.inbound import NodeRemoval, WorkloadRemoval
from tests.support.fleets import Fleet, anti, node, nodes, workload

MIXED = [
    workload(f"w{n}", 1 + n % 3, gpu=0.5 if n % 4 == 0 else None, group=anti() if n % 20 == 0 else None)
    for n in range(3 * BATCH)
]


def planned(fleet, sent=()):
    return Scheduler().plan(fleet.state, fleet.now, sent=sent)


@pytest.mark.parametrize("shown", [0, 50, BATCH])
def test_it_is_the_batch_that_waiting_would_give_however_much_of_the_first_is_logged(shown):
    fleet = Fleet(nodes(20, cpu=64, gpu=4), MIXED)
    first = planned(fleet)
    assert can_be_followed(first)
    fleet.accept(first.actions[:shown])
    before = fleet.where()
    following = planned(fleet, first.actions)
    assert fleet.where() == before
    fleet.accept(first.actions[shown:])
    assert following == planned(fleet)
    assert len(following.actions) == BATCH


def test_new_workloads_do_not_overtake_the_rest_of_a_long_queue_of_retries():
    fleet = Fleet([workload(f"old{n:03}") for n in range(2 * BATCH)])
    fleet.schedule()
    fleet.see([workload(f"new{n}") for n in range(BATCH)], node("n1", cpu=2 * BATCH))
    following = planned(fleet, planned(fleet).actions)
    assert [one.workload for one in following.actions] == [f"old{n}" for n in range(BATCH, 2 * BATCH)]


def test_placements_whose_node_or_workload_has_gone_meanwhile_take_no_room():
    fleet = Fleet(node("n1", cpu=BATCH), [workload(f"w{n}") for n in range(BATCH)])
    first = planned(fleet)
    fleet.see([WorkloadRemoval(name=name) for name in ("w0", "w1")], workload("w1", 2))
    assert [(one.workload, one.node) for one in planned(fleet, first.actions).actions] == [("w1", "n1")]
    fleet.see(NodeRemoval(name="n1"), node("n2", cpu=BATCH))
    assert [one.node for one in planned(fleet, first.actions).actions] == ["n2"] * (BATCH - 1)


@pytest.mark.parametrize(("waiting", "room"), [(BATCH - 1, BATCH), (BATCH, BATCH - 1)])
def test_only_a_full_batch_of_placements_is_followed(waiting, room):
    assert not can_be_followed(
        planned(Fleet(node("n1", cpu=room), [workload(f"w{n}") for n in range(waiting)]))
    )
