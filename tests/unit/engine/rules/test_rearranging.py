"""Slots and failover room make way where another arrangement keeps every promise."""

import pytest

from dunnage.engine.planners.capacity import Question, answer
from dunnage.engine.planners.dry_run import plan_fleet
from dunnage.engine.rules import Refused, failover
from dunnage.runtime.admin.fleet_export import exported
from dunnage_schemas.inbound import WorkloadRemoval
from dunnage_schemas.proposals import AtomicPlan
from tests.support import audit
from tests.support.fleets import Fleet, anti, node, nodes, reservation, workload
from tests.support.set_aside import covering, hold, protected, reason, slots, standby

SSD = {"ssd": "yes"}


def standby_on_the_only_ssd(*more):
    fleet = Fleet(
        covering(), node("n1", 6), node("n2", labels=SSD), node("n3", 12), protected("p", 6, "n1"), *more
    )
    assert standby(fleet, "p") == "n2"
    return fleet


def test_a_standby_makes_way_for_a_workload_that_needs_its_node():
    fleet = standby_on_the_only_ssd(workload("new", 8, selector=SSD))
    assert plan_fleet(exported(fleet.state), fleet.now).placements[0].node == "n2"
    fleet.schedule()
    assert (fleet.where("new"), standby(fleet, "p")) == ("n2", "n3")
    assert "can be kept on other nodes" in fleet.state.explanations["new"].reason
    audit.assert_no_double_booking(fleet.facts)


def test_a_standby_makes_way_for_a_hold():
    fleet = standby_on_the_only_ssd()
    assert (hold(fleet, workload("new", 8, selector=SSD)), standby(fleet, "p")) == (["n2"], "n3")


def test_a_standby_makes_way_for_a_reservation():
    fleet = standby_on_the_only_ssd()
    fleet.see(reservation(cpu=8, selector=SSD))
    assert (slots(fleet), standby(fleet, "p")) == ({"n2": 1}, "n3")


def test_fit_counts_the_room_that_would_make_way():
    found = answer(standby_on_the_only_ssd().state, Question(workload("new", 5, selector=SSD)))
    assert (found.fit, found.by_rearranging, found.at_least) == (2, 2, False)


def test_a_waiting_workload_is_tried_again_when_its_way_opens():
    fleet = standby_on_the_only_ssd(workload("x", 7, on="n3"), workload("new", 8, selector=SSD))
    fleet.schedule()
    assert (fleet.where("new"), standby(fleet, "p")) == (None, "n2")
    fleet.see(WorkloadRemoval(name="x"))
    fleet.schedule()
    assert (fleet.where("new"), standby(fleet, "p")) == ("n2", "n3")


def test_a_search_that_a_busy_scheduler_puts_off_is_made_in_its_next_pass():
    fleet = standby_on_the_only_ssd(workload("new", 8, selector=SSD))
    fleet.carry_out(fleet.scheduler.plan(fleet.state, fleet.now, climb=False))
    assert fleet.state.workloads["new"].state == "unschedulable"
    fleet.schedule()
    assert fleet.where("new") == "n2"


def test_nothing_makes_way_inside_an_atomic_plan():
    fleet = standby_on_the_only_ssd(workload("new", 8, selector=SSD))
    actions = fleet.scheduler.plan(fleet.state, fleet.now).actions
    with pytest.raises(Refused, match="full but for failover room"):
        fleet.accept(AtomicPlan(actions=tuple(actions), reason=""))


def test_a_standby_makes_way_for_a_member_of_its_anti_affinity_group():
    hosts = node("n1"), node("n2", labels=SSD), node("n3")
    fleet = Fleet(covering(), *hosts, protected("p", 1, "n1", group=anti()))
    fleet.see(workload("new", 1, selector=SSD, group=anti()))
    fleet.schedule()
    assert (fleet.where("new"), standby(fleet, "p")) == ("n2", "n3")


def test_cover_is_found_that_the_largest_first_would_miss():
    sizes = [protected(f"p{number}", cpu, "n1") for number, cpu in enumerate([5, 4, 4, 3, 2, 2])]
    fleet = Fleet(covering(), node("n1", 20), node("n2"), node("n3"), sizes)
    assert (failover.uncovered(fleet.state), fleet.reserved("n2"), fleet.reserved("n3")) == ({}, 10, 10)


def test_a_protected_workload_gets_a_standby_that_others_make_room_for():
    fleet = Fleet(
        covering(), node("n1", 20), node("n2", 6, labels=SSD), node("n3", 7), protected("p", 6, "n1")
    )
    fleet.see(node("n1", 20, labels=SSD), protected("q", 5, selector=SSD))
    fleet.schedule()
    assert (fleet.where("q"), standby(fleet, "q"), standby(fleet, "p")) == ("n1", "n2", "n3")


TOGETHER = {"name": "g", "policy": "affinity"}


def test_an_affinity_group_changes_its_standby_together():
    pair = [protected(name, 4, "n1", group=TOGETHER) for name in "ab"]
    fleet = Fleet(covering(), nodes(2, cpu=12), node("n3"), pair)
    fleet.see(workload("intruder", 6, on="n2"))
    assert (standby(fleet, "a"), standby(fleet, "b")) == ("n3", "n3")


def test_an_affinity_group_that_grows_finds_a_larger_standby():
    fleet = Fleet(covering(), node("n1"), node("n2", 5), protected("a", 4, "n1", group=TOGETHER))
    fleet.see(node("n3"), protected("b", 4, group=TOGETHER))
    fleet.schedule()
    assert (fleet.where("b"), standby(fleet, "a"), standby(fleet, "b")) == ("n1", "n3", "n3")


def slot_on_the_only_ssd(*more):
    fleet = Fleet(node("n1", labels=SSD), reservation(cpu=6))
    fleet.see(node("n2"), *more)
    return fleet


def test_an_unused_slot_makes_way_for_a_workload():
    fleet = slot_on_the_only_ssd(workload("new", 8, selector=SSD))
    fleet.schedule()
    assert (fleet.where("new"), slots(fleet), reason(fleet)) == ("n1", {"n2": 1}, None)


def test_a_slot_in_use_stays():
    fleet = slot_on_the_only_ssd(
        workload("own", 1, project="shop", on="n1"), workload("new", 8, selector=SSD)
    )
    fleet.schedule()
    assert (fleet.where("new"), slots(fleet)) == (None, {"n1": 1})


def test_an_unused_slot_makes_way_for_another_reservation():
    fleet = slot_on_the_only_ssd(reservation("second", cpu=8, project="other", selector=SSD))
    assert (slots(fleet), slots(fleet, "second")) == ({"n2": 1}, {"n1": 1})


def test_an_unused_slot_makes_way_for_failover_room():
    fleet = slot_on_the_only_ssd(covering(), node("n3", 8, labels=SSD), protected("p", 8, "n3", selector=SSD))
    assert (slots(fleet), standby(fleet, "p"), fleet.state.notes) == ({"n2": 1}, "n1", {})


def test_a_protected_workload_without_cover_holds_up_no_other_of_its_size():
    busy = [workload(f"x{number}", 10, on=f"n{number}") for number in (1, 2)]
    fleet = Fleet(covering(), nodes(2), busy, workload("p", 6, protected=True), workload("plain", 6))
    fleet.schedule()
    fleet.see(WorkloadRemoval(name="x1"))
    fleet.schedule()
    assert (fleet.where("p"), fleet.where("plain")) == (None, "n1")
