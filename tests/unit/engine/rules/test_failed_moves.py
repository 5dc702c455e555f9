"""Hours of moves on a platform that refuses some of them, for reasons that the fleet does not show."""

from datetime import timedelta

import pytest

from dunnage.engine.planners.descheduler import plan_drains
from dunnage_schemas.inbound import DrainRequest, MoveFinish, MoveRequest
from tests.support.fleets import START, Fleet, moved, node, policy, vm, workload


def others(count, **fields):
    return [node(f"n{number:03}", cpu=100, **fields) for number in range(count)]


def draining(workloads, *events):
    load = [vm(f"w{number:02}", 1, "source") for number in range(workloads)]
    return Fleet(node("source", cpu=100), *events, load, DrainRequest(node="source"))


def run(fleet, refuses, hours=6, step=Fleet.drain):
    """Plan every five minutes until nothing more is planned, and return the moves that failed."""
    failed = []
    for _ in range(hours * 12):
        while moved(step(fleet)):
            for move in fleet.state.active_moves():
                failed += [move] if refuses(move) else []
                fleet.see(MoveFinish(id=move.id, outcome="failed" if refuses(move) else "succeeded"))
            assert len(failed) < 200
        fleet.wait(minutes=5)
    return failed


def minutes(moves):
    return [(move.planned_at - START) // timedelta(minutes=1) for move in moves]


def test_a_workload_tries_each_destination_once_until_it_finds_the_valid_one():
    fleet = draining(1, others(12), node("valid", cpu=100))
    failed = run(fleet, lambda move: move.to != "valid")
    assert [move.to for move in failed] == [f"n{number:03}" for number in range(12)]
    assert fleet.where("w00") == "valid"


def test_neighbours_share_the_search_and_all_follow_the_one_that_gets_through():
    fleet = draining(20, others(30), node("valid", cpu=100))
    failed = run(fleet, lambda move: move.to != "valid", hours=1)
    assert set(fleet.where().values()) == {"valid"}
    assert (len(failed) <= 32, max(minutes(failed))) == (True, 10)


def test_nodes_that_are_like_those_that_refused_are_tried_last():
    far = [node(f"far{number}", cpu=100, labels={"rack": "far"}) for number in range(200)]
    fleet = draining(1, far, node("valid", cpu=100))
    assert len(run(fleet, lambda move: move.to != "valid", hours=1)) == 2
    assert fleet.where("w00") == "valid"


@pytest.mark.parametrize(("workloads", "destinations", "failures"), [(1, 1, 8), (1, 100, 18), (20, 100, 120)])
def test_moves_that_always_fail_back_off(workloads, destinations, failures):
    assert len(run(draining(workloads, others(destinations)), lambda _: True)) == failures


def test_the_back_off_outlasts_the_history():
    failed = run(draining(1, others(100)), lambda _: True, hours=72)
    assert sum(minute >= 48 * 60 for minute in minutes(failed)) == 18


def test_a_workload_that_cannot_move_holds_up_no_other():
    fleet = draining(10, others(3))
    failed = run(fleet, lambda move: move.workload == "w00")
    assert [name for name, place in fleet.where().items() if place == "source"] == ["w00"]
    assert len(failed) <= 10
    (words,) = fleet.drain().obstacles.values()
    assert f"UTC, since its last {len(failed)} moves came to nothing" in words


def test_a_passing_refusal_is_outlived():
    fleet = draining(4, others(2))
    failed = run(fleet, lambda move: move.planned_at < START + timedelta(minutes=25), hours=2)
    assert ("source" in fleet.where().values(), len(failed) <= 16) == (False, True)


def test_a_node_that_refuses_several_sources_is_left_for_last_by_the_others():
    sources = [node(f"s{number}") for number in range(6)]
    load = [vm(f"w{number}", 1, f"s{number}") for number in range(6)]
    fleet = Fleet(sources, load, node("broken"), workload("ballast", 4, on="broken"), node("valid"))
    fleet.see([DrainRequest(node=source.name) for source in sources])
    assert len(run(fleet, lambda move: move.to == "broken", hours=1)) == 2
    assert set(fleet.where().values()) == {"broken", "valid"}


def test_a_move_of_dunnages_own_accord_backs_off_after_each_failure():
    load = vm("w", 3, "source"), workload("fixed", 3, on="source")
    fleet = Fleet(policy(watermark=0.5), node("source"), others(4), *load)
    failed = run(fleet, lambda _: True, step=Fleet.deschedule)
    assert minutes(failed) == [0, 10, 30, 70, 150, 310]
    assert [move.to[-1] for move in failed] == list("012301")


def test_draining_again_tries_at_once_and_still_somewhere_new():
    fleet = draining(1, others(30))
    tried = {move.to for move in run(fleet, lambda _: True, hours=2)}
    assert fleet.see(DrainRequest(node="source"), DrainRequest(node="source")) == ["node.closed"]
    ((_, _, to),) = moved(fleet.drain())
    assert to not in tried


def test_an_operators_move_without_a_destination_avoids_those_that_refused():
    fleet = Fleet(node("source"), others(2), vm("w", 1, "source"))
    for _ in range(2):
        fleet.see(MoveRequest(workload="w"))
        fleet.finish_moves("failed")
    assert {move.to for move in fleet.state.moves.values()} == {"n000", "n001"}


def test_a_planner_that_remembers_plans_as_a_fresh_one_through_every_wait():
    def compared(fleet):
        fresh, plan = plan_drains(fleet.state, fleet.now), fleet.drain()
        assert (plan.actions, plan.obstacles) == (fresh.actions, fresh.obstacles)
        return plan

    fleet = draining(4, others(14), node("valid", cpu=100))
    run(fleet, lambda move: move.to != "valid" or move.workload == "w00", step=compared)
    assert fleet.where() == {"w00": "source", "w01": "valid", "w02": "valid", "w03": "valid"}
