"""Workloads that a hard affinity keeps together leave their node together, or not at all."""

from random import Random

import pytest
from msgspec.structs import replace

from dunnage.engine.planners.descheduler import plan_drains
from dunnage.engine.rules import Refused
from dunnage_schemas.base import as_reported
from dunnage_schemas.inbound import DrainRequest, MoveFinish, MoveRequest, UndrainRequest, WorkloadRemoval
from dunnage_schemas.model import Workload
from tests.support import audit
from tests.support.fleets import Fleet, moved, node, nodes, policy, vm, workload

TOGETHER = {"name": "g", "policy": "affinity"}
EVICTING = [{"key": "maintenance", "effect": "NoExecute"}]
DRAIN = DrainRequest(node="n1")


def group(*sizes, on="n1"):
    return [vm(f"m{number}", size, on, group=TOGETHER) for number, size in enumerate(sizes)]


def pod(name, app, needs=None, on="n1", **fields):
    rules = (
        [{"peers": {"labels": [{"key": "app", "values": [needs]}]}, "topologyKey": "host"}] if needs else []
    )
    return vm(name, 1, on, labels={"app": app}, peerAffinity=rules, lineage=app, **fields)


def hosts(count):
    return [node(f"n{number}", labels={"host": f"h{number}"}) for number in range(1, count + 1)]


def settle(fleet, fails=lambda move: False, rounds=12, minutes=0):
    """Run the descheduler against a platform that refuses some moves. Returns the moves that succeeded."""
    done = []
    for _ in range(rounds):
        fleet.drain()
        fleet.deschedule()
        assert len(fleet.state.active_moves()) <= fleet.state.policy.moves.per_fleet
        for move in fleet.state.active_moves():
            fleet.see(MoveFinish(id=move.id, outcome="failed" if fails(move) else "succeeded"))
            done += [] if fails(move) else [(move.workload, move.to)]
        fleet.wait(minutes=minutes)
    audit.assert_no_double_booking(fleet.facts)
    audit.assert_counters_equal_a_recount(fleet.state)
    return done


def test_room_for_all_is_reserved_before_the_first_member_moves_and_the_budget_holds():
    fleet = Fleet(nodes(3), group(3, 3, 3), workload("fuller", 4, on="n2"), DRAIN)
    assert moved(fleet.drain()) == [("m0", "n1", "n3")]
    assert fleet.reserved("n3") == 9
    fleet.see(workload("late", 7))
    fleet.schedule()
    assert fleet.where("late") is None
    for follower in ("m1", "m2"):
        assert moved(fleet.drain()) == []
        fleet.finish_moves()
        assert (moved(fleet.drain()), fleet.reserved("n3")) == ([(follower, "n1", "n3")], 9)
    fleet.finish_moves()
    assert (fleet.state.reservations, fleet.state.flagged.of("leading")) == ({}, set())


@pytest.mark.parametrize(
    ("rules", "first"),
    [
        ({"fixViolations": True}, node("n1", taints=EVICTING)),
        ({"watermark": 0.8}, node("n1", cpu=5)),
        ({"consolidate": True}, node("n1")),
    ],
)
def test_a_group_moves_for_the_policys_reasons_and_nothing_else_does(rules, first):
    bystander = vm("bystander", 0.5, "n1") if "watermark" in rules else []
    fleet = Fleet(policy(**rules), first, node("n2"), group(1, 3), bystander, workload("anchor", on="n2"))
    assert sorted(settle(fleet)) == [("m0", "n2"), ("m1", "n2")]


def test_a_group_does_not_take_its_destination_above_the_watermark():
    fleet = Fleet(policy(watermark=0.8), nodes(2), group(4, 5))
    assert settle(fleet) == []


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (workload("m1", on="n1", group=TOGETHER), "of which m1 cannot move: it is not migratable"),
        (vm("m1", 1, "n1", group=TOGETHER, traits=["RARE"]), "of which m1 has no destination"),
        (vm("m1", 8, "n1", group=TOGETHER), "without room for its whole affinity group"),
    ],
)
def test_if_one_member_cannot_move_none_does_and_the_note_says_why(other, words):
    fleet = Fleet(nodes(2), group(2), other, workload("anchor", on="n2"), DRAIN)
    plan = fleet.drain()
    assert plan.actions == []
    assert words in plan.obstacles["workload", "m0"]


def test_members_that_compete_for_a_device_go_where_each_has_one():
    shares = [vm(name, 1, "n1", gpu=0.6, group=TOGETHER) for name in ("m0", "m1")]
    used = [
        workload(f"user{n}", on="n2", gpu=share, devices={"gpu": [n]}) for n, share in enumerate((0.1, 0.5))
    ]
    fleet = Fleet(nodes(3, gpu=2), shares, used, DRAIN)
    assert settle(fleet) == [("m0", "n3"), ("m1", "n3")]


def test_the_ledger_refuses_a_leader_whose_companions_no_longer_fit():
    fleet = Fleet(nodes(2), group(4, 4), DRAIN)
    plan = plan_drains(fleet.state, fleet.now)
    fleet.see(workload("newcomer", 4, on="n2"))
    with pytest.raises(Refused, match="m1 could not follow it: n2 is short of cpu"):
        fleet.accept(plan.actions)
    assert fleet.state.reservations == {}


@pytest.mark.parametrize("event", [UndrainRequest(node="n1"), workload("m1", on="n1", group=TOGETHER)])
def test_a_leader_that_is_cancelled_frees_all_the_room(event):
    fleet = Fleet(nodes(2), group(1, 1), DRAIN)
    fleet.drain()
    fleet.see(event)
    assert (fleet.state.active_moves(), fleet.state.reservations) == ([], {})


def test_a_group_is_not_left_parted_when_its_drain_is_called_off():
    fleet = Fleet(nodes(2), group(1, 1), DRAIN)
    fleet.drain()
    fleet.finish_moves()
    fleet.see(UndrainRequest(node="n1"))
    assert moved(fleet.drain()) == [("m1", "n1", "n2")]


def test_a_follower_that_fails_keeps_its_room_and_tries_again():
    fleet = Fleet(nodes(3), group(3, 3), DRAIN)
    for outcome in ("succeeded", "failed"):
        fleet.drain()
        fleet.finish_moves(outcome)
    assert (fleet.reserved("n2"), settle(fleet)) == (6, [("m1", "n2")])


def test_a_group_goes_on_to_another_node_if_its_destination_refuses_a_member():
    fleet = Fleet(nodes(3), group(1, 1, 1), DRAIN)
    settle(fleet, lambda move: (move.workload, move.to) == ("m2", "n2"))
    assert (set(fleet.where().values()), fleet.state.reservations) == ({"n3"}, {})


def test_a_group_goes_back_if_a_member_can_go_nowhere_and_that_member_goes_first_next_time():
    fleet = Fleet(policy(watermark=0.5), node("n1"), node("n2", cpu=20), node("n3", cpu=30), group(3, 3))
    done = settle(fleet, lambda move: move.workload == "m1", rounds=40, minutes=10)
    assert (done, fleet.state.reservations) == ([("m0", "n2"), ("m0", "n1")], {})


def test_a_member_that_an_operator_moves_elsewhere_is_left_there():
    fleet = Fleet(hosts(3), pod("cache", "cache"), pod("app", "app", "cache"), DRAIN)
    fleet.see(workload("other", on="n3", labels={"app": "cache"}), workload("fuller", 5, on="n2"))
    assert moved(fleet.drain())[0] == ("cache", "n1", "n2")
    fleet.finish_moves()
    fleet.see(MoveRequest(workload="app", to="n3"))
    fleet.finish_moves()
    assert (settle(fleet), fleet.state.reservations) == ([], {})


@pytest.mark.parametrize(
    "pods",
    [
        [pod("app", "app", "cache"), pod("cache", "cache")],
        [pod("app", "app", "cache"), pod("cache", "cache", "app")],
        [pod("app", "app", "cache"), pod("cache", "cache", "disk"), pod("disk", "disk")],
        [pod(f"web{number}", "web", "web") for number in range(4)],
    ],
)
def test_pods_with_required_affinity_by_host_are_replaced_on_one_other_node(pods):
    fleet = Fleet(hosts(3), pods, DRAIN)
    for _ in range(len(pods) + 1):
        fleet.drain()
        fleet.start_moves()
        fleet.replace_movers()
        fleet.schedule()
        fleet.confirm()
        assert fleet.reserved("n2") == len(pods)
    assert list(fleet.where().values()) == ["n2"] * len(pods)
    assert (fleet.state.reservations, fleet.state.flagged.of("leading")) == ({}, set())
    audit.assert_no_double_booking(fleet.facts)


def test_a_pod_whose_peers_are_elsewhere_too_moves_alone():
    picky = pod("app", "app", "cache")
    load = picky, pod("cache", "cache", tolerations=[{"operator": "Exists"}]), pod("far", "cache", on="n3")
    fleet = Fleet(policy(fixViolations=True), hosts(3), load[0], load[1], load[2])
    fleet.see(node("n1", labels={"host": "h1"}, taints=EVICTING))
    assert settle(fleet) == [("app", "n3")]


def test_another_scheduler_is_not_asked_to_start_a_pod_away_from_the_peers_that_it_needs():
    pods = [pod("app", "app", "cache", foreign=True), pod("cache", "cache", "app", foreign=True)]
    plan = Fleet(hosts(2), pods, DRAIN).drain()
    assert (plan.actions, "its scheduler would start no member" in plan.obstacles["workload", "app"]) == (
        [],
        True,
    )


def test_a_companion_follows_a_successor_that_another_scheduler_has_put_elsewhere():
    fleet = Fleet(
        hosts(3), pod("app", "app", "cache", foreign=True), pod("cache", "cache", foreign=True), DRAIN
    )
    assert moved(fleet.drain()) == [("cache", "n1", "n2")]
    fleet.start_moves()
    successor = replace(as_reported(fleet.state.workloads["cache"], Workload), name="next", node="n3")
    fleet.see(WorkloadRemoval(name="cache"), successor)
    assert (fleet.reserved("n2"), moved(fleet.drain())) == (0, [("app", "n1", "n3")])


@pytest.mark.parametrize("seed", range(12))
def test_groups_end_together_whichever_moves_fail_for_a_while(seed):
    chance = Random(seed)
    load = [
        vm(f"{name}{number}", chance.choice([1, 2]), on, group={"name": name, "policy": "affinity"})
        for name, on in zip("abc", ("n1", "n1", "n2"), strict=True)
        for number in range(chance.randint(2, 3))
    ]
    rules = policy(watermark=chance.choice([None, 0.6]), consolidate=chance.random() < 0.5)
    fleet = Fleet(rules, nodes(5, cpu=12), load, DRAIN)
    settle(fleet, lambda _: chance.random() < 0.5, rounds=10, minutes=3)
    settle(fleet, rounds=14, minutes=45)
    assert len({(name[0], on) for name, on in fleet.where().items()}) == 3
    assert (fleet.reserved("n1"), fleet.state.reservations) == (0, {})
