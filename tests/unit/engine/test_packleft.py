import pytest

from dunnage.engine.planners.packleft import withdraw_marks
from dunnage_schemas.inbound import MoveRequest, NodeRemoval
from tests.support.fleets import Fleet, node, nodes, policy, pool, vm, workload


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


def test_nodes_keep_their_assignment_until_an_earlier_one_needs_them():
    fleet = Fleet(grouped({"name": "a"}, {"name": "b"}), node("n5"), node("n6"))
    fleet.pack_left()
    fleet.see(node("n1"))
    assert marks(fleet, "g", "assignment") == [None, "a", "b"]
    fleet.see(NodeRemoval(name="n1"), NodeRemoval(name="n5"))
    assert marks(fleet, "g", "assignment") == ["a"]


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
