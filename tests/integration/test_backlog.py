"""A lone scheduler works through a backlog without waiting for the ledger."""

import pytest

from dunnage.engine.planners.scheduler import BATCH
from dunnage.runtime.store.ledger_client import LedgerClient
from dunnage_schemas.proposals import Verdict
from tests.support.fleets import node, workload
from tests.support.live import all_decided

ROOM = 3 * BATCH + 10
ALL_REFUSED = Verdict(revision=0, refused=dict.fromkeys(range(BATCH), "the node was not ready"))


@pytest.mark.parametrize("setbacks", [[], [None], [ALL_REFUSED]], ids=["accepted", "lost", "refused"])
async def test_the_room_goes_to_the_highest_priorities_whatever_comes_of_the_first_batch(
    live, monkeypatch, setbacks
):
    propose, left = LedgerClient.propose, list(setbacks)

    async def unreliably(client, proposals):
        return left.pop() if left else await propose(client, proposals)

    monkeypatch.setattr(LedgerClient, "propose", unreliably)
    names = [f"w{number}" for number in range(ROOM + 20)]
    await live.start("ledger")
    await live.publish(node("n1", cpu=ROOM), [workload(name, priority=-n) for n, name in enumerate(names)])
    await live.start("scheduler")
    await live.until(all_decided(len(names)))
    assert [fact.workload for fact in await live.facts("workload.placed")] == names[:ROOM]


async def test_a_higher_priority_that_comes_during_one_batch_is_served_before_the_next(live, monkeypatch):
    propose, late = LedgerClient.propose, [workload("urgent", priority=1)]

    async def after_an_arrival(client, proposals):
        if late:
            await live.publish(late.pop())
        return await propose(client, proposals)

    monkeypatch.setattr(LedgerClient, "propose", after_an_arrival)
    await live.start("ledger")
    await live.publish(node("n1", cpu=2 * BATCH), [workload(f"w{number}") for number in range(2 * BATCH)])
    await live.start("scheduler")
    assert (await live.until(all_decided(2 * BATCH + 1))).workloads["urgent"].node == "n1"
