"""Reserved room follows its taker, counts as the taker would, and ends when it is taken."""

import pytest

from dunnage_schemas.inbound import MoveRequest, WorkloadRemoval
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
