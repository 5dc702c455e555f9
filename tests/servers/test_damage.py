"""When NATS loses what it acknowledged, the fleet stops and says so, and `recover` starts it again."""

import asyncio
import json
import shutil
from datetime import timedelta

import pytest
from nats.js import api

from dunnage.runtime.base.tasks import OUTAGES
from dunnage.runtime.metrics.health import check_health
from dunnage.workers.ledger import leader_loop
from dunnage_schemas.inbound import SyncFinish, SyncStart
from tests.support import audit
from tests.support.fleets import node, nodes, workload
from tests.support.live import eventually


def stream(live, kind):
    return f"dunnage-{kind}-{live.name}"


async def placed(live, *names):
    await live.publish([workload(name, 4) for name in names])
    return await live.until(lambda state: all(state.workloads[name].node for name in names))


async def stopped(live):
    """Why `status` says that the fleet is stopped."""
    health = json.loads((await live.cli("status", "-o", "json", status=1)).stdout)
    [problem] = health["problems"]
    assert "dunnage recover" in problem
    return problem


async def closed(live):
    async def damage():
        try:
            await live.fleet.log.info()
        except OUTAGES:
            return None
        return live.fleet.log.label.damage

    return await eventually(damage)


async def restart_nats(live, meanwhile):
    """`meanwhile` is given the folder of the server's streams."""
    await asyncio.to_thread(live.servers.nats.stop)
    meanwhile(live.folder / "servers/nats/jetstream/$G/streams")
    await asyncio.to_thread(live.servers.nats.start)
    await eventually(lambda: live.nats.is_connected)


async def with_earlier_copy(live, kind):
    """Copy a stream's files now, and return a function that puts that copy back."""
    copy = live.folder / "earlier"
    await restart_nats(live, lambda streams: shutil.copytree(streams / stream(live, kind), copy))

    def put_back(streams):
        shutil.rmtree(streams / stream(live, kind))
        shutil.copytree(copy, streams / stream(live, kind))

    return lambda: restart_nats(live, put_back)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [("deleted", "was deleted"), ("purged", "was purged"), ("cut", "no checkpoint holds what came before")],
)
async def test_a_log_that_is_lost_under_running_workers_is_recovered_from_redis(live, loss, cause):
    [process] = await live.spawn_ready("ledger scheduler")
    await live.publish(nodes(2))
    before = dict((await placed(live, "a", "b")).workloads)
    await live.assert_redis_equals_the_log()
    tip = await live.fleet.snapshot.tip()
    if loss == "deleted":
        await live.jetstream.delete_stream(stream(live, "log"))
    else:
        await live.jetstream.purge_stream(stream(live, "log"), seq=3 if loss == "cut" else None)

    assert cause in await closed(live)
    assert cause in await stopped(live)
    await eventually(lambda: process.metric("dunnage_storage_damaged"))
    assert (await process.get("/readyz"))[0] == 503
    await live.fleet.inbox.publish([workload("meanwhile", 4)])
    assert "from Redis" in (await live.cli("recover", "--dry-run")).stdout
    assert await live.fleet.snapshot.tip() == tip

    await live.cli("recover")
    state = await live.until(
        lambda state: "meanwhile" in state.workloads and state.workloads["meanwhile"].node
    )
    assert {name: state.workloads[name] for name in before} == before
    await live.assert_redis_equals_the_log()
    await process.ready()
    await live.cli("replay", "--verify")
    assert "Nothing is damaged" in (await live.cli("recover")).stdout


@pytest.mark.parametrize("witness", ["Redis", "a worker"])
async def test_a_log_that_lost_its_end_books_no_room_twice_and_gives_no_sequence_out_again(fragile, witness):
    live = fragile
    stop = await live.start("ledger", "scheduler")
    await live.publish(node("n1", 4), node("n2", 4))
    config = api.ConsumerConfig(ack_policy=api.AckPolicy.NONE)
    orders = await live.jetstream.pull_subscribe(
        f"dunnage.log.{live.name}.workload.placed", "own", config=config
    )
    lose_the_end = await with_earlier_copy(live, "log")
    first = (await placed(live, "a")).workloads["a"].node
    await live.assert_redis_equals_the_log()
    seen = (await orders.fetch(timeout=20))[0].metadata.sequence.stream
    if witness == "Redis":
        await stop()
    else:
        await asyncio.to_thread(live.servers.redis.stop)
        shutil.rmtree(live.folder / "servers/redis")
    await lose_the_end()
    if witness == "Redis":
        live.spawn("run", "ledger", "scheduler")

    assert f"and {witness} has" in await closed(live)
    await asyncio.to_thread(live.servers.redis.start)
    assert "has lost its end" in await stopped(live)
    await live.cli("recover")
    assert (await placed(live, "b")).workloads["b"].node != first == (await live.state()).workloads["a"].node
    [order] = await orders.fetch(timeout=20)
    assert (json.loads(order.data)["data"]["workload"], order.metadata.sequence.stream > seen) == ("b", True)


async def test_a_checkpoint_is_witness_enough_and_the_best_copy_when_redis_is_gone_too(live):
    live.configure(retention={"checkpointEvery": 20})
    stop = await live.start("ledger")
    await live.publish(nodes(30))
    [checkpoint, *_] = await eventually(live.fleet.checkpoints.listed)
    names = (await live.fleet.checkpoints.load(checkpoint)).tables["nodes"].keys()
    await stop()
    for kind in ("log", "in"):
        await live.jetstream.delete_stream(stream(live, kind))
    await live.redis.delete(*await live.redis.keys(live.fleet.snapshot.key("*")))
    assert "from a checkpoint" in (await live.cli("recover")).stdout
    assert (await live.state()).nodes.keys() >= names


async def test_with_no_copy_left_it_starts_anew_only_when_told_to(live):
    stop = await live.start("ledger")
    await live.publish(nodes(3))

    async def trimmed():
        return (await live.fleet.inbox.info()).state.first_seq > 1

    await eventually(trimmed)
    await stop()
    await live.jetstream.delete_stream(stream(live, "log"))
    await live.redis.delete(*await live.redis.keys(live.fleet.snapshot.key("*")))
    process = live.spawn("run", "ledger")
    assert "although events have been judged" in await closed(live)
    assert "no copy" in (await live.cli("recover", status=1)).stderr
    await live.cli("recover", "--empty")
    await process.ready()
    await live.publish(workload("w"))
    assert list((await live.state()).workloads) == ["w"]


@pytest.mark.parametrize("loss", ["deleted", "purged", "rolled back"])
async def test_an_inbox_that_lost_events_stops_the_fleet_and_the_log_keeps_its_history(fragile, loss):
    live = fragile
    stop = await live.start("ledger", "scheduler")
    await live.publish(nodes(3))
    roll_back = await with_earlier_copy(live, "in") if loss == "rolled back" else None
    await placed(live, "a", "b")
    await stop()
    await live.fleet.inbox.publish([workload("lost")])
    if loss == "deleted":
        await live.jetstream.delete_stream(stream(live, "in"))
        await live.fleet.ensure_streams()
    else:
        await (roll_back() if roll_back else live.jetstream.purge_stream(stream(live, "in")))
    # In a rolled-back inbox, these take the sequences of events that have been judged.
    await live.fleet.inbox.publish([workload(name) for name in "xyz"])
    live.spawn("run", "ledger", "scheduler")

    assert "the inbox" in await closed(live)
    assert "the inbox" in await stopped(live)
    await live.cli("recover")
    await live.until(lambda state: state.workloads.keys() == set("abxyz") and not state.backlog)
    audit.assert_no_double_booking(await live.facts())


async def test_a_watched_fleet_is_listed_again_before_it_decides(live):
    live.configure(platform="simulated", simulated={"nodes": 2, "arrivalsPerSecond": 0})
    await live.start("ledger", "watcher")
    await live.until(lambda state: state.nodes and not state.undecidable)
    await live.assert_redis_equals_the_log()
    await live.jetstream.purge_stream(stream(live, "log"))
    await closed(live)
    await live.cli("recover")
    revision = (await live.fleet.log.info()).state.first_seq
    await live.until(lambda state: state.revision > revision + 1 and state.nodes and not state.undecidable)


async def test_an_idle_ledger_goes_on_after_a_recovery_without_waiting_for_an_event(live, monkeypatch):
    monkeypatch.setattr(leader_loop, "_CONFIRM_EVERY", timedelta(hours=1))
    await live.start("ledger")
    await live.publish(nodes(2))
    await live.assert_redis_equals_the_log()
    await live.jetstream.purge_stream(stream(live, "log"))
    await closed(live)
    await live.cli("recover")
    revision = (await live.fleet.log.info()).state.first_seq
    await live.until(lambda state: state.revision > revision and state.nodes and not state.undecidable)


async def test_a_placement_request_is_told_that_the_fleet_is_stopped(live):
    async def is_told():
        return "dunnage recover" in (await live.place(workload("w")))["data"]["reason"]

    live.configure(requestTimeout="200ms")
    await live.start("ledger", "scheduler")
    await live.publish(nodes(1))
    await live.assert_redis_equals_the_log()
    await live.jetstream.purge_stream(stream(live, "log"))
    await closed(live)
    await eventually(is_told)


async def test_events_that_change_nothing_and_a_restart_are_no_damage(live):
    stop = await live.start("ledger")
    await live.publish(nodes(1) * 50, SyncStart(), SyncFinish(), nodes(1) * 50)
    await stop()
    await live.start("ledger", "scheduler")
    await placed(live, "a")

    # A process's first heartbeat may say that it is not ready yet.
    async def is_healthy():
        return (await check_health(live.fleet, await live.state())).healthy

    await eventually(is_healthy)
    await live.cli("status")
