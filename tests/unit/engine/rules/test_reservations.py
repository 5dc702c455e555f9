"""Reserved room follows its taker, counts as the taker would, and ends when it is taken."""

import pytest

from dunnage_schemas.inbound import MoveRequest, WorkloadRemoval
from dunnage_schemas.proposals import Claim, TakeHold
from dunnage_schemas.quantities import Duration
from dunnage_schemas.records import Explanation
from tests.support.audit import assert_counters_equal_a_recount
from tests.support.fleets import Fleet, anti, node, nodes, vm, workload

APART = [{"peers": {"labels": [{"key": "app", "values": ["web"]}]}, "apart": True}]


def moving(**fields):
    fleet = Fleet(nodes(2), vm("old", 4, "n1", lineage="web", **fields), MoveRequest(workload="old", to="n2"))
    fleet.start_moves()
    return fleet


@pytest.mark.parametrize("departed", [False, True])
@pytest.mark.parametrize(
    ("own", "rival"),
    [
        ({}, {"cpu": 7}),
        ({"ports": [{"number": 80}]}, {"ports": [{"number": 80}]}),
        ({"group": anti()}, {"group": anti()}),
        ({"labels": {"app": "web"}}, {"peerAffinity": APART}),
        ({"peerAffinity": APART}, {"labels": {"app": "web"}}),
    ],
)
def test_a_destination_keeps_others_off_as_the_workload_would(own, rival, departed):
    fleet = moving(**own)
    fleet.see(node("n1", cordoned=True), [WorkloadRemoval(name="old")] * departed, workload("rival", **rival))
    fleet.schedule()
    assert fleet.where("rival") is None
    fleet.finish_moves("failed")
    fleet.schedule()
    assert fleet.where("rival") == "n2"


def test_a_destination_grows_with_its_workload():
    fleet = moving()
    fleet.see(vm("old", 6, "n1", lineage="web"))
    assert (fleet.reserved("n1"), fleet.reserved("n2")) == (6, 6)


def test_a_destination_is_charged_what_an_unconfirmed_grant_still_holds():
    fleet = Fleet(nodes(2), vm("w", 2, "n1", step={"cpu": 1}, reserved={"cpu": 8}))
    fleet.schedule()
    fleet.see(MoveRequest(workload="w", to="n2"))
    assert fleet.reserved("n2") == 8
    fleet.confirm()
    assert fleet.reserved("n2") == 2


@pytest.mark.parametrize("successor", ["old", "new"])
def test_the_room_of_a_departed_workload_passes_to_its_successor_and_is_consumed(successor):
    fleet = moving(uid="first")
    fleet.see(WorkloadRemoval(name="old", uid="first"))
    assert (fleet.state.workloads, list(fleet.state.reservations), fleet.reserved("n2")) == (
        {},
        ["move/old"],
        4,
    )
    fleet.see(workload(successor, 5, lineage="web", uid="second"))
    assert (list(fleet.state.reservations), fleet.reserved("n2")) == ([f"move/{successor}"], 5)
    fleet.schedule()
    assert (fleet.where(), fleet.state.reservations, fleet.reserved("n2")) == ({successor: "n2"}, {}, 5)
    assert_counters_equal_a_recount(fleet.state)


def hold(asked, on, **claim):
    why = Explanation(workload=asked.name, reason="it was asked about", pipeline="pack", nodes=1)
    return TakeHold(
        claim=Claim(workload=asked, **claim), node=on, duration=Duration(minutes=3), explanation=why
    )


def test_an_expected_workload_shows_its_node_and_is_counted_there_once():
    spread = [{"peers": APART[0]["peers"], "maxSkew": 2}]
    fleet = Fleet(node("n1"), node("n2", cordoned=True))
    fleet.accept(hold(workload("held", 4, labels={"app": "web"}), "n1"))
    fleet.see(workload("second", labels={"app": "web"}, spread=spread))
    fleet.schedule()
    assert (fleet.where(), fleet.reserved("n1")) == ({"held": "n1", "second": "n1"}, 5)
    fleet.wait(minutes=3)
    assert_counters_equal_a_recount(fleet.state)


def test_a_hold_gets_devices_when_its_node_does():
    fleet = Fleet(node("n1", capacity={"cpu": 10, "gpu": 2}))
    fleet.accept(hold(workload("held", gpu=1), "n1"))
    fleet.see(node("n1", gpu=2))
    assert fleet.state.workloads["held"].devices == {"gpu": (0,)}
    assert_counters_equal_a_recount(fleet.state)


def test_a_member_that_is_resized_in_place_counts_once_in_its_group():
    group = anti("g", 2)
    fleet = Fleet(nodes(1), workload("a", 2, on="n1", group=group))
    fleet.accept(hold(workload("a", 4, group=group), "n1"))
    fleet.accept(hold(workload("b", 1, group=group), "n1", group_members=("a",)))
    assert fleet.reserved("n1") == 5


def test_a_hold_under_the_name_of_a_departed_workload_lasts_its_time():
    fleet = moving()
    fleet.see(WorkloadRemoval(name="old"))
    fleet.accept(hold(workload("old", 2), "n1"))
    fleet.see()
    assert fleet.reserved("n1") == 2
    fleet.wait(minutes=3)
    assert fleet.reserved("n1") == 0


def test_a_hold_for_a_waiting_workload_is_of_the_size_that_was_asked_about():
    waiting = workload("a", 3, step={"cpu": 1}, reserved={"cpu": 1}, foreign=True)
    fleet = Fleet(node("n1", memory="8Gi"), waiting)
    fleet.accept(hold(workload("a", 3, "1Gi"), "n1"))
    assert (fleet.reserved("n1"), fleet.reserved("n1", "memory")) == (3, 1)
