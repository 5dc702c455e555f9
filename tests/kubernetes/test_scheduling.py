"""The scheduler, as the API server sees it. test_differential.py covers the constraints' finer points."""

import pytest

from dunnage.runtime.store.positions import StoredPosition
from tests.support import audit
from tests.support.kubernetes.cluster import refusal
from tests.support.kubernetes.objects import (
    HOSTNAME,
    ZONE,
    claimed,
    container,
    deployment,
    manifest,
    namespace,
    node,
    nodes,
    pod,
)
from tests.support.live import eventually


def term(app, key=HOSTNAME, **more):
    return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key, **more}


def required(kind, *terms):
    return {kind: {"requiredDuringSchedulingIgnoredDuringExecution": list(terms)}}


def preferred(kind, **one):
    return {kind: {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, **one}]}}


def in_zone(zone):
    return {"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}


def zoned():
    return [node(f"n{number}", labels={ZONE: zone}) for number, zone in enumerate("aab", 1)]


async def events(cluster, name, reason):
    async def found():
        selector = f"involvedObject.name={name},reason={reason}"
        return [one["message"] for one in await cluster.list("Event", fieldSelector=selector)]

    return await eventually(found)


async def test_it_binds_only_its_own_pods_and_kubectl_describe_explains(cluster, live, dunnage):
    await cluster.create(node("n1"), pod("theirs", schedulerName="default-scheduler"), pod("fits", 3))
    await dunnage()
    await cluster.create(pod("big", 2))
    assert await cluster.bound("fits") == "n1"
    message = await cluster.refused("big")
    assert "1 short of cpu" in message
    assert await events(cluster, "fits", "Scheduled") == ["Successfully assigned default/fits to n1"]
    assert await events(cluster, "big", "FailedScheduling") == [message]
    described = " ".join((await cluster.kubectl("describe", "pod", "big")).split())
    assert "PodScheduled False" in described
    assert f"dunnage {message}" in described.partition("Warning FailedScheduling")[2]

    await cluster.delete("Pod", "fits")
    assert await cluster.bound("big") == "n1"
    theirs = await cluster.get("Pod", "theirs")
    assert (theirs["spec"].get("nodeName"), refusal(theirs)) == (None, None)
    assert not [one for one in cluster.requests() if one[2] == 403]
    audit.assert_no_double_booking(await live.facts())


async def test_a_binding_gets_its_event_from_the_next_actuator(cluster, live, dunnage):
    await cluster.create(node("n1"))
    stop_watcher = await dunnage("ledger", "watcher")
    await cluster.create(pod("early"))
    await live.until(lambda state: state.workloads)
    await stop_watcher()
    stop = await live.start("ledger", "scheduler", "actuator")
    await cluster.bound("early")
    await eventually(StoredPosition(live.nats, live.name, "recording", None).load)
    await stop()
    await dunnage("ledger", "watcher")
    await live.until(lambda state: state.workloads["default/early"].state == "running")
    assert await cluster.list("Event", fieldSelector="reason=Scheduled") == []
    await live.start("actuator")
    assert await events(cluster, "early", "Scheduled") == ["Successfully assigned default/early to n1"]


async def test_higher_priority_is_served_first_and_may_be_forbidden_to_preempt(cluster, dunnage):
    await cluster.create(manifest("PriorityClass", "high", value=100, preemptionPolicy="Never"), node("n1"))
    await cluster.create(pod("low", 4), pod("high", 4, priorityClassName="high"))
    await dunnage()
    assert await cluster.bound("high") == "n1"
    await cluster.refused("low")
    await cluster.delete("Pod", "high")
    await cluster.bound("low")
    await cluster.create(pod("late", 4, priorityClassName="high"))
    assert "short of cpu" in await cluster.refused("late")
    assert (await cluster.placements())["low"] == "n1"


async def test_selectors_taints_ports_pod_count_and_extended_resources(cluster, dunnage):
    port = {"containers": [container(ports=[{"containerPort": 80, "hostPort": 80}])]}
    await cluster.create(
        node("plain", resources={"pods": 2}),
        node("gpu", resources={"example.com/gpu": 1}, taints=[{"key": "gpu", "effect": "NoSchedule"}]),
    )
    await dunnage()
    wants_gpu = {"requests": {"example.com/gpu": 1}}
    tolerant = {"tolerations": [{"key": "gpu", "operator": "Exists"}]}
    await cluster.create(pod("web", **port), pod("trains", **wants_gpu, **tolerant))
    assert (await cluster.bound("web"), await cluster.bound("trains")) == ("plain", "gpu")
    await cluster.create(pod("clashes", **port), pod("second", **wants_gpu, **tolerant), pod("last", 0))
    assert "1 with the port 80/TCP taken" in await cluster.refused("clashes")
    assert "1 short of example.com/gpu" in await cluster.refused("second")
    assert await cluster.bound("last") == "plain"
    await cluster.create(pod("one-more", 0), pod("picky", 0, nodeSelector={"disk": "ssd"}))
    assert "1 with the taint gpu, 1 short of pods" in await cluster.refused("one-more")
    assert "2 without the label disk=ssd" in await cluster.refused("picky")


async def test_anti_affinity_holds_in_both_directions_and_follows_namespace_labels(cluster, dunnage):
    shuns = required("podAntiAffinity", term("web", ZONE, namespaceSelector={"matchLabels": {"tier": "1"}}))
    await cluster.create(zoned()[:2], namespace("shop", {"tier": "1"}), pod("db", on="n1", affinity=shuns))
    await dunnage()
    await cluster.create(pod("shop/web", labels={"app": "web"}), pod("web", labels={"app": "web"}))
    assert "2 with a workload that has anti-affinity to it" in await cluster.refused("shop/web")
    await cluster.bound("web")
    await cluster.patch("Namespace", "shop", {"metadata": {"labels": {"tier": "2"}}})
    await cluster.bound("shop/web")


async def test_a_pod_waits_for_the_pod_that_it_has_affinity_to(cluster, dunnage):
    await cluster.create(zoned(), pod("cache", affinity=required("podAffinity", term("db", ZONE))))
    await dunnage()
    assert "no workload that it has affinity to" in await cluster.refused("cache")
    await cluster.create(pod("db", on="n3", labels={"app": "db"}))
    assert await cluster.bound("cache") == "n3"


async def test_a_burst_through_three_schedulers_keeps_its_spread(cluster, live, dunnage):
    spread = [{"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", **term("web", ZONE)}]
    await cluster.create(zoned())
    await dunnage()
    for _ in range(2):
        await live.start("scheduler", "actuator")
    await cluster.create(deployment("web", 12, topologySpreadConstraints=spread))

    async def settled():
        pods = await cluster.list("Pod")
        bound = [one["spec"]["nodeName"] for one in pods if one["spec"].get("nodeName")]
        return bound if len(bound) == 9 and sum(map(bool, map(refusal, pods))) == 3 else None

    assert (await eventually(settled)).count("n3") == 4
    audit.assert_no_double_booking(await live.facts())


@pytest.mark.parametrize(
    ("wish", "expected"),
    [
        ({}, "n1"),
        ({"affinity": preferred("nodeAffinity", preference=in_zone("b"))}, "n3"),
        ({"affinity": preferred("podAffinity", podAffinityTerm=term("cache"))}, "n2"),
        ({"affinity": preferred("podAntiAffinity", podAffinityTerm=term("web", ZONE))}, "n3"),
        (
            {
                "topologySpreadConstraints": [
                    {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", **term("web")}
                ]
            },
            "n2",
        ),
    ],
)
async def test_preferences_outweigh_packing(cluster, dunnage, wish, expected):
    others = [pod("web", 2, on="n1", labels={"app": "web"}), pod("cache", on="n2", labels={"app": "cache"})]
    await cluster.create(zoned(), others, pod("p", **wish))
    await dunnage()
    assert await cluster.bound("p") == expected


async def test_a_gated_pod_waits_with_the_api_servers_own_condition(cluster, live, dunnage):
    await cluster.create(node("n1"), pod("gated", schedulingGates=[{"name": "example.com/quota"}]))
    await dunnage()
    state = await live.until(lambda state: state.workloads["default/gated"].reason)
    assert "example.com/quota" in state.workloads["default/gated"].reason
    await cluster.create(pod("later", 99))
    await cluster.refused("later")
    assert (await cluster.get("Pod", "gated"))["status"]["conditions"][0]["reason"] == "SchedulingGated"
    await cluster.patch("Pod", "gated", {"spec": {"schedulingGates": None}})
    assert await cluster.bound("gated") == "n1"


async def test_a_claim_that_cannot_be_used_keeps_a_pod_pending_until_it_can(cluster, dunnage):
    claims = [{"name": "gpu", "resourceClaimName": "gpu"}]
    wish = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    await cluster.create(zoned(), manifest("PersistentVolumeClaim", "unbound", spec=wish))
    await cluster.create(pod("a", volumes=claimed("unbound")), pod("b", volumes=claimed("data")))
    await cluster.create(pod("c", resourceClaims=claims))
    await dunnage()
    assert "claim unbound is unbound" in await cluster.refused("a")
    assert "claim data was not found" in await cluster.refused("b")
    assert "its resource claim gpu" in await cluster.refused("c")
    await cluster.create_bound_claim("data", nodeAffinity={"required": {"nodeSelectorTerms": [in_zone("b")]}})
    assert await cluster.bound("b") == "n3"


async def test_a_refused_bind_releases_the_room(cluster, live, dunnage):
    await cluster.create(node("n1"), pod("vetoed", 4))
    await cluster.veto_binding("vetoed")
    await dunnage()
    assert "not this one" in (await events(cluster, "vetoed", "FailedScheduling"))[0]
    await cluster.create(pod("next", 4))
    assert await cluster.bound("next") == "n1"
    assert "not this one" in (await live.facts("workload.released"))[0].reason


async def test_a_placement_does_not_bind_a_later_pod_of_the_same_name(cluster, live, dunnage):
    await cluster.create(nodes(2), pod("p"))
    stop = await dunnage("ledger", "watcher", "scheduler")
    await live.until(lambda state: state.flagged.of("placed"))
    await stop()
    await cluster.delete("Pod", "p")
    await cluster.create(pod("p", nodeSelector={HOSTNAME: "n2"}))
    await live.start("ledger", "actuator")
    await live.until(lambda state: not state.accounts)
    assert ("create", "pods/binding", 409) in cluster.requests()
    await live.start("watcher", "scheduler")
    assert await cluster.bound("p") == "n2"


async def test_in_observe_mode_the_read_role_is_enough_and_nothing_is_written(cluster, live, dunnage):
    await cluster.create(nodes(2), pod("p"), pod("big", 99), deployment("web", 2, cpu=2, on="n1"))
    cluster.kubelet()
    access = {"kubeconfig": await cluster.kubeconfig(roles=["dunnage-read"])}
    await dunnage(
        kubernetes=access, modes={"scheduler": "observe"}, policy={"packLeft": {}, "watermark": 0.7}
    )
    wanted = {"scheduler", "descheduler", "packleft"}
    await live.until(lambda state: {note.worker for note in state.notes.values() if note.proposed} == wanted)
    assert {verb for verb, _, _ in cluster.requests()} == {"list", "watch"}
