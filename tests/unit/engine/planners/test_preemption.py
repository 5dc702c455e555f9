"""A workload that asks for it gets the room of the fewest and least important others."""

import pytest
from msgspec.structs import replace

from dunnage.engine.planners import Plan
from dunnage.engine.planners.notes import note_changes
from dunnage.engine.planners.scheduler import Scheduler
from dunnage.engine.planners.scheduler.ladder import Ladder
from dunnage.engine.rules import Refused
from dunnage_schemas.inbound import DrainRequest, PauseRequest, PlacementFailure, WorkloadRemoval
from dunnage_schemas.model import Budget
from tests.support.fleets import Fleet, anti, device_claim, moved, node, nodes, policy, pool, vm, workload


def urgent(name="urgent", cpu=4, **fields):
    return workload(name, cpu, **{"priority": 100, "preempts": True} | fields)


def evicted(*events):
    fleet = Fleet(*events)
    fleet.schedule()
    return [fact.workload for fact in fleet.logged("workload.evicted")]


def test_room_is_reserved_then_freed_and_then_taken():
    fleet = Fleet(nodes(1), workload("low", 8, on="n1"), urgent(cpu=10), workload("small"))
    fleet.schedule()
    told = [fact.TYPE for fact in fleet.facts if fact.TYPE in ("room.reserved", "workload.evicted")]
    assert (told, fleet.where()) == (
        ["room.reserved", "workload.evicted"],
        {"low": "n1", "urgent": None, "small": None},
    )
    fleet.end_victims()
    fleet.schedule()
    assert fleet.where() == {"urgent": "n1", "small": None}
    assert "urgent has a higher priority and takes its place" in fleet.state.explanations["low"].reason


@pytest.mark.parametrize(
    "events",
    [
        [workload("low", 10, on="n1"), urgent(preempts=False)],
        [workload("low", 10, on="n1", preemptible=False), urgent()],
        [workload("low", 10, on="n1", daemon=True), urgent()],
        [workload("low", 10, on="n1", priority=100), urgent()],
        [workload("low", 10, on="n1"), urgent(cpu=11)],
        [workload("low", 10, on="n1"), urgent(selector={"zone": "b"})],
        [workload("low", 10, on="n1"), urgent(foreign=True)],
        [workload("low", 10, on="n1"), urgent(), policy(preemption=False)],
        [workload("low", 10, on="n1"), urgent(), PauseRequest()],
        [workload("low", 3, on="n1"), workload("high", 7, on="n1", priority=200), urgent()],
    ],
)
def test_nobody_is_evicted(events):
    assert evicted(nodes(1), events) == []


@pytest.mark.parametrize(
    ("residents", "victims"),
    [
        ([(1, 0), (1, 0), (1, 0), (1, 0), (6, 0)], ["w4"]),
        ([(4, 0), (6, 0)], ["w0"]),
        ([(2, 0), (2, 0), (6, 50)], ["w0", "w1"]),
        ([(1, 0), (4, 50), (5, 60)], ["w1"]),
    ],
)
def test_the_least_important_go_and_then_the_fewest(residents, victims):
    running = [workload(f"w{n}", cpu, on="n1", priority=rank) for n, (cpu, rank) in enumerate(residents)]
    assert sorted(evicted(nodes(1), running, urgent())) == victims


def test_the_node_whose_victims_matter_least_is_chosen():
    many = [workload(f"small{number}", 2, on="n1") for number in range(5)]
    assert evicted(
        nodes(3), many, workload("one", 10, on="n2"), workload("dear", 10, on="n3", priority=9), urgent()
    ) == ["one"]


def test_a_victim_that_fits_elsewhere_is_preferred():
    hosts = node("n1", 8, labels={"disk": "ssd"}), node("n2", 4)
    running = workload("free", 4, on="n1"), workload("tied", 4, on="n1", selector={"disk": "ssd"})
    assert evicted(*hosts, *running, urgent(selector={"disk": "ssd"})) == ["free"]


def test_shares_of_a_device_are_evicted_from_one_device():
    shares = [workload(f"s{n}", gpu=0.4, on="n1", devices={"gpu": [n % 2]}) for n in range(4)]
    victims = evicted(nodes(1, gpu=2), shares, urgent(gpu=1))
    assert sorted(victims) in (["s0", "s2"], ["s1", "s3"])


def test_a_claimed_device_is_freed():
    cards = {"gpu": [{"name": name, "attributes": {"large": name == "b"}} for name in "ab"]}
    holders = [workload(name, gpu=1, deviceClaims=[device_claim(name, own=True)]) for name in "xy"]
    fleet = Fleet(node("n1", gpu=2, inventory=cards), holders)
    fleet.cycle()
    fleet.see(urgent(gpu=1, deviceClaims=[device_claim("c", "device.attributes['gpu'].large", own=True)]))
    fleet.schedule()
    assert fleet.end_victims() == ["y"]
    fleet.schedule()
    assert fleet.state.workloads["urgent"].devices == {"gpu": (1,)}


@pytest.mark.parametrize("conflict", [{"ports": [{"number": 80}]}, {"group": anti()}])
def test_a_neighbour_that_is_in_the_way_goes_although_there_is_room(conflict):
    running = workload("idle", on="n1"), workload("in-the-way", on="n1", **conflict)
    assert evicted(nodes(1), *running, urgent(**conflict)) == ["in-the-way"]


def test_the_peer_that_it_needs_is_spared():
    rule = {"peers": {"labels": [{"key": "app", "values": ["db"]}]}}
    running = workload("other", 5, on="n1", priority=9), workload("db", 5, on="n1", labels={"app": "db"})
    assert evicted(nodes(1), *running, urgent(peerAffinity=[rule])) == ["other"]


def test_all_victims_count_against_a_budget_together():
    guarded = [workload(f"web{n}", 10, on=f"n{n}", budgets=["web"]) for n in (1, 2, 3)]
    other = workload("other", 10, on="n4", priority=50)
    fleet = Fleet(nodes(4), Budget(name="web", allowed=1), guarded, other, urgent("u1", 10), urgent("u2", 10))
    fleet.schedule()
    assert sorted(fleet.state.flagged.of("evicted")) == ["other", "web3"]
    fleet.see(urgent("u3", 10))
    fleet.schedule()
    assert "breaks a disruption budget" in fleet.state.explanations["u3"].reason


def test_it_waits_for_a_workload_that_is_shutting_down():
    fleet = Fleet(
        nodes(2), workload("done", 10, on="n1", ending=True), workload("low", 10, on="n2"), urgent()
    )
    fleet.schedule()
    assert (fleet.end_victims(), fleet.state.reservation("freed", "urgent").node) == ([], "n1")


def test_a_victim_that_never_ends_is_given_up_on():
    fleet = Fleet(nodes(3), [workload(f"low{n}", 10, on=f"n{n}") for n in (1, 2, 3)], urgent())
    fleet.schedule()
    fleet.wait(seconds=119)
    assert fleet.schedule() == []
    fleet.wait(seconds=2)
    fleet.schedule()
    stuck, second = (fact.workload for fact in fleet.logged("workload.evicted"))
    assert fleet.logged("room.released")[0].reason == f"{stuck} did not end in time"
    fleet.see(WorkloadRemoval(name=second))
    for _ in range(10):
        fleet.schedule()
        fleet.wait(minutes=10)
    assert (fleet.where("urgent"), len(fleet.logged("workload.evicted"))) == (f"n{second[-1]}", 2)


def test_a_workload_whose_placements_keep_failing_stops_evicting():
    fleet = Fleet(nodes(9), [workload(f"low{n}", 10, on=f"n{n + 1}") for n in range(9)], urgent())
    for number in range(9):
        fleet.schedule()
        fleet.end_victims()
        fleet.schedule()
        if host := fleet.where("urgent"):
            fleet.see(PlacementFailure(workload="urgent"), workload(f"back{number}", 10, on=host))
        fleet.wait(minutes=1)
    assert len(fleet.logged("workload.evicted")) == 3


@pytest.mark.parametrize(("ending", "pending"), [(False, 1), (True, 2)])
def test_an_eviction_that_was_never_begun_is_called_off_when_it_is_given_up_on(ending, pending):
    fleet = Fleet(nodes(3), [workload(f"low{n}", 10, on=f"n{n}") for n in (1, 2, 3)], urgent())
    fleet.schedule()
    fleet.see(workload("low3", 10, on="n3", ending=ending))
    fleet.wait(minutes=3)
    fleet.schedule()
    assert (len(fleet.state.flagged.of("evicted")), fleet.state.workloads["low3"].ending) == (pending, ending)


def test_an_eviction_is_called_off_if_its_taker_has_gone_before_it_began():
    fleet = Fleet(nodes(1), workload("low", 10, on="n1"), urgent())
    fleet.schedule()
    fleet.see(WorkloadRemoval(name="urgent"))
    assert fleet.wait(minutes=3) == ["eviction.cancelled"]


def test_a_victim_that_never_started_is_still_to_be_started_if_its_eviction_is_called_off():
    fleet = Fleet(nodes(1), workload("low", 10))
    fleet.schedule()
    fleet.see(urgent())
    fleet.schedule()
    fleet.see(WorkloadRemoval(name="urgent"))
    fleet.wait(minutes=3)
    assert (fleet.state.workloads["low"].ending, "low" in fleet.state.explanations) == (False, True)


def test_a_victim_that_never_started_waits_again_once_its_placement_has_failed():
    fleet = Fleet(nodes(1), workload("low", 10))
    fleet.schedule()
    fleet.see(urgent())
    fleet.schedule()
    fleet.see(PlacementFailure(workload="low"))
    fleet.schedule()
    assert fleet.where() == {"low": None, "urgent": "n1"}


def test_a_victim_has_its_grace_period():
    slow = [workload(f"low{n}", 10, on=f"n{n}", gracePeriod="1h") for n in (1, 2)]
    fleet = Fleet(nodes(2), slow, urgent())
    fleet.schedule()
    fleet.wait(minutes=61)
    assert fleet.schedule() == []


def test_a_higher_priority_takes_over_room_that_is_being_freed():
    fleet = Fleet(nodes(1), workload("low", 10, on="n1"), urgent(cpu=10))
    fleet.schedule()
    fleet.see(urgent("top", 10, priority=200))
    fleet.schedule()
    fleet.end_victims()
    fleet.schedule()
    assert (fleet.where(), len(fleet.logged("workload.evicted"))) == ({"urgent": None, "top": "n1"}, 1)


def test_room_on_a_node_that_is_then_drained_is_given_up():
    fleet = Fleet(nodes(1), workload("low", 10, on="n1"), urgent())
    fleet.schedule()
    fleet.see(DrainRequest(node="n1"))
    assert not fleet.state.reservations


@pytest.mark.parametrize(
    "change",
    [workload("low", 10, on="n1", priority=100), workload("more", 7, on="n1", priority=200), PauseRequest()],
)
def test_the_ledger_evicts_nobody_on_a_plan_that_no_longer_holds(change):
    fleet = Fleet(nodes(1), workload("low", 10, on="n1"), urgent())
    plan = Scheduler().plan(fleet.state, fleet.now)
    fleet.see(change)
    with pytest.raises(Refused):
        fleet.accept(plan.actions)
    assert not fleet.logged("workload.evicted")


@pytest.mark.parametrize("logged", [0, 1, 2])
def test_a_ledger_that_takes_over_logs_the_remaining_evictions(logged):
    fleet = Fleet(nodes(1), [workload(name, 5, on="n1") for name in "ab"], urgent(cpu=10))
    fleet.schedule()
    successor = Fleet()
    for fact in fleet.facts[: fleet.logged("room.reserved")[0].revision + logged]:
        successor.state.apply(fact)
    assert bool(successor.state.flagged.of("evicting")) == (logged < 2)
    successor.see()
    assert successor.state.tables == fleet.state.tables


def test_evictions_do_not_wait_for_an_autoscaler_that_only_observes():
    fleet = Fleet(
        policy(preemption={"after": "2m"}), pool(), nodes(1), workload("low", 10, on="n1"), urgent()
    )
    fleet.schedule()
    fleet.accept(
        note_changes(fleet.state, "autoscaler", {}, fleet.autoscaler.plan(fleet.state, fleet.now).actions)
    )
    fleet.schedule()
    assert fleet.end_victims() == ["low"]


@pytest.mark.parametrize(
    ("most", "rules", "waits"),
    [
        (10, {}, True),
        (0, {}, False),
        (10, {"autoscaler": {"maxNodes": 1}}, False),
        (10, {"autoscaler": {"maxResources": {"cpu": 15}}}, False),
        (10, {"brakes": {"addNodes": 0, "addShare": 0}}, False),
    ],
)
def test_evictions_wait_only_for_a_pool_that_can_help(most, rules, waits):
    patient = policy(preemption={"after": "2m"}, **rules)
    fleet = Fleet(patient, pool(max=most), nodes(1), workload("low", 10, on="n1"))
    fleet.see(urgent())
    fleet.schedule()
    assert len(fleet.scale().actions) == 2 * waits
    assert bool(fleet.state.flagged.of("evicted")) != waits
    fleet.wait(minutes=2)
    fleet.schedule()
    assert fleet.end_victims() == ["low"]


def test_no_pool_grows_for_room_that_is_being_freed():
    fleet = Fleet(pool(), nodes(1), workload("low", 10, on="n1"), urgent())
    fleet.schedule()
    assert fleet.scale().actions == []


def test_room_that_another_scheduler_has_nominated_is_kept_until_it_thinks_again():
    theirs = workload("theirs", 10, foreign=True, nominated="n1", priority=5)
    fleet = Fleet(pool(), nodes(1), workload("victim", 5, on="n1", ending=True), theirs)
    assert fleet.scale().actions == []
    fleet.see(workload("ours"))
    fleet.schedule()
    assert fleet.where("ours") is None
    fleet.see(replace(theirs, nominated=None))
    fleet.schedule()
    assert fleet.where("ours") == "n1"


def crowded(**rules):
    running = [vm(f"{name}{number}", 3, f"n{number}") for name in "ab" for number in (1, 2, 3)]
    return Fleet(policy(makeRoom=True, **rules), pool(), nodes(3), running)


def test_moving_comes_before_evicting_and_buying():
    fleet = crowded()
    fleet.see(urgent(cpu=7))
    fleet.schedule()
    assert (fleet.scale().actions, len(moved(fleet.deschedule()))) == ([], 1)
    fleet.see(workload("small", 1, selector={}, priority=-1))
    fleet.finish_moves()
    fleet.schedule()
    assert (fleet.where("urgent"), fleet.logged("workload.evicted")) == ("n1", [])


def test_evictions_do_not_wait_for_ever_for_a_descheduler_that_only_observes():
    fleet = crowded()
    fleet.see(urgent(cpu=7))
    fleet.schedule()
    fleet.wait(seconds=30)
    fleet.schedule()
    assert len(fleet.end_victims()) == 1


def test_more_workloads_move_aside_than_the_budget_allows_at_once():
    fleet = crowded(moves={"perFleet": 1})
    fleet.see(workload("large", 10))
    for _ in range(4):
        fleet.cycle(minutes=0.1)
    assert (fleet.where("large"), len(fleet.logged("move.planned")), fleet.size()) == ("n1", 2, 0)


def test_nothing_moves_unless_that_makes_room():
    fleet = crowded()
    fleet.see(workload("pinned", 1, on="n1"), workload("other", 2, on="n2"), workload("third", 2, on="n3"))
    fleet.see(workload("large", 10))
    fleet.schedule()
    assert fleet.deschedule().actions == []


def test_each_rung_says_why_it_is_taken_or_not():
    fleet = Fleet(
        policy(preemption={"after": "2m"}), pool(), nodes(1), workload("low", 10, on="n1"), urgent()
    )
    fleet.schedule()
    assert list(Ladder(fleet.state, Plan(), fleet.now).rungs(fleet.state.workloads["urgent"])) == [
        ("wait", False, "no room is on its way"),
        ("move", False, "the policy has no makeRoom"),
        (
            "evict",
            False,
            "it would fit on n1 once low is evicted, but evictions wait for 2m, "
            "since the pool general can help",
        ),
        ("grow", True, "the pool general can help"),
        ("hold", False, "the policy has no queue.holdAfter"),
    ]


def queued(**fields):
    running = [workload(f"old{n}", 3, on="n1", **fields) for n in range(3)]
    fleet = Fleet(policy(queue={"holdAfter": "10m"}), nodes(1), running, workload("large", 10))
    fleet.schedule()
    fleet.wait(minutes=10)
    fleet.schedule()
    return fleet


def test_small_workloads_do_not_starve_a_large_one():
    fleet = queued()
    for number in range(3):
        fleet.see(WorkloadRemoval(name=f"old{number}"), workload(f"new{number}", 3))
        fleet.wait(minutes=7)
        fleet.schedule()
    assert fleet.where() == {"large": "n1", "new0": None, "new1": None, "new2": None}


def test_kept_room_is_left_alone_until_another_node_is_better():
    fleet = queued()
    fleet.see(node("n2"), workload("other", 10, on="n2"))
    for _ in range(3):
        assert (fleet.wait(minutes=11), fleet.schedule()) == ([], [])
    fleet.see(workload("other", 1, on="n2"))
    fleet.schedule()
    assert fleet.state.reservation("freed", "large").node == "n2"


def test_work_that_ends_in_time_uses_kept_room_meanwhile():
    fleet = queued(runtime="1h")
    fleet.see(workload("unknown"), workload("long", runtime="51m"), workload("short", runtime="50m"))
    fleet.schedule()
    assert [fleet.where(name) for name in ("unknown", "long", "short")] == [None, None, "n1"]


def test_kept_room_gives_way_to_a_higher_priority():
    fleet = queued()
    fleet.see(workload("important", priority=1))
    fleet.schedule()
    assert fleet.where("important") == "n1"


def test_a_pool_still_grows_for_a_workload_that_room_is_kept_for():
    fleet = queued()
    fleet.see(pool())
    for _ in range(3):
        fleet.cycle()
    assert fleet.where("large") == "general-1"
