"""Several fleets on shared replicas and on clustered servers. tests/chaos has the fail-overs under load."""

import asyncio
import json
from contextlib import AsyncExitStack
from itertools import count
from types import SimpleNamespace

import pytest

from tests.support import clusters
from tests.support.fleets import node, nodes, policy, workload
from tests.support.live import deployment, eventually


@pytest.fixture
async def stack():
    async with AsyncExitStack() as opened:
        yield opened


async def fleets(stack, servers, folder, number):
    """They share one settings file."""
    several = [await stack.enter_async_context(deployment(servers, folder)) for _ in range(number)]
    several[0].settings.write_text(json.dumps({"fleets": {one.name: {} for one in several}}))
    return several


async def assert_each_places(several, name):
    for live in several:
        await live.publish(nodes(1))
        assert (await live.place(workload(name)))["data"]["node"] == "n1"
        await live.assert_redis_equals_the_log()


async def test_fleets_spread_over_replicas_and_come_together_when_one_goes(stack, servers, tmp_path):
    several = await fleets(stack, servers, tmp_path, 4)

    def leading(expected, *processes):
        async def counted():
            return [await one.metric("dunnage_leading", worker="ledger") for one in processes] == expected

        return eventually(counted)

    (first,) = await several[0].spawn_ready("ledger scheduler")
    await leading([4], first)
    (second,) = await several[0].spawn_ready("ledger scheduler")
    await leading([2, 2], first, second)
    await assert_each_places(several, "spread")
    first.popen.terminate()
    assert await first.exited() == 0
    await leading([4], second)
    await assert_each_places(several, "together")


BLOCKING_PLUGIN = """
from pathlib import Path
from dunnage.plugin import Filter

class Stuck(Filter, frozen=True):
    name = "stuck"
    gate: str

    def passes(self, nodes, shape, rows):
        Path(self.gate + ".entered").touch()
        while not Path(self.gate).exists():
            pass
"""


async def test_a_stuck_fleet_and_a_broken_one_do_not_hold_up_a_third(stack, servers, tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text(BLOCKING_PLUGIN)
    (about := tmp_path / "stuck-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: stuck\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[dunnage.filters]\nstuck = stuck:Stuck\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    stuck, broken, sound = await fleets(stack, servers, tmp_path, 3)
    await broken.jetstream.publish(f"dunnage.log.{broken.name}.x", b"{}", headers={"Dunnage-Format": "3"})
    process = sound.spawn("run", "all")
    await eventually(lambda: process.answers(f"/readyz?fleet={stuck.name}", 200))
    status, reason = await process.get(f"/readyz?fleet={broken.name}")
    assert (status, "the data is in format 3 and this Dunnage reads 2" in reason) == (503, True)

    step = {"name": "stuck", "params": {"gate": str(gate := tmp_path / "gate")}}
    await stuck.publish(nodes(1), policy(pipeline="p", pipelines={"p": {"filters": [step]}}))
    await stuck.fleet.inbox.publish([workload("w")])
    await eventually((tmp_path / "gate.entered").exists)
    await assert_each_places([sound], "meanwhile")
    await eventually(lambda: process.answers(f"/readyz?fleet={sound.name}", 200))
    gate.touch()
    assert (await stuck.place(workload("w")))["data"]["node"] == "n1"
    assert "Traceback" not in process.output.read_text()


async def test_fleets_spread_over_the_shards_of_a_redis_cluster(stack, servers, tmp_path):
    redis = stack.enter_context(clusters.sharded_redis(tmp_path))
    several = await fleets(stack, SimpleNamespace(nats=servers.nats, redis=redis), tmp_path, 6)
    (process,) = await several[0].spawn_ready("ledger scheduler")
    await assert_each_places(several, "w")
    shards = [redis.primary(live.fleet.snapshot.key("head")) for live in several]
    assert len(set(shards)) > 1

    shards[0].kill()
    await asyncio.to_thread(redis.primary, several[0].fleet.snapshot.key("head"))
    await process.ready()
    await assert_each_places(several, "after the fail-over")

    mistaken = SimpleNamespace(nats=servers.nats, redis=next(one for one in shards if one is not shards[0]))
    several[0].servers = mistaken
    assert "redis+cluster://" in (await several[0].cli("get", "nodes", "--fleet", several[0].name)).stderr


async def test_on_three_nats_nodes_everything_has_three_replicas_and_can_be_restored(
    stack, servers, tmp_path
):
    bus = await asyncio.to_thread(stack.enter_context, clusters.nats_cluster(tmp_path))
    (live,) = await fleets(stack, SimpleNamespace(nats=bus, redis=servers.redis), tmp_path, 1)
    live.configure(retention={"facts": 10})
    (process,) = await live.spawn_ready("all")
    await live.publish(nodes(15))
    changes = count()

    async def trimmed():
        await live.publish([node("n1", 1 + next(changes)) for _ in range(5)])
        return (await live.fleet.log.info()).state.first_seq > 1

    await eventually(trimmed)
    process.popen.terminate()
    assert await process.exited() == 0
    await live.cli("backup", path := tmp_path / "backup.jsonl")
    await live.cli("restore", path, "--replace")
    await live.spawn_ready("all")
    await assert_each_places([live], "w")
    replicas = [one.config.num_replicas for one in await live.jetstream.streams_info()]
    assert (replicas, len((await live.state()).nodes)) == ([3] * 5, 15)
