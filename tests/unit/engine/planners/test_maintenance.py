import random
from collections import Counter

import pytest

from dunnage.engine.planners.dry_run import plan_fleet
from dunnage.engine.rules import Invalid, Refused
from dunnage.engine.rules.maintenance import at_stage, is_under_way
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.inbound import (
    DrainRequest,
    MaintenanceEnd,
    MaintenanceReport,
    MaintenanceRequest,
    NodeRemoval,
    PauseRequest,
    ResumeRequest,
    UndrainRequest,
    WorkloadRemoval,
)
from dunnage_schemas.proposals import AdvanceTurn
from tests.support.fleets import START, Fleet, anti, moved, node, nodes, policy, pool, vm, workload

A = {"rack": "a"}


def rack_a(**options):
    return MaintenanceRequest(key="rack", value="a", **options)


def planned(hosts, workloads, rules=None, **options):
    fleet = FleetFile(nodes=tuple(hosts), workloads=tuple(workloads), policy=rules)
    return plan_fleet(fleet, START, maintain=rack_a(**options))


def stages(fleet):
    return {name: turn.stage for name, turn in fleet.state.turns.items()}


def settle(fleet, outcome="succeeded"):
    """Go on until the operator is needed, and return the notes."""
    while (plan := fleet.maintain()).actions:
        fleet.start_moves()
        fleet.finish_moves(outcome)
    return list(plan.obstacles.values())


def roll(fleet):
    """Give back each node that is handed over, and return the waves."""
    waves = []
    while settle(fleet) is not None and (wave := at_stage(fleet.state, "out")):
        assert all(fleet.state.accounts.of(name).empty for name in wave)
        waves.append(wave)
        fleet.see([MaintenanceReport(node=name, outcome="done") for name in wave])
    return waves


def three_hosts(*more):
    return Fleet(nodes(3, labels=A), vm("a", 4, "n1"), vm("b", 5, "n2"), vm("c", 6, "n3"), *more)


def test_with_one_empty_host_every_workload_moves_once_and_the_live_waves_are_the_planned_ones():
    hosts = nodes(6, cpu=32, labels=A)
    workloads = [vm(f"{host.name}-{n}", 8, host.name) for host in hosts[1:] for n in range(3)]
    outcome = planned(hosts, workloads)
    assert outcome.waves == [["n1"], ["n2"], ["n3"], ["n4", "n5"], ["n6"]]
    assert sorted(move.workload for move in outcome.moves) == sorted(each.name for each in workloads)
    fleet = Fleet(hosts, workloads, rack_a(at_once=6))
    assert roll(fleet) == outcome.waves
    assert len(fleet.logged("move.planned")) == 15
    assert not any(host.drain for host in fleet.state.nodes.values())


@pytest.mark.parametrize("seed", range(4))
def test_a_plan_keeps_room_and_anti_affinity_at_every_move(seed):
    chance, hosts = random.Random(seed), nodes(10, cpu=24, labels=A)
    workloads = [
        vm(f"{host.name}-{n}", chance.randint(1, 6), host.name, group=anti(f"g{n}-{number % 3}"))
        for number, host in enumerate(hosts)
        for n in range(chance.randint(2, 4))
    ]
    outcome, known = planned(hosts, workloads), {each.name: each for each in workloads}
    where = {each.name: each.node for each in workloads}
    for number, wave in enumerate(outcome.waves, 1):
        for move in (move for move in outcome.moves if move.wave == number):
            assert where[move.workload] == move.source
            assert move.to not in wave
            where[move.workload] = move.to
            there = [known[name] for name in where if where[name] == move.to]
            assert sum(each.requests["cpu"] for each in there) <= 24_000
            assert max(Counter(each.group.name for each in there).values()) == 1
        assert not set(wave) & set(where.values())
    assert sorted(name for wave in outcome.waves for name in wave) == sorted(host.name for host in hosts)
    assert len(outcome.moves) <= 1.25 * len(workloads)


def test_room_outside_the_selection_makes_one_wave_unless_that_is_limited():
    hosts, workloads = [*nodes(3, labels=A), node("other", cpu=30)], [vm(n, 5, f"n{n}") for n in "123"]
    assert planned(hosts, workloads).waves == [["n1", "n2", "n3"]]
    assert planned(hosts, workloads, at_once=2).waves == [["n1", "n2"], ["n3"]]
    assert roll(Fleet(hosts, workloads, rack_a())) == [["n1"], ["n2"], ["n3"]]


def test_a_wave_does_not_gather_a_service_on_one_node():
    hosts = [*nodes(3, labels=A), node("other", cpu=30)]
    outcome = planned(hosts, [vm(n, 1, f"n{n}", service="web") for n in "123"])
    assert outcome.waves == [["n1"], ["n2"], ["n3"]]
    assert [move.to for move in outcome.moves] == ["other", "n1", "n2"]


def test_a_wave_leaves_the_headroom_and_some_open_node():
    assert planned(nodes(4, labels=A), []).waves == [["n1", "n2", "n3"], ["n4"]]
    spare = policy(headroom=[{"count": 2, "requests": {"cpu": 10}}])
    assert planned(nodes(4, labels=A), [], spare).waves == [["n1", "n2"], ["n3", "n4"]]


def test_a_wave_leaves_the_failover_room():
    hosts, vital = [*nodes(2, labels=A), node("other")], [vm("vital", 8, "other", protected=True)]
    assert planned(hosts, vital).waves == [["n1", "n2"]]
    assert planned(hosts, vital, policy(failover=[{"topologyKey": "@name"}])).waves == [["n2"], ["n1"]]


@pytest.mark.parametrize("rules", [policy(watermark=0.7), policy(balance={"above": 70})])
def test_a_wave_overloads_no_node(rules):
    fleet = Fleet(nodes(2, labels=A), node("other"), vm("a", 4, "n1"), vm("b", 4, "n2"), rules)
    fleet.measure({"a": 100, "b": 100})
    fleet.see(rack_a(at_once=2))
    assert (roll(fleet), fleet.where()) == ([["n1"], ["n2"]], {"a": "other", "b": "n1"})


def test_a_host_that_cannot_be_emptied_is_named_and_holds_up_no_other():
    hosts = [*nodes(3, labels=A), node("big", cpu=40, labels=A), node("dead", ready=False, labels=A)]
    outcome = planned(hosts, [workload("pinned", on="n1"), vm("a", 2, "n1"), vm("huge", 30, "big")])
    assert (outcome.waves, outcome.moves) == ([["n2", "n3"]], [])
    big, dead, pinned = outcome.notes
    assert big.startswith("big cannot be emptied: huge cannot leave: it has no destination: 0 of 5 nodes fit")
    assert dead == "dead cannot be emptied: it is not ready"
    assert pinned == "n1 cannot be emptied: pinned cannot leave: it is not migratable"


def test_a_selection_of_no_node_is_an_error():
    with pytest.raises(Invalid, match="no node has the label rack=a"):
        planned(nodes(2), [])
    fleet = Fleet(nodes(2))
    assert fleet.see(rack_a()) == ["request.refused"]


def test_stopped_workloads_leave_only_when_asked():
    hosts, stopped = nodes(2, labels=A), [workload("off", on="n1", stopped=True)]
    assert planned(hosts, stopped).waves == [["n2"]]
    fleet = Fleet(hosts, stopped, rack_a())
    assert (roll(fleet), stages(fleet)["n1"]) == ([["n2"]], "stuck")
    fleet.see(rack_a(cold=True))
    assert roll(fleet) == [["n1"]]
    assert [move.method for move in fleet.state.moves.values()] == ["cold"]


@pytest.mark.parametrize("trouble", [{"ready": False}, {"cordoned": True}])
def test_the_next_wave_waits_until_the_host_is_given_back_and_takes_workloads(trouble):
    fleet = three_hosts(rack_a())
    settle(fleet)
    assert stages(fleet) == {"n1": "out", "n2": "due", "n3": "due"}
    fleet.see(node("n1", labels=A, **trouble), UndrainRequest(node="n1"))
    (note,) = settle(fleet)
    assert note.startswith("the maintenance waits for n1: it is")
    assert stages(fleet) == {"n1": "returning", "n2": "due", "n3": "due"}
    fleet.see(node("n1", labels=A))
    assert roll(fleet) == [["n2"], ["n3"]]


def test_a_host_that_fails_after_it_was_done_stops_the_waves_until_it_is_skipped():
    fleet = Fleet(nodes(3, labels=A), rack_a(), MaintenanceReport(node="n1", outcome="done"))
    settle(fleet)
    fleet.see(node("n1", labels=A, ready=False), UndrainRequest(node="n2"))
    assert settle(fleet) == ["the maintenance waits for n1: it is not ready"]
    fleet.see(MaintenanceReport(node="n1", outcome="skipped"))
    assert roll(fleet) == [["n3"]]


def test_a_host_that_leaves_the_fleet_to_be_reinstalled_comes_back_closed():
    fleet = three_hosts(rack_a())
    settle(fleet)
    fleet.see(NodeRemoval(name="n1"))
    assert (settle(fleet), stages(fleet)["n2"]) == ([], "due")
    fleet.see(node("n1", labels=A, uid="new"))
    assert fleet.state.nodes["n1"].drain
    assert roll(fleet) == [["n1"], ["n2"], ["n3"]]


def test_a_host_that_is_gone_before_its_turn_is_skipped():
    fleet = Fleet(nodes(3, labels=A), rack_a(), NodeRemoval(name="n2"))
    assert roll(fleet) == [["n1"], ["n3"]]
    assert (stages(fleet)["n2"], is_under_way(fleet.state)) == ("skipped", False)


def test_a_host_that_was_drained_or_cordoned_before_stays_so():
    hosts = [*nodes(2, labels=A), node("n3", labels=A, cordoned=True)]
    fleet = Fleet(hosts, node("other"), DrainRequest(node="n1"), rack_a())
    assert roll(fleet) == [["n1"], ["n2"], ["n3"]]
    assert (set(stages(fleet).values()), set(fleet.state.nodes_by_drainer.of("operator"))) == (
        {"done"},
        {"n1"},
    )


def test_a_host_whose_moves_fail_is_opened_again_and_a_repeat_tries_only_that_one():
    fleet = three_hosts(node("other"), rack_a())
    while stages(fleet)["n2"] == "due":
        fleet.maintain()
        fleet.finish_moves("failed")
    assert (stages(fleet)["n1"], fleet.state.nodes["n1"].drain) == ("due", None)
    assert roll(fleet) == [["n2"], ["n3"]]
    (note,) = settle(fleet)
    assert note.startswith("n1 cannot be emptied: a cannot leave: it is cooling down until")
    fleet.see(rack_a())
    assert roll(fleet) == [["n1"]]


def test_a_workload_that_is_starting_or_ending_is_waited_for():
    fleet = Fleet(nodes(1, labels=A), vm("new", 1, None), workload("old", on="n1", ending=True))
    fleet.schedule()
    fleet.see(node("other"), rack_a())
    settle(fleet)
    assert stages(fleet) == {"n1": "emptying"}
    fleet.confirm()
    fleet.see(WorkloadRemoval(name="old"))
    assert roll(fleet) == [["n1"]]


def test_a_pause_begins_no_wave_and_gives_up_no_host():
    fleet = three_hosts(rack_a(), PauseRequest())
    assert (settle(fleet), set(stages(fleet).values())) == ([], {"due"})
    fleet.see(ResumeRequest())
    fleet.maintain()
    fleet.see(PauseRequest())
    settle(fleet)
    assert stages(fleet)["n1"] == "emptying"


def test_new_workloads_prefer_a_host_that_is_done_though_packing_would_not():
    fleet = three_hosts(rack_a())
    settle(fleet)
    fleet.see(UndrainRequest(node="n1"), workload("new"))
    fleet.schedule()
    assert fleet.where("new") == "n1"


def test_a_host_that_comes_back_keeps_its_room_for_the_next_wave():
    load = [vm("a", 2, "n1"), vm("b", 7, "n2"), vm("c", 4, "n3"), vm("d", 4, "n3")]
    fleet = Fleet(nodes(3, labels=A), load, policy(watermark=0.7), rack_a())
    settle(fleet)
    fleet.see(UndrainRequest(node="n1"))
    for _ in range(2):
        plan = fleet.deschedule()
        assert plan.actions == []
        assert "whose room the maintenance needs" in plan.obstacles["workload", "c"]
        fleet.maintain()


def test_a_maintenance_that_waits_for_a_host_holds_up_no_other_move():
    fleet = Fleet(nodes(3, labels=A), policy(watermark=0.7), rack_a())
    settle(fleet)
    fleet.see(
        vm("a", 4, "n2"), vm("b", 4, "n2"), node("n1", labels=A, ready=False), UndrainRequest(node="n1")
    )
    assert moved(fleet.deschedule()) == [("a", "n2", "n3")]


def test_consolidation_and_scale_down_leave_the_hosts_alone_until_it_is_over():
    hosts = nodes(3, labels=A, pool="general")
    fleet = Fleet(pool(), hosts, vm("a", 1, "n2"), vm("b", 1, "n3"), policy(consolidate=True), rack_a())
    for _ in range(3):
        settle(fleet)
        for _ in range(2):
            fleet.wait(hours=1)
            assert fleet.deschedule().actions == fleet.scale().actions == []
        fleet.see([UndrainRequest(node=name) for name in at_stage(fleet.state, "out")])
    settle(fleet)
    fleet.wait(hours=1)
    fleet.scale()
    assert fleet.size() < 3


def test_ending_it_opens_a_host_that_is_being_emptied_and_not_one_that_is_out():
    fleet = Fleet(nodes(2, labels=A), node("other"), vm("a", 1, "n2"), rack_a(at_once=2))
    fleet.maintain()
    fleet.maintain()
    assert stages(fleet) == {"n1": "out", "n2": "emptying"}
    fleet.see(MaintenanceEnd())
    assert set(fleet.state.nodes_by_drainer.of("operator")) == {"n1"}
    assert (fleet.state.turns, fleet.state.status.maintenance, fleet.state.active_moves()) == ({}, None, [])


def test_a_host_that_is_undrained_before_it_is_empty_is_not_closed_again():
    fleet = three_hosts(node("other"), rack_a())
    fleet.maintain()
    fleet.see(UndrainRequest(node="n1"), rack_a())
    assert roll(fleet) == [["n2"], ["n3"]]


def test_a_repeat_maintains_nothing_twice_and_another_selection_has_to_wait():
    fleet = three_hosts(rack_a())
    assert fleet.see(MaintenanceRequest(key="@name", value="n1")) == ["request.refused"]
    assert len(roll(fleet)) == 3
    fleet.see(rack_a())
    assert roll(fleet) == []
    fleet.wait(days=2)
    fleet.see(rack_a())
    assert len(roll(fleet)) == 3


def test_the_ledger_hands_over_no_host_in_use_and_overfills_no_wave():
    fleet = three_hosts(rack_a())
    fleet.maintain()
    with pytest.raises(Refused, match="it is not empty"):
        fleet.accept(AdvanceTurn(node="n1", was="emptying", stage="out"))
    with pytest.raises(Refused, match="the wave is full"):
        fleet.accept(AdvanceTurn(node="n2", was="due", stage="emptying"))


def test_an_affinity_group_leaves_together_and_a_cold_move_is_shown_as_such():
    pair = {"name": "pair", "policy": "affinity"}
    workloads = [*(vm(name, 3, "n1", group=pair) for name in "abc"), workload("off", on="n1", stopped=True)]
    hosts = [*nodes(1, labels=A), node("small", cpu=7), node("large", cpu=9)]
    outcome = planned(hosts, workloads, cold=True)
    moves = {move.workload: (move.to, move.method) for move in outcome.moves}
    assert moves == dict.fromkeys("abc", ("large", "live")) | {"off": ("small", "cold")}
    assert roll(Fleet(hosts, workloads, rack_a(cold=True))) == [["n1"]]
