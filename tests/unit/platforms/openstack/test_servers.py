from datetime import timedelta

import pytest

from dunnage.engine.rules.mobility import why_pinned
from dunnage_schemas.inbound import MoveRequest, MoveStart
from tests.support.fleets import GI, workload
from tests.support.openstack import HOST, TASK, Answers, destinations


def cpus(state):
    return {name: state.accounts.of(name).reserved.get("cpu", 0) // 1000 for name in state.nodes}


async def test_a_server_takes_what_placement_has_for_it_and_else_its_flavor():
    cloud = Answers("h")
    cloud.server("booked", "h")
    cloud.allocate("booked", "rp-h", PCPU=2, MEMORY_MB=1024)
    cloud.server("from-volume", "h", image="")
    workloads = (await cloud.look()).workloads
    assert dict(workloads["booked"].requests.items()) == {"PCPU": 2000, "memory": GI}
    assert dict(workloads["from-volume"].requests.items()) == {"cpu": 2000, "memory": GI}


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"status": "PAUSED"}, "its status is PAUSED"),
        ({"status": "SOFT_DELETED"}, "its status is SOFT_DELETED"),
        ({TASK: "image_snapshot"}, "Nova is busy with it (image_snapshot)"),
        ({"locked": True}, "it is locked"),
        ({"specs": {"pci_passthrough:alias": "gpu:1"}}, "its flavor has pci_passthrough:alias"),
        ({"specs": {"dunnage:migratable": "False"}}, "its flavor's dunnage:migratable is not true"),
        ({"flavor": {"vcpus": 2, "ram": 1}}, "Nova's policy hides its flavor's extra specs from Dunnage"),
        ({"scheduler_hints": {"group": ["g"]}}, "its server group has the unknown policy novel"),
    ],
)
async def test_a_server_that_cannot_move_says_why_and_keeps_its_room(fields, why):
    cloud = Answers("h")
    cloud.groups["g"] = {"id": "g", "policy": "novel"}
    cloud.server("s", "h", **fields)
    state = await cloud.look()
    assert (why_pinned(state.workloads["s"]), cpus(state)) == (f"it is not migratable: {why}", {"h": 2})


async def test_a_flavor_can_vouch_for_its_devices():
    cloud = Answers("h")
    cloud.server("s", "h", {"pci_passthrough:alias": "gpu:1", "dunnage:migratable": "true"})
    assert (await cloud.look()).workloads["s"].migratable


@pytest.mark.parametrize(
    "end",
    [
        {"status": "DELETED"},
        {"status": "DELETED", "flavor": {}},
        {"status": "SHELVED_OFFLOADED", HOST: None},
        {"status": "ERROR", HOST: None},
    ],
)
async def test_a_server_that_takes_no_room_is_removed(end):
    cloud = Answers("h")
    cloud.server("s", "h")
    await cloud.look()
    cloud.servers["s"] |= end
    assert (await cloud.look()).workloads == {}


async def test_a_server_that_a_listing_leaves_out_stays_until_nova_denies_it():
    cloud = Answers("h")
    cloud.server("s", "h")
    await cloud.look()
    cloud.unlisted.add("s")
    assert "s" in (await cloud.look(resync=True)).workloads
    del cloud.servers["s"]
    assert (await cloud.look(resync=True)).workloads == {}


async def test_what_an_earlier_watcher_reported_is_swept_only_after_a_whole_survey():
    cloud = Answers("h", "silent")
    cloud.fleet.see(workload("earlier", on="silent"))
    service, cloud.services["silent"] = cloud.services["silent"], {"host": "silent", "status": "UNKNOWN"}
    assert "earlier" in (await cloud.look()).workloads
    cloud.services["silent"] = service
    assert "earlier" in (await cloud.look()).workloads
    assert (await cloud.look(resync=True)).workloads == {}


async def test_an_unreadable_server_is_charged_by_its_allocation_or_closes_its_host():
    cloud = Answers("known", "unknown")
    for host in cloud.services:
        cloud.server(f"on-{host}", host, flavor={"vcpus": "two"})
    cloud.allocate("on-known", "rp-known", VCPU=3)
    state = await cloud.look()
    assert (cpus(state)["known"], state.nodes["known"].fault) == (3, None)
    assert state.nodes["unknown"].fault == "the size of on-unknown is unknown"


async def test_an_allocation_without_a_server_counts_from_its_second_round():
    cloud = Answers("h")
    await cloud.look()
    cloud.allocate("leaked", "rp-h", VCPU=5)
    assert (cpus(await cloud.look()), cloud.reports.unsettled) == ({"h": 0}, True)
    assert (cpus(await cloud.look()), cloud.reports.unsettled) == ({"h": 5}, False)


async def test_a_build_that_nova_tries_again_elsewhere_is_charged_only_there():
    cloud = Answers("a", "b")
    await cloud.look()
    cloud.server("s", "a", status="BUILD")
    cloud.allocate("s", "rp-a", VCPU=2)
    await cloud.look()
    # A provider keeps its generation when it loses an allocation.
    cloud.providers["rp-a"]["allocations"] = {}
    cloud.server("s", "b")
    cloud.allocate("s", "rp-b", VCPU=2)
    await cloud.look()
    assert cpus(await cloud.look()) == {"a": 0, "b": 2}


@pytest.mark.parametrize("task", ["unshelving", "spawning"])
async def test_a_server_that_is_being_unshelved_is_charged_only_by_its_hold(task):
    cloud = Answers("h")
    await cloud.look()
    cloud.fleet.see(workload("s", cpu=2, on="h"))
    cloud.server("s", None, status="SHELVED_OFFLOADED", **{TASK: task})
    cloud.allocate("s", "rp-h", VCPU=2)
    await cloud.look()
    assert (await cloud.look()).workloads.keys() == {"s"}
    cloud.servers["s"][TASK] = None
    cloud.allocate("s", "rp-h")
    assert (await cloud.look()).workloads == {}


@pytest.mark.parametrize(
    ("host", "task", "charged"),
    [
        ("a", "resize_migrating", {"a": 2, "b": 0}),
        ("b", "resize_migrated", {"a": 2, "b": 4}),
        ("b", "resize_finish", {"a": 2, "b": 4}),
        ("b", None, {"a": 2, "b": 4}),
    ],
)
async def test_the_old_half_of_a_resize_is_charged_once_at_every_step(host, task, charged):
    cloud = Answers("a", "b")
    cloud.server("s", host, status="RESIZE", **{TASK: task})
    cloud.allocate(cloud.migration("s", "a", "b", "migrating", "resize")["uuid"], "rp-a", VCPU=2)
    cloud.allocate("s", "rp-b", VCPU=4)
    state = await cloud.look()
    assert (cpus(state), state.workloads["s"].migrating) == (charged, host == "a")


async def test_a_cell_that_fails_during_a_survey_has_it_made_again():
    cloud = Answers("h")
    cloud.servers["s"] = {"id": "s", "status": "UNKNOWN"}
    cloud.unlisted.add("s")
    cloud.allocate("s", "rp-h", VCPU=2)
    cloud.fleet.see(workload("without-allocation", on="h"))
    assert ("without-allocation" in (await cloud.look()).workloads, cloud.cloud_state.complete) == (
        True,
        False,
    )


async def test_users_text_cannot_make_a_server_too_large_to_report():
    cloud = Answers("h")
    cloud.server("s", "h", name="\x1b[2J", metadata={f"k{number}": "é" * 255 for number in range(2000)})
    reported = (await cloud.look()).workloads["s"]
    assert (reported.migratable, reported.details["displayName"]) == (True, "\x1b[2J")
    assert 0 < len(reported.details["metadata"]) < 100


async def test_a_cloud_is_read_without_glance():
    cloud = Answers("h")
    cloud.images["i"] = {"os_type": "linux"}
    cloud.server("s", "h")
    cloud.failing = "images"
    assert "osType" not in (await cloud.look()).workloads["s"].details
    cloud.failing = None
    assert (await cloud.look(resync=True)).workloads["s"].details["osType"] == "linux"


async def arriving():
    """A move of Dunnage's, at the point where Nova has named the new host and not yet finished."""
    cloud = Answers("a", "b")
    cloud.server("s", "a")
    await cloud.look()
    cloud.fleet.see(MoveRequest(workload="s"))
    (move,) = cloud.fleet.state.moves
    cloud.fleet.see(MoveStart(id=move))
    migration = cloud.migration("s", "a", "b", "running")
    cloud.allocate(migration["uuid"], "rp-a", VCPU=2)
    cloud.allocate("s", "rp-b", VCPU=2)
    cloud.server("s", "b")
    await cloud.look()
    return cloud, move, migration


async def test_a_move_succeeds_only_once_its_migration_has_completed():
    cloud, move, migration = await arriving()
    state = await cloud.look()
    assert (state.moves[move].state, cpus(state), cloud.reports.unsettled) == (
        "running",
        {"a": 2, "b": 2},
        True,
    )
    migration["status"] = "completed"
    cloud.allocate(migration["uuid"], "rp-a")
    state = await cloud.look()
    assert (state.moves[move].state, cpus(state)) == ("succeeded", {"a": 0, "b": 2})


async def test_a_migration_that_fails_in_its_last_steps_fails_the_move():
    cloud, move, migration = await arriving()
    migration["status"] = "error"
    state = await cloud.look()
    assert (state.moves[move].state, state.workloads["s"].node) == ("failed", "b")


async def test_a_failed_migration_is_no_success_however_late_it_is_seen():
    cloud, move, migration = await arriving()
    migration["status"] = "error"
    cloud.time += timedelta(hours=1)
    state = await cloud.look()
    assert (state.moves[move].state, state.workloads["s"].fault) == (
        "failed",
        "Nova's migration ended as error",
    )


async def test_a_record_that_nova_never_finishes_does_not_hold_a_move_for_good():
    cloud, move, _ = await arriving()
    cloud.time += timedelta(minutes=6)
    assert (await cloud.look()).moves[move].state == "succeeded"


async def test_history_has_the_moves_that_arrived_on_another_host():
    cloud = Answers("a", "b", "c")
    cloud.server("s", "c")
    cloud.migration("s", "a", "b", "done", "evacuation")
    cloud.migration("s", "b", "b", "confirmed", "resize")
    cloud.migration("s", "b", "a", "error")
    cloud.migration("s", "b", "c", "completed")
    past = (await cloud.look()).workloads["s"].past_moves
    assert [(one.source, one.to) for one in past] == [("a", "b"), ("b", "c")]


@pytest.mark.parametrize(("older", "allowed"), [(False, {"newer"}), (True, {"newer", "older"})])
async def test_a_server_stays_in_its_zone_and_on_hypervisors_like_its_own(older, allowed):
    cloud = Answers("home", move_to_older_hypervisors=older)
    cloud.host("newer", hypervisor_version=9000)
    cloud.host("older", hypervisor_version=7999)
    cloud.host("far", zone="b")
    cloud.host("arm", cpu_info={"arch": "aarch64"})
    cloud.host("other", hypervisor_type="ch")
    cloud.server("s", "home")
    assert await destinations(cloud) == allowed


@pytest.mark.parametrize(("home", "allowed"), [("open", {"ours", "shared"}), ("ours", {"open", "shared"})])
async def test_tenant_aggregates_keep_others_out(home, allowed):
    cloud = Answers("open", "ours", "shared", "theirs")
    cloud.aggregate("1", "ours", metadata={"filter_tenant_id": "p"})
    cloud.aggregate("2", "shared", metadata={"filter_tenant_id": "q", "filter_tenant_id2": "r, p"})
    cloud.aggregate("3", "theirs", metadata={"filter_tenant_id": "pp"})
    cloud.server("s", home)
    assert await destinations(cloud) == allowed


async def test_isolated_aggregates_and_those_that_a_flavor_names_are_kept_to():
    cloud = Answers("home", "ssd", "plain", "licensed")
    cloud.aggregate("fast", "home", "ssd", "licensed", metadata={"ssd": "true"})
    cloud.aggregate("windows", "licensed", metadata={"trait:CUSTOM_WINDOWS": "required"})
    cloud.server("s", "home", {"aggregate_instance_extra_specs:ssd": "true"})
    assert await destinations(cloud) == {"ssd"}
