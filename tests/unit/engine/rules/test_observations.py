import pytest

from dunnage.engine.rules import Refused, judge
from dunnage.engine.rules.configuration import Setup, configure
from dunnage_schemas.inbound import NodeRemoval, SyncFinish, SyncStart, WorkloadRemoval
from dunnage_schemas.quantities import Duration
from tests.support.fleets import Fleet, node, nodes, policy, pool, workload


def configured(fleet, **setup):
    return [
        fact.TYPE
        for fact in judge.settle(fleet.state, configure(fleet.state, Setup("i", **setup), fleet.now))
    ]


def test_a_resize_behind_our_back_is_charged_even_into_overload():
    fleet = Fleet(node("n1", cpu=3), workload("vm", cpu=1, on="n1"))
    fleet.see(workload("vm", cpu=4, on="n1"))
    assert fleet.reserved("n1") == 4
    assert fleet.state.overloaded_resources(fleet.state.nodes["n1"]) == ["cpu"]


def test_a_repeated_observation_logs_nothing():
    events = [*nodes(1, gpu=2), workload("w", gpu=0.5, on="n1"), workload("p"), policy(watermark=0.5), pool()]
    assert Fleet(events).see(events) == []


def test_a_placement_stands_until_the_workload_is_seen_on_a_node():
    fleet = Fleet(nodes(2), workload("w"))
    fleet.schedule()
    assert fleet.see(workload("w")) == []
    fleet.see(workload("w", on="n2"))
    assert (fleet.reserved("n1"), fleet.reserved("n2"), fleet.state.workloads["w"].state) == (0, 1, "running")
    assert "w" not in fleet.state.explanations


def test_a_running_workload_that_is_reported_without_a_node_is_pending_again():
    fleet = Fleet(nodes(1), workload("w", on="n1"), workload("w"))
    assert (fleet.state.workloads["w"].state, fleet.reserved("n1")) == ("pending", 0)


def test_a_workload_seen_before_its_node_is_charged_there_with_devices():
    fleet = Fleet(workload("early", 4, gpu=0.7, on="n1"), nodes(1, gpu=1), workload("late", gpu=0.7))
    fleet.schedule()
    assert (fleet.reserved("n1"), fleet.state.workloads["early"].devices, fleet.where("late")) == (
        4,
        {"gpu": (0,)},
        None,
    )


def test_a_device_that_disappears_under_a_workload_puts_its_node_over_budget():
    fleet = Fleet(node("n", gpu=4), workload("w", gpu=1, on="n", devices={"gpu": [3]}), node("n", gpu=2))
    assert fleet.state.overloaded_resources(fleet.state.nodes["n"]) == ["gpu"]


def test_an_older_version_is_dropped_and_an_unversioned_report_is_not():
    fleet = Fleet(node("n", cpu=8, version=5))
    assert fleet.see(node("n", cpu=4, version=4), NodeRemoval(name="n", version=4)) == ["records.kept"]
    assert fleet.see(node("n", cpu=2)) == ["node.updated"]
    assert fleet.see(node("n", cpu=4, version=4)) == []


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1), (2, 1, 0)])
@pytest.mark.parametrize("uid", [None, "u"])
def test_a_removal_holds_in_any_order_of_arrival(order, uid):
    events = [
        workload("w", version=1, uid=uid),
        workload("w", 2, version=2, uid=uid),
        WorkloadRemoval(name="w", version=3),
    ]
    fleet = Fleet([events[place] for place in order])
    assert fleet.where() == {}
    fleet.see(workload("w", version=4, uid=uid))
    assert fleet.where() == {"w": None}


def test_a_workload_without_versions_can_come_back_at_once():
    assert Fleet(workload("w"), WorkloadRemoval(name="w"), workload("w")).where() == {"w": None}


def test_a_new_uid_is_a_new_workload_and_the_old_one_s_late_events_are_ignored():
    fleet = Fleet(
        nodes(1), workload("w", 5, on="n1", uid="old", version=9), workload("w", uid="new", version=1)
    )
    fleet.see(workload("w", 5, on="n1", uid="old", version=10), WorkloadRemoval(name="w", uid="old"))
    assert (fleet.state.workloads["w"].uid, fleet.reserved("n1")) == ("new", 0)


def test_an_unseen_but_older_namesake_does_not_replace_the_newer():
    fleet = Fleet(workload("w", uid="new", createdAt="2025-01-02T00:00:00Z"))
    assert fleet.see(workload("w", uid="old", createdAt="2025-01-01T00:00:00")) == []


def test_an_event_with_a_receipt_is_applied_once_within_the_window():
    fleet = Fleet(workload("w"))
    fleet.see(workload("w"), receipt="r")
    fleet.see(WorkloadRemoval(name="w"))
    fleet.wait(minutes=9)
    assert fleet.see(workload("w"), receipt="r") == []
    fleet.wait(minutes=2)
    assert fleet.see(workload("w"), receipt="r") == ["workload.updated"]


def test_tombstones_expire():
    fleet = Fleet(workload("w", version=1), WorkloadRemoval(name="w"))
    assert fleet.state.tombstones
    fleet.wait(minutes=61)
    assert not fleet.state.tombstones


def test_only_an_event_s_last_fact_carries_its_inbox_position():
    fleet = Fleet(workload("a"), workload("b"), SyncStart())
    fleet.state.inbox = 6
    facts = judge.observe(fleet.state, SyncFinish(workloads=frozenset()), fleet.now, sequence=7)
    assert [fact.inbox for fact in facts] == [6, 6, 7]


def test_decisions_pause_until_every_sync_has_finished():
    fleet = Fleet(nodes(1), workload("w"))
    proposals = fleet.scheduler.plan(fleet.state, fleet.now).actions
    fleet.see(SyncStart(), SyncStart(id="other"), SyncFinish())
    assert fleet.schedule() == []
    with pytest.raises(Refused, match="syncing"):
        fleet.accept(proposals)
    fleet.see(SyncFinish(id="other"))
    fleet.schedule()
    assert fleet.where("w") == "n1"


def test_an_abandoned_sync_times_out_unless_it_is_renewed():
    start = SyncStart(timeout=Duration(seconds=10))
    fleet = Fleet(start)
    fleet.wait(seconds=8)
    fleet.see(start)
    fleet.wait(seconds=8)
    assert fleet.state.undecidable
    fleet.wait(seconds=3)
    assert not fleet.state.undecidable


def test_a_relist_sweeps_only_what_is_unlisted_and_older():
    fleet = Fleet(
        nodes(2), workload("listed"), workload("gone"), workload("v4", version=4), workload("v9", version=9)
    )
    fleet.see(SyncStart(), workload("meanwhile"), SyncFinish(workloads=frozenset({"listed"}), version=7))
    assert fleet.where().keys() == {"listed", "meanwhile", "v9"}
    assert fleet.state.nodes.keys() == {"n1", "n2"}
    assert fleet.see(workload("v4", version=6)) == []


def test_a_watched_fleet_waits_for_its_platform_s_own_sync():
    fleet = Fleet()
    configured(fleet, watched=True)
    fleet.see(SyncStart(id="apply"), SyncFinish(id="apply"))
    assert fleet.state.undecidable
    fleet.see(SyncStart(), SyncFinish())
    configured(fleet, watched=True)
    assert not fleet.state.undecidable


def test_a_silent_fleet_goes_stale_only_if_asked_to():
    fleet = Fleet()
    configured(fleet)
    fleet.wait(days=1)
    assert not fleet.state.undecidable
    configured(fleet, stale_after=Duration(minutes=1))
    fleet.wait(seconds=1)
    assert "stale" in fleet.state.undecidable


def test_a_restart_keeps_an_applied_policy_unless_the_settings_changed():
    fleet = Fleet()
    configured(fleet, policy=policy(watermark=0.5), pools=(pool(max=3),))
    fleet.see(policy(watermark=0.6), pool(max=4))
    assert configured(fleet, policy=policy(watermark=0.5), pools=(pool(max=3),)) == []
    configured(fleet, policy=policy(watermark=0.7), pools=(pool(max=3),))
    assert (fleet.state.policy.watermark, fleet.state.pools["general"].max) == (0.7, 4)


def test_renewing_a_sync_spares_what_was_seen_since_it_began():
    fleet = Fleet(SyncStart(), workload("meanwhile"), SyncStart(), SyncFinish(workloads=frozenset()))
    assert fleet.where().keys() == {"meanwhile"}


def test_a_repeated_end_of_a_sync_sweeps_nothing_new():
    finish = SyncFinish(workloads=frozenset())
    assert Fleet(SyncStart(), finish, workload("later"), finish).where().keys() == {"later"}


def test_asking_again_for_a_running_workload_does_not_unseat_it():
    assert Fleet(nodes(1), workload("w", on="n1")).see(workload("w"), asking=True) == []


def test_who_asks_with_a_stale_version_is_told():
    fleet = Fleet(WorkloadRemoval(name="w", version=5))
    assert fleet.see(workload("w", version=5), asking=True) == ["request.refused"]
