"""The ledger logs a large event in pieces, and another ledger finishes it."""

import asyncio

from dunnage.workers.ledger import batch
from dunnage.workers.ledger.leader_loop import LeaderLoop
from dunnage_schemas.inbound import SyncFinish, SyncStart
from tests.support.fleets import nodes, workload


async def test_a_ledger_that_takes_over_finishes_a_sweep_that_was_logged_in_part(live, monkeypatch):
    async def commit_and_hang(*arguments):
        await commit_piece(*arguments)
        hanging.set()
        await asyncio.Event().wait()

    stop, hanging, commit_piece = await live.start("ledger"), asyncio.Event(), LeaderLoop._commit_piece
    names = [f"w{number:03}" for number in range(300)]
    await live.publish(nodes(1), [workload(name, on="n1") for name in names], SyncStart())
    monkeypatch.setattr(batch, "_PIECE_FACTS", 20)
    monkeypatch.setattr(batch, "_PIECE_SECONDS", 1000)
    monkeypatch.setattr(LeaderLoop, "_commit_piece", commit_and_hang)
    sent = await live.fleet.inbox.publish([SyncFinish(workloads=frozenset(names[100:]))])
    await hanging.wait()
    await stop()
    state = await live.state()
    assert 280 <= len(state.workloads) < 300
    assert (state.inbox, state.undecidable) == (sent[0] - 1, "the fleet is syncing")

    monkeypatch.setattr(LeaderLoop, "_commit_piece", commit_piece)
    await live.start("ledger")
    await live.judged(sent)
    assert [fact.workload for fact in await live.facts("workload.removed")] == names[:100]
    assert (await live.state()).undecidable is None
    await live.assert_redis_equals_the_log()
