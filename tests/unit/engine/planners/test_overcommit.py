import pytest
from msgspec import ValidationError

from tests.support.fleets import Fleet, node, policy, pool, workload

GENERAL = {"hasTrait": "GENERAL", "overcommit": {"cpu": 4, "memory": 1.5}}


def ratios(fleet, name="n"):
    fleet.overcommit()
    return fleet.state.nodes[name].overcommit


def test_later_rules_win_resource_by_resource():
    rules = [GENERAL, {"hasntTrait": "FAST", "overcommit": {"cpu": 2}}]
    fleet = Fleet(policy(overcommit=rules), node("n", traits=["GENERAL"]), node("fast", traits=["FAST"]))
    assert (ratios(fleet), ratios(fleet, "fast")) == ({"cpu": 2, "memory": 1.5}, {})
    assert fleet.overcommit().actions == []


def test_a_ratio_that_is_already_in_force_is_not_written():
    fleet = Fleet(
        policy(overcommit=[GENERAL]), node("n", traits=["GENERAL"], overcommit=GENERAL["overcommit"])
    )
    assert fleet.overcommit().actions == []


def test_when_its_trait_goes_the_earlier_ratio_returns_and_unmapped_ones_are_untouched():
    fleet = Fleet(
        policy(overcommit=[GENERAL]), node("n", traits=["GENERAL"], overcommit={"cpu": 2, "disk": 3})
    )
    echoed = ratios(fleet)
    fleet.see(node("n", overcommit=echoed))
    assert ratios(fleet) == {"cpu": 2, "memory": 1, "disk": 3}
    assert fleet.logged("node.overcommitted")[-1].ratios == {"cpu": 2, "memory": 1}


def test_a_report_that_is_silent_about_a_ratio_leaves_it_in_force():
    fleet = Fleet(policy(overcommit=[GENERAL]), node("n", traits=["GENERAL"]))
    fleet.overcommit()
    assert fleet.see(node("n", traits=["GENERAL"])) == []


def test_a_raised_ratio_lets_a_waiting_workload_in():
    fleet = Fleet(policy(overcommit=[GENERAL]), node("n", traits=["GENERAL"]), workload("w", 30))
    fleet.schedule()
    fleet.cycle()
    assert fleet.where("w") == "n"


def test_lowering_a_ratio_below_use_evicts_nothing_is_reported_and_admits_no_more():
    rule = {"hasTrait": "GENERAL", "overcommit": {"cpu": 2}}
    fleet = Fleet(policy(overcommit=[rule]), node("n", traits=["GENERAL"], overcommit={"cpu": 4}))
    fleet.see(
        workload("big", 30, on="n", migratable=True),
        node("other", 40, taints=[{"key": "k"}]),
        workload("new"),
    )
    fleet.cycle()
    assert fleet.where() == {"big": "n", "new": None}
    assert "more cpu reserved than its overcommit ratio allows" in fleet.overcommit().obstacles["node", "n"]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (
            lambda: policy(overcommit=[{"hasTrait": "T", "overcommit": {"cpu": 0.5}}]),
            r"cpu is 0.5.*overcommit\[0\]",
        ),
        (lambda: policy(overcommit=[{"overcommit": {"cpu": 2}}]), "exactly one of hasTrait and hasntTrait"),
        (
            lambda: policy(overcommit=[GENERAL | {"hasntTrait": "U"}]),
            "exactly one of hasTrait and hasntTrait",
        ),
        (lambda: policy(watermark=1.2), "<= 1.0.*watermark"),
        (lambda: pool(min=11), r"min \(11\) is above max \(10\)"),
    ],
)
def test_an_invalid_policy_is_refused_with_its_path_and_cause(build, cause):
    with pytest.raises(ValidationError, match=cause):
        build()
