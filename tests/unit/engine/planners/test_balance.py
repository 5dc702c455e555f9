"""Nodes whose measured use stays above the mark are cooled with the fewest moves, and noise moves nothing."""

from itertools import product
from random import Random

import pytest
from msgspec.structs import replace

from dunnage.engine.planners.dry_run import plan_fleet
from dunnage.runtime.admin.fleet_export import exported
from dunnage_schemas.base import as_reported
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.inbound import DrainRequest, WorkloadRemoval
from dunnage_schemas.model import Metric, Workload
from tests.support import audit
from tests.support.fleets import Fleet, anti, moved, node, nodes, policy, reservation, vm, workload

BALANCE, AT_ONCE = policy(balance={}), policy(balance={"after": 0})


def fully_used(fleet):
    return dict.fromkeys(fleet.state.workloads, 100)


def measured(*things, use=None, **node_values):
    fleet = Fleet(*things)
    fleet.measure(fully_used(fleet) | (use or {}), **node_values)
    return fleet


def settle(fleet):
    """All the moves that one set of samples leads to."""
    moves = []
    while planned := moved(fleet.deschedule()):
        moves += planned
        fleet.wait(seconds=1)
        fleet.finish_moves()
    return moves


def live(fleet, values, use=None):
    """Sample n1 every half minute, and return the minute of the first move, if there is one."""
    for number, value in enumerate(values):
        fleet.measure(use or fully_used(fleet), n1=value)
        if fleet.deschedule().actions:
            return number / 2
        fleet.wait(seconds=30)
    return None


def note(fleet):
    plan = fleet.deschedule()
    assert plan.actions == []
    return plan.obstacles["node", "n1"]


@pytest.mark.parametrize(
    ("values", "minute"),
    [
        ([95] * 12, 5),
        ([82] * 32, 15),
        ([50, 50, 100, 50] * 10, None),
        ([95] * 9 + [70] + [95] * 9, None),
        ([Random(number).uniform(77, 84) for number in range(120)], None),
        ([81] * 12 + [100] + [81] * 5, None),
    ],
)
def test_only_lasting_use_moves_a_workload(values, minute):
    assert live(Fleet(BALANCE, nodes(2), vm("a", 4, "n1"), vm("b", 4, "n1")), values) == minute


def test_a_gap_in_the_samples_starts_the_wait_anew():
    fleet = measured(BALANCE, nodes(2), vm("a", 5, "n1"), vm("b", 5, "n1"))
    assert note(fleet) == "the cpu_used_pct of n1 is above 80, but that may yet be noise"
    fleet.wait(minutes=6)
    assert "its last sample is older than 5m" in note(fleet)
    assert live(fleet, [100] * 12) == 5


def test_a_workloads_single_spike_does_not_make_it_the_one_to_move():
    fleet = Fleet(BALANCE, nodes(2), vm("idle", 3, "n1"), vm("busy", 4, "n1"))
    live(fleet, [95] * 10, {"idle": 1, "busy": 100})
    fleet.measure({"idle": 100, "busy": 100}, n1=95)
    assert moved(fleet.deschedule()) == [("busy", "n1", "n2")]


def test_a_destination_is_not_judged_by_a_single_dip():
    fleet = Fleet(BALANCE, nodes(2), vm("a", 4, "n1"), workload("b", 6, on="n2"))
    assert live(fleet, [95] * 12) is None
    fleet.measure({"a": 100, "b": 0}, n1=95)
    assert "the other nodes cannot take enough of its load" in note(fleet)


def test_the_same_heat_is_not_relieved_twice_although_samples_lag():
    fleet = Fleet(BALANCE, nodes(3), [vm(name, 3, "n1") for name in "abc"])
    assert live(fleet, [90] * 11) == 5
    assert live(fleet, [90] * 2) is None
    fleet.finish_moves()
    assert live(fleet, [90, 88, 85, 82, 70] + [60] * 12) is None


def test_a_node_that_is_still_hot_after_a_move_is_relieved_again():
    fleet = Fleet(BALANCE, nodes(3), [vm(name, 3, "n1") for name in "abc"])
    live(fleet, [90] * 11)
    fleet.finish_moves()
    assert live(fleet, [90] * 13) == 5.5


def test_a_pod_that_is_being_replaced_counts_as_gone():
    fleet = measured(AT_ONCE, nodes(3), [vm(name, 3, "n1", lineage=name) for name in "abc"])
    [(name, _, to)] = moved(fleet.deschedule())
    fleet.start_moves()
    successor = replace(as_reported(fleet.state.workloads[name], Workload), name="next", node=to, ready=False)
    for event in (WorkloadRemoval(name=name), successor, replace(successor, ready=True)):
        fleet.see(event)
        assert moved(fleet.deschedule()) == []


@pytest.mark.parametrize("budget", [1, 10])
def test_hot_nodes_do_not_all_fill_one_destination_on_its_old_value(budget):
    load = [[vm(f"a{n}", 3, f"n{n}"), workload(f"fixed{n}", 6, on=f"n{n}")] for n in (1, 2, 3)]
    fleet = measured(policy(balance={"after": 0}, moves={"perFleet": budget}), nodes(4), load)
    assert [to for *_, to in settle(fleet)] == ["n4", "n4"]


def test_a_destination_is_not_filled_beside_a_workload_that_was_placed_since_its_sample():
    fleet = measured(AT_ONCE, nodes(2), vm("a", 3, "n1"), workload("fixed", 6, on="n1"))
    fleet.see(workload("new", 6))
    fleet.schedule()
    fleet.confirm()
    assert settle(fleet) == []


@pytest.mark.parametrize(
    ("load", "use", "values", "words"),
    [
        (
            [vm("a", 1, "n1"), workload("b", 5, on="n1")],
            {"a": 100, "b": 100},
            {"n1": 100},
            "b cannot leave: it is not",
        ),
        ([vm("a", 9, "n1")], {"a": 100}, {}, "the other nodes cannot take enough"),
        ([vm("a", 3, "n1", traits=["RARE"])], {"a": 100}, {"n1": 90}, "the other nodes cannot take enough"),
        ([vm("a", 3, "n1")], {"a": 1}, {"n1": 90}, "its workloads use too little"),
        ([vm("a", 3, "n1")], {}, {"n1": 90}, "not all its workloads have a fresh sample"),
        ([vm("a", 3, "n1")], {"a": 100}, {"n1": 90, "n2": None}, "no other open node has a fresh sample"),
    ],
)
def test_a_node_that_cannot_be_cooled_gets_a_note_and_no_moves(load, use, values, words):
    fleet = Fleet(AT_ONCE, nodes(2), load)
    fleet.measure(use, **values)
    assert f"no moves would cool it: {words}" in note(fleet)


def test_use_is_a_share_of_the_real_capacity_whatever_the_overcommit():
    machines = nodes(3, overcommit={"cpu": 4})
    load = vm("a", 16, "n1"), vm("b", 20, "n1"), vm("c", 20, "n2")
    fleet = measured(AT_ONCE, machines, list(load), use={"a": 25, "b": 30, "c": 25})
    assert settle(fleet) == [("a", "n1", "n3")]


@pytest.mark.parametrize("rules", [{"metric": "node_memory_pct"}, {"metric": "used", "resource": "memory"}])
def test_the_resource_is_told_by_the_metrics_name_or_by_the_policy(rules):
    load = [vm("small", 5, "n1", memory="1Gi"), vm("large", 1, "n1", memory="4Gi")]
    values = [(95, "n1", None), (0, "n2", None), (100, None, "small"), (100, None, "large")]
    samples = [Metric(name=rules["metric"], value=value, node=on, workload=of) for value, on, of in values]
    fleet = Fleet(policy(balance=rules | {"after": 0}), nodes(2, memory="10Gi"), load, samples)
    assert settle(fleet) == [("large", "n1", "n2")]


def test_an_affinity_group_counts_as_all_its_moves_and_all_its_use():
    pair = [vm(name, 2, "n1", group={"name": "g", "policy": "affinity"}) for name in "ab"]
    fleet = measured(AT_ONCE, nodes(2), pair, vm("single", 2, "n1"), n1=90)
    assert settle(fleet) == [("single", "n1", "n2")]
    fleet = measured(AT_ONCE, nodes(3), pair, workload("other", 5, on="n2"), n1=90)
    assert settle(fleet) == [("a", "n1", "n3"), ("b", "n1", "n3")]


def test_consolidation_makes_no_node_hot_and_a_drain_only_if_it_must():
    load = [vm("a", 2, "n1"), vm("b", 2, "n1"), workload("fixed", 5, on="n2")]
    rules = policy(balance={}, consolidate=True)
    assert settle(measured(rules, nodes(2), load)) == []
    assert len(settle(measured(rules, nodes(2), load, use={"fixed": 10}))) == 2
    for count, last in ((3, "n3"), (2, "n2")):
        fleet = measured(BALANCE, nodes(count), load, DrainRequest(node="n1"))
        assert [to for *_, to in moved(fleet.drain())] == ["n2", last]


def test_consolidation_stays_so_far_below_the_mark_that_noise_does_not_undo_it():
    load, rules = [vm("a", 2, "n1"), workload("fixed", 6, on="n2")], policy(balance={}, consolidate=True)
    assert settle(measured(rules, nodes(2), load, n2=56)) == []
    assert settle(measured(rules, nodes(2), load, n2=55)) == [("a", "n1", "n2")]


def test_one_busy_workload_goes_to_the_idle_node_and_the_idle_workload_stays():
    load = [vm("idle", 2, "n1"), vm("busy", 16, "n1"), vm("less", 14, "n1"), vm("x", 16, "n2")]
    fleet = measured(BALANCE, nodes(3, cpu=32), load, use={"idle": 5})
    moves = plan_fleet(exported(fleet.state), fleet.now).moves
    assert [(move.workload, move.to) for move in moves] == [("less", "n3")]


def test_a_policy_whose_metric_never_comes_gets_a_note():
    fleet = measured(policy(balance={"metric": "cpu_usage"}), nodes(2))
    words = "nothing is balanced, since no node with cpu has a sample of cpu_usage from the last 5m"
    assert fleet.deschedule().obstacles == {("policy", "balance"): words}
    assert measured(BALANCE, nodes(2)).deschedule().obstacles == {}


def test_time_above_a_lower_mark_does_not_count_for_a_higher_one():
    fleet = Fleet(policy(balance={"above": 50}), nodes(2), vm("a", 4, "n1"), vm("b", 4, "n1"))
    for _ in range(20):
        fleet.measure(fully_used(fleet), n1=60)
        fleet.wait(seconds=30)
    fleet.see(BALANCE)
    assert live(fleet, [95] * 12) == 5


@pytest.mark.parametrize("project", ["other", "shop"])
def test_a_reserved_slot_is_no_room_for_load_that_runs_already(project):
    fleet = Fleet(AT_ONCE, nodes(2), workload("fixed", 6, on="n1"), vm("a", 4, "n1", project=project))
    fleet.wait(seconds=1)
    fleet.see(reservation(cpu=4, count=2))
    assert fleet.reserved("n2") == 8
    fleet.measure(fully_used(fleet))
    assert settle(fleet) == []


@pytest.mark.parametrize(("failover", "moves"), [([], 1), ([{"topologyKey": "@name"}], 0)])
def test_failover_room_is_no_room_for_load(failover, moves):
    load = workload("vital", 7, on="n1", protected=True), vm("a", 4, "n3"), workload("fixed", 6, on="n3")
    fleet = measured(policy(balance={"after": 0}, failover=failover), nodes(3), list(load))
    assert len(settle(fleet)) == moves


def test_a_service_is_not_left_worse_spread_to_cool_a_node():
    load = vm("a", 3, "n1", service="web"), vm("b", 1, "n2", service="web"), workload("fixed", 6, on="n1")
    assert "no moves would cool it" in note(measured(AT_ONCE, nodes(2), list(load)))


def test_a_new_workload_goes_to_a_hot_node_only_if_it_must():
    fleet = measured(BALANCE, nodes(2), workload("a", 5, on="n1"), n1=90)
    for name, size, expected in (("first", 1, "n2"), ("second", 9, "n2"), ("third", 1, "n1")):
        fleet.see(workload(name, size))
        fleet.schedule()
        assert fleet.where(name) == expected


def test_plan_acts_on_the_single_samples_of_an_export():
    fleet = Fleet(BALANCE, nodes(2), [vm(name, 3, "n1") for name in "abc"], vm("unmeasured", 5, "n2"))
    for _ in range(2):
        fleet.measure(dict.fromkeys("abc", 100))
        fleet.wait(minutes=1)
    file = decode(encode(exported(fleet.state)), FleetFile)
    assert [move.to for move in plan_fleet(file, fleet.now).moves] == ["n2"]


def small_fleet(seed):
    """Four nodes of 20 CPUs, and workloads that are each a request, a use, a node and perhaps a group."""
    chance, load = Random(seed), []
    for home, count in enumerate((3, 3, 1, 1)):
        for _ in range(count):
            request = chance.randint(3, 8) if home < 2 else chance.randint(2, 12)
            apart = chance.random() < 0.4 and not any(grouped and on == home for *_, on, grouped in load)
            load.append((request, request * chance.choice([0.5, 1, 1, 1]), home, apart))
    return load


def by_brute_force(load, mark):
    """The fewest hot nodes that can be left, and the fewest moves that do it, moving only off hot nodes."""

    def total(field, places, on):
        return sum(each[field] for each, place in zip(load, places, strict=True) if place == on)

    homes = [home for _, _, home, _ in load]
    hot = [on for on in range(4) if total(1, homes, on) > mark]
    cool = [on for on in range(4) if on not in hot]
    return min(
        (
            sum(total(1, places, on) > mark for on in hot),
            sum(a != b for a, b in zip(homes, places, strict=True)),
        )
        for places in product(*([home, *cool] if home in hot else [home] for home in homes))
        if all(
            total(1, places, on) <= mark and total(0, places, on) <= 24 and total(3, places, on) <= 1
            for on in cool
        )
    )


@pytest.mark.parametrize("seed", range(40))
def test_no_plan_by_brute_force_cools_more_nodes_or_needs_fewer_moves(seed):
    load = small_fleet(seed)
    machines = [node(f"n{on}", cpu=20, overcommit={"cpu": 1.2}) for on in range(4)]
    things = [
        vm(f"w{n}", size, f"n{on}", group=anti() if apart else None)
        for n, (size, _, on, apart) in enumerate(load)
    ]
    use = {f"w{n}": 100 * used / size for n, (size, used, *_) in enumerate(load)}
    fleet = measured(policy(balance={"above": 60, "after": 0}), machines, things, use=use)
    before = {metric.node for metric in fleet.state.metrics.values() if metric.node and metric.value > 60}
    moves = settle(fleet)
    fleet.measure(use)
    hot = {metric.node for metric in fleet.state.metrics.values() if metric.node and metric.value > 60.001}
    assert hot <= before
    assert (len(hot), len(moves)) <= by_brute_force(load, 12)
    audit.assert_no_double_booking(fleet.facts)
