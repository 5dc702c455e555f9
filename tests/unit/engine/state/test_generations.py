"""A generation changes with whatever it covers, and a step that declares nothing depends on everything."""

from dunnage.engine.scoring.steps import Filter, Weigher
from dunnage.engine.scoring.steps.catalog import FILTERS, WEIGHERS
from dunnage_schemas.model import Metric
from dunnage_schemas.proposals import Note, SetNote
from tests.support.fleets import Fleet, node, nodes, policy, pool, workload


def test_every_table_that_a_planner_may_read_changes_the_generation_and_notes_do_not():
    fleet = Fleet()
    seen = [fleet.state.generation()]
    for event in (
        node("n"),
        workload("w"),
        pool(),
        policy(watermark=0.5),
        Metric(name="m", value=1, node="n"),
    ):
        fleet.see(event)
        seen.append(fleet.state.generation())
    fleet.accept(SetNote(key="k", note=Note(worker="w", about="node", name="n", text="words")))
    assert len(set(seen)) == len(seen)
    assert fleet.state.generation() == seen[-1]
    assert fleet.state.generation("nodes") == seen[1]


def test_an_abandoned_change_gives_the_generation_back_and_its_own_is_never_used_again():
    fleet = Fleet(nodes(1))
    before = fleet.state.generation()
    with fleet.state.speculation():
        fleet.see(workload("tried"))
        tried = fleet.state.generation()
    assert fleet.state.generation() == before
    fleet.see(workload("real"))
    assert fleet.state.generation() not in (before, tried)


class BesideABusyNode(Filter, frozen=True):
    """It depends on other nodes, and declares nothing."""

    name = "beside-a-busy-node"

    def passes(self, nodes, shape, rows):
        return (nodes.present & (nodes.population.sum() > 0))[rows]


class AfterTheBusiest(Weigher, frozen=True):
    name = "after-the-busiest"

    def scores(self, nodes, shape, rows):
        busiest = int(nodes.name(int(nodes.population.argmax()))[1:])
        return nodes.named([f"n{busiest + 1}"])[rows] * 1.0


def using(**steps):
    return policy(pipeline="own", pipelines={"own": steps})


def test_a_filter_that_declares_nothing_is_asked_again_after_a_change_to_another_node(monkeypatch):
    monkeypatch.setitem(FILTERS._kinds, BesideABusyNode.name, BesideABusyNode)
    fleet = Fleet(
        using(filters=[{"name": BesideABusyNode.name}]), node("large"), nodes(8, cpu=1), workload("w", 5)
    )
    fleet.schedule()
    assert fleet.where("w") is None
    fleet.see(workload("busy", on="n1"))
    fleet.schedule()
    assert fleet.where("w") == "large"


def test_a_weigher_that_declares_nothing_is_never_answered_from_a_cache(monkeypatch):
    monkeypatch.setitem(WEIGHERS._kinds, AfterTheBusiest.name, AfterTheBusiest)
    fleet = Fleet(
        using(weighers=[{"name": AfterTheBusiest.name}]), nodes(20), workload("a", on="n1"), workload("x")
    )
    fleet.schedule()
    fleet.see([workload(name, on="n7") for name in "bc"], workload("y"))
    fleet.schedule()
    assert (fleet.where("x"), fleet.where("y")) == ("n2", "n8")
