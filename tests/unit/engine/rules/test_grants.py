import pytest

from dunnage.engine.rules import Refused
from dunnage_schemas.inbound import MoveRequest, SyncStart, WorkloadRemoval
from tests.support.fleets import GI, Fleet, moved, node, nodes, policy, workload


def elastic(wish, has=None, name="vm", **fields):
    reserved = None if has is None else {"cpu": has}
    return workload(name, wish, **{"on": "n1", "step": {"cpu": 1}, "reserved": reserved, **fields})


def granted(fleet):
    return [(action.workload, action.reserved["cpu"] / 1000) for action in fleet.schedule()]


def test_an_increase_is_charged_before_the_platform_confirms_it():
    fleet = Fleet(nodes(1), elastic(4, has=1))
    assert (fleet.reserved("n1"), granted(fleet), fleet.reserved("n1")) == (1, [("vm", 4)], 4)


def test_a_grant_is_partial_in_whole_steps_and_completed_when_room_appears():
    fleet = Fleet(nodes(1), workload("other", 6.5, on="n1"), elastic(8, has=1))
    assert granted(fleet) == [("vm", 3)]
    fleet.see(WorkloadRemoval(name="other"))
    assert granted(fleet) == [("vm", 8)]


def test_a_wish_between_steps_is_granted_exactly_if_a_whole_step_is_free():
    assert granted(Fleet(nodes(1), elastic(2.5, has=1))) == [("vm", 2.5)]


def test_each_resource_is_granted_on_its_own():
    vm = workload(
        "vm", 4, "8Gi", on="n1", reserved={"cpu": 1, "memory": "1Gi"}, step={"cpu": 1, "memory": "1Gi"}
    )
    assert Fleet(node("n1", memory="3.5Gi"), vm).schedule()[0].reserved == {"cpu": 4000, "memory": 3 * GI}


def test_a_decrease_is_granted_at_once_and_released_only_when_confirmed():
    fleet = Fleet(nodes(1), elastic(2, has=10), workload("next", 8))
    fleet.schedule()
    fleet.see(elastic(2), elastic(2, has=10))
    assert (fleet.state.workloads["vm"].reserved, fleet.reserved("n1"), fleet.schedule()) == (
        {"cpu": 2000},
        10,
        [],
    )
    fleet.see(elastic(2, has=2))
    fleet.schedule()
    assert fleet.where("next") == "n1"


def test_a_report_from_before_the_grant_does_not_take_it_back():
    fleet = Fleet(nodes(1), elastic(4, has=1))
    fleet.schedule()
    fleet.see(elastic(4, has=1))
    assert (fleet.reserved("n1"), fleet.schedule()) == (4, [])


def test_an_omitted_reserved_keeps_the_last_grant():
    fleet = Fleet(nodes(1), elastic(2, has=2), elastic(20))
    assert (fleet.reserved("n1"), granted(fleet)) == (2, [("vm", 10)])


def test_a_workload_s_own_overcommit_divides_its_charge():
    fleet = Fleet(node("n1", cpu=2), elastic(20, has=1, overcommit={"cpu": 4}))
    assert (fleet.reserved("n1"), granted(fleet), fleet.reserved("n1")) == (0.25, [("vm", 8)], 2)


def test_a_pending_workload_is_placed_at_what_it_has_and_then_grows():
    fleet = Fleet(nodes(1), elastic(20, has=2, on=None))
    fleet.schedule()
    assert (fleet.where("vm"), fleet.reserved("n1")) == ("n1", 10)


def test_scarce_room_goes_by_priority():
    assert granted(Fleet(nodes(1), elastic(9, 1, "low"), elastic(9, 1, "high", priority=1))) == [("high", 9)]


def test_nothing_is_granted_during_a_sync_or_to_a_moving_workload():
    assert granted(Fleet(nodes(1), elastic(4, has=1), SyncStart())) == []
    assert granted(Fleet(nodes(1), elastic(4, has=1, migrating=True))) == []
    assert granted(Fleet(nodes(2), elastic(4, has=1, migratable=True), MoveRequest(workload="vm"))) == []


def test_a_grant_whose_room_has_gone_is_refused():
    fleet = Fleet(nodes(1), elastic(8, has=1))
    plan = fleet.scheduler.plan(fleet.state, fleet.now)
    fleet.see(workload("intruder", 5, on="n1"))
    with pytest.raises(Refused, match="short of cpu"):
        fleet.accept(plan.actions)


def test_a_workload_that_cannot_grow_is_pressure_and_moves_to_where_it_can():
    vm = elastic(8, has=4, step={"cpu": 4}, migratable=True)
    others = [workload("fixed", 4, on="n1"), workload("half", 4, on="n2")]
    fleet = Fleet(policy(watermark=0.9), nodes(3), others, vm)
    assert granted(fleet) == []
    assert moved(fleet.deschedule()) == [("vm", "n1", "n3")]
    fleet.finish_moves()
    assert granted(fleet) == [("vm", 8)]
