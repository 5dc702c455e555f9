"""Which failed pods are reported as rejected."""

import json

import pytest

from dunnage.platforms.kubernetes.base.kinds import PODS
from dunnage.platforms.kubernetes.base.settings import ClusterOptions
from dunnage.platforms.kubernetes.watch.cluster_state import ClusterState
from dunnage_schemas.inbound import WorkloadRemoval
from dunnage_schemas.model import Workload
from tests.support.kubernetes.objects import pod

RAN = {"containerStatuses": [{"name": "main"}]}


def put(cluster_state, uid, **status):
    item = pod("default/web", on="n1") | {"status": status}
    item["metadata"]["uid"] = uid
    cluster_state.store.put(PODS, "default/web", PODS.decode(json.dumps(item).encode()))


def told(cluster_state):
    return [event for event in cluster_state.events() if isinstance(event, Workload | WorkloadRemoval)]


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        ({"reason": "OutOfcpu", "message": "Pod was rejected: too little"}, "OutOfcpu: too little"),
        ({"reason": "NodeAffinity"}, "NodeAffinity"),
        ({"reason": "Evicted", "message": "Pod was rejected: DiskPressure", **RAN}, "Evicted: DiskPressure"),
        ({"reason": "Evicted", "message": "The node was low on resource: memory.", **RAN}, None),
        ({"reason": "DeadlineExceeded", **RAN}, None),
        ({}, None),
    ],
)
def test_only_a_pod_that_was_not_admitted_counts(status, reason):
    cluster_state = ClusterState(ClusterOptions(), print)
    put(cluster_state, "u1")
    told(cluster_state)
    put(cluster_state, "u1", phase="Failed", **status)
    assert [(event.rejected_by, event.reason) for event in told(cluster_state)] == [(reason and "n1", reason)]


def test_a_rejection_is_told_first_even_if_a_namesake_has_come_since():
    cluster_state = ClusterState(ClusterOptions(), print)
    put(cluster_state, "u1")
    told(cluster_state)
    put(cluster_state, "u1", phase="Failed", reason="OutOfcpu")
    put(cluster_state, "u2")
    removal, namesake = told(cluster_state)
    assert (removal.uid, removal.rejected_by, namesake.uid) == ("u1", "n1", "u2")


def test_a_pod_that_had_failed_before_it_was_seen_is_not_reported():
    cluster_state = ClusterState(ClusterOptions(), print)
    put(cluster_state, "u1", phase="Failed", reason="OutOfcpu")
    assert told(cluster_state) == []
