import asyncio

from dunnage_schemas.inbound import DrainRequest, MoveRequest
from dunnage_schemas.model import Metric
from tests.openstack.cloud.configuration import HOSTS

MOVING = ("ledger", "watcher", "actuator")


def steal(server):
    return Metric(name="cpu_steal_pct", value=40, workload=server)


def cpus(state):
    return [state.accounts.of(host).reserved.get("cpu", 0) // 1000 for host in HOSTS]


async def ended(live, server, to=None):
    """The server's newest move, which is first requested if it has a `to`, once it has ended."""

    def newest(state):
        return max(
            (one for one in state.moves.values() if one.workload == server), key=lambda one: one.planned_at
        )

    if to:
        await live.publish(MoveRequest(workload=server, to=to))
        assert await live.facts("request.refused") == []
    await live.until(lambda state: server in state.moves_by_workload)
    return newest(await live.until(lambda state: newest(state).finished_at))


async def test_steal_leads_to_a_live_migration_in_act_mode_and_to_none_in_observe_mode(
    cloud, live, dunnage, asked_dunnage
):
    server = await cloud.boot(await cloud.flavor(4), host="c1")
    # Nova would choose the empty c2. Dunnage packs, and c3 has room for exactly this server.
    await cloud.book("c3", VCPU=12)
    await cloud.book("c3", VCPU=12)

    stop = await dunnage(policy={"steal": {}})
    await live.publish(steal(server))
    await live.until(lambda state: any(note.proposed for note in state.notes.values()))
    await cloud.rounds_pass()
    (proposed,) = await live.get("moves")
    assert (proposed["workload"], proposed["to"], proposed["state"]) == (server, "c3", "proposed")
    assert (await cloud.migrations(server), cloud.writes()) == ([], [])
    await stop()

    # Nova's scheduler asks Dunnage about the destination, where the move's own room must not be in the way.
    process = await asked_dunnage(policy={"steal": {}}, modes={"descheduler": "act"})
    move = await ended(live, server)
    assert (move.state, move.cause, move.to) == ("succeeded", "steal", "c3"), move.detail
    (migration,) = await cloud.migrations(server)
    assert (migration["migration_type"], migration["status"]) == ("live-migration", "completed")
    assert await cloud.host_of(server) == "c3"
    assert server in {fact.workload for fact in await live.facts("offer.answered")}
    await live.until(lambda state: cpus(state) == [0, 0, 28])
    assert len(cloud.writes()) == 1
    process.popen.terminate()
    assert await process.exited() == 0


async def test_a_migration_is_followed_across_a_restart_and_charges_both_hosts_until_it_ends(
    cloud, live, dunnage
):
    server = await cloud.boot(host="c1")
    cloud.script("stall", server).touch()
    stop = await dunnage(*MOVING)
    await live.publish(MoveRequest(workload=server, to="c2"))
    await cloud.migration_is(server, "running")
    await stop()

    await live.start(*MOVING)
    await cloud.rounds_pass()
    state = await live.state()
    assert ([move.state for move in state.moves.values()], cpus(state)) == (["running"], [1, 1, 0])
    cloud.script("stall", server).unlink()
    assert (await ended(live, server)).state == "succeeded"
    await live.until(lambda state: cpus(state) == [0, 1, 0])
    assert len(await cloud.migrations(server)) == len(cloud.writes()) == 1


async def test_a_refusal_a_rollback_and_a_broken_arrival_are_failures(cloud, live, dunnage):
    server = await cloud.boot(await cloud.flavor(2), host="c1")
    stop = await dunnage(*MOVING, openstack={"interval": "1h"})
    await cloud.set_cpu_ratio("c3", 0.1)
    refused = await ended(live, server, to="c3")
    assert (refused.state, "No valid host" in refused.detail) == ("failed", True), refused.detail

    cloud.script("roll-back", server).touch()
    undone = await ended(live, server, to="c2")
    assert (undone.state, "the server is on c1" in undone.detail) == ("failed", True), undone.detail
    assert (await cloud.host_of(server), cpus(await live.state())) == ("c1", [2, 0, 0])
    cloud.script("roll-back", server).unlink()
    await stop()

    await dunnage(*MOVING)
    cloud.script("break", server).touch()
    broken = await ended(live, server, to="c2")
    assert (broken.state, "ERROR" in broken.detail) == ("failed", True), broken.detail
    # Nova never gives the source's room back after that.
    state = await live.until(lambda state: cpus(state) == [2, 2, 0])
    assert {name: one.node for name, one in state.workloads.items()} == {server: "c2", "allocations/c1": "c1"}
    assert len(await cloud.migrations(server)) == len(cloud.writes()) == 3


async def test_nova_is_not_asked_when_a_precheck_fails(cloud, live, dunnage):
    async def why_not(to="c2"):
        move = await ended(live, server, to)
        return move.state, move.detail

    server = await cloud.boot(host="c1")
    # The watcher sees none of what follows.
    await dunnage(*MOVING, openstack={"interval": "1h"})
    await cloud.set_service("c2", status="disabled")
    assert await why_not() == ("failed", "the compute service of c2 is disabled")
    await cloud.set_service("c2", status="enabled")
    await cloud.set_service("c2", forced_down=True)
    assert await why_not() == ("failed", "the compute service of c2 is not up")
    await cloud.set_service("c2", forced_down=False)
    await cloud.act(server, "lock")
    assert await why_not() == ("failed", "the server cannot be migrated: it is locked")
    await cloud.act(server, "unlock")
    await cloud.act(server, "pause")
    await cloud.settled(server)
    assert await why_not() == ("failed", "the server cannot be migrated: its status is PAUSED")
    await cloud.act(server, "unpause")
    await cloud.settled(server)
    await cloud.migrate(server, "c3")
    assert await why_not() == ("failed", "the server is on c3, not on c1")
    assert cloud.writes() == []


async def test_the_cycle_breaker_reads_migrations_that_others_made(cloud, live, dunnage):
    async def travelled(first, *route):
        server = await cloud.boot(host=first)
        for host in route:
            await cloud.migrate(server, host)
        return server

    returned, left = await asyncio.gather(travelled("c1", "c2", "c1"), travelled("c1", "c2"))
    await dunnage("ledger", "watcher", "descheduler", policy={"steal": {}})
    await live.publish(steal(returned), steal(left))
    state = await live.until(lambda state: {one.name for one in state.notes.values()} >= {returned, left})
    notes = {one.name: one for one in state.notes.values()}
    assert "moved in a cycle, back to c1" in notes[returned].text
    # Packing alone would send it back to c1, which is in use.
    assert notes[left].proposed.to == "c3"


async def test_a_drain_plans_only_what_nova_accepts(cloud, live, dunnage):
    for host in ("c1", "c3"):
        await cloud.set_custom_traits(host, "CUSTOM_GOLD")
    await cloud.aggregate("c1", filter_tenant_id=cloud.project)
    suffixed = await cloud.flavor(specs={"resources1:VCPU": "1", "trait1:CUSTOM_GOLD": "required"})
    together = await cloud.group("affinity")
    golden, alone = await asyncio.gather(
        cloud.boot(suffixed, host="c1"), cloud.boot(group=together, host="c1")
    )
    # Packing alone would choose c2.
    await cloud.book("c2", VCPU=12)
    await dunnage(*MOVING, "descheduler")
    await live.publish(DrainRequest(node="c1"))
    move = await ended(live, golden)
    assert (move.state, move.to) == ("succeeded", "c3"), move.detail
    await live.until(lambda state: any("whole affinity group" in note.text for note in state.notes.values()))
    assert len(cloud.writes()) == 1

    # Nova itself refuses both of the moves that were not planned.
    for server in (golden, alone):
        await cloud.act(server, "os-migrateLive", {"host": "c2", "block_migration": "auto"})
        await cloud.migration_is(server, "error")


async def test_nova_keeps_a_server_that_was_forced_out_of_its_pinned_zone(cloud, live, dunnage):
    await cloud.aggregate("c1", availability_zone="first")
    server = await cloud.boot(availability_zone="first")
    await cloud.migrate(server, "c2", force=True)
    await dunnage("ledger", "watcher")
    state = await live.until(lambda state: server in state.workloads)
    assert state.workloads[server].pinned == "it is in the zone nova, and Nova would move it only to first"
    await cloud.act(server, "os-migrateLive", {"host": "c3", "block_migration": "auto"})
    await cloud.migration_is(server, "error")
