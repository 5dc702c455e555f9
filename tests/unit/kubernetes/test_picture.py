"""What a change in a cluster has translated again."""

import json

from dunnage.platforms.kubernetes.cluster_state import Picture, Stance
from dunnage.platforms.kubernetes.kinds import BUDGETS, PODS
from tests.support.kubernetes.objects import budget, pod

CLOSED = {"status": {"expectedPods": 1, "desiredHealthy": 1}}


def put(picture, kind, item):
    one = kind.decode(json.dumps(item).encode())
    picture.store.put(kind, one.key, one)


def test_a_budget_that_closes_or_opens_concerns_only_its_own_pods():
    picture = Picture(Stance(), print)
    for name in "abc":
        item = pod(f"default/{name}", on="n1", labels={"app": name})
        item["metadata"]["ownerReferences"] = [{"kind": "ReplicaSet", "uid": name, "controller": True}]
        put(picture, PODS, item)
    picture.events()
    put(picture, BUDGETS, budget("default/a") | CLOSED)
    assert [(one.name, one.migratable) for one in picture.events()] == [("default/a", False)]
    for status, movable in ((CLOSED, False), ({}, True)):
        put(picture, BUDGETS, budget("default/b") | status)
        picture.store.catch_up()
        assert list(picture.store.dirty[PODS]) == ["default/b"]
        assert [one.migratable for one in picture.events()] == [movable]
