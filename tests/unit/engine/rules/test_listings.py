"""What only a watcher publishes: listings in parts, origins, and its own share of the policy."""

from dunnage.runtime.fleet.listing import HEARTBEAT, origin_events
from dunnage_schemas.codec import convert, encode
from dunnage_schemas.inbound import GrantConfirmation, SyncFinish, SyncStart
from dunnage_schemas.listing import sweep_events
from dunnage_schemas.policy import PolicyExtension
from dunnage_schemas.quantities import Resources
from tests.support.fleets import Fleet, node, policy, workload


def test_a_listing_in_parts_sweeps_just_what_it_lacks():
    names = [f"{number:04}".ljust(500, "é") for number in range(1000)]
    fleet = Fleet([workload(name, version=1) for name in names])
    parts = list(sweep_events("workloads", live := names[1:-1:2], 5))
    fleet.see(policy(brakes={"share": 1}), SyncStart(), parts, SyncFinish())
    assert (len(parts), max(len(encode(one)) for one in parts) < 2**20) == (2, True)
    assert sorted(fleet.state.workloads) == live


def test_versions_of_a_rebuilt_platform_protect_nothing():
    fleet = Fleet(node("old", version=900), SyncFinish(origin="first"))
    fleet.see(SyncStart(), SyncFinish(nodes=frozenset(), version=5, origin="first"))
    assert list(fleet.state.nodes) == ["old"]
    fleet.see(SyncStart(), node("new", version=4), SyncFinish(nodes={"new"}, version=5, origin="second"))
    assert list(fleet.state.nodes) == ["new"]


def test_a_fleet_that_is_moved_forgets_one_origin_and_can_return_to_it():
    ours = [node("n1", uid="ours", version=900), workload("w", on="n1", uid="w", version=901)]
    fleet = Fleet(SyncStart(), origin_events("first", forget=False), ours, SyncFinish(origin="first"))
    fleet.see(SyncStart(), origin_events("second", forget=True))
    state = fleet.state
    assert (state.nodes, state.workloads, state.undecidable) == ({}, {}, "the fleet is syncing")
    fleet.see(origin_events("first", forget=True), ours, SyncFinish(origin="first"))
    assert (list(state.nodes), list(state.workloads), state.undecidable) == (["n1"], ["w"], None)


def test_a_heartbeat_logs_nothing_and_ends_no_sync():
    fleet = Fleet(SyncStart())
    assert (fleet.see(HEARTBEAT), fleet.state.undecidable) == ([], "the fleet is syncing")


def test_a_sources_groups_outlive_a_new_policy_and_go_with_the_source():
    def groups(*names):
        listed = [{"name": name, "defaultAssignment": {"name": "all"}} for name in names]
        return convert({"source": "cluster", "assignmentGroups": listed}, PolicyExtension)

    fleet = Fleet(groups("theirs"), policy(watermark=0.5, assignmentGroups=[{"name": "own"}]))
    assert [one.name for one in fleet.state.policy.assignment_groups] == ["own", "theirs"]
    fleet.see(groups())
    assert ([one.name for one in fleet.state.policy.assignment_groups], fleet.state.policy.watermark) == (
        ["own"],
        0.5,
    )


def test_a_confirmation_releases_only_the_latest_grant_of_that_workload():
    def confirmation(cpu, uid="u"):
        return GrantConfirmation(workload="db", uid=uid, reserved=Resources.parse({"cpu": cpu}))

    fleet = Fleet(node("n1"))
    for wish in (8, 2):
        fleet.see(workload("db", wish, on="n1", uid="u", step={"cpu": 1}, reserved={"cpu": 2}))
        fleet.schedule()
    fleet.see(confirmation(8), confirmation(2, uid="earlier"))
    assert fleet.reserved("n1") == 8
    fleet.see(confirmation(2))
    assert fleet.reserved("n1") == 2
