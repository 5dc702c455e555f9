"""A placement request is judged, and is never taken for what the platform reports."""

import pytest

from dunnage_schemas.base import as_reported
from dunnage_schemas.inbound import PlacementRequest
from tests.support.fleets import Fleet, node, nodes, workload


def request(*arguments, **fields):
    return as_reported(workload(*arguments, **fields), PlacementRequest)


@pytest.mark.parametrize(
    "asked",
    [
        request("w", 60),
        request("w", 60, on="n1"),
        request("w", 60, step={"cpu": 1}, reserved={"cpu": 60}),
        request("w", 2, gpu=1),
        request("w", 2, on="n2"),
        request("w", 2, uid="other"),
    ],
)
def test_a_request_that_a_running_workloads_node_cannot_meet_changes_nothing(asked):
    fleet = Fleet(nodes(2, cpu=4), workload("w", 2, on="n1", uid="own"))
    before = dict(fleet.state.workloads)
    assert [fleet.see(asked, receipt="same") for _ in range(2)] == [["request.refused"]] * 2
    assert fleet.state.workloads == before


def test_a_running_workload_grows_where_there_is_room_and_only_the_platform_shrinks_it():
    fleet = Fleet(nodes(1, cpu=4), workload("w", 2, on="n1", labels={"app": "a"}))
    assert fleet.see(request("w", 4)) == ["workload.updated"]
    assert fleet.see(request("w", 1, ending=True)) == []
    assert (fleet.reserved("n1"), fleet.state.workloads["w"].labels) == (4, {"app": "a"})


def test_a_larger_share_of_a_device_is_not_taken_from_its_other_users():
    sharing = [workload(name, gpu=0.5, on="n", devices={"gpu": [0]}) for name in "ab"]
    assert Fleet(node("n", gpu=2), sharing).see(request("a", gpu=1)) == ["request.refused"]


def test_a_resizable_workloads_request_is_a_wish_that_is_granted_as_far_as_there_is_room():
    fleet = Fleet(nodes(1, cpu=4), workload("w", 2, on="n1", step={"cpu": 1}), request("w", 60))
    assert fleet.reserved("n1") == 2
    fleet.schedule()
    assert fleet.reserved("n1") == 4


@pytest.mark.parametrize(("cpu", "named", "given"), [(4, "n2", "n2"), (60, "n2", None), (1, "missing", None)])
def test_a_named_node_only_limits_the_choice(cpu, named, given):
    fleet = Fleet(nodes(3, cpu=4), request("w", cpu, on=named))
    assert fleet.where("w") is None
    fleet.schedule()
    assert (fleet.where("w"), fleet.see(request("w", cpu, on=named))) == (given, [])
