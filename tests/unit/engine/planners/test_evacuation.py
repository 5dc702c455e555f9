import pytest
from msgspec.structs import replace

from dunnage.engine.planners.dry_run import plan_fleet
from dunnage.engine.planners.evacuation import plan_evacuation
from dunnage.engine.rules import Refused
from dunnage.engine.rules.disruption_budget import due_to_start
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.inbound import (
    CancelRequest,
    DrainRequest,
    MoveFinish,
    MovePreparation,
    MoveRequest,
    MoveStart,
    PauseRequest,
    ResumeRequest,
)
from dunnage_schemas.proposals import PlanMove
from dunnage_schemas.records import DEAD_NODE
from tests.support.audit import assert_no_double_booking
from tests.support.fleets import (
    START,
    Fleet,
    anti,
    moved,
    node,
    nodes,
    policy,
    vm,
    volume,
    volume_claim,
    workload,
)

FENCED, SILENT = node("h", 100, fenced=True), node("h", 100, ready=False)


def evacuate(fleet):
    return fleet.carry_out(plan_evacuation(fleet.state, fleet.now))


def notes(fleet):
    return {name: text for (_, name), text in plan_evacuation(fleet.state, fleet.now).obstacles.items()}


def ends(fleet):
    return [(fact.outcome, fact.detail) for fact in fleet.logged("move.finished")]


def test_a_silent_node_is_named_and_planned_for_but_nothing_restarts():
    fleet = Fleet(SILENT, node("n"), node("empty", ready=False), workload("agent", on="empty", daemon=True))
    fleet.see(
        workload("db", 8, on="h"), workload("web", 4, on="h"), workload("disk", on="h", noRestart="why")
    )
    assert not evacuate(fleet).actions
    found = notes(fleet)
    assert found.pop("h").startswith("h is not ready, and holds db, disk, web;")
    assert found.pop("web").startswith("web would be stranded on h: ")
    assert found == {"db": "db would restart on n", "disk": "disk would be stranded on h: why"}
    with pytest.raises(Refused, match="h is not fenced"):
        fleet.accept(PlanMove(workload="db", source="h", to="n", cause=DEAD_NODE, reason="r"))


def test_a_fenced_node_is_emptied_in_one_pass_whatever_the_budget_and_the_cool_downs():
    fleet = Fleet(node("h", 100), nodes(3), policy(moves={"perFleet": 0}), vm("moved", 1, "n1"))
    fleet.see(MoveRequest(workload="moved", to="h"))
    fleet.finish_moves()
    fleet.see(FENCED, [workload(f"a{one}", 2, on="h", group=anti(), service="s") for one in range(3)])
    fleet.see(workload("large", 7, on="h"), workload("first", on="h", priority=1))
    fleet.see(workload("off", 8, on="h", stopped=True))
    order = [name for name, *_ in moved(evacuate(fleet))]
    assert order == ["first", "large", "a0", "a1", "a2", "moved", "off"]
    assert [fact.method for fact in fleet.logged("move.planned")[1:]] == ["restart"] * 7
    fleet.finish_moves()
    assert {fleet.where(f"a{one}") for one in range(3)} == {"n1", "n2", "n3"}
    assert (notes(fleet), fleet.state.explanations["large"].winner.node) == ({}, fleet.where("large"))
    assert_no_double_booking(fleet.facts)


def test_restarts_have_a_budget_of_their_own_and_take_turns_on_a_node():
    fleet = Fleet(FENCED, node("n", 100), policy(moves={"restartsPerFleet": 3, "restartsPerNode": 2}))
    fleet.see([workload(f"w{cpu}", cpu, on="h") for cpu in (1, 2, 3, 4)])
    evacuate(fleet)
    assert "the fleet's budget of 3 restarts at once is used" in notes(fleet)["w1"]
    first, second = due_to_start(fleet.state)
    assert (first.workload, second.workload) == ("w4", "w3")
    fleet.see(MoveStart(id=first.id), MoveStart(id=second.id))
    assert due_to_start(fleet.state) == []
    fleet.see(MoveFinish(id=first.id, outcome="succeeded"))
    assert moved(evacuate(fleet)) == [("w1", "h", "n")]
    assert [move.workload for move in due_to_start(fleet.state)] == ["w2"]


def test_a_node_that_may_come_back_takes_no_room_from_one_that_is_fenced():
    fleet = Fleet(FENCED, node("silent", ready=False), node("n"))
    fleet.see(workload("down", 5, on="h"), workload("maybe", 9, on="silent", priority=5))
    assert moved(evacuate(fleet)) == [("down", "h", "n")]


@pytest.mark.parametrize("back", [SILENT, node("h", 100)])
def test_a_lifted_fence_cancels_every_restart_that_the_platform_has_not_begun(back):
    fleet = Fleet(FENCED, node("n"), [workload(name, on="h") for name in "abc"])
    evacuate(fleet)
    _, started, begun = fleet.state.active_moves()
    fleet.see(MoveStart(id=started.id), MoveStart(id=begun.id), MovePreparation(id=begun.id, bookmark="0"))
    fleet.see(back, MovePreparation(id=started.id, bookmark="0"))
    assert ends(fleet) == [("cancelled", "h is not fenced")] * 2
    assert ([move.id for move in fleet.state.active_moves()], fleet.reserved("n")) == ([begun.id], 1)


def test_a_pause_and_an_operator_hold_restarts_back():
    fleet = Fleet(FENCED, node("n"), workload("a", on="h"))
    evacuate(fleet)
    fleet.see(PauseRequest())
    assert (fleet.state.active_moves(), notes(fleet)["a"]) == (
        [],
        "a would restart on n, but the fleet is paused",
    )
    fleet.see(ResumeRequest())
    evacuate(fleet)
    fleet.see(CancelRequest(workload="a"))
    assert not evacuate(fleet).actions
    fleet.wait(minutes=10)
    assert evacuate(fleet).actions


def test_a_failed_restart_is_tried_on_each_other_node_before_any_again_and_ever_more_slowly():
    fleet, tried = Fleet(FENCED, nodes(3), workload("a", on="h")), []
    for _ in range(60):
        while planned := moved(evacuate(fleet)):
            tried.append(((fleet.now - START).seconds, planned[0][2]))
            fleet.finish_moves("failed")
        fleet.wait(seconds=5)
    seconds, destinations = zip(*tried, strict=True)
    assert seconds == (0, 0, 0, 10, 30, 70, 150)
    assert sorted(destinations[:3]) == sorted(destinations[3:6]) == ["n1", "n2", "n3"]
    assert "since 7 restarts failed" in notes(fleet)["a"]


def test_a_move_that_has_started_off_a_dead_node_must_end_before_a_restart():
    fleet = Fleet(node("h"), nodes(2), vm("running", 1, "h"), vm("planned", 1, "h"))
    fleet.see(MoveRequest(workload="running", to="n1"))
    fleet.start_moves()
    fleet.see(MoveRequest(workload="planned", to="n1"), workload("theirs", on="h", migrating=True), FENCED)
    assert ends(fleet) == [("cancelled", "h is not ready, so nothing can be migrated off it")]
    assert [name for name, *_ in moved(evacuate(fleet))] == ["planned"]
    assert "only the platform can end it" in notes(fleet)["running"]
    assert "its platform is moving it" in notes(fleet)["theirs"]
    fleet.finish_moves("failed")
    assert {name for name, *_ in moved(evacuate(fleet))} == {"planned", "running"}


def test_a_restart_whose_destination_dies_goes_elsewhere():
    fleet = Fleet(FENCED, nodes(2), workload("a", on="h"))
    ((_, _, first),) = moved(evacuate(fleet))
    fleet.see(node(first, ready=False))
    ((_, _, second),) = moved(evacuate(fleet))
    assert {first, second} == {"n1", "n2"}


def test_nothing_is_migrated_off_a_dead_node_but_a_drain_still_replaces():
    fleet = Fleet(SILENT, node("n"), vm("vm", 1, "h"), vm("pod", 1, "h", lineage="web"))
    fleet.see(workload("off", on="h", stopped=True), DrainRequest(node="h", cold=True))
    assert moved(fleet.drain()) == [("pod", "h", "n")]
    assert fleet.see(MoveRequest(workload="vm")) == ["request.refused"]
    fleet.see(FENCED, MoveRequest(workload="vm"))
    assert fleet.logged("move.planned")[-1].method == "restart"


def test_peers_that_died_together_neither_hold_each_other_back_nor_keep_each_other_away():
    zone = {"labels": {"zone": "a"}}
    fleet = Fleet(node("h", fenced=True, **zone), node("n1", 3, **zone), node("n2", 6, **zone))
    fleet.see([workload(name, 2, on="h", group={"name": "g", "policy": "affinity"}) for name in "ab"])
    apart = {"peers": {"labels": [{"key": "app", "values": ["x"]}]}, "topologyKey": "zone", "apart": True}
    fleet.see(
        workload("shy", on="h", peerAffinity=[apart]),
        workload("x", on="h", labels={"app": "x"}, noRestart="no"),
    )
    evacuate(fleet)
    fleet.finish_moves()
    assert (fleet.where("a"), fleet.where("b"), fleet.where("shy") != "h") == ("n2", "n2", True)


def test_a_workload_is_not_restarted_without_the_volume_that_holds_its_data():
    fleet = Fleet(node("h"), volume("data"), workload("db", volumeClaims=[volume_claim("c")]))
    fleet.schedule()
    fleet.confirm()
    fleet.see(FENCED, node("n"), volume("blank"))
    assert not evacuate(fleet).actions
    assert "its claim c would stay behind" in notes(fleet)["db"]


def test_plan_restarts_before_it_places_and_names_every_dead_node():
    hosts = FENCED, node("silent", ready=False), node("n")
    workloads = workload("new", 6), workload("down", 6, on="h"), workload("maybe", 3, on="silent")
    outcome = plan_fleet(FleetFile(nodes=hosts, workloads=workloads), START)
    assert [(one.workload, one.to, one.method) for one in outcome.moves] == [("down", "n", "restart")]
    assert [one.workload for one in outcome.unschedulable] == ["new"]
    assert [note.split()[0] for note in outcome.notes] == ["h", "silent", "maybe"]


def test_a_stopped_workload_moves_only_when_an_operator_asks():
    fleet = Fleet(nodes(3), policy(consolidate=True), workload("busy", 5, on="n2"))
    fleet.see(
        workload("off", on="n1", stopped=True), workload("locked", on="n1", stopped=True, pinned="locked")
    )
    assert not moved(fleet.deschedule())
    fleet.see(DrainRequest(node="n1"))
    assert "drain --cold" in fleet.drain().obstacles["workload", "off"]
    fleet.see(DrainRequest(node="n1", cold=True))
    assert moved(fleet.drain()) == [("off", "n1", "n2")]
    fleet.see(DrainRequest(node="n1"), MoveRequest(workload="locked"))
    assert ends(fleet) == [("cancelled", "it is no longer to be moved cold")]
    fleet.see(MoveRequest(workload="off"), vm("off", 1, "n1"))
    assert [fact.method for fact in fleet.logged("move.finished")] == ["cold", "cold"]
    assert not fleet.state.active_moves()


def test_a_cold_move_charges_both_nodes_until_it_is_confirmed():
    fleet = Fleet(nodes(2), off := workload("off", 2, on="n1", stopped=True), MoveRequest(workload="off"))
    fleet.start_moves()
    fleet.see(replace(off, node="n2", stopped=False, unconfirmed=True))
    assert (ends(fleet), fleet.reserved("n1"), fleet.reserved("n2")) == ([], 2, 2)
    fleet.see(replace(off, node="n2"))
    assert (ends(fleet), fleet.reserved("n1"), fleet.reserved("n2")) == ([("succeeded", None)], 0, 2)


def test_a_protected_workload_restarts_first_and_in_its_failover_room():
    fleet = Fleet(node("h", 20), node("n"), policy(failover=[{"topologyKey": "@name"}]))
    fleet.see(workload("db", 6, on="h", protected=True), workload("large", 9, on="h", priority=9))
    fleet.see(workload("small", 4, on="h"), node("h", 20, fenced=True))
    assert moved(evacuate(fleet)) == [("db", "h", "n"), ("small", "h", "n")]
    fleet.wait(seconds=5)
    fleet.finish_moves()
    assert fleet.where() == {"db": "n", "small": "n", "large": "h"}
