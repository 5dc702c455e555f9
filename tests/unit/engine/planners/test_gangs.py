"""A gang's minimum starts together or not at all."""

import pytest

from dunnage.engine.planners import Plan
from dunnage.engine.planners.dry_run import plan_fleet
from dunnage.engine.planners.scheduler import Scheduler
from dunnage.engine.planners.scheduler.ladder import Ladder
from dunnage.engine.rules import Refused
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.inbound import PlacementFailure, WorkloadRemoval
from dunnage_schemas.proposals import AtomicPlan
from tests.support.fleets import START, Fleet, gang, moved, node, nodes, policy, pool, quota, vm, workload

URGENT = {"priority": 9, "preempts": True}


def scheduled(*events):
    fleet = Fleet(*events)
    fleet.schedule()
    return fleet


def started(fleet):
    return {name: host for name, host in fleet.where().items() if host}


def racks(**sizes):
    return [node(f"{rack}{n}", labels={"rack": rack}) for rack, size in sizes.items() for n in range(size)]


def zonal(zone, **fields):
    return pool(zone, template={"capacity": {"cpu": 10}, "labels": {"zone": zone}}, **fields)


def test_the_second_gang_holds_nothing_until_the_first_has_ended():
    fleet = scheduled(nodes(2, gpu=4), gang("a", 6, gpu=1), gang("b", 6, gpu=1))
    assert (sorted(started(fleet)), fleet.state.reservations) == ([f"a{n}" for n in range(6)], {})
    assert "its gang b needs 6 members to start together" in fleet.state.workloads["b0"].reason
    fleet.see([WorkloadRemoval(name=f"a{n}") for n in range(3)])
    assert fleet.schedule() == []
    fleet.see([WorkloadRemoval(name=f"a{n}") for n in range(3, 6)])
    fleet.schedule()
    assert len(started(fleet)) == 6


def test_members_that_arrive_one_by_one_start_with_the_last():
    fleet = Fleet(nodes(1))
    for member in gang("g", 3):
        assert not started(fleet)
        fleet.see(member)
        fleet.schedule()
    assert (len(started(fleet)), len(fleet.logged("workload.unschedulable"))) == (3, 2)


def test_members_above_the_minimum_start_as_room_allows():
    fleet = scheduled(nodes(1), gang("g", 5, 3, least=2))
    assert len(started(fleet)) == 3
    fleet.see(node("n2"))
    fleet.schedule()
    assert len(started(fleet)) == 5


def test_running_members_count_toward_the_minimum():
    first, *_ = gang("g", 3, on="n1")
    assert len(started(scheduled(nodes(1), first, gang("g", 3)[1]))) == 1
    assert len(started(scheduled(nodes(1), first, gang("g", 3)[1:]))) == 3


def test_two_projects_gangs_of_one_name_are_two_gangs():
    assert not started(scheduled(nodes(1), gang("g", 2, project="a")[0], gang("g", 2, project="b")[1]))


def test_unlike_members_are_packed_largest_first():
    spec = {"name": "g", "min": 4}
    members = [workload(f"m{n}", cpu, gang=spec) for n, cpu in enumerate((4, 4, 6, 6))]
    assert len(started(scheduled(nodes(2), members))) == 4


def test_a_gang_takes_the_fullest_domain_that_fits_and_stays_in_it():
    fleet = scheduled(racks(a=1, b=4, c=2), gang("g", 2, 6, key="rack"))
    assert sorted(started(fleet).values()) == ["c0", "c1"]
    fleet.see(gang("g", 3, 6, least=2, key="rack")[2])
    fleet.schedule()
    assert "outside its gang's rack" in fleet.state.workloads["g2"].reason


def test_a_gang_that_no_domain_holds_waits():
    fleet = scheduled(racks(a=2, b=2), node("bare", 100), gang("g", 3, 6, key="rack"))
    assert (started(fleet), "no one rack has room" in fleet.state.workloads["g0"].reason) == ({}, True)


def test_the_ledger_refuses_a_part_of_a_gang():
    fleet = Fleet(nodes(1), gang("g", 3))
    [plan] = Scheduler().plan(fleet.state, fleet.now).actions
    for part in plan.actions[0], AtomicPlan(actions=plan.actions[:2], reason=""):
        with pytest.raises(Refused, match="gang"):
            fleet.accept(part)


def test_a_large_gang_is_whole_or_absent_wherever_a_ledger_takes_over():
    fleet = Fleet(nodes(7), gang("g", 70))
    before = len(fleet.facts)
    fleet.schedule()
    outcomes = []
    for cut in range(before, before + 6):
        successor = Fleet()
        for fact in fleet.facts[:cut]:
            successor.state.apply(fact)
        successor.see()
        outcomes.append((len(started(successor)), len(successor.state.reservations)))
    assert outcomes == [(0, 0)] * 3 + [(70, 0)] * 3


def test_a_gang_evicts_only_what_it_needs_and_in_one_domain():
    low = [workload(f"low-{name}", 10, on=name) for name in ("a0", "b0", "b1", "c0", "c1")]
    fleet = scheduled(racks(a=1, b=2, c=3), low, gang("g", 2, 10, key="rack", **URGENT))
    assert len(fleet.end_victims()) == 1
    fleet.schedule()
    assert {fleet.where("g0")[0], fleet.where("g1")[0]} == {"c"}


def test_a_gang_starts_only_once_all_of_its_victims_have_ended():
    fleet = scheduled(
        nodes(2), [workload(f"low{n}", 10, on=f"n{n}") for n in (1, 2)], gang("g", 2, 10, **URGENT)
    )
    fleet.see(WorkloadRemoval(name="low1"), workload("small"))
    fleet.schedule()
    assert started(fleet) == {"low2": "n2"}
    fleet.end_victims()
    fleet.schedule()
    assert sorted(started(fleet)) == ["g0", "g1"]


@pytest.mark.parametrize(("cpu", "victims"), [(2, 1), (4, 2), (6, 5)])
def test_a_victim_gang_loses_its_spare_members_and_then_the_rest_together(cpu, victims):
    fleet = scheduled(nodes(1), gang("g", 5, 2, least=3, on="n1"), workload("urgent", cpu, **URGENT))
    assert len(fleet.end_victims()) == victims


def test_a_lone_victim_is_preferred_to_a_whole_gang():
    members = gang("g", 2, 10, on="n1")[0], gang("g", 2, 10, on="n2")[1]
    fleet = scheduled(nodes(3), *members, workload("lone", 10, on="n3"), workload("urgent", **URGENT))
    assert fleet.end_victims() == ["lone"]


def test_a_gang_uses_all_the_room_of_a_victim_gang_before_it_evicts_more():
    members = gang("old", 2, 10, on="n2")[0], gang("old", 2, 10, on="n3")[1]
    fleet = scheduled(nodes(3), workload("lone", 10, on="n1"), *members, gang("g", 2, 10, **URGENT))
    assert fleet.end_victims() == ["old0", "old1"]


def test_a_plan_gives_what_an_eviction_leaves_over_to_an_earlier_workload():
    members = gang("old", 2, 10, on="n1")[0], gang("old", 2, 10, on="n2")[1]
    waiting = workload("first", 10, priority=10), workload("urgent", 10, **URGENT)
    outcome = plan_fleet(FleetFile(nodes=tuple(nodes(2)), workloads=(*members, *waiting)), START)
    assert sorted(each.workload for each in outcome.placements) == ["first", "urgent"]


def test_evictions_do_not_wait_for_a_pool_that_cannot_hold_the_gang():
    low = [workload(f"low{number}", 10, on=f"n{number}") for number in (1, 2)]
    fleet = scheduled(
        policy(preemption={"after": "5m"}), pool(max=1), nodes(2), low, gang("g", 2, 10, **URGENT)
    )
    assert len(fleet.end_victims()) == 2


@pytest.mark.parametrize(("size", "needs_both"), [(2, True), (3, False)])
def test_a_gang_that_needs_evictions_and_new_nodes_is_told_so(size, needs_both):
    fleet = scheduled(pool(max=1), nodes(1), workload("low", 10, on="n1"), gang("g", size, 10, **URGENT))
    assert (fleet.scale().actions, fleet.end_victims()) == ([], [])
    _, _, evict, *_ = Ladder(fleet.state, Plan(), fleet.now).rungs(fleet.state.workloads["g0"])
    both = (
        "its gang would fit if the pool general adds a node and low is evicted, but a gang does not get both"
    )
    assert (evict.taken, evict.reason.startswith(both)) == (False, needs_both)


def test_nothing_is_evicted_for_a_workload_that_a_gangs_spare_member_would_then_evict():
    running = [workload(f"low{number}", 10, on=f"n{number}", priority=number) for number in (1, 2, 3)]
    middling = workload("middling", 10, priority=5, preempts=True)
    fleet = scheduled(nodes(3), running, middling, gang("g", 3, 10, least=2, **URGENT))
    while fleet.end_victims():
        fleet.schedule()
    assert sorted((fact.workload, fact.taker[0]) for fact in fleet.logged("workload.evicted")) == [
        (each.name, "g") for each in running
    ]
    assert sorted(started(fleet)) == ["g0", "g1", "g2"]


def test_a_gangs_room_on_a_present_node_is_kept_while_the_other_is_bought():
    fleet = scheduled(pool(max=2), node("present", pool="general"), gang("g", 2, 10))
    fleet.scale()
    fleet.see(workload("small"))
    for _ in range(12):
        fleet.wait(minutes=1)
        fleet.schedule()
        fleet.scale()
    fleet.provide()
    fleet.schedule()
    assert sorted(started(fleet).values()) == ["general-1", "present"]


def test_room_is_made_for_a_gang_by_moves():
    running = [vm(f"v{n}", 3, f"n{n}") for n in (1, 2, 3)]
    fleet = scheduled(policy(makeRoom=True), nodes(3), running, gang("g", 2, 10))
    assert len(moved(fleet.deschedule())) == 2
    fleet.finish_moves()
    fleet.schedule()
    assert len(started(fleet)) == 5


def test_the_others_do_not_sit_on_their_room_if_one_member_cannot_be_started():
    fleet = scheduled(nodes(2), gang("g", 3))
    fleet.see([workload(f"g{n}", on="n1", gang={"name": "g", "min": 3}) for n in (0, 1)])
    for _ in range(6):
        assert not fleet.logged("workload.evicted")
        fleet.see(PlacementFailure(workload="g2"))
        fleet.wait(seconds=20)
        fleet.schedule()
    assert fleet.end_victims(requeue=True) == ["g0", "g1"]
    fleet.schedule()
    assert not started(fleet)
    fleet.wait(minutes=10)
    fleet.schedule()
    assert len(started(fleet)) == 3


@pytest.mark.parametrize(
    ("events", "size"),
    [
        ([pool(max=4), gang("g", 4, 10)], 4),
        ([pool(max=3), gang("g", 4, 10)], 0),
        ([pool(max=3), nodes(1), gang("g", 4, 10)], 3),
        ([pool(max=3), gang("g", 4, 10), workload("lone")], 1),
        ([pool(max=5), gang("a", 3, 10), gang("b", 3, 10)], 3),
        ([pool(), gang("g", 4, 10)[:3]], 0),
        ([pool(), quota("t", max={"cpu": 30}), gang("g", 4, 10, project="t")], 0),
    ],
)
def test_a_pool_grows_for_a_whole_gang_or_not_at_all(events, size):
    fleet = Fleet(events)
    for _ in range(5):
        fleet.cycle()
    assert max((fact.target for fact in fleet.logged("pool.resized")), default=0) == size
    assert len(started(fleet)) == size + sum(name.startswith("n") for name in fleet.state.nodes)


def test_a_gang_grows_the_one_zone_that_can_hold_it():
    fleet = Fleet(zonal("a", max=2), zonal("b", max=3), zonal("c", max=2), gang("g", 3, 10, key="zone"))
    for _ in range(3):
        fleet.cycle()
    assert ([fleet.size(zone) for zone in "abc"], len(started(fleet))) == ([0, 3, 0], 3)


def test_a_pool_whose_nodes_lack_the_gangs_label_is_not_grown_again():
    fleet = Fleet(zonal("a"), gang("g", 2, 5, key="zone"))
    for _ in range(60):
        fleet.schedule()
        fleet.scale()
        fleet.provide(labels={})
        fleet.wait(minutes=4)
    assert sum(fact.add for fact in fleet.logged("pool.resized")) == 1


def test_bought_room_waits_for_the_gangs_last_node():
    fleet = scheduled(pool(), gang("g", 2, 10))
    fleet.scale()
    fleet.see(node("first", pool="general"), workload("other", 10, priority=-1))
    for _ in range(5):
        fleet.wait(minutes=1)
        fleet.schedule()
    fleet.see(node("second", pool="general"))
    fleet.schedule()
    assert sorted(started(fleet)) == ["g0", "g1"]


@pytest.mark.parametrize("mutual", [True, False])
def test_the_first_does_not_strand_one_that_needs_it_in_another_zone(mutual):
    rules = [{"peers": {"labels": [{"key": "app", "values": ["shop"]}]}, "topologyKey": "rack"}]
    first = workload("first", labels={"app": "shop"}, peerAffinity=rules if mutual else [])
    tied = workload(
        "tied", labels={"app": "shop"} if mutual else {}, peerAffinity=rules, selector={"rack": "b"}
    )
    assert scheduled(racks(a=1, b=1), first, tied).where() == {"first": "b0", "tied": "b0"}


def test_an_affinity_group_starts_on_a_node_that_holds_all_of_it():
    members = [workload(name, 6, group={"name": "g", "policy": "affinity"}) for name in "xy"]
    assert scheduled(node("small", 8), node("large", 12), members).where() == {"x": "large", "y": "large"}
