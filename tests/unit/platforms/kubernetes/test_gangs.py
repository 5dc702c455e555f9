"""Which gang a pod is in, by each of the APIs that can say so."""

import pytest

from dunnage.platforms.kubernetes.base.kinds import PLUGIN_POD_GROUPS
from dunnage_schemas.model import Gang
from tests.support.kubernetes.batch import VOLCANO, kueue_member, member, pod_group, volcano_member
from tests.support.kubernetes.objects import manifest, pod
from tests.support.kubernetes.translation import Translation

RACK = {"podset-required-topology": "rack"}


def translated(*objects):
    return Translation(*objects).state.workloads["ns/p"]


def native_group(version, **spec):
    return manifest("PodGroup", "ns/train", apiVersion=f"scheduling.k8s.io/{version}", spec=spec)


def owned(item, owner, kind="Job", created="2027-01-01T10:00:00Z"):
    reference = {"kind": kind, "name": owner, "uid": owner, "controller": True}
    item["metadata"] |= {"ownerReferences": [reference], "creationTimestamp": created}
    return item


def succeeded(name, owner, ended):
    status = {"phase": "Succeeded", "conditions": [{"type": "Ready", "lastTransitionTime": ended}]}
    return owned(member(name, "train"), owner) | {"kind": "SucceededPod", "status": status}


@pytest.mark.parametrize(
    "objects",
    [
        [member("ns/p", "train"), pod_group("ns/train", 4)],
        [volcano_member("ns/p", "train"), pod_group("ns/train", 4, VOLCANO)],
        [kueue_member("ns/p", "train", 4)],
    ],
)
def test_each_api_gives_the_gang_and_its_minimum(objects):
    workload = translated(*objects)
    assert (workload.gang, workload.blocked) == (Gang(name="train", min=4), None)


@pytest.mark.parametrize("version", ["v1alpha2", "v1beta1"])
def test_kubernetes_own_pod_group_gives_a_topology_too(version):
    joining = pod("ns/p", schedulingGroup={"podGroupName": "train"})
    spec = {
        "schedulingPolicy": {"gang": {"minCount": 4}},
        "schedulingConstraints": {"topology": [{"key": "rack"}]},
    }
    assert translated(joining, native_group(version, **spec)).gang == Gang(
        name="train", min=4, topology_key="rack"
    )
    alone = translated(joining, native_group(version, schedulingPolicy={"basic": {}}))
    assert (alone.gang, alone.blocked) == (None, None)


def test_each_replica_of_a_workloads_group_is_a_gang_of_its_own():
    groups = [{"name": "workers", "policy": {"gang": {"minCount": 3}}}]
    job = manifest("Workload", "ns/job", spec={"podGroups": groups})
    replica = pod("ns/p", workloadRef={"name": "job", "podGroup": "workers", "podGroupReplicaKey": "1"})
    assert translated(replica, job).gang == Gang(name="job/workers/1", min=3)
    stray = pod("ns/p", workloadRef={"name": "job", "podGroup": "other"})
    assert translated(stray, job).blocked == "its Workload job has no pod group other"


def test_a_pod_waits_for_its_pod_group_and_follows_its_changes():
    cluster = Translation(member("ns/p", "train"), pod_group("elsewhere/train", 9))
    assert cluster.state.workloads["ns/p"].blocked == "its PodGroup train was not found"
    [ready] = cluster.put(pod_group("ns/train", 4))
    assert (ready.blocked, ready.gang.min) == (None, 4)
    [resized] = cluster.put(pod_group("ns/train", 6))
    assert resized.gang.min == 6


def test_the_label_means_nothing_until_the_cluster_serves_pod_groups():
    cluster = Translation(member("ns/p", "train"))
    assert "no podgroups.scheduling.x-k8s.io were read" in cluster.state.workloads["ns/p"].blocked
    cluster.state.store.replace(PLUGIN_POD_GROUPS, [], served=False)
    [alone] = cluster.put()
    assert (alone.blocked, alone.gang) == (None, None)
    cluster.state.store.replace(PLUGIN_POD_GROUPS, [])
    [waiting] = cluster.put()
    assert waiting.blocked == "its PodGroup train was not found"


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ([member("ns/p", "train"), pod_group("ns/train", "many")], "PodGroup ns/train cannot be read"),
        ([member("ns/p", "train"), pod_group("ns/train", 2000)], "the limit is 1024"),
        ([kueue_member("ns/p", "train", "many")], "pod-group-total-count is not a number"),
        (
            [volcano_member("ns/p", "train"), pod_group("ns/train", 2, VOLCANO, networkTopology={})],
            "hard network",
        ),
    ],
)
def test_a_group_that_cannot_be_honoured_keeps_its_pods_waiting(objects, words):
    assert words in translated(*objects).blocked


def test_a_running_pod_whose_group_cannot_be_read_does_not_close_its_node():
    cluster = Translation(member("ns/p", "train", on="n1"), pod_group("ns/train", "many"))
    assert (cluster.state.workloads["ns/p"].blocked, cluster.state.faults) == (None, {})


def test_kueues_topology_holds_only_for_a_gang_of_one_pod_set():
    cluster = Translation(kueue_member("ns/p", "train", 2, RACK))
    assert cluster.state.workloads["ns/p"].gang.topology_key == "rack"
    cluster.put(kueue_member("ns/driver", "train", 2))
    assert {workload.gang for workload in cluster.state.workloads.values()} == {Gang(name="train", min=2)}


def test_a_kueue_group_whose_pods_are_made_in_turn_is_no_gang():
    assert translated(kueue_member("ns/p", "db", 3, {"pod-group-fast-admission": "true"})).gang is None


def test_a_member_is_moved_only_if_it_opts_in_or_its_group_is_of_one():
    running = owned(volcano_member("ns/p", "web", on="n1"), "web", "ReplicaSet")
    assert translated(running, pod_group("ns/web", 2, VOLCANO)).pinned == "it is a member of a gang"
    assert translated(running, pod_group("ns/web", 1, VOLCANO)).migratable
    running["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] = "true"
    assert translated(running, pod_group("ns/web", 2, VOLCANO)).migratable


def test_members_that_succeeded_in_this_run_lower_the_minimum():
    replacement = owned(member("ns/p", "train"), "workers", created="2027-01-01T12:00:00Z")
    cluster = Translation(pod_group("ns/train", 4), replacement)
    assert cluster.put(succeeded("ns/yesterday", "earlier", "2026-12-31T11:00:00Z")) == []
    [lowered] = cluster.put(succeeded("ns/sibling", "workers", "2027-01-01T11:00:00Z"))
    assert lowered.gang.min == 3
    [lowered] = cluster.put(succeeded("ns/cousin", "loaders", "2027-01-01T10:30:00Z"))
    assert lowered.gang.min == 2


def of_task(name, task, **fields):
    item = volcano_member(f"ns/{name}", "train", **fields)
    item["metadata"]["annotations"]["volcano.sh/task-spec"] = task
    return item


def in_the_gang(cluster):
    return sorted(
        name[3:] for name, each in cluster.state.workloads.items() if each.gang and not each.blocked
    )


@pytest.mark.parametrize(
    ("least", "first"), [(3, ["w0", "w1"]), (4, ["w0", "w1", "w2"]), (2, ["w0", "w1", "w2", "w3"])]
)
def test_spare_workers_do_not_make_up_for_a_task_that_lacks_its_minimum(least, first):
    group = pod_group("ns/train", least, VOLCANO, minTaskMember={"master": 1, "worker": 2})
    cluster = Translation(group, *(of_task(f"w{number}", "worker") for number in range(4)))
    assert in_the_gang(cluster) == first
    cluster.put(of_task("x", "master"))
    assert in_the_gang(cluster) == [*first, "x"]
    cluster.put(of_task("x", "master", on="n1"), *(of_task(name, "worker", on="n1") for name in first[:2]))
    assert in_the_gang(cluster) == ["w0", "w1", "w2", "w3", "x"]
