"""Redis is read in pieces while the ledger writes on, and written from what the ledger has just logged."""

import asyncio

import pytest

from dunnage.runtime.broker import tail
from dunnage.runtime.broker.tail import Tip
from dunnage.runtime.store import snapshot
from dunnage_schemas.inbound import NodeRemoval
from tests.support.fleets import node, nodes, workload


@pytest.fixture
async def load_with(live, monkeypatch):
    """Loads the state, and does something after the first piece has been read."""
    monkeypatch.setattr(snapshot, "_RECORDS_PER_READ", 50)
    stop = await live.start("ledger")
    await live.publish(nodes(600), workload("w", on="n1"))
    await live.assert_redis_equals_the_log()

    async def load(meanwhile):
        reader, pieces = snapshot.Snapshot(live.redis, live.name), []
        read = reader._piece

        async def piece(table, cursor):
            pieces.append(table)
            if pieces.count("nodes") == 2 and table == "nodes":
                await meanwhile(stop)
            return await read(table, cursor)

        reader._piece = piece
        return await reader.load(live.fleet.log, live.fleet.checkpoints)

    return load


async def test_a_state_that_changes_while_it_is_read_is_that_of_one_revision(live, load_with):
    async def change(_):
        await live.publish(
            [NodeRemoval(name=f"n{number}") for number in range(2, 200)],
            [node(f"n{number}", cpu=7) for number in range(200, 400)],
            [node(f"new{number}") for number in range(600)],
            workload("w", on="n200"),
        )
        await live.assert_redis_equals_the_log()

    state, tip = await load_with(change)
    folded = await live.fleet.history.base()
    assert tip == await live.fleet.history.advance(folded, await live.fleet.log.last_revision())
    assert (state.tables, state.revision, state.inbox) == (folded.state().tables, tip.revision, folded.inbox)
    assert state.accounts.keys() == {"n200"}


@pytest.mark.parametrize("lost", ["head", "nodes", "workloads"])
async def test_a_snapshot_that_loses_a_hash_while_it_is_read_is_not_used(live, load_with, lost):
    async def lose(stop):
        await stop()
        await live.redis.delete(live.fleet.snapshot.key(lost))

    assert await load_with(lose) is None


async def test_a_snapshot_whose_log_is_lost_while_it_is_read_is_not_used(live, load_with):
    async def lose(stop):
        await live.publish(node("late"))
        await live.assert_redis_equals_the_log()
        await stop()
        await live.jetstream.delete_stream(f"dunnage-log-{live.name}")
        await live.fleet.ensure_streams()

    assert await asyncio.wait_for(load_with(lose), 20) is None


async def test_facts_that_the_ledger_no_longer_has_at_hand_are_read_from_the_log(live, monkeypatch):
    monkeypatch.setattr(tail, "_KEPT", 3)
    await live.start("ledger")
    await live.publish(nodes(300))
    await live.publish(workload("w", on="n1"))
    await live.assert_redis_equals_the_log()


def test_the_tail_gives_nothing_that_follows_another_log():
    facts = tail.Tail()
    facts.add(Tip(1, "old"), Tip(2, "old"), b"fact")
    assert facts.take(Tip(1, "new"), 10) == []
    assert not facts.arrived.is_set()


def test_the_tail_drops_the_oldest_of_large_facts(monkeypatch):
    monkeypatch.setattr(tail, "_KEPT_BYTES", 25)
    facts = tail.Tail()
    for first in (0, 10):
        for revision in range(first, first + 10):
            facts.add(Tip(revision), Tip(revision + 1), b"0123456789")
        assert len(facts) == 2
        assert [tip.revision - first for tip, _ in facts.take(Tip(first + 8), 10)] == [9, 10]
