"""A service's replicas are spread over zones and then nodes, unless something says otherwise."""

from collections import Counter

import pytest

from dunnage.engine.planners import Share
from dunnage.engine.planners.scheduler import BATCH, Scheduler
from dunnage_schemas.inbound import DrainRequest
from tests.support.fleets import Fleet, node, nodes, policy, workload

WEB = {"labels": [{"key": "app", "values": ["web"]}]}


def zoned(zones="abc", each=2, **fields):
    return [node(f"{zone}{n}", labels={"zone": zone}, **fields) for zone in zones for n in range(each)]


def replicas(count, service="web", **fields):
    return [
        workload(f"{service}{n}", service=service, labels={"app": service}, **fields) for n in range(count)
    ]


def placed(*events, service="web"):
    """How many of the service's replicas each node gets."""
    fleet = Fleet(*events)
    fleet.schedule()
    return Counter(host for name, host in fleet.where().items() if name.startswith(service))


def by_zone(counts):
    return sorted(Counter(host[0] for host in counts.elements()).values())


OWN = {"pipeline": "own", "pipelines": {"own": {"weighers": [{"name": "fullness"}]}}}


@pytest.mark.parametrize("rules", [{}, {"pipeline": "spread"}, {"pipeline": "peak"}, OWN])
@pytest.mark.parametrize("cpu", [None, 1])
@pytest.mark.parametrize(("count", "most"), [(3, 1), (6, 1), (18, 3)])
def test_replicas_go_to_different_zones_and_then_different_nodes(rules, cpu, count, most):
    counts = placed(policy(**rules), zoned(), workload("other", 6, on="a1"), replicas(count, cpu=cpu))
    assert by_zone(counts) == [count // 3] * 3
    assert set(counts.values()) == {most}


def test_services_are_packed_together():
    fleet = Fleet(zoned(each=4), [replicas(3, f"s{number}-") for number in range(10)])
    fleet.schedule()
    assert Counter(fleet.where().values()) == {"a0": 10, "b0": 10, "c0": 10}


def test_services_that_ask_for_nothing_are_shared_among_the_nodes_in_use():
    fleet = Fleet(zoned(), replicas(3), [replicas(1, f"s{number}-", cpu=None) for number in range(9)])
    fleet.schedule()
    assert Counter(fleet.where().values()) == {"a0": 4, "b0": 4, "c0": 4}


def test_the_nodes_without_a_zone_are_one_domain():
    assert by_zone(placed(zoned("a", 4), nodes(4), replicas(4))) == [2, 2]
    assert set(placed(nodes(4), replicas(4)).values()) == {1}


def test_a_policy_names_other_labels_or_none():
    racks = [node(f"{rack}{n}", labels={"rack": rack}) for rack in "xy" for n in range(2)]
    assert placed(policy(spreadOver=["rack"]), racks, replicas(4)) == {"x0": 2, "y0": 2}
    assert placed(policy(spreadOver=[]), zoned(), replicas(4)) == {"a0": 4}


def test_a_workloads_own_spread_rule_replaces_the_default():
    rule = {"peers": WEB, "topologyKey": "zone", "maxSkew": 9}
    assert placed(zoned(), replicas(4, spread=[rule])) == {"a0": 4}


def test_replicas_that_prefer_a_zone_all_go_there_and_are_spread_within_it():
    prefers = [{"anyOf": [[{"key": "zone", "values": ["b"]}]], "weight": 1}]
    assert placed(zoned(), replicas(12, nodeAffinity=prefers)) == {"b0": 6, "b1": 6}


def test_replicas_that_prefer_a_peers_node_all_go_there():
    near = [{"peers": {"labels": [{"key": "app", "values": ["db"]}]}, "weight": 1}]
    assert placed(zoned(), replicas(1, "db", on="c1"), replicas(8, peerAffinity=near)) == {"c1": 8}


def test_a_soft_taint_is_avoided_however_many_replicas_there_are():
    shy = node("shy", taints=[{"key": "k", "effect": "PreferNoSchedule"}])
    assert placed(shy, zoned("a"), replicas(16)) == {"a0": 8, "a1": 8}


def test_a_replica_that_is_shutting_down_does_not_count():
    old = workload("old", service="web", on="a0", ending=True)
    assert placed(zoned("ab", 1), old, replicas(1)) == {"a0": 1}


def test_the_explanation_shows_what_spreading_counted_for():
    fleet = Fleet(zoned("ab", 1), replicas(2))
    fleet.schedule()
    explanation = fleet.state.explanations["web1"]
    assert (explanation.winner.node, explanation.winner.scores["spread-replicas"]) == ("b0", 4)
    assert explanation.runner_up.scores["spread-replicas"] < 0


def test_schedulers_that_decide_at_the_same_moment_spread_every_service():
    fleet = Fleet(zoned(cpu=100), [replicas(3, f"s{number}-") for number in range(12)])
    plans = [Scheduler().plan(fleet.state, fleet.now, Share(index, 3)) for index in range(3)]
    assert all(plan.actions for plan in plans)
    fleet.accept([plan.actions for plan in plans])
    assert len({(name[:-1], host[0]) for name, host in fleet.where().items()}) == 36


def test_a_batch_counts_the_replicas_of_one_that_is_still_on_its_way():
    fleet = Fleet(zoned(each=1, cpu=1000), replicas(BATCH + 1))
    first = fleet.scheduler.plan(fleet.state, fleet.now).actions
    fleet.accept(first, fleet.scheduler.plan(fleet.state, fleet.now, sent=first).actions)
    assert set(Counter(fleet.where().values()).values()) == {(BATCH + 1) // 3}


@pytest.mark.parametrize(
    ("rule", "tolerations", "count"),
    [({"toleratedOnly": True}, [], 4), ({}, [], 2), ({"toleratedOnly": True}, [{"operator": "Exists"}], 2)],
)
def test_a_node_that_is_being_drained_is_no_domain_for_a_spread_that_honours_taints(rule, tolerations, count):
    waiting = replicas(4, spread=[{"peers": WEB, **rule}], tolerations=tolerations)
    counts = placed(nodes(3), DrainRequest(node="n3"), waiting)
    assert counts["n1"] + counts["n2"] == count
