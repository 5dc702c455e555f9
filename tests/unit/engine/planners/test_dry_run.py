from hypothesis import given
from hypothesis import strategies as st

from dunnage.engine.planners.dry_run import load, plan_fleet
from dunnage_schemas.codec import to_builtins
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.model import Node, Workload
from tests.support.fleets import START, flat, node, nodes, policy, pool, vm, workload
from tests.support.strategies import any_fleet, any_policy, any_pool, one_of, seeded


def fleet_file(*things, rules=None, pools=()):
    things = flat(things)
    return FleetFile(
        nodes=tuple(one for one in things if isinstance(one, Node)),
        workloads=tuple(one for one in things if isinstance(one, Workload)),
        pools=tuple(pools),
        policy=rules,
    )


def planned(*things, **more):
    return to_builtins(plan_fleet(fleet_file(*things, **more), START))


def test_every_key_is_present_for_an_empty_fleet():
    keys = ["overcommit", "grants", "placements", "unschedulable", "moves", "scale", "packLeft", "notes"]
    plan = planned()
    assert plan.pop("summary")["after"]["nodesInUse"] == 0
    assert plan == {key: [] for key in (*keys, "evictions", "reservations", "waves")}


def test_overcommit_comes_first_then_grants_then_placements():
    rules = policy(overcommit=[{"hasTrait": "T", "overcommit": {"cpu": 2}}])
    growing = workload("grows", 14, on="n1", reserved={"cpu": 2}, step={"cpu": 1})
    shrinking = workload("shrinks", "500m", on="n1", reserved={"cpu": 8}, step={"cpu": "250m"})
    plan = planned(
        node("n1", traits=["T"], gpu=4),
        growing,
        shrinking,
        workload("a", 6),
        workload("b", 5, gpu=0.5),
        rules=rules,
    )
    assert plan["overcommit"] == [{"node": "n1", "ratios": {"cpu": 2}}]
    assert plan["grants"] == [
        {"workload": "grows", "reserved": {"cpu": 14}},
        {"workload": "shrinks", "reserved": {"cpu": "500m"}},
    ]
    assert plan["placements"] == [{"workload": "b", "node": "n1", "devices": {"gpu": [0]}}]
    assert [one["workload"] for one in plan["unschedulable"]] == ["a"]


def test_placement_is_by_priority_and_then_file_order():
    load_ = [
        workload("z", 4),
        workload("old", 4, createdAt="2001-01-01T00:00:00Z"),
        workload("top", 4, priority=1),
    ]
    assert [one["workload"] for one in planned(nodes(1), load_)["placements"]] == ["top", "z"]


def test_a_workload_that_needs_a_new_node_is_unschedulable_and_the_pool_grows():
    plan = planned(workload("w"), workload("odd", gpu=1), pools=[pool()])
    assert plan["scale"] == [{"pool": "general", "add": 1, "remove": []}]
    assert [one["reason"] for one in plan["unschedulable"]] == [
        "the fleet has no nodes",
        "the fleet has no nodes; no pool can grow for it (general: a new node is without any gpu)",
    ]


def test_waiting_periods_are_over_and_budgets_unlimited():
    load_ = [vm(f"w{n}", 1, "n1") for n in range(4)] + [vm("big", 6, "n2")]
    plan = planned(
        nodes(3, pool="general"), load_, rules=policy(consolidate=True, packLeft={}), pools=[pool(min=1)]
    )
    assert [(one["from"], one["to"]) for one in plan["moves"]] == [("n1", "n2")] * 4
    assert plan["scale"] == [{"pool": "general", "add": 0, "remove": ["n1", "n3"]}]
    assert plan["packLeft"] == [{"node": "n2", "state": "Use"}]


def test_moves_are_in_an_order_that_can_be_carried_out():
    hot = [workload("fixed", 5, on="A"), vm("a", 5, "A", traits=["BIG"])]
    plan = planned(
        node("A", traits=["BIG"]),
        node("B", traits=["BIG"]),
        node("C"),
        hot,
        vm("b", 6, "B"),
        rules=policy(watermark=0.8),
    )
    assert [(one["workload"], one["to"]) for one in plan["moves"]] == [("b", "C"), ("a", "B")]


def test_a_workload_that_is_always_migrated_moves_once():
    assert len(planned(nodes(2), vm("a", 1, "n1", alwaysMigrate=True))["moves"]) == 1


@seeded(80)
@given(any_policy, st.lists(any_pool, max_size=1), any_fleet(pool=one_of([None, "p"])))
def test_any_plan_ends_decides_each_pending_workload_once_and_removes_only_empty_nodes(rules, pools, things):
    fleet = fleet_file(things, rules=rules, pools=pools)
    outcome = plan_fleet(fleet, START)
    decided = [one.workload for one in (*outcome.placements, *outcome.unschedulable)]
    state = load(fleet, START)
    assert sorted(decided) == sorted(
        name for name in state.backlog.names() if not state.workloads[name].foreign
    )
    where = {one.name: one.node for one in fleet.workloads} | {
        one.workload: one.node for one in outcome.placements
    }
    for move in outcome.moves:
        assert where[move.workload] == move.source
        where[move.workload] = move.to
    assert not {name for one in outcome.scale for name in one.remove} & {
        node for name, node in where.items() if not state.workloads[name].daemon
    }
