from msgspec.structs import replace

from dunnage.engine.planners.dry_run import plan_fleet
from dunnage_schemas.codec import to_builtins
from dunnage_schemas.fleetfile import FleetFile
from tests.support.fleets import START, node, nodes, policy, pool, vm, workload

CONSOLIDATE = policy(consolidate=True)
SPARSE = vm("a", 1, "n1"), vm("b", 2, "n2"), vm("c", 3, "n3")


def summary(hosts, workloads, rules=None, pools=(), **options):
    fleet = FleetFile(nodes=tuple(hosts), workloads=tuple(workloads), pools=tuple(pools), policy=rules)
    return to_builtins(plan_fleet(fleet, START, **options).summary)


def both(result, key):
    return result["before"][key], result["after"][key]


def test_three_sparse_nodes_of_a_pool_become_one():
    result = summary(nodes(3, pool="general"), SPARSE, CONSOLIDATE, [pool(cost=0.1)])
    assert [both(result, key) for key in ("nodes", "nodesInUse", "cost")] == [(3, 1), (3, 1), (0.3, 0.1)]
    assert (both(result, "use"), result["moves"]) == (({"cpu": 0.2}, {"cpu": 0.6}), 2)


def test_an_empty_node_that_its_pool_keeps_is_still_paid_for():
    result = summary(nodes(2, pool="general"), SPARSE[:1], CONSOLIDATE, [pool(cost=1, min=2)])
    assert (both(result, "nodesInUse"), both(result, "cost")) == ((1, 1), (2, 2))
    assert {"cause": "it is empty, but its pool keeps it", "nodes": ["n2"]} in result["obstacles"]


def test_a_node_that_is_bought_raises_the_cost():
    result = summary([], [workload("w")], pools=[pool(cost=3)])
    assert (both(result, "nodesInUse"), both(result, "cost")) == ((0, 1), (0, 3))


def test_a_price_comes_from_the_pool_then_the_label_then_the_instance_type_and_is_never_guessed():
    typed, labelled = {"instance-type": "big"}, {"instance-type": "big", "dunnage/price": "20"}
    hosts = [node("n1", pool="general", labels=labelled), node("n2", labels=labelled)]
    hosts += [node("n3", labels=typed), node("n4", labels={"instance-type": "other"})]
    before = summary(hosts, [*SPARSE, vm("d", 1, "n4")], pools=[pool(cost=1)], prices={"big": 300})["before"]
    assert (before["cost"], before["unpriced"]) == (321, 1)


def test_room_is_stranded_where_a_median_workload_no_longer_fits():
    result = summary(nodes(3), [vm("a", 4, "n1"), vm("b", 4, "n1"), vm("c", 4, "n2")])
    assert result["before"]["stranded"] == {"cpu": 2}


def test_the_nodes_that_stay_are_grouped_by_cause():
    fixed = [workload("a", 1, on="n1"), workload("b", 1, on="n2"), vm("c", 1, "n3")]
    result = summary([*nodes(2), node("n3", keep=True)], fixed, CONSOLIDATE)
    assert result["obstacles"] == [
        {"cause": "a workload cannot leave: it is not migratable", "nodes": ["n1", "n2"]},
        {"cause": "it is marked to be kept", "nodes": ["n3"]},
    ]


def test_a_trial_of_consolidation_saves_what_the_policy_would_and_leaves_the_plan_alone():
    fleet = FleetFile(nodes=tuple(nodes(3)), workloads=SPARSE)
    tried, real = (
        plan_fleet(fleet, START, estimate=True),
        plan_fleet(replace(fleet, policy=CONSOLIDATE), START),
    )
    assert (tried.moves, tried.summary.after.nodes_in_use) == ([], 3)
    trial = tried.summary.with_consolidation
    assert (trial.after, trial.moves, trial.after.nodes_in_use) == (real.summary.after, 2, 1)
