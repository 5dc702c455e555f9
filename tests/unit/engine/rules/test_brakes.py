"""Implausible removals are held, ordinary churn is not, and pools change at a limited rate."""

import pytest

from dunnage.engine.planners.dry_run import plan_fleet
from dunnage.engine.rules import Refused, judge
from dunnage.engine.state import State
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.inbound import (
    DrainRequest,
    NodeMatch,
    NodeRemoval,
    PoolSurvey,
    RemovalConfirmation,
    SyncFinish,
    SyncListing,
    SyncStart,
    WorkloadRemoval,
)
from dunnage_schemas.proposals import Resize
from tests.support.fleets import START, Fleet, nodes, policy, pool, workload

EAGER = {"unneededFor": "0s", "delayAfterGrowth": "0s"}


def running(count, prefix="w", **fields):
    """Workloads that fill twenty nodes between them."""
    return [workload(f"{prefix}{n:04}", 200 / count, on=f"n{n % 20 + 1}", **fields) for n in range(count)]


def busy(count=100, **fields):
    return Fleet(pool(max=100, scaling=EAGER), nodes(20, pool="general"), running(count, **fields))


def listing(workloads=(), **fields):
    return [SyncStart(), SyncFinish(workloads=frozenset(one.name for one in workloads), **fields)]


def removals(workloads):
    return [WorkloadRemoval(name=one.name) for one in workloads]


def run_of_removals():
    fleet = busy(800)
    fleet.see(removals(running(800)))
    return fleet


@pytest.mark.parametrize("confirmation", [listing(), [RemovalConfirmation()]])
def test_an_empty_listing_is_held_and_no_pool_shrinks_until_it_is_confirmed(confirmation):
    fleet = busy()
    fleet.see(nodes(21, pool="general"), listing())
    fleet.wait(days=1)
    plan = fleet.scale()
    assert (len(fleet.state.workloads), plan.actions) == (100, [])
    assert "a listing lacked" in plan.obstacles["fleet", "removals"]
    with pytest.raises(Refused, match="held"):
        fleet.accept(Resize(pool="general", size=21, remove=("n21",), reason=""))
    fleet.see(confirmation)
    assert (fleet.state.workloads, fleet.state.removals, fleet.state.braked) == ({}, {}, None)
    assert fleet.scale().actions


@pytest.mark.parametrize("correction", [listing(running(100)), running(100)])
def test_a_wrong_listing_leaves_no_trace_once_it_is_corrected(correction):
    fleet = busy()
    before = dict(fleet.state.workloads)
    fleet.see(listing())
    fleet.see(correction)
    assert (fleet.state.workloads, fleet.state.removals, fleet.state.braked) == (before, {}, None)


def test_a_repeat_of_a_listing_confirms_nothing_but_a_higher_version_does():
    fleet, empty = busy(version=1), SyncFinish(workloads=frozenset(), version=5)
    fleet.see(empty, empty)
    assert len(fleet.state.workloads) == 100
    fleet.see(SyncFinish(workloads=frozenset(), version=6))
    assert not fleet.state.workloads


def test_a_listing_confirms_only_what_the_one_before_lacked_too():
    fleet = busy(200)
    fleet.see(listing(running(200)[:80]), listing())
    assert (len(fleet.state.workloads), len(fleet.state.removals)) == (80, 80)


def test_the_parts_of_a_listing_count_together():
    fleet, bounds = busy(200), ["", "w0040", "w0080", "w0120", "w0160", None]
    parts = [SyncListing(workloads=frozenset(), start=bounds[n], stop=bounds[n + 1]) for n in range(5)]
    fleet.see(SyncStart(), parts, SyncFinish())
    assert len(fleet.state.workloads) == 120
    fleet.see(SyncStart(), parts, SyncFinish())
    assert (fleet.state.workloads, fleet.state.braked) == ({}, None)


def test_nodes_are_held_like_workloads_and_a_listing_can_vouch_for_itself():
    fleet = Fleet(nodes(20), SyncStart(), SyncFinish(nodes=frozenset()))
    assert len(fleet.state.nodes) == 20
    fleet = Fleet(nodes(20), SyncStart(), SyncFinish(nodes=frozenset(), confirmed=True))
    assert (fleet.state.nodes, fleet.state.braked) == ({}, None)


@pytest.mark.parametrize(
    ("count", "churn"),
    [
        (50, listing()),
        (50, removals(running(50))),
        (200, listing(running(200)[:100])),
        (200, [running(200, ending=True), removals(running(200))]),
        (200, [list(pair) for pair in zip(removals(running(200)), running(200, "new"), strict=True)]),
        (200, [SyncStart(), running(160, "new"), listing(running(160, "new"))[1]]),
    ],
    ids=["small listing", "small run", "half", "graceful", "rollout", "rollout while away"],
)
def test_small_fleets_and_ordinary_churn_meet_no_brake(count, churn):
    fleet = busy(count)
    fleet.see(churn)
    assert not any(fact.changes.status["current"].brakes for fact in fleet.logged("status.changed"))


@pytest.mark.parametrize(("count", "left"), [(500, 0), (501, 501)])
def test_a_fleet_of_few_nodes_may_lose_many_workloads(count, left):
    assert len(Fleet(nodes(10), running(count), listing()).state.workloads) == left


def test_a_run_of_removals_is_held_and_stands_once_nothing_has_contradicted_it():
    fleet = run_of_removals()
    fleet.see(nodes(21, pool="general"))
    fleet.wait(minutes=29)
    assert [one.ending for one in fleet.state.workloads.values()] == [True] * 300
    assert not fleet.scale().actions
    fleet.wait(minutes=1)
    assert (fleet.state.workloads, fleet.state.braked) == ({}, None)
    assert fleet.scale().actions


def test_the_next_job_gets_the_room_of_held_removals_and_no_node_is_bought_or_removed():
    fleet = run_of_removals()
    for number in range(19):
        fleet.see(workload(f"next{number}", 10))
    assert fleet.scale().actions == []
    assert [type(action).__name__ for action in fleet.schedule()] == ["Place"] * 19
    assert (fleet.scale().actions, bool(fleet.state.braked)) == ([], True)


def test_a_held_removal_does_not_hold_up_a_drain():
    fleet = run_of_removals()
    fleet.see(DrainRequest(node="n1"))
    assert (fleet.state.accounts.of("n1").empty, fleet.state.accounts.of("n2").empty) == (True, False)


def test_what_is_reported_or_listed_again_after_a_run_stays():
    fleet, last = run_of_removals(), running(800)[-2:]
    fleet.see(last[0], listing(last))
    assert {name: one.ending for name, one in fleet.state.workloads.items()} == {
        "w0798": False,
        "w0799": False,
    }
    assert fleet.state.braked is None


def test_a_listing_that_has_what_a_run_took_does_not_confirm_it():
    fleet = busy(version=1)
    fleet.see(removals(running(100)), running(100, version=1), listing(running(100)))
    assert fleet.state.braked


def test_nothing_is_placed_on_a_node_whose_removal_is_held():
    fleet = Fleet(nodes(150), [NodeRemoval(name=f"n{number}") for number in range(1, 150)])
    fleet.see(workload("w"))
    fleet.schedule()
    assert (len(fleet.state.nodes), fleet.where("w")) == (50, "n150")


@pytest.mark.parametrize("earlier", [[], listing()], ids=["holding", "removing"])
def test_a_sweep_that_is_judged_again_from_any_of_its_facts_ends_the_same(earlier):
    fleet = busy(version=1)
    fleet.see(earlier, SyncStart())
    finish, before = SyncFinish(workloads=frozenset({"w0000"})), list(fleet.facts)
    facts = judge.observe(fleet.state, finish, fleet.now)
    for logged in range(1, len(facts), 1 + len(facts) // 10):
        state = State()
        for fact in before + facts[:logged]:
            state.apply(fact)
        judge.observe(state, finish, fleet.now)
        assert (state.workloads, state.held) == (fleet.state.workloads, fleet.state.held)


def test_pools_together_shrink_by_a_fifth_in_each_period():
    members = nodes(100, pool="a") + nodes(200, pool="b")[100:]
    fleet = Fleet(pool("a", max=100, scaling=EAGER), pool("b", max=100, scaling=EAGER), members)
    sizes = []
    for _ in range(6):
        fleet.cycle()
        sizes.append(len(fleet.state.nodes))
    assert sizes == [160] * 5 + [128]
    assert "brakes" in fleet.scale().obstacles["fleet", "shrinking"]
    with pytest.raises(Refused, match="brakes"):
        fleet.accept(Resize(pool="b", size=fleet.size("b"), remove=("n200",), reason=""))


def test_pools_grow_by_a_hundred_nodes_in_a_period_but_a_plan_shows_the_end():
    given = FleetFile(pools=(pool(max=1000),), workloads=tuple(workload(f"w{n}", 10) for n in range(130)))
    fleet = Fleet(given.reports())
    assert "brakes" in fleet.scale().obstacles["workload", "w129"]
    with pytest.raises(Refused, match="brakes"):
        fleet.accept(Resize(pool="general", size=100, add=1, reason=""))
    fleet.wait(minutes=5)
    fleet.scale()
    assert fleet.size() == plan_fleet(given, START).scale[0].add == 130


def test_machines_without_a_node_are_kept_under_a_brake_and_then_given_up_at_the_limited_rate():
    settings = pool("lost", max=100, scaling={"manyMissing": 100})
    fleet = Fleet(nodes(20), running(100), NodeMatch(node="n1", machine="m", pool="lost"))
    fleet.see(PoolSurvey(pool="lost", settings=settings, size=31, unjoined=tuple(f"m{n}" for n in range(30))))
    fleet.see(listing())
    fleet.wait(minutes=16)
    assert fleet.scale().actions == []
    fleet.see(RemovalConfirmation())
    assert [len(action.machines) for action in fleet.scale().actions] == [20]


def test_an_emptied_node_stays_closed_until_its_turn_to_go():
    brakes = {"removeNodes": 0, "removeShare": 0}
    pair = workload("a", on="n1", migratable=True), workload("b", 6, on="n2")
    fleet = Fleet(
        policy(consolidate=True, brakes=brakes), pool(scaling=EAGER), nodes(2, pool="general"), *pair
    )
    for _ in range(3):
        fleet.scale()
        fleet.finish_moves()
    assert fleet.where("a") == "n2"
    assert (fleet.logged("node.reopened"), fleet.state.nodes["n1"].drain.by) == ([], "autoscaler")
