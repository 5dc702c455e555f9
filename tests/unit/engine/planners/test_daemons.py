"""What it takes to start a new node: its daemons go first, and some before it is ready."""

from dunnage.engine.planners import Share
from dunnage.engine.planners.dry_run import plan_fleet
from dunnage.engine.planners.scheduler import Scheduler, overtakes
from dunnage_schemas.fleetfile import FleetFile
from dunnage_schemas.inbound import DrainRequest
from tests.support.fleets import START, Fleet, node, nodes, vm, workload


def daemon(name, host, cpu=1, **fields):
    rule = {"anyOf": [[{"key": "@name", "values": [host]}]]}
    return workload(name, cpu, daemon=True, nodeAffinity=[rule], **fields)


def crowd():
    return [workload(f"w{number}", 5, priority=1000) for number in range(2)]


def test_a_daemon_goes_before_older_work_of_a_higher_priority_that_was_parked():
    fleet = Fleet(crowd())
    fleet.schedule()
    fleet.see(node("new"), daemon("logs", "new"))
    fleet.schedule()
    assert fleet.where() == {"logs": "new", "w0": "new", "w1": None}


def test_a_plan_serves_a_daemon_first_too():
    outcome = plan_fleet(FleetFile(nodes=(node("new"),), workloads=(*crowd(), daemon("logs", "new"))), START)
    assert [placement.workload for placement in outcome.placements] == ["logs", "w0"]


def test_no_other_scheduler_takes_the_room_of_a_waiting_daemon():
    fleet = Fleet(node("new"), [workload(f"w{number}") for number in range(10)], daemon("logs", "new"))
    assert Scheduler().plan(fleet.state, fleet.now, Share(1, 2)).actions == []


def test_a_daemon_overtakes_a_batch_that_was_decided_before_it_came():
    fleet = Fleet(node("new"), crowd())
    batch = fleet.scheduler.plan(fleet.state, fleet.now)
    fleet.see(daemon("logs", "new"))
    assert overtakes(batch, fleet.state, fleet.now)


def test_only_what_tolerates_an_unready_node_is_placed_there():
    fleet = Fleet(
        node("new", ready=False), daemon("network", "new", toleratesUnready=True), daemon("logs", "new")
    )
    fleet.schedule()
    assert fleet.where() == {"network": "new", "logs": None}
    assert fleet.state.workloads["logs"].reason == "0 of 1 nodes fit: 1 not ready"


def test_a_workload_with_a_choice_takes_ready_nodes_first():
    tolerant = [workload(f"w{number}", 4, toleratesUnready=True, service="s") for number in range(3)]
    fleet = Fleet(node("a", ready=False), node("b"), tolerant)
    fleet.schedule()
    assert fleet.where() == {"w0": "b", "w1": "b", "w2": "a"}


def test_nothing_is_moved_to_an_unready_node():
    fleet = Fleet(node("a", ready=False), node("b"), vm("w", 1, "b", toleratesUnready=True))
    fleet.see(DrainRequest(node="b"))
    assert fleet.drain().actions == []


def test_a_daemon_that_tolerates_a_cordon_starts_on_a_node_that_is_being_drained():
    fleet = Fleet(nodes(1), DrainRequest(node="n1"))
    fleet.see(daemon("network", "n1", toleratesCordon=True), workload("w", toleratesCordon=True))
    fleet.schedule()
    assert fleet.where() == {"network": "n1", "w": None}
