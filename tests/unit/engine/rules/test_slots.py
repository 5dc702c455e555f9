from datetime import timedelta

import pytest
from msgspec import ValidationError

from dunnage.engine.planners.dry_run import load, plan_fleet
from dunnage.engine.rules.slots import phase_of
from dunnage.runtime.admin.fleet_export import exported
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.inbound import DrainRequest, NodeRemoval, ReservationRemoval, WorkloadRemoval
from dunnage_schemas.model import CapacityReservation
from tests.support.fleets import START, Fleet, node, nodes, policy, pool, quota, reservation, vm, workload
from tests.support.set_aside import hold, reason, slots


def how_many(fleet, project, **size):
    """How many more of one size the scheduler places. They are removed again."""
    names = [f"probe{number}" for number in range(20)]
    fleet.see([workload(name, project=project, **size) for name in names])
    fleet.schedule()
    placed = sum(fleet.where(name) is not None for name in names)
    fleet.see([WorkloadRemoval(name=name) for name in names])
    return placed


def test_slots_are_kept_from_a_higher_priority_and_given_to_their_project():
    others = [workload(f"y{number}", 4, project="other", priority=5, preempts=True) for number in range(3)]
    fleet = Fleet(node("n", 16), reservation(count=2, cpu=4), others)
    fleet.schedule()
    assert "full but for reserved slots" in fleet.state.workloads["y2"].reason
    fleet.see(workload("x0", 4, project="shop"), workload("x1", 4, project="shop"))
    fleet.schedule()
    assert fleet.where() == {"y0": "n", "y1": "n", "y2": None, "x0": "n", "x1": "n"}
    assert fleet.logged("workload.evicted") == []


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("by_another_scheduler", [False, True])
def test_a_slot_counts_once_before_and_after_its_workload_is_seen(count, by_another_scheduler):
    def small(name, **fields):
        return workload(name, None, "8Gi", project="shop", **fields)

    size = f"{32 // count}Gi"
    fleet = Fleet(
        node("n", None, "64Gi"), reservation(count=count, cpu=None, memory=size), small("a", on="n")
    )
    if by_another_scheduler:
        hold(fleet, small("b"))
    else:
        fleet.see(small("b"))
        fleet.schedule()
    for _ in ("before", "after"):
        assert how_many(fleet, "other", cpu=None, memory="4Gi") == 8
        fleet.see(workload("big", None, "32Gi", project="other", on="n"))
        assert how_many(fleet, "shop", cpu=None, memory="4Gi") == 4
        fleet.see(WorkloadRemoval(name="big"), small("b", on="n"))


def test_a_workload_takes_a_slot_first_and_gives_it_back():
    fleet = Fleet(
        nodes(2), workload("busy", 5, on="n1"), reservation(cpu=6), workload("own", 2, project="shop")
    )
    fleet.schedule()
    assert (slots(fleet), fleet.where("own"), fleet.reserved("n2")) == ({"n2": 1}, "n2", 6)
    fleet.see(WorkloadRemoval(name="own"))
    assert (fleet.reserved("n2"), how_many(fleet, "other", cpu=5)) == (6, 1)


def test_a_workload_that_is_larger_than_a_slot_takes_none():
    fleet = Fleet(node("n"), reservation(count=2, cpu=4))
    assert (how_many(fleet, "shop", cpu=5), how_many(fleet, "shop", cpu=4)) == (0, 2)


def test_what_ran_before_a_reservation_takes_none_of_it_even_by_moving():
    fleet = Fleet(nodes(2), vm("old", 4, "n1", project="shop", createdAt="2025-01-01T00:00:00Z"))
    fleet.wait(minutes=1)
    fleet.see(reservation(count=3, cpu=4), DrainRequest(node="n1"))
    assert "room for 2 of its 3 slots" in reason(fleet)
    fleet.see(reservation(count=2, cpu=4))
    assert fleet.drain().actions == []
    assert plan_fleet(exported(fleet.state), fleet.now).reservations[1].node == "n2"


def test_an_export_keeps_an_earlier_workload_out_of_the_slots():
    fleet = Fleet(node("n"), workload("old", 4, on="n", project="shop"))
    fleet.wait(minutes=1)
    fleet.see(reservation(cpu=4))
    copy = load(exported(fleet.state), fleet.now)
    assert (copy.workloads["old"].slot, copy.accounts.of("n").reserved["cpu"]) == (None, 8000)


def test_a_slot_follows_a_workload_that_was_started_elsewhere():
    fleet = Fleet(nodes(2), reservation(cpu=4))
    fleet.see(workload("own", 4, project="shop", on="n2"))
    assert (slots(fleet), fleet.reserved("n1"), fleet.reserved("n2")) == ({"n2": 1}, 0, 4)


def test_a_reservation_that_cannot_be_met_holds_nothing_until_it_can_and_then_comes_first():
    fleet = Fleet(nodes(2), workload("busy", 8, on="n1"), reservation(count=3, cpu=5))
    assert slots(fleet) == {}
    assert "room for 2 of its 3 slots; for one more, 0 of 2 nodes fit" in reason(fleet)
    assert [note.name for note in fleet.state.notes.values()] == ["launch"]
    fleet.see(WorkloadRemoval(name="busy"), workload("rival", 10, priority=9))
    fleet.schedule()
    assert (sum(slots(fleet).values()), fleet.where("rival"), fleet.state.notes) == (3, None, {})


def test_a_change_that_cannot_be_met_loses_nothing():
    fleet = Fleet(node("n"), reservation(count=2, cpu=4))
    fleet.see(reservation(count=3, cpu=4))
    assert (slots(fleet), "earlier terms still hold" in reason(fleet)) == ({"n": 2}, True)
    fleet.see(reservation(count=1, cpu=10))
    assert (fleet.reserved("n"), reason(fleet)) == (10, None)


def test_a_reservation_holds_from_its_date_until_its_end():
    fleet = Fleet(node("n"), reservation(cpu=4, **{"from": "2026-01-02", "until": "2026-01-03"}))
    assert fleet.reserved("n") == 0
    fleet.wait(days=1)
    fleet.see(workload("own", 1, project="shop"))
    fleet.schedule()
    assert fleet.reserved("n") == 4
    fleet.wait(days=1)
    assert (fleet.reserved("n"), fleet.state.workloads["own"].slot) == (1, None)


def test_a_plan_names_the_reservations_that_are_not_in_force():
    later, old = reservation("later", **{"from": "2026-01-02"}), reservation("old", until="2025-01-01")
    assert plan_fleet(exported(Fleet(node("n"), later, old).state), START).notes == [
        "the reservation later holds nothing yet, since it begins at 2026-01-02T00:00:00Z",
        "the reservation old holds nothing, since it ended at 2025-01-01T00:00:00Z",
    ]


def test_the_state_of_an_earlier_time_shows_a_reservation_as_it_was():
    record = Fleet(node("n"), reservation(until="2026-01-02")).state.capacity_reservations["launch"]
    assert phase_of(record, START + timedelta(days=7)) == "held"


def test_dates_are_read_in_any_zone_and_refused_in_the_wrong_order():
    event = b'{"name": "r", "project": "p", "requests": {"cpu": 1}, "from": "%s", "until": "2026-01-02"}'
    read = decode(event % b"2026-01-01T02:00:00+02:00", CapacityReservation)
    assert (read.start, read.until) == (START, START + timedelta(days=1))
    assert decode(encode(read), CapacityReservation) == read
    for wrong, cause in (b"2026-01-02", "is not after"), (b"1/2/26", "is not a time"):
        with pytest.raises(ValidationError, match=cause):
            decode(event % wrong, CapacityReservation)


@pytest.mark.parametrize(
    "loss",
    [DrainRequest(node="n1"), NodeRemoval(name="n1"), node("n1", ready=False), workload("x", 9, on="n1")],
    ids=["drained", "removed", "dead", "overrun"],
)
def test_slots_leave_a_node_that_cannot_keep_them(loss):
    fleet = Fleet(nodes(2), reservation(count=2, cpu=4))
    assert slots(fleet) == {"n1": 2}
    fleet.see(loss)
    assert (slots(fleet), reason(fleet)) == ({"n2": 2}, None)


def test_a_workload_of_a_drained_node_follows_its_slot():
    fleet = Fleet(nodes(2), reservation(cpu=10), vm("own", 10, "n1", project="shop"), DrainRequest(node="n1"))
    fleet.cycle()
    assert (fleet.where("own"), slots(fleet), fleet.reserved("n2")) == ("n2", {"n2": 1}, 10)


def test_a_reservation_that_has_lost_room_keeps_the_rest_and_regains_it():
    fleet = Fleet(nodes(2), reservation(count=2, cpu=6))
    fleet.see(node("n1", ready=False))
    assert (slots(fleet), reason(fleet).startswith("it has lost room")) == ({"n2": 1}, True)
    fleet.see(node("n1"))
    assert (slots(fleet), reason(fleet)) == ({"n1": 1, "n2": 1}, None)


def test_slots_keep_whole_devices_from_shares():
    fleet = Fleet(node("n", 64, gpu=2), reservation(cpu=1, gpu=1))
    assert (how_many(fleet, "other", gpu=0.4), how_many(fleet, "shop", gpu=1)) == (2, 2)
    fleet.see([workload(f"share{number}", gpu=0.4, project="other") for number in range(3)])
    fleet.schedule()
    assert how_many(fleet, "shop", gpu=1) == 1


def test_a_reservation_is_no_way_round_a_quota():
    fleet = Fleet(nodes(2), pool(), quota("shop", max={"cpu": 10}), reservation(count=2, cpu=4))
    fleet.see(reservation("second", cpu=4))
    assert "its quota shop would go over its max of 10 cpu" in reason(fleet, "second")
    assert fleet.scale().actions == []


def test_a_workload_grows_into_its_slot():
    fleet = Fleet(node("n"), reservation(cpu=6), workload("other", 4, on="n"))
    fleet.see(workload("own", 8, project="shop", on="n", reserved={"cpu": 2}, step={"cpu": 1}))
    fleet.schedule()
    assert fleet.state.workloads["own"].reserved["cpu"] == 6000


def test_a_pool_grows_once_for_a_reservation_and_shrinks_only_after_it():
    fleet = Fleet(policy(consolidate=True), pool(), reservation(count=5, cpu=4))
    fleet.scale()
    assert (fleet.size(), fleet.scale().actions) == (3, [])
    for _ in range(4):
        fleet.cycle(minutes=30)
    assert (fleet.size(), sum(slots(fleet).values())) == (3, 5)
    fleet.see(ReservationRemoval(name="launch"))
    for _ in range(3):
        fleet.cycle(minutes=30)
    assert fleet.size() == 0


def test_no_pool_grows_for_a_part_of_a_reservation():
    fleet = Fleet(pool(max=2), reservation(count=5, cpu=4))
    plan = fleet.scale()
    assert (plan.actions, list(plan.obstacles)) == ([], [("reservation", "launch")])
