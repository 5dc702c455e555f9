"""Workers that are paused or told to stop, servers that hang, and streams that are full."""

import asyncio
import os
import signal
from contextlib import aclosing, suppress

import pytest
import uvloop
from nats.js.errors import APIError

from dunnage.engine.planners.descheduler import Descheduler
from dunnage.runtime.base.tasks import now, task_group
from dunnage.runtime.broker.endpoints import Endpoints
from dunnage.runtime.fleet.context import FleetContext
from dunnage.runtime.fleet.handles import visit
from dunnage.runtime.fleet.lease import LeaseLost
from dunnage.runtime.store import mirror
from dunnage.workers.actuator.calls import Calls, PlatformAction
from dunnage_schemas.inbound import SyncStart
from tests.support.fleets import nodes, policy, vm, workload
from tests.support.live import eventually


async def test_a_full_inbox_refuses_publishers_and_drops_nothing(live):
    config = (await live.fleet.inbox.info()).config
    await live.jetstream.update_stream(config.evolve(max_msgs=5))

    def send(number):
        return live.send(
            "workload.observed", {"type": "workload.observed", "data": {"name": f"w{number}", "requests": {}}}
        )

    stored = [await send(number) for number in range(5)]
    with pytest.raises(APIError, match="maximum messages"):
        await send(5)
    await live.start("ledger")
    await live.judged(stored)

    async def taken():
        with suppress(APIError):
            return await send(6)

    await live.judged([await eventually(taken, 10)])
    assert sorted((await live.state()).workloads) == ["w0", "w1", "w2", "w3", "w4", "w6"]


async def test_servers_that_hang_make_a_worker_unready_until_they_answer(fragile):
    (process,) = await fragile.spawn_ready("ledger watcher scheduler")
    for server in (fragile.servers.redis, fragile.servers.nats):
        os.kill(server.pid, signal.SIGSTOP)
        await eventually(lambda: process.answers("/readyz", 503))
        os.kill(server.pid, signal.SIGCONT)
        await process.ready()
    await fragile.publish(nodes(1))
    assert (await fragile.place(workload("w")))["data"]["node"] == "n1"


async def test_on_sigterm_every_request_that_has_come_is_answered_and_the_lease_is_free(live):
    (process,) = await live.spawn_ready("ledger scheduler")
    await live.publish(nodes(1), SyncStart())
    asking = asyncio.gather(*(live.place(workload(f"w{number}")) for number in range(20)))
    await live.until(lambda state: len(state.workloads) == 20)
    process.popen.terminate()
    assert {(one["type"], one["data"]["retry"]) for one in await asking} == {("error", True)}
    assert (await process.exited(), "Traceback" in process.output.read_text()) == (0, False)
    leases = await live.jetstream.key_value("dunnage-leases")
    assert await leases.create(f"{live.name}.ledger", b"another")


async def test_a_planner_that_wakes_after_another_took_its_lease_proposes_nothing(live):
    await live.start("ledger")
    await live.publish(nodes(2), [vm(f"w{number}", 4, "n1") for number in (1, 2)], policy(watermark=0.5))
    context, leases = (
        FleetContext(live.fleet, "descheduler"),
        await live.jetstream.key_value("dunnage-leases"),
    )
    plan = Descheduler().plan(await live.state(), now())
    await live.connect_broker()
    async with context.lease() as lease:
        await leases.put(f"{live.name}.descheduler", b"another")
        lease._renewed_at -= 60
        with pytest.raises(LeaseLost):
            await context.propose(plan.actions)
    assert (len(plan.actions), (await live.state()).moves) == (1, {})


async def test_an_actuator_that_wakes_makes_no_call_before_it_has_caught_up(live, monkeypatch):
    called = []

    async def call():
        called.append(live.fleet.mirror.live)
        return []

    async with task_group(live.fleet.mirror.follow()), aclosing(Calls(live.fleet)) as calls:
        await live.fleet.mirror.until(lambda _: True)
        monkeypatch.setattr(mirror, "monotonic", lambda clock=mirror.monotonic: clock() + 60)
        calls.want([PlatformAction("w", 1, call)])
        assert not calls.running
        await live.fleet.mirror.until(lambda _: True)
        calls.want([PlatformAction("w", 1, call)])
        assert await eventually(lambda: called) == [True]


async def test_a_dead_letter_whose_type_was_wrong_is_mended_under_the_right_one(live, tmp_path):
    await live.start("ledger")
    event = '{"type": "node.observd", "data": {"name": "n1", "capacity": {"cpu": 4}}}'
    await live.judged([await live.send("node.observd", event.encode())])
    (mended := tmp_path / "mended.json").write_text(event.replace("observd", "observed"))
    await live.cli("resend", 1, "--with", mended)
    assert (list((await live.state()).nodes), await live.fleet.dead.listed()) == (["n1"], [])


async def test_a_worker_stops_cleanly_while_nats_hangs(fragile):
    (process,) = await fragile.spawn_ready("all")
    os.kill(fragile.servers.nats.pid, signal.SIGSTOP)
    process.popen.terminate()
    status = await process.exited()
    os.kill(fragile.servers.nats.pid, signal.SIGCONT)
    assert (status, "Traceback" in process.output.read_text()) == (0, False)


def test_a_write_to_a_connection_that_has_just_closed_is_no_fault(servers):
    async def write_late():
        async with visit("any", Endpoints(servers.nats.url, servers.redis.url)) as fleet:
            transport = fleet.nats._transport
            transport._io_writer.transport.abort()
            await transport.wait_closed()
            transport.writelines([b"PING\r\n"])
            transport.write(b"PING\r\n")
            return await eventually(lambda: fleet.nats.stats["reconnects"])

    assert uvloop.run(write_late()) == 1
