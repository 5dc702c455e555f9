"""An operator's cordon, and the reason, the evictions and the preview of a drain."""

from copy import deepcopy

import pytest

from dunnage.engine.planners.maintenance.preview import preview_drain
from dunnage_schemas.inbound import CordonRequest, DrainRequest, UndrainRequest
from dunnage_schemas.model import Budget
from tests.support.fleets import Fleet, gang, node, nodes, policy, pool, vm, workload


def settle(fleet, cycles=30):
    for _ in range(cycles):
        fleet.cycle()


def test_cordoned_node_takes_nothing_new_and_keeps_what_it_has():
    fleet = Fleet(policy(consolidate=True), nodes(2), vm("old", 1, "n1"), vm("other", 2, "n2"))
    fleet.see(CordonRequest(node="n1", reason="a fan is loud"), workload("new"))
    settle(fleet)
    assert fleet.where() == {"old": "n1", "other": "n2", "new": "n2"}
    assert fleet.state.nodes["n1"].drain.reason == "a fan is loud"
    fleet.see(UndrainRequest(node="n1"), workload("large", 9))
    fleet.schedule()
    assert fleet.where("large") == "n1"


def test_empty_cordoned_node_is_not_removed_from_its_pool():
    fleet = Fleet(pool(), nodes(2, pool="general"), CordonRequest(node="n1"))
    settle(fleet, 60)
    assert list(fleet.state.nodes) == ["n1"]


def test_cordon_calls_off_a_consolidation_but_not_an_operators_drain():
    fleet = Fleet(policy(consolidate=True), nodes(2), vm("a", 1, "n1"), vm("b", 2, "n2"))
    fleet.deschedule()
    assert [move.state for move in fleet.state.moves.values()] == ["planned"]
    fleet.see(CordonRequest(node="n1"))
    assert [move.state for move in fleet.state.moves.values()] == ["cancelled"]
    fleet.see(DrainRequest(node="n1"), CordonRequest(node="n1"))
    settle(fleet)
    assert fleet.where("a") == "n2"


def test_repeated_drain_keeps_its_reason():
    fleet = Fleet(nodes(1), DrainRequest(node="n1", reason="new disks"), DrainRequest(node="n1"))
    assert fleet.state.nodes["n1"].drain.reason == "new disks"


def test_drain_evicts_just_the_workloads_that_it_names():
    fleet = Fleet(nodes(2), workload("job", on="n1"), workload("db", on="n1"), vm("web", 1, "n1"))
    fleet.see(DrainRequest(node="n1", evict=("job",)), DrainRequest(node="n1", evict=("job",)))
    assert [fact.workload for fact in fleet.logged("workload.evicted")] == ["job"]
    fleet.end_victims()
    settle(fleet)
    assert fleet.where() == {"db": "n1", "web": "n2"}


@pytest.mark.parametrize(
    ("others", "victims", "words"),
    [
        ([workload("a", on="n2")], "a", "a is not on a node that is to be drained"),
        ([workload("a", on="n1", preemptible=False)], "a", "not preemptible"),
        ([workload("a", on="n1"), policy(preemption=False)], "a", "forbids preemption"),
        (
            [Budget(name="pdb", allowed=1), *(workload(name, on="n1", budgets=["pdb"]) for name in "ab")],
            "a b",
            "would break the disruption budget pdb",
        ),
        (gang("g", 2, on="n1"), gang("g", 2)[0].name, "too few members"),
    ],
)
def test_refused_eviction_leaves_the_node_open(others, victims, words):
    fleet = Fleet(nodes(2), others)
    assert fleet.see(DrainRequest(node="n1", evict=tuple(victims.split()))) == ["request.refused"]
    assert words in fleet.facts[-1].reason


def test_preview_says_what_the_drain_then_does_and_changes_nothing():
    movers = [vm(f"vm{number}", 2, "n1") for number in range(4)]
    fleet = Fleet(
        node("n1", 30), node("n2"), node("n3"), movers, vm("big", 11, "n1"), workload("db", on="n1")
    )
    before = deepcopy({name: dict(table) for name, table in fleet.state.tables.items()})
    preview = preview_drain(fleet.state, DrainRequest(node="n1"), fleet.now)
    assert {name: dict(table) for name, table in fleet.state.tables.items()} == before
    assert (list(preview.staying), preview.staying["db"]) == (["big", "db"], "it is not migratable")
    fleet.see(DrainRequest(node="n1"))
    settle(fleet)
    moved = {name: on for name, on in fleet.where().items() if on != "n1"}
    assert {move.workload: move.to for move in preview.moves} == moved
