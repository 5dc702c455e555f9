"""NodeAssignmentGroups as kube-valet's users write them, and `dunnage release`."""

import asyncio
import os
import subprocess

from tests.support.kubernetes.objects import deployment, node, nodes, pod
from tests.support.live import DUNNAGE, eventually

ASSIGNED, PACKED = "nag.assignments.kube-valet.io/jobs", "nag.packleft.scheduling.kube-valet.io/jobs"
ACT = {"packleft": "act"}
WORKER = {"node-role.kubernetes.io/worker": ""}
GROUP = """
apiVersion: assignments.kube-valet.io/v1alpha1
kind: NodeAssignmentGroup
metadata:
  name: jobs
spec:
  targetLabels:
    node-role.kubernetes.io/worker: ""
  assignments:
    - {name: urgent, mode: LabelAndTaint, numDesired: 1}
  defaultAssignment:
    name: batch
    schedulingMode: PackLeft
"""
PACK_ALL = GROUP.replace("  assignments:\n    - {name: urgent, mode: LabelAndTaint, numDesired: 1}\n", "")
URGENT = ("urgent", None, {(ASSIGNED, "urgent", "NoSchedule")})
USE = ("batch", "Use", set())
AVOID = ("batch", "Avoid", {(PACKED, "Avoid", "PreferNoSchedule")})
DENY = ("batch", "Deny", {(PACKED, "Deny", "NoSchedule")})
CLEAN = (None, None, set())


async def marks(cluster):
    return {
        one["metadata"]["name"]: (
            one["metadata"]["labels"].get(ASSIGNED),
            one["metadata"]["labels"].get(PACKED),
            {
                (t["key"], t["value"], t["effect"])
                for t in one["spec"].get("taints", [])
                if "valet" in t["key"]
            },
        )
        for one in await cluster.list("Node")
    }


async def shown(cluster, **expected):
    async def same():
        return await marks(cluster) == expected

    try:
        await eventually(same)
    finally:
        assert await marks(cluster) == expected


async def test_a_group_gets_labels_taints_status_and_finalizers_and_leaves_nothing(cluster, live, dunnage):
    protected = WORKER | {"nags.kube-valet.io/protected": "true"}
    await cluster.create(nodes(4, labels=WORKER), node("master"), node("safe", labels=protected))
    await cluster.create(
        pod("a", 2, on="n2"), pod("b", 1, on="n3"), pod("failed", 4, on="n4", phase="Failed")
    )
    await dunnage(modes=ACT, nodeMetrics={})
    await cluster.apply(GROUP)
    await shown(cluster, n1=URGENT, n2=USE, n3=AVOID, n4=DENY, master=CLEAN, safe=CLEAN)
    group = await cluster.until(
        "NodeAssignmentGroup",
        "jobs",
        lambda one: (
            one.get("status", {}).get("state") == "Satisfied"
            and one["status"]["assignments"][1]["numAssigned"] == 3
        ),
    )
    assert (group["status"]["numMatched"], group["status"]["assignments"][0]) == (
        4,
        {"name": "urgent", "numAssigned": 1},
    )
    assert group["metadata"]["finalizers"] == [
        "nag.finalizer.kube-valet.io",
        "packleft.nag.finalizer.kube-valet.io",
    ]

    urgent = {"nodeSelector": {ASSIGNED: "urgent"}, "tolerations": [{"key": ASSIGNED, "value": "urgent"}]}
    await cluster.create(pod("job", **urgent))
    assert await cluster.bound("job") == "n1"
    await cluster.patch("Node", "n2", {"spec": {"unschedulable": True}})
    await shown(cluster, n1=URGENT, n2=("batch", None, set()), n3=USE, n4=AVOID, master=CLEAN, safe=CLEAN)

    await cluster.kubectl("delete", "nag", "jobs", "--timeout=40s")
    assert await marks(cluster) == dict.fromkeys(["n1", "n2", "n3", "n4", "master", "safe"], CLEAN)
    assert not [one for one in cluster.requests() if one[2] == 403]


async def test_a_denied_node_opens_for_a_pod_of_kube_scheduler_that_fits_nowhere_else(cluster, dunnage):
    await cluster.create(nodes(3, labels=WORKER), pod("a", 3, on="n1"), pod("b", 2, on="n2"))
    await cluster.apply(PACK_ALL)
    await dunnage(modes=ACT)
    await shown(cluster, n1=USE, n2=AVOID, n3=DENY)
    await cluster.start_scheduler()
    await cluster.create(pod("small", 1, schedulerName="default-scheduler"))
    assert await cluster.bound("small") == "n1"
    await cluster.create(pod("large", 4, schedulerName="default-scheduler"))
    assert await cluster.bound("large") == "n3"


async def test_a_denied_node_opens_for_kube_scheduler_to_finish_a_move(cluster, live, dunnage):
    cluster.kubelet()
    await cluster.start_scheduler()
    await cluster.create(
        node("n1", labels=WORKER), deployment("web", cpu=2, schedulerName="default-scheduler")
    )
    [old] = await eventually(cluster.placements)
    await cluster.bound(old)
    await cluster.create([node(name, labels=WORKER) for name in ("n2", "n3", "n4")])
    await cluster.create(pod("a", 3, on="n2"), pod("b", 3, on="n3"))
    await cluster.apply(PACK_ALL)
    await dunnage(modes=ACT)
    await shown(cluster, n1=DENY, n2=AVOID, n3=USE, n4=DENY)
    await live.cli("drain", "n1")
    state = await live.until(lambda state: any(move.finished_at for move in state.moves.values()))
    assert [(move.state, move.to) for move in state.moves.values()] == [("succeeded", "n4")]


async def test_other_controllers_taints_survive_concurrent_writes(cluster, dunnage):
    await cluster.create(nodes(3, labels=WORKER, taints=[{"key": "t0", "effect": "PreferNoSchedule"}]))
    await cluster.apply(PACK_ALL)
    await dunnage(modes=ACT)
    written, stirring = {name: ["t0"] for name in ("n1", "n2", "n3")}, True

    async def taint(name):
        while stirring:
            written[name].append(f"t{len(written[name])}")
            taint = {"key": written[name][-1], "effect": "PreferNoSchedule"}
            await cluster.patch("Node", name, [{"op": "add", "path": "/spec/taints/-", "value": taint}])
            await asyncio.sleep(0.02)

    async def stir():
        nonlocal stirring
        turn = 0
        while turn < 3 or ("patch", "nodes", 409) not in cluster.requests():
            fullest = f"n{turn % 3 + 1}"
            await cluster.create(pod("load", 2, on=fullest))
            await cluster.until("Node", fullest, lambda one: one["metadata"]["labels"].get(PACKED) == "Use")
            await cluster.delete("Pod", "load")
            turn += 1
        stirring = False

    await asyncio.gather(stir(), *map(taint, written))
    await shown(cluster, n1=DENY, n2=AVOID, n3=USE)
    for one in await cluster.list("Node"):
        others = [taint["key"] for taint in one["spec"]["taints"] if taint["key"] != PACKED]
        assert others == written[one["metadata"]["name"]]


async def test_kube_valets_marks_are_left_alone_until_dunnage_acts_and_are_then_kept(cluster, live, dunnage):
    taint = {"key": ASSIGNED, "value": "urgent", "effect": "NoSchedule"}
    await cluster.create(
        node("n1", labels=WORKER), node("n2", labels=WORKER | {ASSIGNED: "urgent"}, taints=[taint])
    )
    await cluster.create(node("retired", labels={ASSIGNED: "batch"}))
    await cluster.apply(GROUP)
    stop = await dunnage()
    await live.until(lambda state: state.notes)
    assert "Nothing in the cluster is Dunnage's" in (await live.cli("release")).stdout
    assert {verb for verb, _, _ in cluster.requests()} == {"list", "watch"}
    await stop()
    stop = await dunnage(modes=ACT)
    await shown(cluster, n1=USE, n2=URGENT, retired=CLEAN)
    await cluster.until("NodeAssignmentGroup", "jobs", lambda one: one["metadata"].get("finalizers"))
    await stop()
    await dunnage()
    await shown(cluster, n1=CLEAN, n2=CLEAN, retired=CLEAN)
    await cluster.until("NodeAssignmentGroup", "jobs", lambda one: not one["metadata"].get("finalizers"))


async def test_a_group_that_turns_bad_says_so_and_stays_as_it_was(cluster, dunnage):
    await cluster.create(nodes(2, labels=WORKER))
    await cluster.apply(GROUP)
    await dunnage(modes=ACT)
    await shown(cluster, n1=URGENT, n2=USE)
    await cluster.apply(GROUP.replace("name: batch", "name: urgent"))
    group = await cluster.until(
        "NodeAssignmentGroup", "jobs", lambda one: one.get("status", {}).get("state") == "Error"
    )
    assert "2 assignments named 'urgent'" in group["status"]["message"]
    await cluster.create(node("n3", labels=WORKER))
    await shown(cluster, n1=URGENT, n2=AVOID, n3=USE)


async def test_release_needs_no_servers_and_takes_only_what_is_ours(cluster, live, dunnage):
    foreign = {"key": "example.com/theirs", "value": "x", "effect": "NoSchedule"}
    await cluster.create(nodes(4, labels=WORKER, taints=[foreign]), node("theirs", unschedulable=True))
    await cluster.apply(GROUP)
    await cluster.patch("NodeAssignmentGroup", "jobs", {"metadata": {"finalizers": ["example.com/keep"]}})
    stop = await dunnage(modes=ACT)
    for name in ("n2", "theirs"):
        await live.cli("drain", name)
    await shown(cluster, n1=URGENT, n2=("batch", None, set()), n3=AVOID, n4=USE, theirs=CLEAN)
    await cluster.until("NodeAssignmentGroup", "jobs", lambda one: len(one["metadata"]["finalizers"]) == 3)
    await stop()

    async def release(*options, roles=None):
        # These are no addresses, so it would fail if it looked for a server.
        command = [*DUNNAGE, "release", "--kubeconfig", await cluster.kubeconfig(roles=roles), *options]
        unusable = os.environ | {"DUNNAGE_NATS_URL": "none", "DUNNAGE_REDIS_URL": "none"}
        return await asyncio.to_thread(subprocess.run, command, env=unusable, capture_output=True, text=True)

    before = await marks(cluster)
    assert "Node n2 would be released" in (await release("--dry-run")).stdout
    refused = await release(roles=["dunnage-read"])
    assert (refused.returncode, 'cannot patch resource "nodes"' in refused.stderr) == (1, True)
    assert await marks(cluster) == before
    assert (await release()).returncode == 0
    assert await marks(cluster) == dict.fromkeys(before, CLEAN)
    specs = {one["metadata"]["name"]: one["spec"] for one in await cluster.list("Node")}
    assert specs == {f"n{number}": {"taints": [foreign]} for number in range(1, 5)} | {
        "theirs": {"unschedulable": True}
    }
    assert (await cluster.get("NodeAssignmentGroup", "jobs"))["metadata"]["finalizers"] == [
        "example.com/keep"
    ]


async def test_an_assignment_that_loses_its_node_takes_none_that_another_needs(cluster, dunnage):
    evicting = "    - {name: first, mode: LabelAndTaint, taintEffect: NoExecute}\n    - {name: urgent"
    first = ("first", None, {(ASSIGNED, "first", "NoExecute")})
    await cluster.create(nodes(4, labels=WORKER), pod("bare", on="n1"), pod("precious", on="n3"))
    await cluster.apply(GROUP.replace("    - {name: urgent", evicting))
    await dunnage(modes=ACT)
    await shown(cluster, n1=URGENT, n2=first, n3=USE, n4=AVOID)
    await cluster.delete("Node", "n2")
    await shown(cluster, n1=URGENT, n3=USE, n4=first)
    await cluster.delete("Node", "n3")
    await cluster.delete("Node", "n4")
    group = await cluster.until(
        "NodeAssignmentGroup", "jobs", lambda found: found["status"]["numMatched"] == 1
    )
    assert group["status"]["message"] == "too few nodes for first"
    await cluster.create(node("n5", labels=WORKER))
    await shown(cluster, n1=URGENT, n5=first)
