"""Which placements and evictions the log shows as carried out."""

from dunnage.workers.actuator.outcomes import Outcomes, oldest_order
from dunnage_schemas.inbound import PlacementFailure, WorkloadRemoval
from tests.support.fleets import Fleet, node, nodes, workload


def outcomes(fleet):
    reader = Outcomes()
    found = [outcome for fact in fleet.facts for outcome in reader.read(fact, fact.revision)]
    assert reader.oldest_order() == oldest_order(fleet.state)
    return [(outcome.kind, outcome.workload.name, outcome.workload.node) for outcome in found]


def test_a_placement_counts_once_the_platform_has_reported_it():
    fleet = Fleet(node("n1"), workload("ours"), workload("theirs", on="n1"))
    fleet.schedule()
    assert outcomes(fleet) == []
    fleet.confirm()
    fleet.see(workload("ours", on="n1", labels={"changed": "yes"}))
    assert outcomes(fleet) == [("placed", "ours", "n1")]


def test_a_placement_that_the_platform_did_not_carry_out_never_counts():
    fleet = Fleet(nodes(2), [workload(name) for name in ("failed", "gone", "elsewhere")])
    fleet.schedule()
    assert set(fleet.where().values()) == {"n1"}
    fleet.see(
        PlacementFailure(workload="failed", node="n1", reason="refused"),
        WorkloadRemoval(name="gone"),
        workload("elsewhere", on="n2"),
    )
    assert outcomes(fleet) == []


def test_an_eviction_counts_once_when_its_victim_begins_to_end_or_is_gone():
    victims = [workload(name, 5, on="n1") for name in ("slow", "quick")]
    fleet = Fleet(node("n1"), victims, workload("high", 10, priority=1, preempts=True))
    fleet.schedule()
    assert outcomes(fleet) == []
    fleet.see(workload("slow", 5, on="n1", ending=True))
    assert outcomes(fleet) == [("evicted", "slow", "n1")]
    fleet.end_victims()
    assert outcomes(fleet) == [("evicted", "slow", "n1"), ("evicted", "quick", "n1")]
