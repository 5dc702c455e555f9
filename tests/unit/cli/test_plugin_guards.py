"""Plug-ins as a newcomer would write them."""

import numpy as np
import pytest

from dunnage.cli.config.plugin_guards import guarded
from dunnage.engine.model.errors import StepFailed
from dunnage.engine.scoring.steps.catalog import DETECTORS, FILTERS, WEIGHERS
from dunnage.plugin import Candidate, Detector, Filter, Weigher
from tests.support.fleets import Fleet, node, nodes, policy, vm, workload


@pytest.fixture
def using(monkeypatch):
    """Installs a step, and gives the policy that names it."""

    def install(kind, **params):
        catalog = (
            FILTERS if issubclass(kind, Filter) else WEIGHERS if issubclass(kind, Weigher) else DETECTORS
        )
        monkeypatch.setitem(catalog._kinds, kind.name, guarded(kind, catalog.what))
        steps = [{"name": kind.name, "params": params}]
        if catalog is DETECTORS:
            return policy(detectors=steps)
        return policy(pipeline="mine", pipelines={"mine": {f"{catalog.what}s": steps}})

    return install


def placed(*events):
    fleet = Fleet(*events)
    fleet.schedule()
    return fleet.where()


class ByProject(Filter, frozen=True):
    name = "by-project"
    keys: list[str] = []

    def passes(self, nodes, shape, rows):
        return nodes.where(self, lambda node: node.labels[self.keys[0]] == shape.tags.project, rows)


class ByProjectInASet(Filter, frozen=True):
    name = "in-a-set"
    keys: list[str] = []

    def passes(self, nodes, shape, rows):
        allowed = {shape.tags.project}
        return nodes.where("any key", lambda node: allowed & {node.labels["team"]}, rows)


@pytest.mark.parametrize("kind", [ByProject, ByProjectInASet])
def test_a_test_that_reads_the_workload_is_not_reused_for_another(using, kind):
    teams = [node(team, labels={"team": team}) for team in "ab"]
    jobs = [workload(f"{team}{number}", project=team) for number in (1, 2) for team in "ab"]
    assert placed(using(kind, keys=["team"]), teams, jobs) == {"a1": "a", "a2": "a", "b1": "b", "b2": "b"}


@pytest.mark.parametrize("values", [(200, 4000, 300), (-3, -1, -2), (0.25, 0.75, 0.5), (0, 0.5, 0)])
def test_a_number_of_a_node_keeps_its_size_and_is_renewed_when_the_node_changes(using, values):
    # A function that reads a list is never cached, so this one is given only a method of it.
    note = (asked := []).append

    class Fast(Weigher, frozen=True):
        name = "fast"

        def scores(self, nodes, shape, rows):
            return nodes.of_nodes(self, speed, rows)

    def speed(node):
        note(node.name)
        return values[int(node.labels["place"])]

    fleet = Fleet(using(Fast), [node(f"n{place}", labels={"place": str(place)}) for place in range(3)])
    fleet.see(workload("a"), workload("b", 2))
    fleet.schedule()
    assert (fleet.where(), sorted(asked)) == ({"a": "n1", "b": "n1"}, ["n0", "n1", "n2"])
    fleet.see(node("n1", labels={"place": "0"}), node("n2", labels={"place": "1"}), workload("c"))
    fleet.schedule()
    assert (fleet.where("c"), len(asked)) == ("n2", 5)


@pytest.mark.parametrize("basis", [None, "shape"])
def test_rows_can_be_counted_and_walked_and_a_result_may_be_a_list(using, basis):
    class Roomy(Weigher, frozen=True):
        name = "roomy"
        cached_by = basis

        def scores(self, nodes, shape, rows):
            cpu = nodes.resource("cpu")
            with np.errstate(all="raise"):
                return [1 - cpu.reserved[rows[place]] / cpu.limit[rows[place]] for place in range(len(rows))]

    assert placed(using(Roomy), nodes(2), workload("a", 2), workload("b")) == {"a": "n1", "b": "n2"}


def test_a_detector_may_give_names(using):
    class Named(Detector, frozen=True):
        name = "named"

        def detect(self, state, now):
            return [Candidate(name, "it is in the way") for name in state.accounts.of("n1").residents]

    fleet = Fleet(using(Named), nodes(2), vm("a", 1, "n1"))
    fleet.deschedule()
    assert [(move.workload, move.to) for move in fleet.state.moves.values()] == [("a", "n2")]


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (
            lambda: {}["speed"],
            r"the weigher bad failed at line \d+ of test_plugin_guards.py: KeyError\('speed'",
        ),
        (lambda: [1, 2, 3], "the weigher bad failed: .*it gave 3 results for 2 rows"),
        (lambda: [1, np.nan], "the weigher bad failed: .*NaN"),
    ],
)
def test_a_failing_step_is_named(using, result, words):
    class Bad(Weigher, frozen=True):
        name = "bad"

        def scores(self, nodes, shape, rows):
            return result()

    with pytest.raises(StepFailed, match=words):
        placed(using(Bad), nodes(2), workload("a"))
