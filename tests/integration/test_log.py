"""The fence, the snapshot and mirrors, on real servers."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nats.js.errors import KeyWrongLastSequenceError
from nats.js.kv import KeyValue

from dunnage.engine.planners.scheduler import Scheduler
from dunnage.files.storage.formats import NewerFormat
from dunnage.runtime.base.tasks import Interrupted, now, task_group
from dunnage.runtime.broker.reader import foreign_consumers, stored
from dunnage.runtime.broker.streams import BATCHING_SINCE, reconfigure, server_version
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.store.log import Entry
from dunnage.workers import ledger
from dunnage_schemas.inbound import SyncFinish, SyncStart
from tests.support import audit
from tests.support.fleets import nodes, workload
from tests.support.live import ALL_ACTING, deployment, eventually
from tests.support.strategies import any_event, any_fleet, seeded


def entries(count):
    return [Entry("records.kept", b'{"data": {}}')] * count


@pytest.mark.parametrize("logged", [0, 3])
async def test_a_writer_that_is_behind_the_log_appends_nothing(live, logged):
    log = live.fleet.log
    stale = await log.append(Tip(), entries(logged))
    tip = await log.append(stale, entries(1))
    with pytest.raises(Interrupted, match="wrong last sequence"):
        await log.append(stale, entries(5))
    with pytest.raises(Interrupted, match="another ledger"):
        await log.append(stale, [])
    assert await log.last_revision() == tip.revision == logged + 1


async def test_of_two_writers_at_once_only_a_prefix_of_one_burst_is_logged(live):
    log = live.fleet.log
    outcomes = await asyncio.gather(
        *(log.append(Tip(), entries(600)) for _ in range(2)), return_exceptions=True
    )
    (tip,) = [outcome for outcome in outcomes if isinstance(outcome, Tip)]
    assert (tip.revision, await log.last_revision(), await log.holds(tip)) == (600, 600, True)


async def test_a_full_log_refuses_a_burst_and_the_ledger_resumes_without_a_repeat(live, capsys):
    config = (await live.jetstream.stream_info(f"dunnage-log-{live.name}")).config
    await live.jetstream.update_stream(config.evolve(max_msgs=20))
    sequences = await live.fleet.inbox.publish([workload(f"w{number}") for number in range(50)])
    await live.start("ledger")
    await eventually(lambda: "maximum messages exceeded" in capsys.readouterr().err)
    await live.jetstream.update_stream(config)
    await live.judged(sequences)
    assert [fact.workload for fact in await live.facts("workload.updated")] == [
        f"w{number}" for number in range(50)
    ]


async def test_a_later_format_is_refused(live):
    await live.jetstream.publish(f"dunnage.log.{live.name}.x", b"{}", headers={"Dunnage-Format": "3"})
    with pytest.raises(NewerFormat, match="format 3"):
        await live.state()


@pytest.mark.parametrize("damage", ["emptied", "rolled back", "short of one hash"])
async def test_a_snapshot_that_is_not_the_log_s_is_written_anew_while_the_fleet_is_idle(live, damage):
    await live.start("ledger")
    await live.publish(nodes(3))
    await live.assert_redis_equals_the_log()
    earlier = {key: await live.redis.dump(key) for key in await live.redis.keys(f"*{{{live.name}}}*")}
    await live.publish(workload("w"))
    await live.assert_redis_equals_the_log()
    async with live.redis.pipeline() as change:
        lost = "nodes" if damage == "short of one hash" else "*"
        change.delete(*await live.redis.keys(live.fleet.snapshot.key(lost)))
        for key, dump in earlier.items() if damage == "rolled back" else ():
            change.restore(key, 0, dump)
        await change.execute()
    assert (await live.fleet.new_mirror().catch_up()).nodes.keys() == {"n1", "n2", "n3"}
    await live.assert_redis_equals_the_log()


async def test_a_mirror_starts_from_the_snapshot_and_needs_no_earlier_fact(live):
    stop = await live.start("ledger")
    verdict = await live.publish(nodes(20))
    await live.assert_redis_equals_the_log()
    await stop()
    await live.jetstream.purge_stream(f"dunnage-log-{live.name}", seq=verdict.revision)
    assert len((await live.fleet.new_mirror().catch_up()).nodes) == 20


async def test_a_plain_subscriber_hears_of_a_fact_only_once_it_is_stored(live):
    log, heard = live.fleet.log, await live.nats.subscribe(f"dunnage.log.{live.name}.>")
    await log.append(Tip(), entries(2))
    for count in (1, 26):
        with pytest.raises(Interrupted, match="wrong last sequence"):
            await log.append(Tip(), entries(count))
    await live.nats.flush()
    # On an older server the shipped permissions have to keep plain subscribers out.
    assert heard.pending_msgs == (2 if server_version(live.nats) >= BATCHING_SINCE else 29)
    assert await live.jetstream.find_stream_name_by_subject(f"dunnage.log.{live.name}.records.kept")
    info = await live.jetstream.stream_info(f"dunnage-log-{live.name}", ">")
    assert info.state.subjects == {f"dunnage.log.{live.name}.records.kept": 2}


async def test_the_inbox_gives_each_event_of_racing_bursts_its_own_sequence(live):
    bursts = [[workload(f"{side}{number}") for number in range(20)] for side in "ab"]
    answers = await asyncio.gather(*map(live.fleet.inbox.publish, bursts))
    messages = [message async for message in stored(live.nats, live.fleet.inbox.stream)]
    events = {each.metadata.sequence.stream: live.fleet.inbox.parse(each).data for each in messages}
    assert [[events[sequence] for sequence in sequences] for sequences in answers] == bursts
    assert ("Nats-Batch-Id" in (messages[0].headers or {})) == (server_version(live.nats) >= BATCHING_SINCE)


async def test_an_inbox_with_room_for_part_of_a_burst_stores_that_part_once(live):
    await reconfigure(live.nats, live.fleet.inbox.stream, lambda _: {"max_msgs": 12})
    with pytest.raises(Interrupted, match="maximum messages exceeded"):
        await live.fleet.inbox.publish(nodes(20))
    messages = stored(live.nats, live.fleet.inbox.stream)
    assert [live.fleet.inbox.parse(message).data async for message in messages] == nodes(12)


async def test_judged_events_are_trimmed_from_the_inbox(live):
    await live.start("ledger")
    await live.publish(nodes(1) * 3000)

    async def trimmed():
        return (await live.fleet.inbox.info()).state.messages <= 1000

    await eventually(trimmed)
    await live.publish(workload("w"))
    assert "w" in (await live.state()).workloads


@seeded(12)
@given(any_fleet(), st.lists(any_event, min_size=10, max_size=40), st.floats(0, 1))
def test_a_mirror_that_starts_from_the_snapshot_in_mid_stream_ends_equal_to_the_ledger(
    servers, tmp_path_factory, start, events, when
):
    cut, mirrors = int(len(events) * when), []

    class RecordedLoop(ledger.LeaderLoop):
        def __init__(self, fleet, mirror):
            super().__init__(fleet, mirror)
            mirrors.append(mirror)

    async def run():
        async with deployment(servers, tmp_path_factory.mktemp("mirror")) as live:
            live.configure(modes=ALL_ACTING)
            stop_deciding = await live.start(
                "scheduler", "descheduler", "overcommit", "packleft", "autoscaler"
            )
            await live.start("ledger")
            await live.publish(start)
            await eventually(lambda: live.redis.exists(live.fleet.snapshot.key("head")))
            await live.fleet.inbox.publish(events[:cut])
            mirror = live.fleet.new_mirror()
            async with task_group(mirror.follow()):
                for event in events[cut:]:
                    await live.publish(event)
                await stop_deciding()
                await live.publish(nodes(1))
                (own,) = mirrors
                await eventually(
                    lambda: mirror.tip == own.tip and mirror.state.revision == own.state.revision
                )
                assert mirror.state.tables == own.state.tables
                assert mirror.state.accounts == own.state.accounts
            audit.assert_counters_equal_a_recount(mirror.state)
            audit.assert_no_double_booking(await live.facts())
            await live.assert_redis_equals_the_log()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger, "LeaderLoop", RecordedLoop)
        asyncio.run(run())


async def test_a_stranger_s_message_in_the_log_leaves_the_snapshot_s_inbox_position_alone(live):
    stop = await live.start("ledger")
    await live.publish(nodes(3))
    await live.assert_redis_equals_the_log()
    await stop()
    junk = await live.jetstream.publish(f"dunnage.log.{live.name}.x", b"junk")
    await live.start("ledger")

    async def stored():
        state, tip, _ = await live.fleet.snapshot.contents()
        return tip.revision >= junk.seq and state

    assert (await eventually(stored)).inbox == 3


async def test_a_sync_is_not_finished_if_part_of_its_listing_was_refused(live):
    config = (await live.fleet.inbox.info()).config
    await live.jetstream.update_stream(config.evolve(max_msg_size=300))
    with pytest.raises(Interrupted, match="refused"):
        await live.fleet.inbox.publish([SyncStart(), workload("w" * 400), SyncFinish()])
    assert (await live.fleet.inbox.info()).state.messages == 1


async def test_a_proposal_that_cannot_be_read_is_refused_alone(live):
    await live.start("ledger")
    await live.publish(nodes(1), workload("w"))
    verdict = await live.fleet.ledger.propose(
        [{"kind": "levitate"}, *Scheduler().plan(await live.state(), now()).actions]
    )
    assert (list(verdict.refused), (await live.state()).workloads["w"].node) == ([0], "n1")


async def test_workers_that_want_the_same_settings_for_the_log_send_one_update(live):
    """NATS may subscribe the stream to a new subject once for each update that overlaps the first."""
    stream, nats = f"dunnage-log-{live.name}", live.fleet.nats
    updates = await nats.subscribe(f"$JS.API.STREAM.UPDATE.{stream}")

    def with_subject(config):
        return {"subjects": list(dict.fromkeys([*config["subjects"], f"more.{live.name}"]))}

    await asyncio.gather(*(reconfigure(nats, stream, with_subject) for _ in range(8)))
    assert (await live.jetstream.publish(f"more.{live.name}")).seq == updates.delivered == 1


async def test_a_change_of_settings_waits_if_a_rival_s_lock_is_not_readable_yet(live, monkeypatch):
    update, refusals = KeyValue._update, [KeyWrongLastSequenceError("wrong last sequence")]

    async def refuse_once(*arguments, **options):
        if refusals:
            raise refusals.pop()
        return await update(*arguments, **options)

    await live.fleet.ensure_streams()
    monkeypatch.setattr(KeyValue, "_update", refuse_once)
    stream = f"dunnage-dead-{live.fleet.name}"
    await reconfigure(live.fleet.nats, stream, lambda _: {"max_msgs": 7})
    assert not refusals
    assert (await live.jetstream.stream_info(stream)).config.max_msgs == 7


async def test_a_refusal_to_list_consumers_is_an_outage_and_no_fault(live):
    with pytest.raises(Interrupted, match="does not list the consumers"):
        await foreign_consumers(live.fleet.nats, "missing")
