import msgspec
import pytest

from dunnage.platforms.openstack.base.errors import CloudError
from dunnage.platforms.openstack.base.payloads import HypervisorObject, Unreadable
from tests.support.fleets import GI
from tests.support.openstack import Answers, inventory


async def test_capacity_is_what_is_not_reserved_and_keeps_its_ratio():
    cloud = Answers("h")
    cloud.provider(
        "rp-h", inventories={"VCPU": inventory(16, reserved=4, allocation_ratio=4.099999904, max_unit=8)}
    )
    node = (await cloud.look()).nodes["h"]
    assert (node.capacity["cpu"], node.overcommit, node.max_request["cpu"]) == (12_000, {"cpu": 4.1}, 8000)


async def test_nested_and_sharing_providers_add_room_and_traits_but_no_ratio_to_write():
    cloud = Answers("h", "far")
    cloud.provider("rp-h", inventories={"VCPU": inventory(16)}, aggregates=["nfs"])
    for card in ("g1", "g2"):
        cloud.provider(
            card, root_provider_uuid="rp-h", inventories={"VGPU": inventory(4)}, traits=["CUSTOM_T4"]
        )
    disk = {"DISK_GB": inventory(1000, allocation_ratio=2.0)}
    cloud.provider("store", inventories=disk, aggregates=["nfs"], traits=["MISC_SHARES_VIA_AGGREGATE"])
    nodes = (await cloud.look()).nodes
    assert dict(nodes["h"].capacity.items()) == {"cpu": 16_000, "VGPU": 8000, "disk": 2000 * GI}
    assert (nodes["h"].writable_ratios, "CUSTOM_T4" in nodes["h"].traits) == (("cpu",), True)
    assert nodes["far"].capacity["disk"] == 100 * GI


async def test_a_ratio_of_zero_leaves_no_room():
    cloud = Answers("h")
    cloud.provider("rp-h", inventories={"VCPU": inventory(16, allocation_ratio=0.0), "DISK_GB": inventory(1)})
    assert "cpu" not in (await cloud.look()).nodes["h"].capacity


async def test_a_new_host_is_a_node_once_placement_and_nova_both_have_it():
    cloud = Answers("h")
    await cloud.look()
    cloud.host("new")
    hypervisor = cloud.hypervisors.pop("new")
    assert (await cloud.look()).nodes.keys() == {"h"}
    cloud.hypervisors["new"] = hypervisor
    assert (await cloud.look()).nodes.keys() == {"h", "new"}


async def test_a_host_goes_with_its_service_and_with_nothing_less():
    cloud = Answers("h", "other")
    await cloud.look()
    del cloud.hypervisors["h"], cloud.providers["rp-h"]
    node = (await cloud.look(resync=True)).nodes["h"]
    assert (node.fault, node.capacity["cpu"]) == ("Placement has no resource provider for it", 16_000)
    del cloud.services["h"]
    assert (await cloud.look()).nodes.keys() == {"other"}


async def test_no_host_goes_while_a_cell_is_silent():
    cloud = Answers("h", "silent", "missing")
    await cloud.look()
    cloud.services["silent"] = {"host": "silent", "status": "UNKNOWN"}
    del cloud.services["missing"]
    nodes = (await cloud.look()).nodes
    assert {name: bool(one.fault) for name, one in nodes.items()} == {
        "h": False,
        "silent": True,
        "missing": False,
    }
    assert nodes["silent"].labels["zone"] == "a"


async def test_an_unreadable_inventory_closes_only_its_host():
    cloud = Answers("h", "bad")
    cloud.provider("rp-bad", inventories={"VCPU": {"total": "many"}})
    nodes = (await cloud.look()).nodes
    assert (nodes["h"].fault, "inventories for it cannot be read" in nodes["bad"].fault) == (None, True)


@pytest.mark.parametrize(
    "path", ["services", "hypervisors", "aggregates", "servers", "groups", "allocations"]
)
async def test_a_round_that_fails_anywhere_loses_nothing(path):
    cloud = Answers("h")
    cloud.server("s", "h")
    await cloud.look()
    cloud.failing = path
    with pytest.raises(CloudError):
        await cloud.look(resync=True)
    cloud.failing = None
    await cloud.look()
    assert cloud.events == []


@pytest.mark.parametrize(
    ("described", "ready", "cordoned"),
    [
        ({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}, True, False),
        ({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}, True, True),
        ({"status": {"conditions": [{"type": "Terminating", "status": "True"}]}}, True, True),
        ({"spec": {"maintenance": "auto"}}, True, True),
        ({"spec": {"maintenance": ""}}, True, False),
    ],
)
async def test_a_hypervisor_object_can_close_its_host(described, ready, cordoned):
    cloud = Answers("h")
    cloud.objects["h"] = msgspec.convert(described, HypervisorObject)
    node = (await cloud.look()).nodes["h"]
    assert (node.ready, node.cordoned) == (ready, cordoned)


async def test_an_object_adds_traits_and_an_unreadable_one_closes_its_host():
    cloud = Answers("h", "bad")
    spec = {"customTraits": ["A"], "groups": [{"trait": {"name": "B"}}, {"aggregate": {"name": "x"}}]}
    cloud.objects["h"] = msgspec.convert({"spec": spec, "status": {"traits": ["C"]}}, HypervisorObject)
    cloud.objects["bad"] = Unreadable(cause="why")
    nodes = (await cloud.look()).nodes
    assert (nodes["h"].traits, nodes["bad"].fault) == (
        ("A", "B", "C"),
        "its Hypervisor object cannot be read: why",
    )
