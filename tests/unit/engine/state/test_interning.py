"""What saves time or memory changes no record and no decision."""

import gc
import weakref

import pytest

from dunnage.engine.model.shape import shape_of
from dunnage.engine.planners.scheduler import Scheduler
from dunnage.engine.scoring.explain import decide
from dunnage.engine.scoring.steps.weighers import Fullness
from dunnage.engine.state import explanations
from dunnage.engine.usage import neighbours
from dunnage.files.storage.folds import DamagedRecord, EncodedState
from dunnage_schemas.codec import encode
from dunnage_schemas.constraints import Peers, Requirement
from tests.support.fleets import Fleet, node, nodes, workload


def test_a_packed_explanation_reads_as_it_was_logged(monkeypatch):
    def placed():
        fleet = Fleet(nodes(3, cpu=4), [workload(f"ü{number}", cpu=3) for number in range(5)])
        fleet.schedule()
        return fleet.state.explanations

    plain = placed()
    monkeypatch.setattr(explanations, "_RECENT", 1)
    monkeypatch.setattr(explanations, "_BLOCK", 2)
    packed = placed()
    assert sum(isinstance(one, bytes) for one in packed._stored.values()) == 4
    assert dict(packed) == dict(plain)


@pytest.mark.parametrize("running", [1, 16, 35])
def test_a_loaded_state_has_the_explanations_of_running_and_of_waiting_workloads(running):
    fleet = Fleet(nodes(running, cpu=4), [workload(f"w{number}", cpu=3) for number in range(running + 2)])
    fleet.schedule()
    fleet.confirm()
    loaded = EncodedState.of(fleet.state).state().explanations
    assert len(loaded) == running + 2
    assert dict(loaded) == dict(fleet.state.explanations)


def test_a_damaged_explanation_of_a_running_workload_is_named_when_it_is_loaded():
    fleet = Fleet(nodes(2), [workload(f"w{number}") for number in range(20)])
    fleet.schedule()
    fleet.confirm()
    (encoded := EncodedState.of(fleet.state)).tables["explanations"]["w3"] = b'{"workload":'
    with pytest.raises(DamagedRecord, match="'w3' of explanations"):
        encoded.state()


def test_replicas_share_their_parts_and_keep_their_own_order_of_labels():
    orders = {"a": {"x": "1", "y": "2"}, "b": {"x": "1", "y": "2"}, "c": {"y": "2", "x": "1"}}
    stored = Fleet(
        node("n1"), [workload(name, on="n1", labels=one) for name, one in orders.items()]
    ).state.workloads
    assert stored["a"].labels is stored["b"].labels
    assert b'"labels":{"y":"2","x":"1"}' in encode(stored["c"])
    assert b"devices" not in encode(stored["c"])


def test_workloads_of_one_size_share_their_scores_whatever_their_labels(monkeypatch):
    scored, scores = [], Fullness.scores

    def counting(self, columns, shape, rows):
        scored.append(len(columns.present[rows]))
        return scores(self, columns, shape, rows)

    monkeypatch.setattr(Fullness, "scores", counting)
    Fleet(nodes(100), [workload(f"w{number}", labels={"own": str(number)}) for number in range(5)]).schedule()
    assert scored[1:] == [1, 1, 1, 1]


def test_an_early_decision_is_the_one_that_the_logged_workload_gets():
    fleet, asked = Fleet(nodes(3), workload("there", on="n2")), workload("w")
    decision = Scheduler().decide_early(fleet.state, asked, fleet.now)
    fleet.see(asked)
    assert decision == decide(fleet.state.pipeline, "w", shape_of(fleet.state.workloads["w"]))


def test_nothing_is_decided_early_ahead_of_a_workload_that_fits_again():
    fleet = Fleet(node("n1", cpu=1), workload("parked", cpu=2))
    fleet.schedule()
    assert Scheduler().decide_early(fleet.state, workload("w", cpu=1), fleet.now)
    fleet.see(node("n1", cpu=2))
    assert Scheduler().decide_early(fleet.state, workload("w", cpu=1), fleet.now) is None


def test_a_new_rule_looks_only_at_the_workloads_with_its_label(monkeypatch):
    placed = [workload(f"w{number}", on="n1", labels={"app": f"a{number % 10}"}) for number in range(50)]
    fleet, looked = Fleet(node("n1"), placed), []
    tally = fleet.state.accounts.neighbours.tally
    assert tally(Peers(labels=(Requirement(key="app", values=("a1",)),))).present == {"n1": 5}
    fleet.see(workload("w1", on="n1", labels={"app": "a2"}))
    monkeypatch.setattr(neighbours, "is_among", lambda _, tags: looked.append(tags) or True)
    assert tally(Peers(labels=(Requirement(key="app", values=("a2",)),))).present == {"n1": 6}
    assert len(looked) == 6


def test_a_state_that_is_dropped_is_freed_without_the_collector():
    gc.disable()
    try:
        fleet = Fleet(nodes(3), workload("w"))
        Scheduler().plan(fleet.state, fleet.now)
        parts = weakref.ref(fleet.state), weakref.ref(fleet.state.columns)
        del fleet
        assert [part() for part in parts] == [None, None]
    finally:
        gc.enable()
