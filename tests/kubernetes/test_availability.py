"""Services stay up while their pods move. The controllers are real, and pods are slow to become ready."""

from collections import Counter
from math import inf

import pytest

from tests.support.kubernetes.api import name_of
from tests.support.kubernetes.objects import ZONE, budget, deployment, manifest, node, pod, stateful_set
from tests.support.kubernetes.readiness import app_of, is_ready, ready_counts, watching_readiness
from tests.support.live import eventually

WARM_UP_SECONDS = 2
CONSOLIDATING = {"modes": {"descheduler": "act"}, "policy": {"consolidate": True}}
ALL_BUT_THE_ACTUATOR = "watcher", "ledger", "scheduler", "descheduler"


@pytest.fixture
async def kubelet(cluster):
    return cluster.kubelet()


async def settled(cluster, **replicas):
    """The pods, once each app has exactly so many, all ready and none detached."""

    async def pods():
        found = [pod for pod in await cluster.list("Pod") if app_of(pod)]
        whole = Counter(map(app_of, found)) == ready_counts(found) == Counter(replicas)
        return whole and not any(map(is_detached, found)) and found

    return await eventually(pods, 90)


def is_detached(pod):
    return "dunnage/detached" in pod["metadata"].get("annotations", {})


def nodes_of(pods):
    return sorted(pod["spec"]["nodeName"] for pod in pods)


def outcomes(state):
    return sorted(move.state for move in state.moves.values())


async def scattered(cluster, kubelet, *owners, **replicas):
    """In each of two zones, kube-scheduler starts the pods on `old`, and a bare pod then anchors `new`.

    The pods' successors are Dunnage's to place, under kube-scheduler's name.
    """
    await cluster.start_scheduler()
    await cluster.create([node(f"old-{zone}", 8, labels={ZONE: zone}) for zone in "ab"], *owners)
    pods = await settled(cluster, **replicas)
    cluster.plane.scheduler.kill()
    for zone in "ab":
        await cluster.create(
            node(f"new-{zone}", 8, labels={ZONE: zone}), pod(f"anchor-{zone}", on=f"new-{zone}")
        )
    kubelet.ready_after = WARM_UP_SECONDS
    return pods


def spread_out(build, name, replicas):
    rule = {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "ScheduleAnyway"}
    rule["labelSelector"] = {"matchLabels": {"app": name}}
    return build(name, replicas, schedulerName="default-scheduler", topologySpreadConstraints=[rule])


@pytest.fixture
def start(dunnage):
    def only_scheduler(*workers, **entry):
        return dunnage(*workers, kubernetes={"schedulerName": "default-scheduler"}, **entry)

    return only_scheduler


async def emptied(cluster, **replicas):
    async def done():
        pods = await settled(cluster, **replicas)
        return all(name.startswith("new") for name in nodes_of(pods)) and pods

    return await eventually(done, 120)


async def detached_pod(cluster):
    async def found():
        return next(filter(is_detached, await cluster.list("Pod")), None)

    return await eventually(found)


async def test_consolidation_frees_nodes_and_no_deployment_loses_a_ready_pod(cluster, kubelet, live, start):
    replicas = {"web": 3, "lone": 1, "db": 2}
    owners = [spread_out(deployment, "web", 3), spread_out(deployment, "lone", 1)]
    owners += [spread_out(stateful_set, "db", 2), budget("web", maxUnavailable=1)]
    before = await scattered(cluster, kubelet, *owners, **replicas)
    async with watching_readiness(cluster) as readiness:
        await start(**CONSOLIDATING)
        after = await emptied(cluster, **replicas)
    assert readiness.lowest == {"web": 3, "lone": 1, "db": 1}

    def zones(pods):
        return Counter((app_of(pod), pod["spec"]["nodeName"][-1]) for pod in pods if app_of(pod) == "db")

    assert zones(after) == zones(before)
    assert set(nodes_of(pod for pod in after if app_of(pod) == "web")) == {"new-a", "new-b"}
    state = await live.until(lambda state: not state.active_moves() and not state.nodes_by_drainer)
    assert set(outcomes(state)) == {"succeeded"}
    assert len(state.moves) == sum(replicas.values())


async def test_an_actuator_that_is_killed_at_each_step_loses_no_ready_pod(cluster, kubelet, live, start):
    [old] = await scattered(cluster, kubelet, spread_out(deployment, "web", 1), web=1)
    kubelet.ready_after = inf

    async def successor(test):
        return any(
            test(pod) for pod in await cluster.list("Pod") if app_of(pod) and name_of(pod) != name_of(old)
        )

    async def act_until(step):
        [actuator] = await live.spawn_ready("actuator")
        await step
        actuator.kill()

    async with watching_readiness(cluster) as readiness:
        stop = await start(*ALL_BUT_THE_ACTUATOR, **CONSOLIDATING)
        await act_until(live.until(lambda state: "running" in outcomes(state)))
        await stop()
        # Without a scheduler, the successor cannot be bound before the next kill.
        await live.start("watcher", "ledger")
        await act_until(detached_pod(cluster))
        await live.start("scheduler")
        await act_until(eventually(lambda: successor(lambda pod: pod["spec"].get("nodeName"))))
        kubelet.ready_after = 0
        await eventually(lambda: successor(is_ready))
        await kubelet.pause()
        assert is_ready(await cluster.get("Pod", name_of(old)))
        await act_until(cluster.until("Pod", name_of(old), lambda pod: not is_ready(pod)))
        kubelet.resume()
        await emptied(cluster, web=1)
    assert readiness.lowest == {"web": 1}
    await live.until(lambda state: outcomes(state) == ["succeeded"])


async def test_a_rollout_that_begins_during_a_move_keeps_its_promise(cluster, kubelet, live, start):
    web = spread_out(deployment, "web", 2)
    web["spec"]["strategy"] = {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}
    await scattered(cluster, kubelet, web, web=2)
    async with watching_readiness(cluster) as readiness:
        await start(**CONSOLIDATING)
        await detached_pod(cluster)
        await cluster.kubectl("set", "image", "deployment/web", "main=newer")
        await live.until(
            lambda state: any(one.deferred == "a rollout is under way" for one in state.workloads.values())
        )
        await cluster.kubectl("rollout", "status", "deployment/web")
        after = await emptied(cluster, web=2)
    assert readiness.lowest == {"web": 2}
    assert {pod["spec"]["containers"][0]["image"] for pod in after} == {"newer"}


async def test_kubectl_drain_meanwhile_costs_only_what_the_budget_allows(cluster, kubelet, start):
    owners = (
        spread_out(deployment, "web", 4),
        budget("web", maxUnavailable=1),
        spread_out(deployment, "api", 2),
    )
    await scattered(cluster, kubelet, *owners, web=4, api=2)
    async with watching_readiness(cluster) as readiness:
        await start(**CONSOLIDATING)
        source = (await detached_pod(cluster))["spec"]["nodeName"]
        # It refuses pods that have no controller, and so would refuse a detached one that had none.
        await cluster.kubectl("drain", source, "--pod-selector=app=web")
        await emptied(cluster, web=4, api=2)
    assert (readiness.lowest["api"], readiness.lowest["web"] >= 3) == (2, True)
    assert (await cluster.get("Node", source))["spec"]["unschedulable"]


@pytest.mark.parametrize("ending", ["time-out", "release"])
async def test_a_successor_that_is_never_ready_goes_and_the_old_pod_is_put_back(
    cluster, kubelet, live, start, ending
):
    [old] = await scattered(cluster, kubelet, spread_out(deployment, "web", 1), web=1)
    kubelet.ready_after = inf
    limits = {"readyWithin": "2s"} if ending == "time-out" else {}
    async with watching_readiness(cluster) as readiness:
        stop = await start(modes={"descheduler": "act"}, policy={"consolidate": True, "moves": limits})
        await live.until(lambda state: any(move.successor for move in state.moves.values()))
        if ending == "release":
            await stop()
            assert f"Pod default/{name_of(old)} is released" in (await live.cli("release")).stdout
        else:
            state = await live.until(lambda state: outcomes(state) == ["failed"])
            assert "was not ready within 2s" in next(iter(state.moves.values())).detail
            await live.until(lambda state: not state.nodes_by_drainer)
        [kept] = await settled(cluster, web=1)
    assert readiness.lowest == {"web": 1}

    def identity(pod):
        metadata = pod["metadata"]
        return metadata["uid"], metadata["labels"], [owner["uid"] for owner in metadata["ownerReferences"]]

    assert identity(kept) == identity(old)
    assert ("create", "pods/eviction", 201) not in cluster.requests()


async def test_a_drain_waits_for_each_successor_and_a_full_quota_is_heeded(cluster, kubelet, live, dunnage):
    quota = manifest("ResourceQuota", "full", spec={"hard": {"requests.cpu": 3}})
    await cluster.create(node("n1"), deployment("web", 3))
    await dunnage()
    await settled(cluster, web=3)
    await cluster.create(node("n2"), quota)
    await live.until(
        lambda state: len(state.nodes) == 2 and not any(one.starts_first for one in state.workloads.values())
    )
    kubelet.ready_after = WARM_UP_SECONDS
    async with watching_readiness(cluster) as readiness:
        await live.cli("drain", "n1", "--wait")
        assert nodes_of(await settled(cluster, web=3)) == ["n2"] * 3
    assert readiness.lowest == {"web": 2}
