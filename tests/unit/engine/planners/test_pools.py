import pytest

from dunnage.engine.rules import Refused
from dunnage_schemas.inbound import (
    DrainRequest,
    PauseRequest,
    PoolConfirmation,
    PoolFailure,
    PoolRemoval,
    UndrainRequest,
    WorkloadRemoval,
)
from dunnage_schemas.proposals import Resize
from tests.support import audit
from tests.support.fleets import Fleet, anti, moved, node, nodes, policy, pool, vm, workload


def members(count):
    return nodes(count, pool="general")


def many(count, cpu, **fields):
    return [workload(f"w{number}", cpu, **fields) for number in range(count)]


def resizes(fleet):
    plan = fleet.scale()
    return [(one.pool, one.add - one.abandon, *one.remove) for one in plan.actions if isinstance(one, Resize)]


def after_the_timers(fleet):
    fleet.scale()
    fleet.wait(minutes=11)
    return fleet


def test_a_pool_grows_from_zero_by_what_packing_needs_and_counts_nodes_on_their_way():
    fleet = Fleet(pool(), many(7, 3))
    assert resizes(fleet) == [("general", 3)]
    assert fleet.logged("pool.resized")[0].target == 3
    assert resizes(fleet) == []
    fleet.provide()
    fleet.schedule()
    assert (None in fleet.where().values(), resizes(fleet)) == (False, [])


def test_what_fits_on_real_nodes_grows_nothing_even_before_the_scheduler_has_placed_it():
    assert resizes(Fleet(pool(), nodes(1), many(3, 3))) == []


def test_growth_obeys_the_scheduler_s_constraints():
    assert resizes(Fleet(pool(), many(3, 1, group=anti()))) == [("general", 3)]
    gpus = pool(template={"capacity": {"cpu": 10}, "devices": {"gpu": 2}})
    assert resizes(Fleet(gpus, many(3, 1, gpu=0.6))) == [("general", 2)]


def test_new_nodes_are_expected_to_get_the_mapped_overcommit():
    rules = policy(overcommit=[{"hasntTrait": "X", "overcommit": {"cpu": 4}}])
    assert resizes(Fleet(rules, pool(), many(4, 10))) == [("general", 1)]


def test_a_pool_is_brought_up_to_its_minimum():
    assert resizes(Fleet(pool(min=2), many(1, 1))) == [("general", 2)]


@pytest.mark.parametrize(
    ("limits", "most", "added", "bound"),
    [
        ({}, 2, 2, "it is at its maximum of 2"),
        ({"maxNodes": 4}, 10, 3, "the fleet is at its limit of 4 nodes"),
        ({"maxResources": {"cpu": 25}}, 10, 2, "the fleet is at its limit of cpu"),
    ],
)
def test_limits_bound_growth_and_are_named(limits, most, added, bound):
    fleet = Fleet(policy(autoscaler=limits), pool(max=most), node("fixed", 1), many(5, 10))
    assert resizes(fleet) == [("general", added)]
    assert fleet.scale().obstacles["workload", "w4"] == f"no pool can grow for it (general: {bound})"


def test_the_refusal_names_a_resource_that_the_template_does_not_declare():
    plan = Fleet(pool(), workload("w", requests={"cpu": 1, "example.com/fpga": 1})).scale()
    assert plan.actions == []
    assert "a new node is without any example.com/fpga" in plan.obstacles["workload", "w"]


@pytest.mark.parametrize(
    ("expanders", "winner"),
    [
        (["least-waste"], "snug"),
        (["price"], "cheap"),
        (["priority"], "favoured"),
        (["most-pods", "price"], "cheap"),
    ],
)
def test_expanders_choose_the_pool(expanders, winner):
    pools = [pool("snug", 4, cost=3), pool("cheap", 32, cost=1), pool("favoured", 16, cost=9, priority=1)]
    assert resizes(Fleet(policy(autoscaler={"expanders": expanders}), pools, many(2, 2))) == [(winner, 1)]


def test_each_pool_grows_for_what_only_it_can_take():
    gpus = pool("gpus", template={"capacity": {"cpu": 1}, "devices": {"gpu": 1}})
    assert sorted(resizes(Fleet(pool(), gpus, workload("a", 8), workload("b", gpu=1)))) == [
        ("general", 1),
        ("gpus", 1),
    ]


def test_out_of_capacity_restores_the_target_backs_off_and_asks_the_next_pool():
    fleet = Fleet(pool("first", priority=1), pool("second"), workload("w", 5))
    assert resizes(fleet) == [("first", 1)]
    fleet.wait(seconds=5)
    fleet.see(PoolFailure(pool="first", reason="out of capacity"))
    assert resizes(fleet) == [("first", -1), ("second", 1)]
    assert [fact.target for fact in fleet.logged("pool.resized")] == [1, 0, 1]
    assert fleet.state.pools["first"].error == "out of capacity"


def test_a_pool_that_failed_from_zero_is_tried_again_after_a_growing_back_off():
    fleet, asked = Fleet(pool(), workload("w", 5)), []
    for minute in range(100):
        if resizes(fleet) == [("general", 1)]:
            asked.append(minute)
            fleet.see(PoolFailure(pool="general"))
            fleet.scale()
        fleet.wait(minutes=1)
    assert asked == [0, 5, 15, 35, 65, 95]
    fleet.wait(minutes=30)
    for _ in range(2):
        fleet.cycle()
    assert (fleet.where("w"), fleet.state.pools["general"].failures) == ("general-1", 0)


def test_a_launch_that_never_registers_is_given_up():
    fleet = Fleet(pool(), workload("w", 5))
    fleet.scale()
    fleet.wait(minutes=16)
    assert resizes(fleet) == [("general", -1)]
    assert "backing off (new nodes did not register in time)" in fleet.scale().obstacles["workload", "w"]


@pytest.mark.parametrize("starting", [{"ready": False}, {"cordoned": True}, {"devices": {}}])
def test_a_new_node_that_is_unusable_for_a_minute_is_requested_once(starting):
    fleet = Fleet(pool(template={"capacity": {"cpu": 10}, "devices": {"gpu": 1}}), workload("w", gpu=1))
    fleet.scale()
    fleet.provide(**starting)
    for _ in range(6):
        fleet.cycle(minutes=1 / 6)
    fleet.see(node("general-1", gpu=1, pool="general"))
    fleet.cycle()
    assert (fleet.where("w"), [fact.add for fact in fleet.logged("pool.resized")]) == ("general-1", [1])


def test_an_idle_node_goes_while_another_is_stuck_provisioning_and_only_it_is_named():
    fleet = Fleet(pool(), members(1), PoolConfirmation(pool="general", size=2))
    assert resizes(after_the_timers(fleet)) == [("general", 0, "n1")]
    assert [(fact.target, fact.remove) for fact in fleet.logged("pool.resized")] == [(1, ("n1",))]


def test_an_empty_node_goes_only_after_being_unneeded_throughout():
    fleet = Fleet(pool(), members(1))
    fleet.scale()
    fleet.wait(minutes=9)
    fleet.see(workload("brief", on="n1"))
    fleet.scale()
    fleet.see(WorkloadRemoval(name="brief"))
    fleet.wait(minutes=2)
    assert resizes(fleet) == []
    fleet.wait(minutes=10)
    assert resizes(fleet) == [("general", 0, "n1")]


def test_a_pool_s_own_timers_win_and_growth_delays_shrinking():
    fleet = Fleet(policy(autoscaler={"unneededFor": "1h"}), pool(scaling={"unneededFor": 0}), workload("w"))
    fleet.cycle()
    fleet.see(WorkloadRemoval(name="w"))
    assert resizes(fleet) == []
    fleet.wait(minutes=9)
    assert resizes(fleet) == [("general", 0, "general-1")]


@pytest.mark.parametrize(
    "protection",
    [
        pool(min=1),
        node("n1", pool="general", keep=True),
        DrainRequest(node="n1"),
        PauseRequest(),
        workload("due"),
    ],
)
def test_an_empty_node_stays_if_something_protects_it(protection):
    assert resizes(after_the_timers(Fleet(pool(), members(1), protection))) == []


def test_the_ledger_refuses_to_remove_a_node_that_has_just_been_used():
    fleet = after_the_timers(Fleet(pool(), members(1)))
    plan = fleet.autoscaler.plan(fleet.state, fleet.now)
    fleet.see(workload("w"))
    fleet.schedule()
    with pytest.raises(Refused, match="not an empty member"):
        fleet.accept(plan.actions)


def test_a_repeated_resize_is_refused():
    fleet = Fleet(pool(), workload("w"))
    with pytest.raises(Refused, match="size has changed"):
        fleet.accept(fleet.scale().actions)


def test_a_size_from_before_our_resize_is_not_adopted_but_a_later_one_is():
    fleet = Fleet(pool(), many(2, 10))
    fleet.scale()
    sizes = []
    for reported in (0, 2, 5):
        fleet.see(pool(size=reported))
        sizes.append(fleet.size())
    assert sizes == [2, 2, 5]


def test_a_failed_removal_reopens_the_node():
    fleet = after_the_timers(Fleet(pool(), members(1)))
    fleet.scale()
    fleet.see(PoolFailure(pool="general", reason="denied"))
    assert (fleet.state.nodes["n1"].drain, fleet.size(), resizes(fleet)) == (None, 1, [])


def underused(**more):
    fleet = Fleet(
        policy(consolidate=True, **more),
        pool(),
        members(2),
        vm("a", 1, "n1"),
        vm("b", 1, "n1"),
        vm("c", 6, "n2"),
    )
    return after_the_timers(fleet)


def test_scale_down_closes_then_moves_then_removes():
    fleet = underused()
    before = len(fleet.facts)
    fleet.scale()
    assert resizes(fleet) == []
    fleet.finish_moves()
    assert resizes(fleet) == [("general", 0, "n1")]
    told = [fact.TYPE for fact in fleet.facts[before:]]
    assert told == ["node.closed", *["move.planned"] * 2, *["move.finished"] * 2, "pool.resized"]


def test_without_consolidate_nothing_is_moved():
    assert (
        after_the_timers(Fleet(pool(), members(2), vm("a", 1, "n1"), vm("c", 6, "n2"))).scale().actions == []
    )


def test_scale_down_is_undone_if_a_move_fails():
    fleet = underused(moves={"perNode": 1})
    assert len(moved(fleet.scale())) == 1
    fleet.finish_moves("failed")
    assert moved(fleet.scale()) == []
    assert (fleet.state.nodes["n1"].drain, fleet.size(), fleet.scale().actions) == (None, 2, [])


def test_a_node_being_emptied_is_reopened_for_a_new_workload_and_the_target_does_not_rise():
    fleet = underused()
    fleet.scale()
    fleet.see(workload("new", 5))
    assert resizes(fleet) == []
    fleet.schedule()
    assert fleet.where("new") == "n1"


@pytest.mark.parametrize("by_operator", [True, False])
def test_six_nodes_with_demand_for_five_and_one_draining_never_raise_the_target(by_operator):
    load = [vm(f"w{n}", 8, f"n{n}") for n in range(1, 6)] + [vm(f"small{n}", 1, "n6") for n in range(4)]
    fleet = Fleet(policy(consolidate=True), pool(), members(6), load, [DrainRequest(node="n6")] * by_operator)
    for _ in range(30):
        fleet.cycle()
    assert "n6" not in fleet.where().values()
    assert [fact.target for fact in fleet.logged("pool.resized")] == ([] if by_operator else [5])


def test_it_prefers_the_nodes_that_pack_left_has_emptied():
    fleet = Fleet(
        policy(packLeft={}),
        pool(min=2),
        nodes(2, pool="general"),
        node("a", pool="general"),
        node("z", pool="general"),
    )
    fleet.see(pool(min=3), workload("w", on="a"))
    fleet.pack_left()
    assert fleet.state.nodes["z"].marks["fleet"].pack_left == "Avoid"
    assert resizes(after_the_timers(fleet)) == [("general", 0, "n1")]


def test_headroom_is_slots_that_really_fit_and_not_a_sum():
    crumbs = [workload(f"w{n}", 7, on=f"n{n}") for n in (1, 2, 3)]
    fleet = Fleet(policy(headroom=[{"count": 2, "requests": {"cpu": 4}}]), pool(), members(3), crumbs)
    assert resizes(fleet) == [("general", 1)]
    fleet.provide()
    assert [action for _ in range(5) for action in fleet.cycle(minutes=30)] == []
    fleet.see(workload("real", 6))
    fleet.cycle()
    assert (fleet.where("real"), fleet.size()) == ("general-1", 5)


def test_frozen_demand_for_a_thousand_cycles_only_lowers_cost_and_comes_to_rest():
    load = [vm(f"w{n}", 1 + n % 4, f"n{n % 9 + 1}") for n in range(18)]
    fleet = Fleet(
        policy(consolidate=True, watermark=0.9, packLeft={}, autoscaler={"useBelow": 1}),
        pool(cost=1),
        members(9),
        load,
    )
    busy = [cycle for cycle in range(1000) if fleet.cycle(minutes=5)]
    targets = [9, *(fact.target for fact in fleet.logged("pool.resized"))]
    assert targets == sorted(set(targets), reverse=True)
    assert len(fleet.logged("node.closed")) == 9 - fleet.size()
    assert (fleet.size(), max(busy) < 20) == (5, True)
    audit.assert_no_double_booking(fleet.facts)


def test_after_a_spike_the_node_count_returns_to_baseline():
    fleet, sizes = Fleet(policy(consolidate=True), pool(max=20)), []
    for minute in range(90):
        fleet.see([workload(f"base{minute}-{n}", 1, migratable=True) for n in range(3)])
        fleet.see([WorkloadRemoval(name=f"base{minute - 5}-{n}") for n in range(3)])
        fleet.see(
            many(30, 3)
            if minute == 20
            else [WorkloadRemoval(name=f"w{n}") for n in range(30) if minute == 35]
        )
        fleet.cycle()
        sizes.append(fleet.size())
    assert (sizes[19], max(sizes) >= 11, set(sizes[60:])) == (2, True, {2})


@pytest.mark.parametrize(("real", "wants"), [({"cpu": 9.5}, {"cpu": 10}), ({}, {"selector": {"zone": "a"}})])
def test_a_pool_whose_nodes_fall_short_of_its_template_is_not_grown_again_in_vain(real, wants):
    general = pool(template={"capacity": {"cpu": 10}, "labels": {"zone": "a"}})
    fleet = Fleet(general, workload("w", **wants))
    fleet.scale()
    fleet.see(node("n1", pool="general", **real), general)
    for _ in range(20):
        fleet.cycle(minutes=30)
    assert [fact.target for fact in fleet.logged("pool.resized")] == [1, 0]
    assert "its newest node, which has less than the template" in fleet.scale().obstacles["workload", "w"]
    fleet.see(pool(template={"capacity": {"cpu": 12}, "labels": {"zone": "a"}}))
    assert resizes(fleet) == [("general", 1)]


@pytest.mark.parametrize(
    "event",
    [PoolFailure(pool="general", nodes=("n1",)), PoolRemoval(name="general"), UndrainRequest(node="n1")],
)
def test_a_removal_can_be_called_off_even_while_the_pool_grows(event):
    fleet = after_the_timers(Fleet(pool(), members(1)))
    fleet.scale()
    fleet.see(workload("w"))
    assert resizes(fleet) == [("general", 1)]
    fleet.see(event)
    assert (fleet.state.nodes["n1"].drain, resizes(fleet)) == (None, [])


def test_neither_worker_empties_a_pool_s_node_that_is_half_used():
    fleet = Fleet(policy(consolidate=True), pool(), members(2), vm("a", 5, "n1"), vm("b", 5, "n2"))
    assert [action for _ in range(3) for action in fleet.cycle(minutes=20)] == []


def test_the_order_of_headroom_entries_does_not_matter():
    slots = [{"count": 2, "requests": {"cpu": 3}}, {"requests": {"cpu": 4}}]
    for headroom in (slots, slots[::-1]):
        fleet = Fleet(
            policy(headroom=headroom), pool(), node("a", 6, pool="general"), node("b", 4, pool="general")
        )
        assert resizes(after_the_timers(fleet)) == []
    assert fleet.logged("pool.resized") == []


@pytest.mark.parametrize(("full", "moves"), [("cards", 1), ("memory", 0)])
def test_only_cpu_memory_and_devices_make_a_node_well_used(full, moves):
    machines = nodes(2, pool="general", capacity={"cpu": 10, full: 100})
    load = [
        workload("a", on="n1", requests={"cpu": 1, full: 100}, migratable=True),
        workload("b", 6, on="n2"),
    ]
    assert len(moved(Fleet(policy(consolidate=True), pool(), machines, load).deschedule())) == moves


def test_a_pool_s_removal_that_overtakes_its_report_keeps_the_pool_from_appearing():
    assert Fleet(PoolRemoval(name="general", version=2), pool(version=1)).state.pools == {}
