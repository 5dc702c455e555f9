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


async def test_a_request_that_is_dropped_as_outdated_is_not_answered_with_room_that_it_lacks(live):
    await live.start("ledger", "scheduler")
    await live.publish(nodes(2, cpu=4), workload("w", 2, on="n1", version=7))
    asked = [
        (workload("w", 2, version=3), "workload.placed"),
        (workload("w", 60, version=3), "error"),
        (workload("w", 2, on="n2", version=3), "error"),
        (workload("x", uid="later", createdAt="2020-01-02T00:00:00Z"), "workload.placed"),
        (workload("x", uid="earlier", createdAt="2020-01-01T00:00:00Z"), "error"),
    ]
    assert [(request, (await live.place(request))["type"]) for request, _ in asked] == asked
