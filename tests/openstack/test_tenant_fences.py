"""No server lands on another project's host, whatever the flavor, mode and intent, and with Dunnage away."""

import asyncio
from functools import partial

import pytest

from tests.openstack.cloud.client import until
from tests.support.live import EXAMPLES

HOST = "OS-EXT-SRV-ATTR:host"
# Cortex infers a pipeline only for the last of these.
HYPERVISOR_TYPES = (None, "<or> QEMU <or> CH", "s== QEMU", "QEMU")


async def each(action, *arguments):
    return await asyncio.gather(*map(action, *arguments))


@pytest.mark.parametrize(
    ("mode", "kept_by"), [("act", "object"), ("observe", "aggregate"), ("off", "object")]
)
async def test_a_dedicated_host_takes_only_its_project(cloud, described, live, asked_dunnage, mode, kept_by):
    async def flavors(ram):
        specs = [kind and {"capabilities:hypervisor_type": kind} for kind in HYPERVISOR_TYPES]
        return [await cloud.flavor(1, ram, spec) for spec in specs]

    async def places(servers):
        return {(shown["status"], shown[HOST]) for shown in await each(cloud.settled, servers)}

    async def are_active(servers):
        """Nova records a resize as confirmed a moment before the server leaves `VERIFY_RESIZE`."""
        return all(status == "ACTIVE" for status, _ in await places(servers))

    async def moved(action, bodies, outcome):
        """Where the servers are once Nova's record of each one's new move has this outcome."""
        await each(cloud.act, servers, [action] * len(servers), bodies)
        await each(cloud.migration_is, servers, [outcome] * len(servers))
        return await places(servers)

    async def seen_on(host):
        await live.until(lambda state: all(state.workloads[server].node == host for server in servers))

    small, large = await flavors(512), await flavors(1024)
    anywhere = [{"host": None, "block_migration": "auto"}] * len(small)
    # The dedicated host, c1, is the emptiest, so it is the first choice of Nova and of every pipeline here.
    ballast = await cloud.flavor(10, 16384)
    await asyncio.gather(cloud.boot(ballast, host="c2"), cloud.boot(ballast, host="c3"))
    owner, token = await cloud.new_project()
    if kept_by == "aggregate":
        await cloud.aggregate("c1", filter_tenant_id=owner)
    objects = await described(c1={"allowedProjects": [owner]} if kept_by == "object" else {})
    await cloud.set_service("c3", status="disabled")
    dunnage = await asked_dunnage(
        openstack=objects,
        cortex={"pipelines": [str(EXAMPLES / "cortex")], "evacuationShuffleK": 0},
        policy={"pipeline": "spread"},
        modes={"scheduler": mode},
    )
    await live.until(lambda state: state.policy.fences)

    assert await places([await cloud.request_boot(token=token)]) == {("ACTIVE", "c1")}
    servers = await each(cloud.request_boot, small)
    assert await places(servers) == {("ACTIVE", "c2")}
    await cloud.set_service("c3", status="enabled")
    await live.until(lambda state: not state.nodes["c3"].cordoned and state.workloads.keys() >= set(servers))
    resizes = [{"flavorRef": flavor} for flavor in large]
    assert await moved("resize", resizes, "finished") == {("VERIFY_RESIZE", "c3")}
    await moved("confirmResize", [None] * len(servers), "confirmed")
    await until(partial(are_active, servers))
    await seen_on("c3")
    assert await moved("os-migrateLive", anywhere, "completed") == {("ACTIVE", "c2")}
    await seen_on("c2")
    await cloud.set_service("c2", forced_down=True)
    assert await moved("evacuate", [{}] * len(servers), "done") == {("SHUTOFF", "c3")}
    await cloud.bring_up("c2")
    await each(cloud.act, servers, ["os-start"] * len(servers))
    assert await places(servers) == {("ACTIVE", "c3")}

    dunnage.kill()
    assert await places(await each(cloud.request_boot, small)) == {("ERROR", None)}
    assert await moved("resize", [{"flavorRef": flavor} for flavor in small], "error") == {("ACTIVE", "c3")}
    assert await moved("os-migrateLive", anywhere, "error") == {("ACTIVE", "c3")}
    await cloud.set_service("c3", forced_down=True)
    assert {host for _, host in await moved("evacuate", [{}] * len(servers), "error")} == {"c3"}

    # Nothing but the plug-in's memory has kept servers off that host.
    await cloud.forget_fences()
    # Nova's own weighers may go by use that is out of date, so they are left no choice.
    await cloud.set_service("c2", status="disabled")
    assert await places([await cloud.request_boot(small[0])]) == {("ACTIVE", "c1")}
