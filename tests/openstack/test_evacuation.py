import asyncio

from dunnage_schemas.inbound import DrainRequest, MoveRequest
from tests.openstack.test_migration import MOVING, cpus, ended


async def stopped(cloud, *arguments, **fields):
    server = await cloud.boot(*arguments, **fields)
    await cloud.act(server, "os-stop")
    await cloud.settled(server)
    return server


async def place_of(cloud, server):
    shown = await cloud.settled(server)
    return shown["status"], shown["OS-EXT-SRV-ATTR:host"]


def proposed(state):
    return {note.name: note.proposed.to for note in state.notes.values() if note.proposed}


async def test_a_host_that_is_forced_down_is_evacuated_to_the_planned_hosts_and_only_in_act_mode(
    cloud, live, dunnage, asked_dunnage
):
    apart, large = await cloud.group("anti-affinity"), await cloud.flavor(4)
    disposable = {"host": "c1", "metadata": {"dunnage:evacuate": "true"}}
    member, _, off, precious = await asyncio.gather(
        cloud.boot(large, group=apart, **disposable),
        cloud.boot(large, group=apart, host="c2"),
        stopped(cloud, **disposable),
        cloud.boot(host="c1"),
    )
    await cloud.book("c2", VCPU=12)

    stop = await dunnage(*MOVING, "descheduler", modes={"descheduler": "act"})
    await cloud.set_service("c1", forced_down=True)
    planned = proposed(state := await live.until(lambda state: len(proposed(state)) == 2))
    assert planned == {member: "c3", off: "c2"}
    texts = {note.name: note.text for note in state.notes.values()}
    assert all(server in texts["c1"] for server in (member, off, precious))
    assert "it would lose its local disks" in texts[precious]
    await cloud.rounds_pass()
    assert cloud.writes() == []
    await stop()

    await asked_dunnage(modes={"evacuation": "act"})
    for server in planned:
        move = await ended(live, server)
        assert (move.state, move.method) == ("succeeded", "restart"), move.detail
    places = [await place_of(cloud, server) for server in (member, off, precious)]
    assert places == [("ACTIVE", "c3"), ("SHUTOFF", "c2"), ("ACTIVE", "c1")]
    answers = {fact.workload: fact.decision.reason for fact in await live.facts("offer.answered")}
    assert "it has its room on c3 already" in answers[member]
    assert len(cloud.writes()) == 2


async def test_nothing_leaves_a_silent_host_until_it_is_forced_down_and_a_refusal_is_retried_elsewhere(
    cloud, live, dunnage
):
    await cloud.aggregate("c1", "c2", "c3", **{"dunnage:storage": "ceph"})
    server = await cloud.boot(await cloud.flavor(2), host="c1")
    await cloud.book("c2", VCPU=12)
    async with cloud.silent("c1"):
        stop = await dunnage(*MOVING, "descheduler", modes={"evacuation": "act"})
        await live.until(lambda state: any("restart on c2" in note.text for note in state.notes.values()))
        await cloud.rounds_pass()
        assert ((await live.state()).moves, cloud.writes()) == ({}, [])
        await stop()

        # From here on the watcher sees neither that the fence is lifted nor that c2 has no room.
        await cloud.set_service("c1", forced_down=True)
        stop = await dunnage(*MOVING, openstack={"interval": "1h"})
        await live.until(lambda state: state.nodes["c1"].fenced)
        await cloud.set_service("c1", forced_down=False)
        await live.publish(MoveRequest(workload=server, to="c2"))
        await cloud.called("os-services.*host=c1", 2)
        assert cloud.writes() == []
        await cloud.set_cpu_ratio("c2", 0.9)
        await cloud.set_service("c1", forced_down=True)
        refused = await ended(live, server)
        assert (refused.state, "No valid host" in refused.detail) == ("failed", True), refused.detail
        await stop()

    await cloud.set_cpu_ratio("c2", 2.0)
    await dunnage(*MOVING, "descheduler", modes={"evacuation": "act"})
    await live.until(lambda state: state.workloads[server].node != "c1")
    assert await place_of(cloud, server) == ("ACTIVE", "c3")


async def test_a_stopped_server_leaves_by_cold_migration_when_the_operator_asks(cloud, live, asked_dunnage):
    server = await stopped(cloud, await cloud.flavor(4), host="c1")
    # Nova would choose the empty c2. Dunnage packs, and c3 has room for exactly this server.
    await cloud.book("c3", VCPU=12)
    await cloud.book("c3", VCPU=12)
    await asked_dunnage()
    await live.publish(DrainRequest(node="c1"))
    await live.until(lambda state: any("drain --cold" in note.text for note in state.notes.values()))
    assert cloud.writes() == []

    await live.publish(DrainRequest(node="c1", cold=True))
    move = await ended(live, server)
    assert (move.state, move.method) == ("succeeded", "cold"), move.detail
    assert await place_of(cloud, server) == ("SHUTOFF", "c3")
    await cloud.migration_is(server, "confirmed")
    await live.until(lambda state: cpus(state) == [0, 0, 28])
    assert (len(cloud.writes()), await live.facts("hold.taken")) == (2, [])
