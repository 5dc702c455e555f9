"""Closing nodes beside an operator who uses the real `kubectl cordon`."""

import json

from tests.support.kubernetes.objects import daemon_set, node, nodes, pod
from tests.support.live import eventually

CLOSED = {"key": "dunnage/closed", "effect": "NoSchedule"}
THEIRS = {"key": "example.com/theirs", "effect": "PreferNoSchedule"}
# The node lifecycle controller, which does not run here, gives a cordoned node this taint.
CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
OLD_MARK = {"dunnage/cordoned": "true"}


async def has_spec(cluster, name, **spec):
    return await cluster.until("Node", name, lambda found: found["spec"] == spec)


async def test_an_operators_cordon_outlasts_our_closing_and_ours_outlasts_the_cordon(cluster, live, dunnage):
    await cluster.create(node("before"), node("after"), node("lifted"))
    await cluster.kubectl("cordon", "before", "lifted")
    await dunnage()
    for name in ("before", "after", "lifted"):
        await live.cli("drain", name)
        await cluster.until("Node", name, lambda found: found["spec"].get("taints") == [CLOSED])
    await cluster.kubectl("cordon", "after")
    await cluster.kubectl("uncordon", "lifted")
    state = await live.until(
        lambda state: state.nodes["after"].cordoned and not state.nodes["lifted"].cordoned
    )
    assert [found.taints for found in state.nodes.values()] == [()] * 3
    await has_spec(cluster, "lifted", taints=[CLOSED])

    for name in ("before", "after"):
        await live.cli("undrain", name)
        await has_spec(cluster, name, unschedulable=True)
    await cluster.start_scheduler()
    await cluster.create(pod("ours", tolerations=[CLOSED]), pod("theirs", schedulerName="default-scheduler"))
    assert "2 cordoned" in await cluster.refused("ours")
    assert "untolerated taint" in await cluster.refused("theirs")
    await live.cli("undrain", "lifted")
    assert [await cluster.bound(name) for name in ("ours", "theirs")] == ["lifted"] * 2


async def test_an_earlier_versions_cordon_becomes_the_taint_in_one_write_or_is_lifted(cluster, live, dunnage):
    await cluster.create(nodes(3), node("theirs", unschedulable=True))
    await dunnage("watcher", "ledger")
    await live.cli("drain", "n1")
    cordoned = {
        "metadata": {"annotations": OLD_MARK},
        "spec": {"unschedulable": True, "taints": [THEIRS, CORDON]},
    }
    await cluster.patch("Node", "n1", cordoned)
    await cluster.patch("Node", "n2", cordoned)
    await cluster.patch("Node", "n3", {"metadata": {"annotations": OLD_MARK}})
    state = await live.until(lambda state: state.nodes["n3"].shows.closed is None)
    assert [name for name, found in state.nodes.items() if found.cordoned] == ["theirs"]

    await live.start("actuator")
    await live.until(lambda state: None not in [found.shows.closed for found in state.nodes.values()])
    listed = await cluster.list("Node")
    assert [found["spec"] for found in listed] == [
        {"taints": [THEIRS, CLOSED]},
        {"taints": [THEIRS]},
        {},
        {"unschedulable": True},
    ]
    assert "dunnage/cordoned" not in json.dumps([found["metadata"].get("annotations") for found in listed])
    await eventually(lambda: cluster.requests().count(("patch", "nodes", 200)) == 3)


async def test_release_takes_off_the_taint_and_an_earlier_versions_cordon(cluster, live):
    await cluster.create(
        node("both", taints=[CLOSED], unschedulable=True),
        node("new", taints=[THEIRS, CLOSED]),
        node("old", annotations=OLD_MARK, taints=[CORDON], unschedulable=True),
    )
    live.configure(platform="kubernetes", kubernetes={"kubeconfig": await cluster.kubeconfig()})
    await live.cli("release")
    specs = [found["spec"] for found in await cluster.list("Node")]
    assert specs == [{"unschedulable": True}, {"taints": [THEIRS]}, {}]


async def test_a_closed_node_keeps_its_daemons_and_none_waits_or_grows_a_pool(cluster, live, dunnage):
    cluster.kubelet()
    await cluster.create(node("n1"), daemon_set("plain"))
    pools = [{"name": "spare", "max": 3, "template": {"capacity": {"cpu": 16}}}]
    await dunnage(modes={"autoscaler": "act"}, pools=pools)
    [plain] = await eventually(cluster.placements)
    await cluster.bound(plain)
    await live.cli("drain", "n1")
    await has_spec(cluster, "n1", taints=[CLOSED])
    # The controller looks at the taint only when something else makes it look.
    await cluster.patch("DaemonSet", "plain", {"spec": {"revisionHistoryLimit": 5}})
    await cluster.until("DaemonSet", "plain", lambda found: found["status"]["numberMisscheduled"])

    await cluster.create(daemon_set("late"), daemon_set("network", tolerations=[{"operator": "Exists"}]))
    await cluster.until("DaemonSet", "network", lambda found: found["status"]["numberReady"])
    placements = await cluster.placements()
    assert (len(placements), placements[plain]) == (2, "n1")
    await live.cli("undrain", "n1")
    await cluster.until("DaemonSet", "late", lambda found: found["status"]["numberReady"])
    assert "pool.resized" not in [fact.TYPE for fact in await live.facts()]
