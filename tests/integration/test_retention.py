"""Checkpoints, and a log that stays bounded."""

import pytest
from nats.js import api
from nats.js.object_store import ObjectStore

from dunnage.files.storage.folds import EncodedState
from dunnage.runtime.admin import retention
from dunnage.runtime.base.tasks import task_group
from dunnage.runtime.broker.streams import log_stream
from dunnage.runtime.broker.tail import Tip
from dunnage_schemas.inbound import WorkloadRemoval
from tests.support.fleets import nodes, workload
from tests.support.live import eventually

SMALL = {"facts": 40, "checkpointEvery": 20}


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(retention, "_LOOK_SECONDS", 0.01)


async def churn(live, first, last, names=1000):
    """Each workload goes when the fifth after it comes."""
    for start in range(first, last, 10):
        await live.publish(
            [
                [workload(f"w{n % names}"), WorkloadRemoval(name=f"w{(n - 5) % names}")]
                for n in range(start, start + 10)
            ]
        )


async def outgrow_a_checkpoint(live):
    """The first may come late, and nothing is trimmed until enough facts have followed one."""
    await churn(live, 0, 20)
    await eventually(live.fleet.checkpoints.listed)
    await churn(live, 20, 60)


async def starts_after(live, revision):
    async def trimmed():
        return (await live.fleet.log.info()).state.first_seq > revision

    await eventually(trimmed)


async def test_under_endless_churn_the_log_the_checkpoints_and_redis_stay_bounded(live):
    live.configure(retention=SMALL)
    await live.start("ledger")
    await live.publish(nodes(2))
    # Few names leave few tombstones, which would otherwise space the checkpoints out.
    await churn(live, 0, 400, names=10)

    async def bounded():
        await churn(live, 0, 10, names=10)
        held = (await live.fleet.log.info()).state.messages, len(await live.fleet.checkpoints.listed())
        chunks = (await live.jetstream.stream_info(live.fleet.checkpoints.stream)).state.messages
        return 40 <= held[0] <= 200 and held[1] <= 6 and chunks == 2 * held[1]

    await eventually(bounded)
    assert (await live.fleet.log.info()).state.first_seq > 600
    await live.assert_redis_equals_the_log()
    assert await live.redis.hlen(live.fleet.snapshot.key("workloads")) == 5


async def test_with_redis_emptied_and_the_ledger_gone_a_checkpoint_brings_everything_back(live):
    live.configure(retention=SMALL)
    stop = await live.start("ledger")
    await live.publish(nodes(1200))
    await churn(live, 0, 10)
    await eventually(live.fleet.checkpoints.listed)
    await live.publish([workload("late", cpu) for cpu in range(1, 60)])
    await starts_after(live, 1)
    await stop()
    before = (await live.state()).tables
    await live.redis.delete(*await live.redis.keys(live.fleet.snapshot.key("*")))
    assert (await live.fleet.new_mirror().catch_up()).tables == before
    await live.start("ledger")
    await live.assert_redis_equals_the_log()
    assert (await live.fleet.snapshot.contents())[0].state().tables == before


async def test_a_mirror_that_the_log_has_left_behind_loads_again(live):
    live.configure(retention=SMALL)
    await live.start("ledger")
    await live.publish(nodes(1))
    behind = (await live.state()).revision
    await outgrow_a_checkpoint(live)
    await starts_after(live, behind + 1)
    assert sorted((await live.state()).workloads) == [f"w{n}" for n in range(55, 60)]


async def test_what_a_durable_consumer_has_not_acknowledged_is_kept(live, capsys):
    live.configure(retention=SMALL)
    await live.start("ledger")
    stream = f"dunnage-log-{live.name}"
    idle = api.ConsumerConfig(durable_name="idle", filter_subject=f"dunnage.log.{live.name}.pool.resized")
    await live.jetstream.add_consumer(stream, idle)
    platform = await live.jetstream.pull_subscribe(f"dunnage.log.{live.name}.>", "platform", stream)
    await outgrow_a_checkpoint(live)
    await eventually(lambda: "kept for a consumer that is behind" in "".join(capsys.readouterr()))
    messages = await platform.fetch(await live.fleet.log.last_revision())
    assert messages[0].metadata.sequence.stream == 1
    for message in messages:
        await message.ack()
    await starts_after(live, 1)


async def test_a_quiet_fleets_old_facts_go_by_age(live):
    live.configure(retention={"age": "200ms"})
    await live.start("ledger")
    verdict = await live.publish(nodes(3))
    await starts_after(live, verdict.revision - 1)
    assert len((await live.fleet.history.base()).state().nodes) == 3


async def test_beside_a_log_of_format_1_the_checkpoints_of_an_earlier_one_count_for_nothing(live):
    live.configure(retention=SMALL)
    stop = await live.start("ledger")
    await churn(live, 0, 20)
    await eventually(live.fleet.checkpoints.listed)
    await stop()
    for kind in ("log", "in"):
        await live.jetstream.delete_stream(f"dunnage-{kind}-{live.name}")
    await live.redis.delete(*await live.redis.keys(live.fleet.snapshot.key("*")))
    await live.jetstream.add_stream(log_stream(live.name).evolve(description=None))
    live.configure()
    await live.start("ledger")
    await live.publish(nodes(100))
    assert (await live.fleet.checkpoints.newest(EncodedState()))[1] == Tip()
    async with task_group(live.fleet.mirror.follow()):
        state = await live.fleet.mirror.until(lambda state: len(state.nodes) == 100)
    assert state.workloads == {}


@pytest.mark.parametrize("call", ["list", "get"])
async def test_a_read_of_the_checkpoints_that_goes_unanswered_is_made_again(live, monkeypatch, call):
    await live.start("ledger")
    last, image = (await live.publish(nodes(2))).revision, await live.fleet.history.base()
    tip = await live.fleet.history.advance(image, last)
    await live.fleet.checkpoints.save(image, tip)
    lost, answer = [TimeoutError()], getattr(ObjectStore, call)

    async def flaky(*arguments, **options):
        if lost:
            raise lost.pop()
        return await answer(*arguments, **options)

    monkeypatch.setattr(ObjectStore, call, flaky)
    assert (await live.fleet.checkpoints.newest(EncodedState()), lost) == ((image, tip), [])
