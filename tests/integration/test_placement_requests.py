"""Placement requests overbook no node, whatever they claim."""

from tests.support.fleets import nodes, workload


async def test_a_request_is_judged_although_it_reads_like_an_observation(live):
    await live.start("ledger", "scheduler")
    await live.publish(nodes(2, cpu=4), workload("w", 2, on="n1"))
    asked = [
        (workload("w", 60), "error"),
        (workload("w", 3), "workload.placed"),
        (workload("large", 60, on="n1"), "workload.unschedulable"),
        (workload("lost", on="missing"), "workload.unschedulable"),
        (workload("small", on="n2"), "workload.placed"),
    ]
    assert [(request, (await live.place(request))["type"]) for request, _ in asked] == asked
    accounts = (await live.state()).accounts
    assert {name: account.reserved["cpu"] for name, account in accounts.items()} == {"n1": 3000, "n2": 1000}
