"""`replay` and `events` on real servers."""

import asyncio
import json
from functools import partial
from itertools import count
from subprocess import PIPE, Popen

import pytest

from dunnage.runtime.admin import verification
from dunnage.runtime.base.tasks import task_group
from dunnage_schemas.inbound import WorkloadRemoval
from tests.support.fleets import node, nodes, workload
from tests.support.live import DUNNAGE, all_decided


@pytest.fixture
def on(cli, monkeypatch):
    """Gives the command for a deployment. It runs in a thread, so that the workers go on meanwhile."""

    def command(live):
        for name, value in live.environment().items():
            monkeypatch.setenv(name, value)
        return lambda *words, **status: asyncio.to_thread(
            partial(cli, *words, "--fleet", live.name, **status)
        )

    return command


async def settled(live, workloads=3):
    """A fleet that has been worked on, with its workers stopped and Redis at the log's end."""
    stop = await live.start("ledger", "scheduler")
    await live.publish(nodes(2))
    await live.publish([workload(f"w{number}", 0.01) for number in range(workloads)])
    await live.until(all_decided(workloads))
    await live.publish(WorkloadRemoval(name="w0"))
    await live.assert_redis_equals_the_log()
    await stop()
    return await live.fleet.log.last_revision()


async def checkpoint(live, revision, change=None):
    image = await live.fleet.history.base()
    tip = await live.fleet.history.advance(image, revision)
    image.write(change or {})
    return await live.fleet.checkpoints.save(image, tip)


async def test_verify_names_what_differs_and_deleting_the_head_mends_it(live, on, monkeypatch):
    monkeypatch.setattr(verification, "_STANDSTILL_SECONDS", 0)
    run, key, last = on(live), live.fleet.snapshot.key, await settled(live)
    assert f"Redis equals the log at revision {last} " in (await run("replay", "--verify")).out
    record = json.loads(await live.redis.hget(key("workloads"), "w1"))
    await live.redis.hset(key("workloads"), "w1", json.dumps(record | {"node": "elsewhere"}))
    await live.redis.hdel(key("nodes"), "n2")
    await live.redis.hset(key("pools"), "ghost", "{")
    assert (await run("replay", "--verify", status=1)).err.splitlines() == [
        "error: 3 differences from the log:",
        "  Redis: nodes n2: it is missing",
        "  Redis: pools ghost: the log has no such record",
        "  Redis: workloads w1: it differs in node",
        f"  A running ledger rebuilds Redis from the log once the key {key('head')} is deleted.",
    ]
    for field, value, cause in (
        ("id", "other", "is of another log"),
        ("revision", last + 5, "is of another log"),
    ):
        await live.redis.hset(key("head"), field, value)
        assert cause in (await run("replay", "--verify", status=1)).err
    await live.redis.delete(*await live.redis.keys(key("*")))
    told = (await run("replay", "--verify", "-o", "json", status=1)).json
    assert told["differences"] == [{"where": "Redis", "cause": "it is empty"}]

    await live.redis.hset(key("workloads"), "w1", "{}")
    monkeypatch.setattr(verification, "_STANDSTILL_SECONDS", 30)
    await live.start("ledger")
    await live.assert_redis_equals_the_log()
    await live.redis.hset(key("workloads"), "w1", "{}")
    await run("replay", "--verify", status=1)
    await live.redis.delete(key("head"))
    await live.assert_redis_equals_the_log()
    await run("replay", "--verify")


async def test_verify_fails_a_redis_that_stays_behind(live, monkeypatch):
    monkeypatch.setattr(verification, "_STANDSTILL_SECONDS", 0)
    last = await settled(live)
    await live.jetstream.publish(f"dunnage.log.{live.name}.x", b"")
    (found,) = (await verification.verify(live.fleet)).differences
    assert found.cause == f"it stays at revision {last}, and the log is at {last + 1}"


async def test_trimmed_log_is_read_from_its_checkpoints_and_a_wrong_one_is_found(live, on, tmp_path):
    run, last = on(live), await settled(live)
    then = {moment: (await run("replay", "--until", moment)).out for moment in (4, 5, 7, last)}
    await live.fleet.log.trim((await checkpoint(live, 4)).tip)
    await checkpoint(live, 6)
    await run("replay", "--export", file := tmp_path / "log.jsonl")
    for moment, fleet in then.items():
        assert (await run("replay", "--until", moment)).out == fleet
        assert (await run("replay", file, "--until", moment)).out == fleet
    assert "nothing is kept from before revision 4" in (await run("replay", "--until", 3, status=2)).err
    listed = await run("events", "--since", 1)
    assert (listed.revisions[0], listed.err) == (4, "warning: the facts before revision 4 are not kept\n")
    told = (await run("replay", "--verify", "-o", "json")).json
    assert (told["since"], told["checkpoints"], told["revision"]) == (4, [6], last)
    await checkpoint(live, 8, {("nodes", "n1"): b""})
    assert "checkpoint 8: nodes n1: it is missing" in (await run("replay", "--verify", status=1)).err


async def test_verify_tries_again_when_trimming_overtakes_it(live, monkeypatch):
    await settled(live)
    overtaking, contents = [await checkpoint(live, 6)], live.fleet.snapshot.contents

    async def slow():
        while overtaking:
            await live.fleet.log.trim(overtaking.pop().tip)
        return await contents()

    monkeypatch.setattr(live.fleet.snapshot, "contents", slow)
    found = await verification.verify(live.fleet)
    assert (found.since, found.differences) == (6, [])


async def test_verify_passes_while_the_fleet_changes(live, on):
    async def churn():
        for number in count():
            await live.publish(workload(f"w{number}"), WorkloadRemoval(name=f"w{number - 5}"))

    await live.start("ledger", "scheduler")
    await live.publish(nodes(2))
    await live.assert_redis_equals_the_log()
    async with task_group(churn()):
        revisions = [(await on(live)("replay", "--verify", "-o", "json")).json["revision"] for _ in range(3)]
    assert revisions[0] < revisions[-1]


async def test_live_log_and_its_export_give_the_same_and_neither_is_written_to(fragile, on, tmp_path):
    async def stored():
        streams = {one.config.name: one.state.last_seq for one in await live.jetstream.streams_info()}
        return streams, (await live.redis.info("persistence"))["rdb_changes_since_last_save"]

    live, run, file = fragile, on(fragile), tmp_path / "log.jsonl.gz"
    last = await settled(live, 200)
    before, published = await stored(), await live.nats.subscribe("dunnage.>")
    await live.nats.flush()
    await run("replay", "--verify")
    await run("replay", "--export", file)
    moment = json.loads((await run("events", "-o", "json", "--since", 300)).out.partition("\n")[0])["time"]
    for command in [
        ("replay", "--until", moment, "-o", "json"),
        ("replay", "--policy", "spread", "--policy", "logged", "-o", "json"),
        ("events", "-o", "json"),
        ("events", "--since", moment, "--until", last - 1),
        ("events", "--until", moment, "--last", 3),
        ("events", "--type", "node.updated,workload.removed", "--last", 2),
    ]:
        assert (await run(*command)).out == (await run(*command, file)).out != "", command
    await live.nats.flush()
    subjects = {(await published.next_msg()).subject for _ in range(published.pending_msgs)}
    # A command asks for the fleet's time, which no stream stores.
    assert (await stored(), subjects) == (before, {f"dunnage.clock.{live.name}.any"})


async def test_events_follow_the_log_and_end_quietly_when_their_reader_does(live):
    async def next_node():
        return json.loads(await asyncio.to_thread(process.stdout.readline))["data"]["node"]

    await live.start("ledger")
    await live.publish(nodes(2))
    options = "events", "--fleet", live.name, "--follow", "--last", "1", "--type", "node", "-o", "json"
    process = await asyncio.to_thread(
        Popen, [*DUNNAGE, *options], env=live.environment(), stdout=PIPE, stderr=PIPE
    )
    with process:
        try:
            assert await next_node() == "n2"
            await live.publish(workload("w"), node("n3"))
            assert await next_node() == "n3"
            process.stdout.close()
            await live.publish(node("n4"))
            assert await asyncio.to_thread(process.stderr.read) == b""
        finally:
            process.kill()
