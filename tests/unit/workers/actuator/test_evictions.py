"""The calls that a state with evictions asks for."""

from unittest.mock import Mock

from dunnage.runtime.fleet.ports import Platform
from dunnage.workers.actuator.platform_actions import background_actions, urgent_actions
from dunnage_schemas.inbound import WorkloadRemoval
from tests.support.fleets import Fleet, node, nodes, workload

PLATFORM = Platform(actuator=Mock(), evictor=Mock(), marker=Mock())


def urgent(fleet):
    return list(urgent_actions(fleet.state, PLATFORM, None))


def test_a_victim_that_is_only_placed_is_evicted_and_never_started():
    fleet = Fleet(node("n1"), workload("low", 10))
    fleet.schedule()
    [placement] = urgent(fleet)
    fleet.see(workload("high", 10, priority=1, preempts=True))
    fleet.schedule()
    assert [(action.kind, action.name) for action in urgent(fleet)] == [("evict", "low")]
    assert not placement.holds(fleet.state)


def test_a_takers_victims_go_together_and_stay_queued_while_others_end():
    victims = [workload(f"{side}{number}", 5, on=f"n{number}") for side in "ab" for number in (1, 2)]
    fleet = Fleet(nodes(2), victims, [workload(name, 10, priority=1, preempts=True) for name in "xy"])
    fleet.schedule()
    actions = urgent(fleet)
    assert [action.call.args[1].name for action in actions] == ["x", "x", "y", "y"]
    shown = (action for action in background_actions(fleet.state, PLATFORM) if action.kind == "explain")
    assert {action.call.args[1] for action in shown} == {"n1", "n2"}
    fleet.see(workload("another"))
    assert all(action.holds(fleet.state) for action in actions)
    fleet.end_victims()
    assert not any(action.holds(fleet.state) for action in actions)


def test_a_nomination_gives_way_for_less_time_once_its_victims_are_ending():
    def gives_way():
        [shown] = (action for action in background_actions(fleet.state, PLATFORM) if action.kind == "explain")
        return shown.gives_way

    victims = [workload(name, 5, on="n1") for name in "ab"]
    fleet = Fleet(node("n1"), victims, workload("high", 10, priority=1, preempts=True))
    fleet.schedule()
    assert gives_way() == 20
    fleet.see(workload("a", 5, on="n1", ending=True), WorkloadRemoval(name="b"))
    assert gives_way() == 2
