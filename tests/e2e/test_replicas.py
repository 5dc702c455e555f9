"""Workers in processes of their own: racing, killed, paused, and without their servers."""

import asyncio
import signal
from collections import Counter
from random import Random

from dunnage.engine.planners.scheduler import Scheduler
from dunnage.runtime.base.tasks import now
from dunnage_schemas.inbound import (
    DrainRequest,
    MoveFinish,
    MoveStart,
    NodeRemoval,
    SyncFinish,
    SyncStart,
    WorkloadRemoval,
)
from tests.support import audit
from tests.support.fleets import anti, node, nodes, vm, workload
from tests.support.live import all_decided, eventually


async def sweep(live):
    await live.publish(SyncStart(), SyncFinish(nodes=frozenset(), workloads=frozenset(), confirmed=True))


async def one_slot_and_fifty_concurrent_requests(live):
    await live.publish(nodes(3), [workload(f"r{n}", 10 if n > 1 else 9, on=f"n{n}") for n in (1, 2, 3)])
    replies = await asyncio.gather(*(live.place(workload(f"w{number}")) for number in range(50)))
    assert Counter(reply["type"] for reply in replies) == {"workload.placed": 1, "workload.unschedulable": 49}


async def a_refusal_gives_both_counts_and_the_smallest_shortfall(live):
    await live.publish(
        [node(f"m{size}", memory=f"{size}Gi", traits=["T"]) for size in (8, 14, 12)], nodes(2, memory="64Gi")
    )
    reply = await live.place(workload("w", memory="16Gi", traits=["T"]))
    assert (
        reply["data"]["reason"]
        == "0 of 5 nodes fit: 2 without the trait T, 3 short of memory; the nearest, m14, lacks 2Gi memory"
    )


async def a_resize_behind_our_back_raises_the_reserved_cpu(live):
    await live.publish(nodes(1), workload("vm", 1, on="n1"))
    await live.publish(workload("vm", 4, on="n1"))
    assert (await live.get("nodes"))[0]["reserved"] == {"cpu": 4}


async def freed_room_goes_by_priority(live):
    await live.publish(
        nodes(1), workload("w9", 10, on="n1"), [workload(f"w{n}", 10, priority=n) for n in range(9)]
    )
    await live.until(all_decided(10))
    for number in reversed(range(9)):
        await live.publish(WorkloadRemoval(name=f"w{number + 1}"))
        assert (await live.until(lambda state: state.accounts)).accounts["n1"].residents == {f"w{number}"}


async def any_events_leave_counters_equal_to_a_recount(live):
    chance, events = Random(1), [SyncStart(), *nodes(40, gpu=2), SyncFinish()]
    for _ in range(1500):
        name, on = f"w{chance.randrange(500)}", f"n{chance.randint(1, 40)}"
        sized = {
            "cpu": chance.choice([0.5, 1, 3]),
            "gpu": chance.choice([None, 0.3, 1]),
            "group": chance.choice([None, anti(most=3)]),
        }
        choices = [
            workload(name, **sized),
            workload(name, **sized, on=on),
            WorkloadRemoval(name=name),
            NodeRemoval(name=on),
            node(on, gpu=2),
        ]
        events += chance.choices(choices, [70, 5, 20, 1, 4])
    for first in range(0, len(events), 100):
        await live.publish(events[first : first + 100])
    audit.assert_counters_equal_a_recount(await live.until(lambda state: not state.backlog.pending))


async def test_the_placement_cases_hold_with_three_scheduler_processes(live):
    _, *schedulers = await live.spawn_ready("ledger", "scheduler", "scheduler", "scheduler")
    for case in (
        one_slot_and_fifty_concurrent_requests,
        a_refusal_gives_both_counts_and_the_smallest_shortfall,
        a_resize_behind_our_back_raises_the_reserved_cpu,
        freed_room_goes_by_priority,
        any_events_leave_counters_equal_to_a_recount,
    ):
        await case(live)
        await sweep(live)

    # All three go for the fullest node, which has room for one. Whoever is refused takes the next.
    async def refused():
        return sum([await one.metric("dunnage_proposals_total", outcome="refused") for one in schedulers])

    before, attempt = await refused(), 0
    while await refused() == before:
        attempt += 1
        racers = [workload(f"w{attempt}-{number}") for number in range(11)]
        await live.publish(SyncStart(), nodes(2), workload("fill", 9, on="n1"), racers, SyncFinish())
        state = await live.until(all_decided(12))
        assert Counter(state.workloads[one.name].node for one in racers) == {"n1": 1, "n2": 10}
        await sweep(live)

    assert all([await one.metric("dunnage_proposals_total", outcome="accepted") for one in schedulers])
    audit.assert_no_double_booking(await live.facts())
    await live.assert_redis_equals_the_log()

    for scheduler in schedulers[:2]:
        scheduler.kill()
    await live.publish(nodes(2), [workload(f"after{number}") for number in range(20)])
    assert not (await live.until(all_decided(20))).backlog.unschedulable


async def test_when_the_ledger_refuses_the_best_node_the_workload_lands_on_the_second(live):
    await live.start("ledger")
    await live.publish(nodes(2), workload("fill", 9, on="n1"), workload("w"))
    (proposal,) = Scheduler().plan(await live.state(), now()).actions
    await live.publish(workload("intruder", on="n1"))
    assert (await live.fleet.ledger.propose([proposal])).refused == {0: "n1 is short of cpu"}
    await live.start("scheduler")
    assert (await live.until(all_decided(3))).workloads["w"].node == "n2"


async def leader_first(ledgers):
    async def leading():
        return [one for one in ledgers if await one.metric("dunnage_leading")]

    (leader,) = await eventually(leading)
    return leader, next(one for one in ledgers if one is not leader)


async def test_a_standby_takes_over_from_a_killed_ledger_and_nothing_is_lost_or_repeated(live):
    *ledgers, _ = await live.spawn_ready("ledger", "ledger", "scheduler")
    leader, _ = await leader_first(ledgers)
    await live.publish(nodes(150))
    await live.fleet.inbox.publish([workload(f"w{number}") for number in range(1500)])
    leader.kill()
    await live.fleet.inbox.publish([workload("late")])
    state = await live.until(all_decided(1501))
    assert len(state.backlog.names()) == 1
    facts = await live.facts()
    assert Counter(fact.TYPE for fact in facts if fact.TYPE.startswith("workload")) == {
        "workload.updated": 1501,
        "workload.placed": 1500,
        "workload.unschedulable": 1,
    }
    await live.assert_redis_equals_the_log()


async def test_a_ledger_that_was_paused_past_its_lease_writes_nothing_and_stands_by(live):
    *ledgers, _ = await live.spawn_ready("ledger", "ledger", "scheduler")
    leader, standby = await leader_first(ledgers)
    await live.publish(nodes(1))
    written = await leader.metric("dunnage_facts_total")
    leader.popen.send_signal(signal.SIGSTOP)
    await live.publish(workload("a", 6), workload("b", 6))
    await live.until(all_decided(2))
    leader.popen.send_signal(signal.SIGCONT)

    async def stands_by():
        return not await leader.metric("dunnage_leading")

    await eventually(stands_by)
    assert await leader.metric("dunnage_facts_total") == written
    standby.popen.terminate()
    assert await standby.exited() == 0
    await live.publish(WorkloadRemoval(name="a"))
    await live.until(lambda state: state.workloads["b"].node)
    audit.assert_no_double_booking(await live.facts())


async def test_outages_of_both_servers_are_ridden_out_with_readyz_false_meanwhile(fragile):
    live = fragile
    (process,) = await live.spawn_ready("all")
    await live.publish(nodes(1), workload("before"))
    for server in (live.servers.redis, live.servers.nats):
        server.kill()
        await eventually(lambda: process.answers("/readyz", 503))
        assert await process.answers("/healthz", 200)
        await asyncio.to_thread(server.start)
        await eventually(lambda: live.nats.is_connected)
        await process.ready()
        assert (await live.place(workload(f"after {server.name}")))["data"]["node"] == "n1"
    assert len((await live.state()).accounts["n1"].residents) == 3
    await live.assert_redis_equals_the_log()


async def test_with_the_workers_killed_after_each_step_of_a_move_one_node_is_charged_in_the_end(live):
    async def killed_after(step, test):
        (process,) = await live.spawn_ready("ledger descheduler")
        await live.publish(step)
        state = await live.until(test)
        process.kill()
        # This spares the next process the wait for the leases to lapse.
        leases = await live.jetstream.key_value("dunnage-leases")
        for worker in ("ledger", "descheduler"):
            await leases.delete(f"{live.name}.{worker}")
        return state

    def charged(*names):
        return lambda state: (
            {name: one.reserved["cpu"] for name, one in state.accounts.items()} == dict.fromkeys(names, 4000)
        )

    (move,) = (
        await killed_after([nodes(2), vm("a", 4, "n1"), DrainRequest(node="n1")], charged("n1", "n2"))
    ).moves
    await killed_after(MoveStart(id=move), charged("n1", "n2"))
    await killed_after(vm("a", 4, "n2"), charged("n2"))
    await killed_after(MoveFinish(id=move, outcome="succeeded"), charged("n2"))
    assert [fact.TYPE for fact in await live.facts() if fact.TYPE.startswith("move.")] == [
        "move.planned",
        "move.started",
        "move.finished",
    ]
