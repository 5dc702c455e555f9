"""Which failed pods are reported as rejected."""

import json

import pytest

from dunnage.platforms.kubernetes.cluster_state import Picture, Stance
from dunnage.platforms.kubernetes.kinds import PODS
from dunnage_schemas.inbound import WorkloadRemoval
from dunnage_schemas.model import Workload
from tests.support.kubernetes.objects import pod

RAN = {"containerStatuses": [{"name": "main"}]}


def put(picture, uid, **status):
    item = pod("default/web", on="n1") | {"status": status}
    item["metadata"]["uid"] = uid
    picture.store.put(PODS, "default/web", PODS.decode(json.dumps(item).encode()))


def told(picture):
    return [event for event in picture.events() if isinstance(event, Workload | WorkloadRemoval)]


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
    picture = Picture(Stance(), print)
    put(picture, "u1")
    told(picture)
    put(picture, "u1", phase="Failed", **status)
    assert [(event.rejected_by, event.reason) for event in told(picture)] == [(reason and "n1", reason)]


def test_a_rejection_is_told_first_even_if_a_namesake_has_come_since():
    picture = Picture(Stance(), print)
    put(picture, "u1")
    told(picture)
    put(picture, "u1", phase="Failed", reason="OutOfcpu")
    put(picture, "u2")
    removal, namesake = told(picture)
    assert (removal.uid, removal.rejected_by, namesake.uid) == ("u1", "n1", "u2")


def test_a_pod_that_had_failed_before_it_was_seen_is_not_reported():
    picture = Picture(Stance(), print)
    put(picture, "u1", phase="Failed", reason="OutOfcpu")
    assert told(picture) == []
