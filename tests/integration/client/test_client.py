"""The client, against a running fleet."""

import asyncio
import subprocess
import sys
from contextlib import aclosing, asynccontextmanager

import pytest

from dunnage.client import Adapter, Client, Failed, Refused, adapter, connect
from dunnage.runtime.base.tasks import end
from dunnage_schemas.inbound import DrainRequest, WorkloadRemoval
from tests.support.fleets import node, nodes, vm, workload
from tests.support.live import eventually


class Hosts(Adapter):
    def __init__(self):
        self.running = {}

    async def start(self, order):
        self.running[order.workload.name] = order.workload.node

    async def migrate(self, order):
        self.running[order.workload.name] = order.to

    async def evict(self, order):
        self.running.pop(order.workload.name, None)


@asynccontextmanager
async def serving(live, platform):
    async with connect(live.name, live.servers.nats.url) as client:
        task = asyncio.create_task(platform.serve(client))
        try:
            yield client
        finally:
            await end(task)


def runs(**wanted):
    return lambda state: {n: w.node for n, w in state.workloads.items() if w.state == "running"} == wanted


async def test_a_small_adapter_runs_a_fleet(live):
    live.configure(modes={"descheduler": "act"})
    await live.start("ledger", "scheduler", "descheduler")
    async with serving(live, hosts := Hosts()) as client:
        await client.sync(nodes(2), [workload("web", 6, migratable=True)])
        await live.until(runs(web="n1"))
        await client.publish(DrainRequest(node="n1"))
        await live.until(runs(web="n2"))
        await client.publish(workload("urgent", 6, priority=9, preempts=True))
        await live.until(runs(urgent="n2"))
    assert hosts.running == {"urgent": "n2"}
    assert [fact.TYPE for fact in await live.facts() if fact.TYPE.startswith("move.")] == [
        "move.planned",
        "move.started",
        "move.finished",
    ]


async def test_an_adapter_that_was_down_gets_the_orders_that_still_stand(live):
    await live.start("ledger", "scheduler")
    await live.publish(nodes(1), workload("stays"), workload("gone"))
    await live.until(lambda state: len(state.flagged.of("placed")) == 2)
    await live.publish(WorkloadRemoval(name="gone"))
    await Client(live.nats, live.name).place(workload("stays"))
    async with serving(live, hosts := Hosts()):
        await live.until(runs(stays="n1"))
    assert hosts.running == {"stays": "n1"}


async def test_a_failure_is_reported_and_any_other_error_is_tried_again(live, monkeypatch):
    calls = []

    class Flaky(Hosts):
        requeues = True

        async def start(self, order):
            calls.append(order.workload.node)
            if len(calls) <= 2:
                raise [TimeoutError(), Failed("no such image")][len(calls) - 1]

    monkeypatch.setattr(adapter, "_REPEAT_SECONDS", 0.1)
    await live.start("ledger", "scheduler")
    async with serving(live, Flaky()) as client:
        await client.sync(nodes(2), [workload("web", 6, version=1)])
        await live.until(runs(web="n2"))
        assert (calls[:2], calls[-1]) == (["n1", "n1"], "n2")
        assert "no such image" in (await live.facts("workload.released"))[0].reason
        await client.publish(vm("fixed", 6, "n1", priority=9), workload("vip", 6, priority=5, preempts=True))
        state = await live.until(runs(fixed="n1", vip="n2"))
    assert state.workloads["web"].node is None


async def test_a_sync_of_any_size_removes_what_it_lacks_and_facts_follow_a_revision(live):
    await live.start("ledger", "scheduler")
    client = Client(live.nats, live.name)
    await client.publish(node("old"))
    await client.sync(nodes=nodes(1100))
    placed = await client.place(workload("w"))
    assert placed.node == "n1"
    assert "old" not in (await live.state()).nodes
    async with aclosing(client.facts(after=placed.revision - 1)) as facts:
        assert (await anext(facts)).explanation == placed.explanation
    with pytest.raises(Refused, match="foreign"):
        await client.place(workload("theirs", foreign=True))

    await live.jetstream.purge_stream(live.fleet.log.stream, seq=placed.revision)
    with pytest.raises(Refused, match="no longer has revision 2"):
        await anext(client.facts(after=1))


async def test_a_fleet_with_an_actuator_of_its_own_gives_no_orders(live):
    live.configure(platform="simulated")
    await live.start("ledger", "scheduler")

    async def refused():
        with pytest.raises(Refused, match="own actuator"):
            await Hosts().serve(Client(live.nats, live.name))
        return True

    await eventually(refused)


def test_the_client_imports_nothing_heavy():
    code = "import sys, dunnage.client; print({'numpy', 'redis', 'faststream', 'yaml'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
