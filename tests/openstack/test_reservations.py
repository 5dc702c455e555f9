import asyncio

from dunnage_schemas.codec import convert
from dunnage_schemas.model import CapacityReservation
from tests.openstack.test_scheduling import runs


async def test_a_slot_is_kept_for_its_project_and_failover_room_for_a_protected_server(
    cloud, live, asked_dunnage
):
    async def is_refused():
        return (await cloud.fault_of(await cloud.request_boot(large))).startswith("No valid host was found")

    (project, token), large = await asyncio.gather(cloud.new_project(), cloud.flavor(12))
    # Of 28 CPUs on each host, only c2 has room for a large server.
    for host in ("c1", "c1", "c2", "c3", "c3"):
        await cloud.book(host, VCPU=12)
    await asked_dunnage(policy={"failover": [{"topologyKey": "@name"}]})
    await live.publish(
        convert({"name": "r", "project": project, "requests": {"cpu": 12}}, CapacityReservation)
    )
    await live.until(
        lambda state: [each.nodes for each in state.capacity_reservations.values()] == [{"c2": 1}]
    )
    assert await is_refused()

    own = await cloud.boot(large, token=token, metadata={"HA_Enabled": "True"})
    assert (await live.until(runs(own, "c2"))).workloads[own].slot == "r"

    await cloud.set_cpu_ratio("c3", 3.0)
    await live.until(lambda state: [each.node for each in state.workloads[own].standby] == ["c3"])
    assert await is_refused()
