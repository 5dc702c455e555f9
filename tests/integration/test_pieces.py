"""The ledger logs large work in pieces, and another ledger finishes it."""

import asyncio

from dunnage.engine.planners.scheduler import plan_all_placements
from dunnage.engine.rules import judge
from dunnage.runtime.base.tasks import now
from dunnage.workers.ledger import batch
from dunnage.workers.ledger.leader_loop import LeaderLoop
from dunnage_schemas.inbound import SyncFinish, SyncStart
from dunnage_schemas.proposals import AtomicPlan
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


async def test_a_ledger_that_takes_over_finishes_an_atomic_plan_that_was_logged_in_part(live):
    stop = await live.start("ledger")
    await live.publish(nodes(2), [workload(name, 6) for name in "ab"])
    await stop()
    mirror = live.fleet.new_mirror()
    await mirror.catch_up()
    plan = AtomicPlan(actions=tuple(plan_all_placements(mirror.state, now()).actions), reason="a test")
    facts = judge.accept(mirror.state, plan, now())
    await live.fleet.log.append(mirror.tip, [live.fleet.log.entry(fact, now()) for fact in facts[:2]])
    assert list((await live.state()).reservations) == ["plan/b"]

    await live.start("ledger")
    await live.until(lambda state: not state.reservations)
    assert [(fact.workload, fact.node) for fact in await live.facts("workload.placed")] == [
        ("a", "n1"),
        ("b", "n2"),
    ]
    assert (await live.fleet.ledger.propose([plan])).refused == {0: "a: the workload is already on n1"}
    await live.assert_redis_equals_the_log()
