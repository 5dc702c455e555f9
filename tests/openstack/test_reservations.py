import asyncio

from dunnage_schemas.codec import convert
from dunnage_schemas.model import CapacityReservation
from tests.openstack.test_scheduling import runs


async def test_a_slot_is_kept_from_another_project_and_given_to_its_own(cloud, live, asked_dunnage):
    (project, token), large = await asyncio.gather(cloud.new_project(), cloud.flavor(12))
    # Of 28 CPUs on each host, only c2 has room for a large server.
    for host, cpus in ("c1", 12), ("c1", 12), ("c2", 12), ("c3", 12), ("c3", 12):
        await cloud.book(host, VCPU=cpus)
    await asked_dunnage()
    await live.publish(
        convert({"name": "r", "project": project, "requests": {"cpu": 12}}, CapacityReservation)
    )
    await live.until(
        lambda state: [each.nodes for each in state.capacity_reservations.values()] == [{"c2": 1}]
    )

    assert (await cloud.fault_of(await cloud.request_boot(large))).startswith("No valid host was found")
    own = await cloud.boot(large, token=token)
    assert (await live.until(runs(own, "c2"))).workloads[own].slot == "r"
