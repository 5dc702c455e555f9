"""The control loops through the bus."""

import pytest

from dunnage.runtime.fleet.peers import Peers
from dunnage_schemas.inbound import (
    DrainRequest,
    MoveFinish,
    PauseRequest,
    ResumeRequest,
    SyncStart,
    WorkloadRemoval,
)
from tests.support import audit
from tests.support.fleets import node, nodes, policy, pool, vm, workload
from tests.support.live import ALL_ACTING, all_decided

NO_WAITS = {"unneededFor": 0, "delayAfterGrowth": 0}
BUSY = [
    policy(watermark=0.5, packLeft={}, overcommit=[{"hasTrait": "T", "overcommit": {"memory": 2}}]),
    pool(cpu=20),
    [node("n1", traits=["T"]), node("n2"), workload("fixed", 4, on="n2")],
    [vm(f"w{number}", 1, "n1") for number in range(10)],
    workload("huge", 15),
]
ACTIONS = {"move.planned", "node.overcommitted", "node.marked", "pool.resized", "node.closed"}


def proposed(state):
    return {
        note.worker: note.proposed for _, note in sorted(state.notes.items(), reverse=True) if note.proposed
    }


async def test_by_default_the_loops_only_report_and_act_mode_does_the_same(live):
    await live.fleet.inbox.publish(
        [one for part in BUSY for one in (part if isinstance(part, list) else [part])]
    )
    await live.start("ledger", "scheduler")
    stop = await live.start("descheduler", "overcommit", "packleft", "autoscaler")
    would = proposed(await live.until(lambda state: len(proposed(state)) == 4))
    assert not ACTIONS & {fact.TYPE for fact in await live.facts()}
    assert [(one["workload"], one["state"], one["proposed"]) for one in await live.get("moves")] == [
        ("w0", "proposed", True)
    ]
    await stop()

    live.configure(modes=ALL_ACTING)
    await live.start("descheduler", "overcommit", "packleft", "autoscaler")
    state = await live.until(lambda state: not proposed(state))
    assert [(move.workload, move.to) for move in state.moves.values()] == [
        (would["descheduler"].workload, would["descheduler"].to)
    ]
    assert state.nodes["n1"].overcommit == would["overcommit"].ratios
    assert state.nodes["n1"].marks == would["packleft"].marks
    assert state.pools["general"].target == would["autoscaler"].add == 1


async def test_a_worker_that_is_off_takes_back_its_marks_and_notes_but_drains_still_work(live):
    live.configure(modes={"packleft": "act"})
    await live.start("ledger")
    stop = await live.start("packleft", "descheduler")
    await live.publish(BUSY[:4])
    await live.until(lambda state: state.notes and state.nodes["n1"].marks)
    await stop()
    live.configure(modes={"packleft": "off", "descheduler": "off"})
    await live.start("packleft", "descheduler")
    await live.until(lambda state: not state.notes and not any(one.marks for one in state.nodes.values()))
    await live.publish(DrainRequest(node="n1"))
    assert {move.cause for move in (await live.until(lambda state: state.moves)).moves.values()} == {"drain"}


async def test_a_pause_survives_a_restart(live):
    live.configure(modes=ALL_ACTING)
    stop = await live.start()
    await live.publish(BUSY[:4])
    await live.until(lambda state: state.active_moves())
    await live.publish(PauseRequest())
    await stop()
    await live.start()
    state = await live.until(lambda state: any("paused" in note.text for note in state.notes.values()))
    assert [move.state for move in state.moves.values()] == ["cancelled"]
    await live.publish(ResumeRequest())
    await live.until(lambda state: state.active_moves())


async def test_a_simulated_pool_grows_from_zero_for_an_events_fleet_and_shrinks_again(live):
    live.configure(
        modes=ALL_ACTING,
        poolProviders=["simulated"],
        simulated={"bootTime": 0},
        policy={"autoscaler": NO_WAITS},
    )
    await live.start()
    await live.publish(workload("a", 8), workload("b", 8), pool())
    await live.until(lambda state: all_decided(2)(state) and not state.backlog.unschedulable)
    await live.publish(WorkloadRemoval(name="a"), WorkloadRemoval(name="b"))
    await live.until(lambda state: not state.nodes and state.pools["general"].target is None)
    assert sum(fact.add for fact in await live.facts("pool.resized")) == 2


async def test_simulated_workloads_come_run_and_go_with_watcher_and_actuator_restarted(live):
    world = {"nodes": 4, "arrivalsPerSecond": 20, "lifetime": 2, "moveTime": 0.2, "failureRate": 0.2}
    live.configure(
        platform="simulated",
        simulated=world,
        modes=ALL_ACTING,
        policy={"watermark": 0.6, "consolidate": True},
    )
    await live.start("ledger", "scheduler", "descheduler")

    async def one_generation():
        before = (await live.state()).revision
        state = await live.until(
            lambda state: any(w.arrival > before and w.state == "running" for w in state.workloads.values())
        )
        present = set(state.workloads)
        await live.until(lambda state: not present & state.workloads.keys())

    for _ in range(2):
        stops = [await live.start(worker) for worker in ("watcher", "actuator", "actuator")]
        await one_generation()
        for stop in stops:
            await stop()
    facts = await live.facts()
    assert {"workload.placed", "workload.released", "workload.granted", "workload.removed"} <= {
        f.TYPE for f in facts
    }
    audit.assert_no_double_booking(facts)
    audit.assert_counters_equal_a_recount(await live.state())


@pytest.mark.parametrize("outcome", ["succeeded", "failed"])
async def test_a_move_s_end_that_arrives_while_no_ledger_runs_is_not_lost(live, outcome):
    stop = await live.start()
    await live.publish(nodes(2), vm("a", 4, "n1"), DrainRequest(node="n1"))
    (move,) = (await live.until(lambda state: state.moves)).moves
    await stop()
    sequences = await live.fleet.inbox.publish([MoveFinish(id=move, outcome=outcome)] * 2)
    await live.start("ledger")
    await live.judged(sequences)
    assert list((await live.state()).accounts) == ["n2" if outcome == "succeeded" else "n1"]


async def test_a_replica_that_cannot_follow_the_log_leaves_its_share_to_the_others(live):
    await live.start("ledger", "scheduler")
    await live.connect_broker()
    async with Peers(live.fleet, "scheduler", able=lambda: False).joined():
        await live.publish(nodes(3), [workload(f"w{number}") for number in range(20)])
        assert not (await live.until(all_decided(20))).backlog.unschedulable


async def test_a_sync_that_a_deposed_watcher_starts_late_is_ended_by_a_new_listing(live):
    live.configure(platform="simulated")
    await live.start("ledger", "watcher")
    await live.until(lambda state: state.revision and not state.undecidable)
    await live.publish(SyncStart(), SyncStart(id="an operator's"))
    state = await live.until(lambda state: "" not in state.status.syncs)
    assert list(state.status.syncs) == ["an operator's"]
