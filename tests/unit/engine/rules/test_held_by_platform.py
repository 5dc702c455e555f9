"""Ratios and move histories that the platform holds, and moves that it bookmarks."""

from itertools import pairwise

from dunnage.engine.planners.dry_run import plan_fleet
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.inbound import MovePreparation, MoveRequest, MoveStart, PauseRequest, RatiosApplied
from dunnage_schemas.model import Metric
from tests.support.fleets import START, Fleet, moved, node, nodes, policy, vm, workload

RULES = policy(overcommit=[{"hasTrait": "T", "overcommit": {"cpu": 4, "unwritable": 2}}])


def host(ratio, traits=("T",)):
    return node("n", traits=traits, overcommit={"cpu": ratio}, writableRatios=["cpu"])


def wrote(ratio):
    return RatiosApplied(node="n", ratios={"cpu": ratio}, changed=("cpu",))


def due(fleet):
    fleet.overcommit()
    return fleet.state.nodes["n"].overcommit_due


def test_a_raised_ratio_gives_no_room_until_the_platform_reports_it():
    fleet = Fleet(RULES, host(2), workload("w", 30))
    assert due(fleet) == {"cpu": 4}
    fleet.schedule()
    assert (fleet.where("w"), fleet.overcommit().actions) == (None, [])
    fleet.see(wrote(4), host(4))
    fleet.cycle()
    assert (fleet.where("w"), due(fleet)) == ("n", {})


def test_a_ratio_that_comes_back_rounded_counts_as_written():
    fleet = Fleet(policy(overcommit=[{"hasTrait": "T", "overcommit": {"cpu": 4 / 3}}]), host(2))
    assert due(fleet)
    fleet.see(host(1.33333))
    assert due(fleet) == {}


def test_a_write_is_undone_even_if_its_trait_goes_before_it_is_reported():
    fleet = Fleet(RULES, host(2))
    fleet.overcommit()
    fleet.see(wrote(4), host(2, traits=()))
    assert due(fleet) == {"cpu": 2}
    fleet.see(wrote(2))
    assert due(fleet) == {}


def test_a_trait_that_flickers_does_not_lose_the_original_ratio():
    fleet = Fleet(RULES, host(2))
    fleet.overcommit()
    for traits in ((), ("T",), ()):
        fleet.see(host(4, traits))
        fleet.overcommit()
    assert due(fleet) == {"cpu": 2}


def test_a_ratio_that_keeps_being_reverted_is_reported_and_left_alone_for_a_day():
    fleet = Fleet(RULES, host(2))
    for _ in range(3):
        assert due(fleet) == {"cpu": 4}
        fleet.see(wrote(4), host(4), host(2))
    plan = fleet.overcommit()
    assert plan.actions == []
    assert "keeps changing it to 2" in plan.obstacles["ratio", "n"]
    fleet.wait(hours=25)
    assert due(fleet) == {"cpu": 4}


def test_so_is_one_that_is_reverted_before_it_is_ever_reported():
    fleet = Fleet(RULES, host(2))
    fleet.overcommit()
    fleet.see(wrote(4), wrote(4), wrote(4))
    assert due(fleet) == {}
    assert ("ratio", "n") in fleet.overcommit().obstacles


def test_plan_takes_a_ratio_as_written():
    outcome = plan_fleet(FleetFile(nodes=(host(2),), workloads=(workload("w", 30),), policy=RULES), START)
    assert [one.node for one in outcome.placements] == ["n"]


def stolen_from(*route):
    past = [{"from": source, "to": to} for source, to in pairwise(route)]
    steal = Metric(name="cpu_steal_pct", value=50, workload="w")
    return Fleet(policy(steal={}), nodes(3), vm("w", 1, route[-1], pastMoves=past), steal).deschedule()


def test_a_workload_does_not_go_back_to_a_node_that_the_platform_says_it_left():
    assert moved(stolen_from("n1", "n2")) == [("w", "n2", "n3")]
    assert moved(stolen_from("n3", "n2")) == [("w", "n2", "n1")]


def test_a_cycle_in_the_platforms_history_stops_further_moves():
    plan = stolen_from("n1", "n2", "n1")
    assert moved(plan) == []
    assert "moved in a cycle" in plan.obstacles["workload", "w"]


def running_move():
    fleet = Fleet(nodes(2), vm("w", 1, "n1"), MoveRequest(workload="w"))
    (move_id,) = fleet.state.moves
    fleet.see(MoveStart(id=move_id))
    return fleet, move_id


def test_only_a_moves_first_bookmark_is_kept():
    fleet, move_id = running_move()
    fleet.see(MovePreparation(id=move_id, bookmark=""), MovePreparation(id=move_id, bookmark="later"))
    assert fleet.state.moves[move_id].bookmark == ""


def test_a_move_that_no_longer_holds_gets_no_bookmark():
    fleet, move_id = running_move()
    fleet.see(PauseRequest(), MovePreparation(id=move_id, bookmark=""))
    assert (fleet.state.moves[move_id].state, fleet.reserved("n2")) == ("cancelled", 0)


def test_a_workload_that_arrives_broken_is_charged_there_but_its_move_has_failed():
    fleet, move_id = running_move()
    fleet.see(workload("w", 1, on="n2", fault="it crashed"))
    move = fleet.state.moves[move_id]
    assert (move.state, move.detail, fleet.reserved("n1"), fleet.reserved("n2")) == (
        "failed",
        "it crashed",
        0,
        1,
    )
