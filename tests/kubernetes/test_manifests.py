"""The shipped CRD and roles, on a real API server."""

import pytest

from tests.support.kubernetes.api import ApiError
from tests.support.kubernetes.objects import manifest

GROUP = """
apiVersion: assignments.kube-valet.io/v1alpha1
kind: NodeAssignmentGroup
metadata: {name: tiers}
spec:
  targetLabels: {node-role.kubernetes.io/worker: ""}
  assignments:
    - {name: "true", mode: LabelAndTaint, taintEffect: PreferNoSchedule, numDesired: 1, percentDesired: 30}
  defaultAssignment:
    name: rest
    schedulingMode: PackLeft
    packLeft: {fullPercent: 70, numAvoid: 2, percentAvoid: 10}
"""


async def test_group_with_every_field_is_accepted_and_shows_its_status(cluster):
    await cluster.apply(GROUP)
    status = {"numMatched": 3, "state": "Satisfied", "assignments": [{"name": "rest", "numAssigned": 2}]}
    group = await cluster.patch("NodeAssignmentGroup", "tiers", {"status": status}, "status")
    assert group["status"] == status
    table = await cluster.kubectl("get", "nag")
    assert table.split()[:7] == ["NAME", "MATCHED", "STATE", "AGE", "tiers", "3", "Satisfied"]


@pytest.mark.parametrize(
    ("field", "value"),
    [("name", "no spaces"), ("mode", "Taint"), ("numDesired", -1), ("percentDesired", 101)],
)
async def test_group_with_a_bad_field_is_refused_by_name(cluster, field, value):
    spec = {"assignments": [{"name": "some", field: value}]}
    with pytest.raises(ApiError, match=rf"spec.assignments\[0\].{field}"):
        await cluster.create(manifest("NodeAssignmentGroup", "bad", spec=spec))


async def test_account_may_evict_and_detach_pods_but_not_make_them_nor_read_secrets(cluster):
    async def may(verb, resource, subresource=""):
        wish = {"verb": verb, "resource": resource, "subresource": subresource}
        spec = {"user": "system:serviceaccount:dunnage:dunnage", "resourceAttributes": wish}
        review = await cluster.call(
            "POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec}
        )
        return review["status"]["allowed"]

    assert await may("create", "pods", "eviction")
    assert await may("patch", "pods")
    for wish in ("create pods", "delete nodes", "get secrets", "list secrets"):
        assert not await may(*wish.split()), wish
