"""Moves keep a service up and as well spread as it was, and a node that stays says why."""

from collections import Counter

import pytest
from msgspec.structs import replace

from dunnage.engine.rules import Refused
from dunnage.engine.rules.succession import due_to_retire
from dunnage_schemas.base import as_reported
from dunnage_schemas.inbound import DrainRequest, MoveRequest, PauseRequest, WorkloadRemoval
from dunnage_schemas.model import Workload
from dunnage_schemas.proposals import PlanMove
from tests.support.fleets import Fleet, moved, node, nodes, policy, pool, vm, workload

CONSOLIDATE = policy(consolidate=True)
PEERS = {"labels": [{"key": "app", "values": ["web"]}]}


def replica(name, on, service="web", **fields):
    return vm(name, 1, on, service=service, lineage=service, labels={"app": service}, **fields)


def anchored(name, zone=None, **fields):
    """A node that is in use and cannot be emptied."""
    return [node(name, labels={"zone": zone} if zone else {}, **fields), workload(f"anchor-{name}", on=name)]


def report(fleet, name, **changes):
    fleet.see(replace(as_reported(fleet.state.workloads[name], Workload), **changes))


def only_move(fleet):
    [move] = fleet.state.moves.values()
    return move


def note(plan, name):
    return plan.obstacles["node", name]


def detached(*others, **fields):
    """A fleet whose one replica on n1 is being consolidated, and has a successor that is not ready yet."""
    fleet = Fleet(CONSOLIDATE, node("n1", labels={"zone": "a"}), anchored("n2", "a"), list(others))
    fleet.see(replica("old", "n1", startsFirst=True))
    assert moved(fleet.deschedule()) == [("old", "n1", "n2")]
    fleet.start_moves()
    report(fleet, "old", migrating=True, detached_for=only_move(fleet).id)
    if fields.pop("successor", True):
        fleet.see(replica("new", None, **fields))
        fleet.schedule()
        report(fleet, "new", node=fleet.where("new") or "n3", ready=False)
    return fleet


def test_the_old_replica_is_retired_only_once_its_successor_is_ready():
    fleet = detached()
    assert (fleet.logged("move.planned")[0].starts_first, fleet.where("new")) == (True, "n2")
    assert due_to_retire(fleet.state, only_move(fleet)) is None
    report(fleet, "new", ready=True)
    assert due_to_retire(fleet.state, only_move(fleet)).name == "old"
    assert only_move(fleet).state == "running"
    fleet.see(WorkloadRemoval(name="old"))
    assert only_move(fleet).state == "succeeded"


@pytest.mark.parametrize(
    ("fields", "happening", "detail"),
    [
        ({}, lambda fleet: fleet.wait(minutes=11), "its successor new was not ready within 10m"),
        ({}, lambda fleet: report(fleet, "new", ending=True), "its successor new is shutting down"),
        ({"successor": False}, lambda fleet: fleet.wait(minutes=3), "nothing came to replace the workload"),
        ({}, lambda fleet: (report(fleet, "new", ready=True), fleet.wait(minutes=13)), "did not end"),
    ],
)
def test_a_move_that_starts_first_fails_with_the_old_replica_still_running(fields, happening, detail):
    fleet = detached(**fields)
    happening(fleet)
    assert (only_move(fleet).state, fleet.where("old")) == ("failed", "n1")
    assert detail in only_move(fleet).detail
    assert moved(fleet.deschedule()) == []
    report(fleet, "old", migrating=False, detached_for=None)
    assert "cooling down" in note(fleet.deschedule(), "n1")
    assert fleet.state.nodes["n1"].drain is None


def test_a_successor_that_another_scheduler_stacks_is_given_up():
    fleet = detached(anchored("n3", "b"), replica("peer", "n3"), foreign=True)
    assert only_move(fleet).detail == "its successor went to n3, which would leave its service worse spread"


@pytest.mark.parametrize(
    ("own", "others", "why"),
    [
        ({}, [], "it is the only replica of web"),
        ({}, [replica("peer", "far", ready=False)], "another replica of web is not ready"),
        ({}, [replica("peer", None)], "another replica of web is not ready"),
        ({}, [replica("peer", "far", ending=True)], "another replica of web is not ready"),
        ({}, [replica("peer", "far"), node("far", ready=False)], "another replica of web is not ready"),
        (
            {"interruptible": True},
            [replica("peer", "far", ready=False)],
            "another replica of web is not ready",
        ),
        ({"ready": False, "startsFirst": True}, [], "it is not ready"),
        ({"deferred": "its budget is used up", "startsFirst": True}, [], "its budget is used up"),
    ],
)
def test_a_node_whose_replica_cannot_be_spared_is_left_alone_with_its_bystanders(own, others, why):
    fleet = Fleet(CONSOLIDATE, node("n1"), anchored("n2"), anchored("far"), others)
    fleet.see(vm("bystander", 3, "n1"), replica("mine", "n1", **own))
    plan = fleet.deschedule()
    assert plan.actions == []
    assert note(plan, "n1").startswith(f"n1 is not emptied, because mine cannot leave: {why}")
    with pytest.raises(Refused, match=why):
        fleet.accept(PlanMove(workload="mine", source="n1", to="n2", cause="watermark", reason=""))
    fleet.see(DrainRequest(node="n1"))
    assert len(moved(fleet.drain())) == 2


@pytest.mark.parametrize(
    ("own", "others"),
    [
        ({"interruptible": True}, []),
        ({}, [replica("peer", "far")]),
        ({"startsFirst": True}, [replica("peer", "far", ready=False)]),
    ],
)
def test_a_replica_that_can_be_spared_moves(own, others):
    fleet = Fleet(
        CONSOLIDATE, node("n1"), anchored("n2"), anchored("far"), others, replica("mine", "n1", **own)
    )
    assert moved(fleet.deschedule())[0][:2] == ("mine", "n1")


def test_a_planned_move_is_cancelled_when_another_replica_stops_being_ready():
    fleet = Fleet(CONSOLIDATE, node("n1"), anchored("n2"), anchored("far"))
    fleet.see(replica("mine", "n1"), replica("peer", "far"))
    fleet.deschedule()
    report(fleet, "peer", ready=False)
    assert (only_move(fleet).state, only_move(fleet).detail) == (
        "cancelled",
        "another replica of web is not ready",
    )


def replace_first(fleet):
    """Evict the one moving replica, and bind a successor that is not ready."""
    [move] = fleet.state.active_moves()
    fleet.start_moves()
    fleet.replace_movers()
    fleet.schedule()
    report(fleet, f"after-{move.id}", ready=False)
    return f"after-{move.id}"


@pytest.mark.parametrize("draining", [False, True])
def test_replicas_move_one_at_a_time_and_each_waits_for_the_last_to_be_ready(draining):
    fleet = Fleet(
        CONSOLIDATE, node("n1"), anchored("n2"), anchored("n3"), replica("a", "n1"), replica("b", "n1")
    )
    fleet.see([DrainRequest(node="n1")] * draining)
    plan = fleet.drain if draining else fleet.deschedule
    assert len(moved(plan())) == 1
    successor = replace_first(fleet)
    assert (plan().actions, only_move(fleet).state) == ([], "running")
    report(fleet, successor, ready=True)
    assert (only_move(fleet).state, len(moved(plan()))) == ("succeeded", 1)


def test_a_drain_stops_no_more_replicas_while_a_successor_never_comes_up():
    fleet = Fleet(nodes(2), replica("a", "n1"), replica("b", "n1"), DrainRequest(node="n1"))
    fleet.drain()
    successor = replace_first(fleet)
    fleet.wait(minutes=30)
    assert only_move(fleet).state == "failed"
    assert f"the replica {successor} has not become ready" in fleet.drain().obstacles["workload", "b"]
    report(fleet, successor, ready=True)
    assert moved(fleet.drain()) == [("b", "n1", "n2")]


def test_a_closed_node_waits_out_the_budget_that_its_own_move_used_but_not_for_ever():
    fleet = Fleet(policy(consolidate=True, moves={"perNode": 1}), node("n1"), anchored("n2"))
    fleet.see(vm("a", 2, "n1"), vm("b", 1, "n1"))
    assert moved(fleet.deschedule()) == [("a", "n1", "n2")]
    report(fleet, "b", deferred="its budget is used up")
    fleet.finish_moves()
    assert (fleet.deschedule().actions, fleet.state.nodes["n1"].drain.by) == ([], "descheduler")
    fleet.wait(minutes=3)
    assert "b cannot leave: its budget is used up" in fleet.deschedule().actions[0].reason


def test_a_successor_that_cannot_run_beside_the_old_replica_goes_where_it_can():
    apart = {"peerAffinity": [{"peers": PEERS, "apart": True, "topologyKey": "zone"}], "startsFirst": True}
    fleet = Fleet(
        CONSOLIDATE, node("n1", labels={"zone": "a"}), anchored("n2", "a"), replica("w", "n1", **apart)
    )
    assert "where its successor could not start first" in note(fleet.deschedule(), "n1")
    fleet.see(anchored("n3", "b"))
    assert (moved(fleet.deschedule()), only_move(fleet).starts_first) == ([("w", "n1", "n3")], True)


KEPT_APART = {
    "by default": {"service": "web"},
    "by a soft spread": {"spread": [{"peers": PEERS, "soft": True}]},
    "by a soft anti-affinity": {"peerAffinity": [{"peers": PEERS, "apart": True, "weight": 1}]},
    "by a soft group": {"group": {"name": "g", "policy": "soft-anti-affinity"}},
}


@pytest.mark.parametrize("cause", [{"consolidate": True}, {"watermark": 0.5}])
@pytest.mark.parametrize("rules", KEPT_APART.values(), ids=KEPT_APART)
def test_no_vm_joins_its_peer_unless_an_operator_orders_it(cause, rules):
    fleet = Fleet(policy(**cause), node("n1"), anchored("n2", cpu=100))
    fleet.see(
        vm("a", 6, "n1", labels={"app": "web"}, **rules), vm("b", 1, "n2", labels={"app": "web"}, **rules)
    )
    plan = fleet.deschedule()
    assert plan.actions == []
    assert any("would leave its service worse spread" in words for words in plan.obstacles.values())
    with pytest.raises(Refused, match="worse spread"):
        fleet.accept(PlanMove(workload="a", source="n1", to="n2", cause="watermark", reason=""))
    fleet.see(MoveRequest(workload="a"))
    assert only_move(fleet).to == "n2"


@pytest.mark.parametrize(
    ("keys", "zone", "moves"), [(None, "b", False), (None, None, False), (None, "a", True), ([], "b", True)]
)
def test_a_replica_does_not_leave_its_zone_for_its_peer_s_or_an_unknown_one(keys, zone, moves):
    fleet = Fleet(policy(consolidate=True, spreadOver=keys), node("n1", labels={"zone": "a"}))
    fleet.see(anchored("n2", zone), anchored("n3", "b", cpu=2))
    fleet.see(vm("a", 1, "n1", service="web"), vm("b", 1, "n3", service="web"))
    assert moved(fleet.deschedule()) == [("a", "n1", "n2")] * moves


@pytest.mark.parametrize(("replicas", "most"), [(19, 1), (20, 2), (30, 3)])
def test_a_large_service_is_packed_until_a_node_has_a_tenth_of_it(replicas, most):
    fleet = Fleet(CONSOLIDATE, nodes(replicas))
    fleet.see([vm(f"w{number}", 1, f"n{number + 1}", service="web") for number in range(replicas)])
    while fleet.cycle(minutes=11):
        pass
    assert set(Counter(fleet.where().values()).values()) == {most}


def test_a_drain_keeps_a_service_spread_even_if_it_must_pass_a_watermark():
    fleet = Fleet(
        policy(watermark=0.1, pipeline="own", pipelines={"own": {"weighers": [{"name": "fullness"}]}})
    )
    fleet.see(
        nodes(3), vm("a", 2, "n1", service="web"), vm("b", 5, "n2", service="web"), DrainRequest(node="n1")
    )
    assert moved(fleet.drain()) == [("a", "n1", "n3")]


def test_no_move_takes_the_cores_of_free_devices_or_goes_to_an_unready_node():
    fleet = Fleet(CONSOLIDATE, node("n1"), anchored("cards", gpu=4), anchored("down", ready=False))
    fleet.see(vm("w", 8, "n1", toleratesUnready=True))
    assert note(fleet.deschedule(), "n1").endswith("it fits only on nodes whose free devices need the room")


def test_no_move_goes_to_a_node_that_has_just_rejected_a_replica():
    fleet = Fleet(CONSOLIDATE, node("n1"), anchored("n2"), replica("refused", "n2"))
    fleet.see(replica("w", "n1", startsFirst=True), WorkloadRemoval(name="refused", rejected_by="n2"))
    assert note(fleet.deschedule(), "n1").endswith("that have just rejected one like it")
    fleet.wait(minutes=11)
    assert moved(fleet.deschedule()) == [("w", "n1", "n2")]


def test_every_node_in_use_that_stays_has_a_note():
    fleet = Fleet(CONSOLIDATE, pool("least", min=1), pool("busy"), node("idle"), anchored("pinned", cpu=1))
    fleet.see(
        node("kept", 1, keep=True), node("last", 1, pool="least"), node("full", 1, pool="busy"), node("big")
    )
    fleet.see([vm(f"on-{name}", 1, name) for name in ("kept", "last", "full", "big")])
    notes = {
        name: words.partition(", because ")[2] for (_, name), words in fleet.deschedule().obstacles.items()
    }
    assert notes == {
        "pinned": "anchor-pinned cannot leave: it is not migratable",
        "kept": "it is marked to be kept",
        "last": "its pool least would fall below its min",
        "full": "at least 50% of it is used, which is its pool's useBelow",
        "big": "its workloads do not all fit on the other nodes in use",
    }


def test_notes_stand_while_other_nodes_are_emptied_or_the_fleet_is_paused():
    fleet = Fleet(
        policy(consolidate=True, moves={"perFleet": 1}), nodes(2), vm("a", 6, "n1"), vm("b", 6, "n2")
    )
    before = fleet.deschedule().obstacles
    fleet.see(node("n3"), node("n4"), vm("c", 1, "n3"), vm("d", 1, "n4"))
    plan = fleet.deschedule()
    assert plan.obstacles == before | {("node", "n4"): "n4 is not emptied, because other moves come first"}
    fleet.see(PauseRequest())
    assert note(fleet.deschedule(), "n4").endswith("the fleet is paused")
