"""A lone placement request takes its decision along, which the ledger judges like any proposal."""

import asyncio

import pytest

from dunnage_schemas.inbound import encode_event
from dunnage_schemas.records import Explanation, Ranked
from tests.support.fleets import node, nodes, workload


async def ask(live, report, on, about=None):
    winner = Ranked(node=on, score=1)
    decision = Explanation(
        workload=about or report.name, reason="it", pipeline="pack", nodes=1, winner=winner
    )
    await live.judged([await live.fleet.inbox.ask("workload.observed", encode_event(report), decision)])
    return {name: one.node for name, one in (await live.state()).workloads.items()}


async def test_a_decision_that_holds_is_logged_with_its_workload(live):
    await live.start("ledger")
    await live.publish(nodes(2))
    assert await ask(live, workload("w"), on="n2") == {"w": "n2"}
    assert [fact.TYPE for fact in (await live.facts())[-2:]] == ["workload.updated", "workload.placed"]
    await live.assert_redis_equals_the_log()


@pytest.mark.parametrize(
    ("before", "asked", "about"),
    [
        ([workload("big", cpu=4, on="n1")], workload("w"), None),
        ([workload("older")], workload("w"), None),
        ([workload("w")], workload("other", cpu=9), "w"),
        ([], workload("w", foreign=True), None),
    ],
    ids=["no room", "not first", "about another", "foreign"],
)
async def test_a_decision_that_does_not_hold_leaves_the_workload_waiting(live, before, asked, about):
    await live.start("ledger")
    await live.publish(node("n1", cpu=4), before)
    assert (await ask(live, asked, on="n1", about=about))["w"] is None


async def test_a_decision_counts_for_nothing_while_the_scheduler_only_observes(live):
    live.configure(modes={"scheduler": "observe"})
    await live.start("ledger")
    await live.publish(node("n1"))
    assert await ask(live, workload("w"), on="n1") == {"w": None}


async def test_a_header_that_cannot_be_read_costs_the_event_nothing(live):
    await live.start("ledger")
    for number, header in enumerate(["%%%", "e30=", "é"]):
        subject, event = f"dunnage.in.{live.name}.workload.observed", encode_event(workload(f"w{number}"))
        await live.judged(
            [(await live.jetstream.publish(subject, event, headers={"Dunnage-Decision": header})).seq]
        )
    assert ((await live.state()).workloads.keys(), await live.dead_letters()) == ({"w0", "w1", "w2"}, [])


async def test_requests_at_once_never_share_the_last_room(live):
    await live.start("ledger", "scheduler")
    await live.publish(nodes(3, cpu=1))
    replies = await asyncio.gather(*(live.place(workload(f"w{number}", cpu=1)) for number in range(6)))
    assert sorted(reply["data"].get("node", "") for reply in replies) == ["", "", "", "n1", "n2", "n3"]


async def test_a_reply_has_its_requests_correlation_id_and_a_request_needs_no_reply_subject(live):
    await live.start("ledger", "scheduler")
    await live.publish(nodes(2))
    subject, headers = f"dunnage.rpc.{live.name}.place", {"correlation_id": "mine"}
    reply = await live.nats.request(subject, encode_event(workload("asked")), 40, headers=headers)
    assert reply.headers == headers
    await live.nats.publish(subject, encode_event(workload("told")))
    await live.until(lambda state: "told" in state.flagged.of("placed"))
