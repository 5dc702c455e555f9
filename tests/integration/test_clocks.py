"""A fleet keeps one time, whatever the clocks of its hosts and of NATS do."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from unittest.mock import AsyncMock

import pytest
from nats.js.manager import JetStreamManager

from dunnage.engine.rules import ledger, upkeep
from dunnage.files.misspellings import Misspellings
from dunnage.runtime.admin import retention
from dunnage.runtime.base import clock
from dunnage.runtime.metrics.health import check_health
from dunnage.runtime.store import timekeeping
from dunnage.workers.ledger.batch import Batch, Memory
from dunnage.workers.ledger.traces import Traces
from dunnage_schemas.codec import encode
from dunnage_schemas.inbound import SyncStart, WorkloadRemoval
from dunnage_schemas.proposals import Claim, Resize, TakeHold
from dunnage_schemas.quantities import Duration
from dunnage_schemas.records import Explanation
from tests.support.fleets import node, pool, workload
from tests.support.live import all_decided, eventually
from tests.support.metrics import scrape

DAYS = 8 * 86_400


@pytest.fixture
def skews(monkeypatch):
    """Seconds to add to this host's clock, and to what NATS's is read as."""
    skews, get_last_msg = {"host": 0, "nats": 0}, JetStreamManager.get_last_msg

    async def stamped(*arguments, **options):
        message = await get_last_msg(*arguments, **options)
        message.time += timedelta(seconds=skews["nats"])
        return message

    monkeypatch.setattr(clock, "host_time", lambda: time.time() + skews["host"])
    monkeypatch.setattr(JetStreamManager, "get_last_msg", stamped)
    monkeypatch.setattr(timekeeping, "_TICK_SECONDS", 0.1)
    monkeypatch.setattr(ledger, "_EXPIRE_EVERY", timedelta())
    return skews


async def warned(live, words):
    async def found():
        return any(words in text for text in (await check_health(live.fleet, await live.state())).warnings)

    await eventually(found)


async def ledger_skew(live, name):
    """How far from the true time the ledger dates a new workload."""
    await live.publish(workload(name))
    return abs((await live.state()).workloads[name].arrived_at - datetime.now(UTC)).total_seconds()


async def test_a_host_that_is_ahead_still_places_and_is_reported(live, skews):
    skews["host"] = 90
    live.configure(staleAfter="60s")
    await live.start("ledger", "scheduler")
    await live.publish(node("n1"), workload("w"))
    assert (await live.until(all_decided(1))).workloads["w"].node == "n1"
    await warned(live, "is 90 s ahead of the fleet's time")
    measured = (await scrape(live.name)).by("clock", "dunnage_clock_skew_seconds")
    assert measured == pytest.approx({"host": 90, "nats": 0}, abs=1)


async def test_a_host_that_is_behind_still_notices_silence(live, skews):
    skews["host"] = -3600
    live.configure(staleAfter="500ms")
    await live.start("ledger")
    await live.publish(node("n1"))
    await live.until(lambda state: state.status.stale)


async def test_a_jump_of_every_clock_ends_no_wait_and_its_correction_stretches_none(live, skews):
    live.configure(staleAfter="60s")
    await live.start("ledger")
    await live.publish(workload("gone", uid="u"), WorkloadRemoval(name="gone", uid="u"), SyncStart(id="long"))
    skews.update(host=DAYS, nats=DAYS)
    await warned(live, "the clock of NATS is 691,")
    await live.publish(node("n1"), SyncStart(id="short", timeout=Duration(seconds=0.5)))
    skews.update(host=0, nats=0)
    state = await live.until(lambda state: "short" not in state.status.syncs)
    assert (list(state.status.syncs), list(state.tombstones)) == (["long"], ["workload/gone"])
    assert not [fact for fact in await live.facts("status.changed") if "stale" in fact.reason]


async def test_a_ledger_that_starts_during_a_jump_takes_the_time_of_the_running_workers(live, skews):
    stop = await live.start("ledger")
    await live.start("scheduler")
    await live.publish(node("n1"))
    skews.update(host=-3600, nats=DAYS)
    await stop()
    await live.start("ledger")
    assert await ledger_skew(live, "w") < 30


async def test_a_worker_with_another_time_comes_to_follow_the_ledger(live, skews):
    await live.start("ledger")
    keeper = live.fleet.timekeeper
    keeper.clock.advance(DAYS)
    await eventually(lambda: keeper.follow("leader"))
    assert abs(keeper.clock.now() - datetime.now(UTC)) < timedelta(seconds=1)


async def test_a_restart_after_a_wrong_start_corrects_the_time_and_the_stored_waits(live, skews):
    skews.update(host=DAYS, nats=DAYS)
    stop = await live.start("ledger")
    await live.publish(SyncStart())
    await stop()
    skews.update(host=0, nats=0)
    await live.start("ledger")
    assert await ledger_skew(live, "w") < 30
    assert (await live.state()).status.syncs[""].deadline <= datetime.now(UTC) + timedelta(minutes=5)


async def test_a_time_ago_on_the_command_line_counts_from_the_fleets_time(live, skews):
    skews["nats"] = -DAYS
    await live.start("ledger")
    await live.publish(node("n1"))
    assert "n1" in (await live.cli("events", "--since", "10m")).stdout


async def test_a_checkpoint_that_is_dated_days_ahead_does_not_keep_the_log(live, skews, monkeypatch):
    monkeypatch.setattr(retention, "_LOOK_SECONDS", 0.01)
    skews["nats"] = DAYS
    live.configure(retention={"checkpointEvery": 10})
    stop = await live.start("ledger")
    await live.publish([node(f"n{number}") for number in range(12)])
    await eventually(live.fleet.checkpoints.listed)
    await stop()
    skews["nats"] = 0
    live.configure(retention={"age": "200ms"})
    await live.start("ledger")

    async def trimmed():
        return (await live.fleet.log.info()).state.first_seq > 1

    await eventually(trimmed)


async def test_holds_and_receipts_outlast_an_outage_if_the_backlog_keeps_them(live, monkeypatch):
    monkeypatch.setattr(upkeep, "RECEIPT_LIFE", timedelta())
    stop = await live.start("ledger")
    once = {"specversion": "1.0", "type": "node.observed", "source": "test", "id": "1"}
    once["data"] = {"name": "once", "capacity": {"cpu": 1}}
    await live.send("node.observed", once)
    await live.publish(node("once", cpu=2), node("n1"))
    claim = Claim(workload=workload("held"))
    why = Explanation(workload="held", reason="asked", pipeline="default", nodes=2)
    hold = TakeHold(claim=claim, node="n1", duration=Duration(seconds=1.5), explanation=why)
    assert not (await live.fleet.ledger.propose([hold])).refused
    await stop()
    await live.fleet.inbox.publish([*[node("n1")] * 600, workload("held", node="n1")])
    last = await live.send("node.observed", once)
    until = (await live.state()).reservations["hold/held"].until
    await asyncio.sleep((until - datetime.now(UTC)).total_seconds())
    monkeypatch.setattr(ledger, "_EXPIRE_EVERY", timedelta())
    await live.start("ledger")
    await live.judged([last])
    assert not await live.facts("hold.released")
    assert (await live.state()).nodes["once"].capacity == node("once", cpu=2).capacity
    await live.until(lambda state: not state.receipts)


async def test_machines_are_not_given_up_while_events_wait(live):
    await live.start("ledger")
    await live.publish(pool("p"))
    assert not (await live.fleet.ledger.propose([Resize(pool="p", size=0, add=1, reason="more")])).refused
    state, giving_up = await live.state(), encode(Resize(pool="p", size=1, abandon=1, reason="late"))
    for behind in (True, False):
        with state.speculation():
            batch = Batch(
                live.fleet,
                state,
                Memory(Traces(live.name), Misspellings()),
                datetime.now(UTC),
                AsyncMock(),
                behind=behind,
            )
            refused = await batch.proposals([giving_up])
        assert bool(refused) == behind
