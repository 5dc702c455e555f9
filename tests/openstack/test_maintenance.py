import asyncio

from dunnage.engine.rules.maintenance import at_stage
from dunnage_schemas.inbound import MaintenanceReport
from tests.openstack.cloud.configuration import HOSTS


async def test_three_hosts_are_maintained_in_turn_and_each_server_moves_once(cloud, live, dunnage):
    servers = await asyncio.gather(*(cloud.boot(host=host) for host in HOSTS[1:]))
    aggregate = await cloud.aggregate(*HOSTS, rack="a")
    await dunnage("ledger", "watcher", "actuator", "descheduler")
    command = live.spawn("maintain", f"aggregate/{aggregate['uuid']}={aggregate['name']}")

    for host in HOSTS:
        state = await live.until(lambda state, host=host: host in at_stage(state, "out"))
        assert at_stage(state, "emptying", "out", "returning") == [host]
        assert host not in [await cloud.host_of(server) for server in servers]
        # The next wave waits for a host that is given back while its service is still disabled.
        if is_disabled := host == HOSTS[0]:
            await cloud.set_service(host, status="disabled")
            await live.until(lambda state, host=host: state.nodes[host].cordoned)
        await live.publish(MaintenanceReport(node=host, outcome="done"))
        if is_disabled:
            await cloud.rounds_pass(1)
            assert at_stage(await live.state(), "emptying", "out", "returning") == [host]
            await cloud.set_service(host, status="enabled")

    assert await command.exited() == 0, command.output.read_text()
    for server in servers:
        assert [migration["status"] for migration in await cloud.migrations(server)] == ["completed"]
