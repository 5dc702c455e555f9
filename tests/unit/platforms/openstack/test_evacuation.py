import pytest

from dunnage.engine.planners.evacuation import plan_evacuation
from dunnage.engine.rules.mobility import why_pinned
from dunnage.platforms.openstack.act.migration import Migrator
from dunnage.runtime.fleet.ports import NotYet
from dunnage_schemas.records import DEAD_NODE, Move
from tests.support.fleets import START, moved
from tests.support.openstack import TASK, Answers, inventory

ON_VOLUME = {"image": ""}
EPHEMERAL = {"vcpus": 2, "ram": 1024, "ephemeral": 5, "extra_specs": {}}
POWER = "OS-EXT-STS:power_state"


async def outcome(cloud):
    """Where the server `s` restarts once `h` is forced down, or else its note."""
    cloud.services["h"] |= {"state": "down", "forced_down": True}
    plan = plan_evacuation(await cloud.look(), START)
    return moved(plan)[0][2] if plan.actions else plan.obstacles["workload", "s"]


@pytest.mark.parametrize(
    "fields",
    [
        ON_VOLUME,
        {"specs": {"dunnage:evacuate": "True"}},
        {"metadata": {"dunnage:evacuate": "true"}, "flavor": EPHEMERAL},
        ON_VOLUME | {"locked": True, "specs": {"pci_passthrough:alias": "gpu:1"}},
        ON_VOLUME | {"status": "HARD_REBOOT", TASK: "rebooting_hard"},
        ON_VOLUME | {"status": "ERROR", POWER: 1},
        ON_VOLUME | {"status": "SHUTOFF", POWER: 4},
    ],
)
async def test_a_server_that_loses_nothing_is_evacuated_even_to_an_older_hypervisor(fields):
    cloud = Answers("h")
    cloud.host("old", hypervisor_version=7000)
    cloud.server("s", "h", **fields)
    assert await outcome(cloud) == "old"


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"image": {"id": "i"}}, "it would lose its local disks"),
        ({"flavor": EPHEMERAL}, "it would lose its local disks"),
        ({"specs": {"dunnage:evacuate": "true"}, "metadata": {"dunnage:evacuate": "no"}}, "is not true"),
        ({"specs": {"hw:tpm_version": "2.0"}}, "a vTPM"),
        ({"scheduler_hints": {"group": ["g"]}}, "an affinity group"),
        ({"status": "PAUSED"}, "its status is PAUSED"),
        ({"status": "ERROR", POWER: 4}, "would switch it on"),
        ({"status": "MIGRATING", TASK: "migrating"}, "its platform is moving it"),
        ({"status": "REBUILD", TASK: "rebuilding"}, "Nova is busy with it"),
    ],
)
async def test_a_server_that_an_evacuation_would_harm_stays_with_a_note(fields, why):
    cloud = Answers("h", "other")
    cloud.groups["g"] = {"id": "g", "policy": "affinity"}
    cloud.server("s", "h", **ON_VOLUME | fields)
    assert why in await outcome(cloud)


async def test_a_server_goes_only_where_its_disks_are():
    cloud = Answers("h", "a-local", "b-other", "c-same")
    cloud.aggregate("one", "h", "c-same", metadata={"dunnage:storage": "ceph-1"})
    cloud.aggregate("two", "b-other", metadata={"dunnage:storage": "ceph-2"})
    cloud.server("s", "h")
    assert await outcome(cloud) == "c-same"
    cloud.services["c-same"]["status"] = "disabled"
    assert "the storage of its disks" in await outcome(cloud)


async def test_a_sharing_provider_is_shared_storage_for_hosts_without_a_disk():
    cloud = Answers("h", "a-local", "b-same")
    shared = {"traits": ["MISC_SHARES_VIA_AGGREGATE"], "inventories": {"DISK_GB": inventory(500)}}
    cloud.provider("nfs", aggregates=["x"], **shared)
    cloud.provider("rp-a-local", aggregates=["x"])
    for host in ("h", "b-same"):
        room = {"VCPU": inventory(16), "MEMORY_MB": inventory(32768)}
        cloud.provider(f"rp-{host}", aggregates=["x"], inventories=room)
    cloud.server("s", "h")
    assert await outcome(cloud) == "b-same"


async def test_a_server_that_someone_else_evacuates_is_left_to_them():
    cloud = Answers("h", "other")
    cloud.server("s", "h", status="REBUILD", **ON_VOLUME, **{TASK: "rebuild_spawning"})
    cloud.migration("s", "h", "other", "pre-migrating", "evacuation")
    assert "its platform is moving it" in await outcome(cloud)


async def test_no_evacuation_is_asked_for_while_the_server_may_be_arriving_elsewhere():
    cloud = Answers("to")
    cloud.server("s", "h", **ON_VOLUME)
    cloud.migration("s", "h", "other", "pre-migrating", "evacuation")
    route = {"workload": "s", "source": "h", "to": "to", "method": "restart", "cause": DEAD_NODE}
    move = Move(id="m9", state="running", reason="", planned_at=START, bookmark="1", **route)
    with pytest.raises(NotYet, match="still pre-migrating"):
        await Migrator(cloud).move(move, None)


@pytest.mark.parametrize(
    ("fields", "movable"),
    [
        ({}, True),
        ({"specs": {"pci_passthrough:alias": "gpu:1"}}, True),
        ({"locked": True}, False),
        ({TASK: "powering-on"}, False),
        ({"specs": {"dunnage:migratable": "false"}}, False),
    ],
)
async def test_a_stopped_server_can_move_only_cold(fields, movable):
    cloud = Answers("h")
    cloud.server("s", "h", status="SHUTOFF", **fields)
    server = (await cloud.look()).workloads["s"]
    assert (server.stopped, server.migratable, why_pinned(server, "cold") is None) == (True, False, movable)
