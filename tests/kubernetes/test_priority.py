"""Preemption, gangs and quotas on a real API server, under the shipped roles."""

import pytest

from dunnage.platforms.kubernetes.act.event_recorder import EventRecorder
from dunnage.platforms.kubernetes.act.evictor import PodEvictor
from dunnage.platforms.kubernetes.base.settings import Access
from dunnage.platforms.kubernetes.client.api import Api
from dunnage.runtime.base.tasks import now
from dunnage_schemas.quantities import NOTHING
from dunnage_schemas.records import Eviction, WorkloadRecord
from tests.support.kubernetes.api import path_of
from tests.support.kubernetes.batch import (
    VOLCANO,
    elastic_quota,
    member,
    pod_group,
    tenant_quota,
    volcano_member,
)
from tests.support.kubernetes.cluster import refusal
from tests.support.kubernetes.objects import budget, manifest, namespace, node, nodes, pod
from tests.support.live import eventually

GPU = {"nvidia.com/gpu": 1}
HIGH = manifest("PriorityClass", "high", value=100)


def collection(api, kind, space="default"):
    return f"/apis/{api}/namespaces/{space}/{kind.lower()}s"


@pytest.fixture
async def create(cluster):
    """Creates an object of scheduler-plugins or Volcano for this test, and returns its path."""
    paths = []

    async def call(item):
        path = collection(item["apiVersion"], item["kind"], item["metadata"].get("namespace", "default"))
        await cluster.call("POST", path, item)
        paths.append(f"{path}/{item['metadata']['name']}")
        return paths[-1]

    yield call
    for path in paths:
        await cluster.call("DELETE", path)


def is_terminating(found):
    return "deletionTimestamp" in found["metadata"]


def disruption(found):
    return next(
        (each for each in found["status"].get("conditions", []) if each["type"] == "DisruptionTarget"), None
    )


async def terminating(cluster):
    return sorted(found["metadata"]["name"] for found in await cluster.list("Pod") if is_terminating(found))


async def test_a_critical_pod_starts_on_a_full_cluster_with_the_writes_of_kube_scheduler(cluster, dunnage):
    await cluster.create(HIGH, node("n1"), pod("kept", 2, on="n1", phase="Running", priorityClassName="high"))
    await cluster.create(pod("victim", 2, on="n1", phase="Running"))
    await dunnage()
    dns = await cluster.create(pod("kube-system/dns", 1, priorityClassName="system-cluster-critical"))

    victim = await cluster.until("Pod", "victim", is_terminating)
    assert victim["metadata"]["deletionGracePeriodSeconds"] == 30
    assert [disruption(victim)[field] for field in ("status", "reason", "message")] == [
        "True",
        "PreemptionByScheduler",
        "dunnage: preempting to accommodate a higher priority pod",
    ]
    [event] = await eventually(lambda: cluster.list("Event", fieldSelector="reason=Preempted"))
    assert (event["type"], event["action"], event["involvedObject"]["name"]) == (
        "Normal",
        "Preempting",
        "victim",
    )
    assert event["message"] == f"Preempted by pod {dns['metadata']['uid']} on node n1"
    waiting = await cluster.until(
        "Pod", "kube-system/dns", lambda found: found["status"].get("nominatedNodeName")
    )
    assert (waiting["status"]["nominatedNodeName"], waiting["spec"].get("nodeName")) == ("n1", None)
    assert refusal(waiting) == "room on n1 is kept for it: it waits for other workloads there to end"

    await cluster.create(pod("replacement", 2))
    cluster.kubelet()
    assert await cluster.bound("kube-system/dns") == "n1"
    await cluster.refused("replacement")
    assert await cluster.placements() == {"kept": "n1", "kube-system/dns": "n1", "replacement": None}
    assert cluster.requests().count(("delete", "pods", 200)) == 1
    assert not [request for request in cluster.requests() if request[2] == 403]


async def test_the_nomination_is_cleared_when_the_room_is_given_up(cluster, dunnage):
    await cluster.create(
        HIGH, node("n1"), pod("victim", 4, on="n1"), pod("taker", 4, priorityClassName="high")
    )
    await dunnage()
    await cluster.until("Pod", "taker", lambda found: found["status"].get("nominatedNodeName") == "n1")
    await cluster.patch("Node", "n1", {"spec": {"unschedulable": True}})
    await cluster.until("Pod", "taker", lambda found: "nominatedNodeName" not in found["status"])


async def test_an_eviction_spares_a_namesake_and_can_be_repeated(cluster):
    def record(found):
        eviction = Eviction(taker="default/taker", reason="it is needed", revision=1, at=now())
        fields = {"uid": found["metadata"]["uid"], "node": "n1", "state": "running", "eviction": eviction}
        return WorkloadRecord(name="default/db-0", requests=NOTHING, arrival=1, arrived_at=now(), **fields)

    api = Api(Access(kubeconfig=await cluster.kubeconfig()))
    evictor, recorder = PodEvictor(api, "dunnage"), EventRecorder(api, "dunnage")
    try:
        old = record(await cluster.create(pod("db-0", on="n1")))
        await cluster.delete("Pod", "db-0")
        await evictor.evict(old, None)
        namesake = await cluster.create(pod("db-0", on="n1"))
        await evictor.evict(old, None)
        assert await cluster.get("Pod", "db-0") == namesake
        for _ in range(2):
            await evictor.evict(record(namesake), None)
            await recorder.evicted(record(namesake), None, now())
    finally:
        await api.close()
    assert await terminating(cluster) == ["db-0"]
    assert len(await cluster.list("Event", fieldSelector="reason=Preempted")) == 1


@pytest.mark.parametrize(("guarded", "victim"), [("a", "b"), ("b", "a")])
async def test_a_disruption_budget_steers_the_choice_of_victims(cluster, dunnage, guarded, victim):
    running = [
        pod(name, 4, on=on, labels={"app": name}, phase="Running") for name, on in (("a", "n1"), ("b", "n2"))
    ]
    await cluster.create(
        HIGH, nodes(2), running, budget(guarded, minAvailable=1), budget(victim, minAvailable=0)
    )
    await cluster.until("PodDisruptionBudget", victim, lambda found: found["status"]["disruptionsAllowed"])
    await dunnage()
    await cluster.create(pod("taker", 4, priorityClassName="high"))
    assert await eventually(lambda: terminating(cluster)) == [victim]


async def test_a_pod_group_holds_nothing_until_it_can_start_whole(cluster, live, dunnage, create):
    await cluster.create(node("n1", resources={"nvidia.com/gpu": 2}))
    await cluster.create([member(f"w{number}", "train", requests=GPU) for number in range(3)])
    await dunnage()
    assert "its PodGroup train was not found" in await cluster.refused("w0")
    await create(pod_group("train", 3))
    await cluster.until("Pod", "w0", lambda found: "not found" not in refusal(found))
    await cluster.create(pod("small", requests={"nvidia.com/gpu": 2}))
    assert await cluster.bound("small") == "n1"
    assert not (await live.state()).reservations
    assert await cluster.placements() == {"small": "n1", "w0": None, "w1": None, "w2": None}

    await cluster.create(node("n2", resources={"nvidia.com/gpu": 3}))
    assert [await cluster.bound(f"w{number}") for number in range(3)] == ["n2"] * 3

    # The others have done their part, so the replacement of the one that failed starts alone.
    for name, phase in ("w0", "Succeeded"), ("w1", "Succeeded"), ("w2", "Failed"):
        await cluster.patch("Pod", name, {"status": {"phase": phase}}, "status")
    await cluster.create(member("w3", "train", requests=GPU))
    assert await cluster.bound("w3") == "n2"


async def test_a_volcano_job_is_let_in_and_then_starts_whole(cluster, dunnage, create):
    async def is_let_in():
        return (await cluster.call("GET", path)).get("status") == {"phase": "Inqueue"}

    await cluster.create(node("n1"))
    await dunnage(kubernetes={"schedulerName": ["dunnage", "volcano"]})
    path = await create(pod_group("ray", 2, VOLCANO))
    await eventually(is_let_in)
    await cluster.create(volcano_member("head", "ray", schedulerName="volcano"))
    assert "gang" in await cluster.refused("head")
    await cluster.create(volcano_member("worker", "ray", schedulerName="volcano"))
    assert [await cluster.bound(name) for name in ("head", "worker")] == ["n1", "n1"]


async def test_a_member_that_cannot_be_bound_frees_the_gpus_of_the_others(cluster, dunnage, create):
    await cluster.create(node("n1", resources={"nvidia.com/gpu": 2}))
    await refuse_bindings_of(cluster, "w1")
    await create(pod_group("train", 2))
    await cluster.create(member("w0", "train", requests=GPU), member("w1", "train", requests=GPU))
    await dunnage()
    # A member that still fits somewhere is tried for half a minute before its gang is given up.
    await eventually(lambda: cluster.list("Event", fieldSelector="reason=FailedScheduling"))
    await cluster.patch("Node", "n1", {"spec": {"unschedulable": True}})
    evicted = await cluster.until("Pod", "w0", is_terminating)
    await cluster.patch("Node", "n1", {"spec": {"unschedulable": False}})
    assert "default/w1 of its gang could not be started" in disruption(evicted)["message"]
    cluster.kubelet()
    await cluster.create(pod("other", requests={"nvidia.com/gpu": 2}))
    assert await cluster.bound("other") == "n1"


async def refuse_bindings_of(cluster, name):
    async def is_in_force():
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "n1"}}
        answer = await cluster.http.post(f"{path_of('Pod', name)}/binding", json=binding)
        return "is not welcome" in answer.text

    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]}
    check = {"expression": f"request.name != '{name}'", "message": "it is not welcome"}
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [check]}
    use = {"policyName": "unwelcome", "validationActions": ["Deny"]}
    await cluster.create(manifest("ValidatingAdmissionPolicy", "unwelcome", spec=policy))
    await cluster.create(manifest("ValidatingAdmissionPolicyBinding", "unwelcome", spec=use))
    await eventually(is_in_force)


async def test_quota_objects_limit_a_namespace_and_take_back_what_it_borrowed(cluster, dunnage, create):
    await cluster.create(namespace("a"), namespace("b"), node("n1"), tenant_quota("a", "a", max={"cpu": "2"}))
    await cluster.create(pod("a/first", 2))
    await create(elastic_quota("b/b", min={"cpu": 2}))
    await dunnage()
    await cluster.bound("a/first")
    await cluster.create(pod("a/second", 2))
    assert "its quota a would go over its max" in await cluster.refused("a/second")
    await cluster.patch("TenantQuota", "a", {"spec": {"max": {"cpu": 4}}})
    await cluster.bound("a/second")

    await cluster.create(pod("b/owed", 2))
    [victim] = await eventually(lambda: terminating(cluster))
    assert "quota is owed" in disruption(await cluster.get("Pod", f"a/{victim}"))["message"]
    cluster.kubelet()
    assert await cluster.bound("b/owed") == "n1"
