import pytest

from dunnage.engine.planners.packleft import plan_pack_left, withdraw_marks
from dunnage_schemas.inbound import MoveRequest, NodeRemoval
from tests.support.fleets import Fleet, flat, node, nodes, policy, pool, vm, workload


def loaded(*cpus):
    return [nodes(len(cpus)), [workload(f"w{n}", cpu, on=f"n{n}") for n, cpu in enumerate(cpus, 1)]]


def marks(fleet, group="fleet", field="pack_left"):
    fleet.pack_left()
    return [getattr(one.marks.get(group), field, None) for _, one in sorted(fleet.state.nodes.items())]


def grouped(*assignments, **fields):
    return policy(assignmentGroups=[{"name": "g", "assignments": assignments, **fields}])


@pytest.mark.parametrize(
    ("cpus", "rule", "states"),
    [
        ((9, 8.5, 8, 3, 1), {}, "Use Use Avoid Deny Deny"),
        ((1, 3, 2, 0), {"numAvoid": 0}, "Deny Use Avoid Deny"),
        ((0, 0, 0), {}, "Deny Avoid Use"),
        ((6, 5, 4, 3, 2), {"fullPercent": 45, "numAvoid": 2}, "Use Use Avoid Avoid Deny"),
        ((5, 4, 3, 2, 1), {"percentAvoid": 79}, "Use Avoid Avoid Avoid Deny"),
    ],
)
def test_the_fullest_are_used_the_next_avoided_and_the_rest_denied(cpus, rule, states):
    assert marks(Fleet(policy(packLeft=rule), loaded(*cpus))) == states.split()


def test_fullness_is_the_larger_of_cpu_and_memory():
    load = [workload("a", 5, "1Gi", on="n1"), workload("b", 1, "6Gi", on="n2")]
    assert marks(Fleet(policy(packLeft={}), nodes(2, memory="10Gi"), load)) == ["Avoid", "Use"]


def test_only_differences_are_written():
    fleet = Fleet(policy(packLeft={}), loaded(5, 4, 3, 2))
    fleet.pack_left()
    fleet.see(workload("more", 1.5, on="n3"))
    assert [action.node for action in fleet.pack_left().actions] == ["n2", "n3"]
    assert fleet.pack_left().actions == []


@pytest.mark.parametrize("out", [{"cordoned": True}, {"ready": False}])
def test_a_node_that_takes_nothing_loses_its_state(out):
    fleet = Fleet(policy(packLeft={}), loaded(5, 4, 3))
    fleet.pack_left()
    fleet.see(node("n1", **out))
    assert marks(fleet) == [None, "Use", "Avoid"]


def test_marks_go_with_the_policy_or_when_nobody_keeps_them_up():
    fleet = Fleet(policy(packLeft={}), loaded(5, 4))
    fleet.pack_left()
    assert [action.marks for action in withdraw_marks(fleet.state)] == [{}, {}]
    fleet.see(policy())
    assert marks(fleet) == [None, None]


def test_the_states_steer_even_the_spread_pipeline():
    fleet = Fleet(policy(pipeline="spread", packLeft={}), loaded(5, 4, 0))
    fleet.pack_left()
    fleet.see([workload(name, 5) for name in "abc"])
    fleet.schedule()
    assert [fleet.where(name) for name in "abc"] == ["n1", "n2", "n3"]


def test_a_deny_node_opens_for_a_workload_that_fits_nowhere_else_and_no_pool_grows():
    fleet = Fleet(policy(packLeft={}), pool(), loaded(7, 6, 0))
    assert marks(fleet) == ["Use", "Avoid", "Deny"]
    fleet.see(workload("big", 8))
    assert marks(fleet) == ["Use", "Avoid", "Avoid"]
    assert fleet.scale().actions == []
    fleet.schedule()
    assert fleet.where("big") == "n3"


@pytest.mark.parametrize(("foreign", "last"), [(True, "Avoid"), (False, "Deny")])
def test_a_deny_node_opens_for_a_move_that_another_scheduler_has_to_finish(foreign, last):
    fleet = Fleet(policy(packLeft={}), loaded(7, 6, 0), vm("web", 1, "n1", lineage="web", foreign=foreign))
    fleet.see(MoveRequest(workload="web", to="n3"))
    assert marks(fleet) == ["Use", "Avoid", last]


@pytest.mark.parametrize(("foreign", "last"), [(True, "Avoid"), (False, "Deny")])
def test_a_deny_node_opens_for_a_workload_that_only_another_scheduler_can_place(foreign, last):
    unbound = workload("big", 8, blocked="its claim is unbound", foreign=foreign)
    assert marks(Fleet(policy(packLeft={}), loaded(7, 6, 0), unbound)) == ["Use", "Avoid", last]


def test_assignments_are_filled_in_order_and_the_rest_get_the_default():
    wanted = [{"name": "a", "numDesired": 1, "percentDesired": 45}, {"name": "b"}]
    fleet = Fleet(grouped(*wanted, defaultAssignment={"name": "rest"}), nodes(5))
    assert marks(fleet, "g", "assignment") == ["a", "a", "b", "rest", "rest"]


def test_nodes_keep_their_assignment_even_if_an_earlier_one_is_short():
    fleet = Fleet(grouped({"name": "a"}, {"name": "b"}), node("n5"), node("n6"))
    fleet.pack_left()
    fleet.see(node("n1"))
    assert marks(fleet, "g", "assignment") == [None, "a", "b"]
    fleet.see(NodeRemoval(name="n1"), NodeRemoval(name="n5"))
    assert marks(fleet, "g", "assignment") == ["b"]
    fleet.see(node("n7"))
    assert marks(fleet, "g", "assignment") == ["b", "a"]


def test_a_short_assignment_takes_a_surplus_and_then_from_the_default():
    def wanting(a, b):
        wanted = [{"name": "a", "numDesired": a}, {"name": "b", "numDesired": b}]
        fleet.see(grouped(*wanted, defaultAssignment={"name": "-"}))
        return "".join(marks(fleet, "g", "assignment"))

    fleet = Fleet(nodes(5))
    assert [wanting(*counts) for counts in ((1, 3), (2, 2), (5, 2), (1, 2))] == [
        "abbb-",
        "aabb-",
        "aabba",
        "--bba",
    ]


EVICTING = {"name": "a", "mode": "LabelAndTaint", "taintEffect": "NoExecute"}


def replicas(service, *hosts, **fields):
    return [workload(f"{service}-{n}", on=host, service=service, **fields) for n, host in enumerate(hosts)]


@pytest.mark.parametrize(
    ("load", "count", "tainted"),
    [
        ([replicas("web", "n1", "n1", "n2", "n3", "n3")], 1, ["n2"]),
        ([replicas("db", "n1"), workload("bare", on="n2"), replicas("web", "n1", "n3", "n3")], 1, ["n3"]),
        ([replicas("web", "n1", "n2"), replicas("api", "n3", "n3", "n4", "n4", "n4")], 2, ["n1", "n3"]),
        (
            [replicas("web", "n1", "n3"), replicas("db", "n2", tolerations=[{"operator": "Exists"}])],
            1,
            ["n2"],
        ),
    ],
)
def test_an_evicting_taint_goes_where_no_service_is_lost_and_least_is_evicted(load, count, tainted):
    hosts = sorted({replica.node for replica in flat(load)})
    fleet = Fleet(grouped(EVICTING | {"numDesired": count}), [node(host) for host in hosts], load)
    assert [
        host for host, mark in zip(hosts, marks(fleet, "g", "assignment"), strict=True) if mark
    ] == tainted


def test_an_evicting_assignment_passes_over_a_node_that_takes_no_work():
    fleet = Fleet(
        grouped(EVICTING), node("n1", cordoned=True), node("n2"), node("n3"), replicas("web", "n2", "n3")
    )
    assert marks(fleet, "g", "assignment") == [None, "a", None]


def test_a_surplus_goes_to_an_evicting_default_from_the_emptiest_node():
    fleet = Fleet(grouped({"name": "b", "numDesired": 3}), nodes(3), replicas("web", "n1", "n3"))
    fleet.pack_left()
    fleet.see(grouped({"name": "b", "numDesired": 2}, defaultAssignment=EVICTING))
    assert marks(fleet, "g", "assignment") == ["b", "a", "b"]


def test_a_choice_that_was_not_carried_out_follows_the_workloads():
    fleet = Fleet(grouped(EVICTING), nodes(2))
    assert [action.node for action in plan_pack_left(fleet.state).actions] == ["n1"]
    fleet.see(workload("late", on="n1"))
    assert marks(fleet, "g", "assignment") == [None, "a"]


def test_a_group_takes_only_its_targets_and_clears_those_that_leave():
    packed = {"name": "all", "schedulingMode": "PackLeft"}
    fleet = Fleet(
        grouped(targetLabels={"role": "x"}, exceptLabels={"protected": "true"}, defaultAssignment=packed)
    )
    fleet.see(
        nodes(2, labels={"role": "x"}), node("n3"), node("n4", labels={"role": "x", "protected": "true"})
    )
    assert marks(fleet, "g") == ["Avoid", "Use", None, None]
    fleet.see(node("n2"))
    assert marks(fleet, "g") == ["Use", None, None, None]


def test_an_assignment_can_be_selected_and_its_taint_keeps_others_off():
    fleet = Fleet(grouped({"name": "db", "mode": "LabelAndTaint"}), nodes(2))
    fleet.pack_left()
    fleet.see(
        workload("db", selector={"assignment/g": "db"}, tolerations=[{"key": "assignment/g", "value": "db"}]),
        workload("web"),
    )
    fleet.schedule()
    assert fleet.where() == {"db": "n1", "web": "n2"}


def test_a_replica_on_a_node_that_is_down_does_not_keep_its_service_up():
    load = replicas("web", "n1", "down"), replicas("api", "n2", "n2", "n3", "n3", "n3")
    fleet = Fleet(grouped(EVICTING | {"numDesired": 1}), nodes(3), node("down", ready=False), *load)
    fleet.pack_left()
    assert [name for name, record in fleet.state.nodes.items() if record.marks] == ["n2"]
