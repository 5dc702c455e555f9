"""How many more workloads fit, and what the loss of a domain would strand."""

import pytest

from dunnage.engine.planners.capacity import Question, answer
from dunnage.engine.planners.capacity import fit as fitting
from dunnage.engine.rules import Invalid
from dunnage.engine.scoring.steps import Filter
from dunnage.engine.scoring.steps.catalog import FILTERS
from tests.support.fleets import Fleet, node, nodes, policy, quota, reservation, vm, workload


def fit(fleet, *size, **fields):
    return answer(fleet.state, Question(workload(fitting.NEWCOMER, *size, **fields)))


def limits(found):
    return [(limit.nodes, limit.fit, limit.cause) for limit in found.limits]


def racks(**sizes):
    return [node(f"{rack}{n}", labels={"rack": rack}) for rack, size in sizes.items() for n in range(size)]


def test_it_says_what_limits_each_node():
    closed = node("closed", 64, "1Ti", cordoned=True)
    hosts = [node("n1", 8, "64Gi", overcommit={"cpu": 2}), node("n2", 64, "24Gi"), closed]
    found = fit(Fleet(hosts, node("capped", 64, "1Ti", maxRequest={"cpu": 2})), 4, "8Gi")
    assert found.fit == 7
    assert limits(found) == [
        (1, 4, "short of cpu"),
        (1, 3, "short of memory"),
        (1, 0, "cordoned"),
        (1, 0, "too small for so much cpu in one piece"),
    ]


def test_shares_fit_on_single_devices():
    fleet = Fleet(nodes(1, gpu=3), workload("a", gpu=0.7, on="n1"), workload("b", gpu=0.5, on="n1"))
    assert [fit(fleet, 0, gpu=share).fit for share in (0.3, 0.4, 1, 1.5)] == [5, 3, 1, 0]


def test_a_quota_is_named_when_it_is_the_limit():
    found = fit(Fleet(nodes(2), quota("a", max={"cpu": 7}), vm("old", 2, "n1", project="a")), 2, project="a")
    assert (found.fit, found.by_nodes, found.by_quota) == (2, 9, 2)
    assert found.summary[1] == "The limit is the quota a, whose max is 7 cpu. The nodes have room for 9."


def test_waiting_workloads_take_their_room_first_and_stay_waiting():
    fleet = Fleet(nodes(1), workload("small", 4), workload("huge", 99))
    found = fit(fleet, 2)
    assert (found.fit, found.summary[-1]) == (3, "This is with 1 waiting workload placed first.")
    assert fleet.where() == {"small": None, "huge": None}


def test_the_watermark_is_mentioned_but_stops_nothing():
    found = fit(Fleet(nodes(2), policy(watermark=0.5)), 2)
    assert (found.fit, found.summary[1]) == (10, "With more than 4, some nodes go above their watermark.")


def test_each_takes_one_of_a_nodes_pods():
    fleet = Fleet(node("n1", capacity={"cpu": 10, "pods": 4}), workload("a", requests={"pods": 1}, on="n1"))
    assert limits(fit(fleet, 1)) == [(1, 3, "short of pods")]


class TwoAtMost(Filter, frozen=True):
    name = "two-at-most"

    def passes(self, nodes, shape, rows):
        return nodes.population[rows] < 2


def test_a_plugin_is_asked_about_each_up_to_a_limit(monkeypatch):
    monkeypatch.setitem(FILTERS._kinds, TwoAtMost.name, TwoAtMost)
    fleet = Fleet(nodes(3), policy(fences=[{"name": TwoAtMost.name}]), vm("old", 1, "n1"))
    assert limits(fit(fleet, 1)) == [(3, 5, "refused by a plug-in's filter")]
    monkeypatch.setattr(fitting, "MOST_TRIED", 4)
    assert fit(fleet, 1).summary == ["At least 4 more of 1 cpu fit."]
    assert answer(fleet.state, Question(lose=(("@name", "n1"),))).stranded == []


def test_slots_count_only_for_their_project_and_for_what_fits_in_one():
    fleet = Fleet(nodes(1, cpu=16), reservation(count=2, cpu=4))
    assert [fit(fleet, 2, project=project).fit for project in ("shop", "other", None)] == [8, 4, 4]
    assert fit(fleet, 5, project="shop").fit == 1
    assert fit(fleet, 2, project="shop").summary[1] == "This counts 8 cpu in the project's unused slots."
    assert fit(fleet, 2).summary[1] == "It leaves 8 cpu in reserved slots that it may not use."


def test_a_workload_takes_the_slots_of_only_one_reservation():
    fleet = Fleet(nodes(1), reservation("one", 5), reservation("two", 5))
    assert limits(fit(fleet, 3, project="shop")) == [(1, 2, "short of room in any one slot")]


def test_failover_room_is_left_and_protected_newcomers_need_their_own():
    fleet = Fleet(policy(failover=[{"topologyKey": "@name"}]), nodes(2), vm("p", 4, "n1", protected=True))
    assert fit(fleet, 2).summary == [
        "6 more of 2 cpu fit.",
        "It leaves 4 cpu that is kept for failover already.",
    ]
    assert fit(fleet, 2, protected=True).fit == 3
    (cpu,) = answer(fleet.state, Question()).resources
    assert (cpu.used, cpu.set_aside, cpu.free) == (4e3, 4e3, 12e3)
    with pytest.raises(Invalid, match="the policy has no `failover`"):
        fit(Fleet(nodes(2)), 2, protected=True)


def test_a_lost_nodes_slots_move_before_its_workloads_restart():
    fleet = Fleet(nodes(1), reservation(count=2, cpu=3))
    fleet.see(node("n2", 8), vm("own", 3, "n1", project="shop"), vm("other", 4, "n1"))
    assert answer(fleet.state, Question(lose=(("@name", "n1"),))).stranded == ["other"]
    assert fleet.state.capacity_reservations["launch"].nodes == {"n1": 2}


def test_each_domain_is_lost_by_itself_and_unlabelled_nodes_are_named():
    fleet = Fleet(racks(a=2, b=1), node("spare", 4), vm("x", 8, "a0"), vm("y", 8, "a1"), vm("z", 2, "b0"))
    found = answer(fleet.state, Question(lose_each="rack"))
    assert [(each.value, each.displaced, each.stranded) for each in found.domains] == [
        ("a", ["x", "y"], ["y"]),
        ("b", ["z"], []),
    ]
    assert found.summary == [
        "Of 2 domains of rack, the loss of 1 would strand workloads.",
        "The worst is a, which strands 1 (8 cpu).",
        "No loss is tried of 1 node without the label rack: spare.",
    ]
    assert found.domains[0].reasons["y"].startswith("0 of 2 nodes fit: 2 short of cpu")


def test_several_domains_are_lost_together():
    state = Fleet(racks(a=1, b=1, c=1), vm("x", 8, "a0"), vm("y", 8, "b0")).state
    assert answer(state, Question(lose=(("rack", "a"),))).stranded == []
    assert answer(state, Question(lose=(("rack", "a"), ("@name", "b0")))).stranded == ["y"]


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        (Question(lose=(("rack", "c"),)), "no node has the label 'rack=c'; there are: a, b"),
        (Question(lose=(("rakc", "a"),)), "no node has the label 'rakc'; there are: @name, rack"),
        (Question(lose_each=""), "no node has the label ''"),
    ],
)
def test_a_label_that_no_node_has_is_an_error(question, cause):
    with pytest.raises(Invalid, match=cause):
        answer(Fleet(racks(a=1, b=1)).state, question)


def test_the_overview_has_what_is_left_and_the_common_sizes():
    fleet = Fleet(
        nodes(2), node("shut", cordoned=True), vm("a", 3, "n1"), vm("b", 3, "n1"), vm("c", 1, "shut")
    )
    found = answer(fleet.state, Question())
    (cpu,) = found.resources
    assert (cpu.total, cpu.used, cpu.closed, cpu.free, cpu.most_on_one_node) == (30e3, 7e3, 9e3, 14e3, 10e3)
    assert [(str(size.requests), size.workloads, size.fit) for size in found.sizes] == [
        ("3 cpu", 2, 4),
        ("1 cpu", 1, 14),
    ]
