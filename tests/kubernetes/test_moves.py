"""Moves by eviction, with the real controllers making the replacements."""

import re

import pytest
from playwright.async_api import expect

from tests.support import audit
from tests.support.api import served
from tests.support.browser import dashboard
from tests.support.kubernetes.objects import (
    HOSTNAME,
    budget,
    daemon_set,
    deployment,
    node,
    pod,
    recreated,
    stateful_set,
)
from tests.support.live import eventually


async def running(cluster, count):
    async def up():
        pods = await cluster.list("Pod")
        ready = [one for one in pods if one["status"]["phase"] == "Running"]
        return len(pods) == len(ready) == count and await cluster.placements()

    return await eventually(up)


def ended(state):
    return [move for move in state.moves.values() if move.finished_at]


@pytest.mark.parametrize("owner", [recreated, stateful_set])
async def test_the_replacement_takes_the_reserved_room_before_a_rival(cluster, live, dunnage, owner):
    kubelet = cluster.kubelet()
    await cluster.create(node("n1"), owner("web", 1, cpu=3))
    await dunnage()
    [old] = await running(cluster, 1)
    await cluster.create(node("n2"), node("n3"), pod("filler", on="n2"))
    await live.until(
        lambda state: len(state.nodes) == 3 and state.workloads[f"default/{old}"].state == "running"
    )
    await kubelet.pause()

    # Left to itself the scheduler would choose n2, which is fuller.
    await live.cli("move", f"default/{old}", "--to", "n3")
    await cluster.until("Pod", old, lambda one: one["metadata"].get("deletionTimestamp"))
    await cluster.create(pod("rival", 3, nodeSelector={HOSTNAME: "n3"}))
    assert "short of cpu" in await cluster.refused("rival")
    state = await live.state()
    assert [move.state for move in state.moves.values()] == ["running"]
    assert state.accounts["n1"].reserved["cpu"] == state.accounts["n3"].reserved["cpu"] == 3000

    kubelet.resume()
    [move] = ended(state := await live.until(ended))
    assert (move.workload, move.state, move.to) == (f"default/{old}", "succeeded", "n3")
    assert await cluster.bound(move.successor) == "n3"
    assert "n1" not in state.accounts
    assert f"it replaces default/{old}" in (await live.cli("explain", move.successor)).stdout
    assert cluster.requests().count(("create", "pods/eviction", 201)) == 1
    audit.assert_no_double_booking(await live.facts())


async def test_a_drain_closes_moves_what_may_move_and_names_the_rest(cluster, live, dunnage):
    cluster.kubelet()
    scratch = {"volumes": [{"name": "scratch", "emptyDir": {}}]}
    safe = "cluster-autoscaler.kubernetes.io/safe-to-evict"
    await cluster.create(
        node("n1", 16),
        daemon_set("agent", cpu=0),
        pod("mirror", on="n1", annotations={"kubernetes.io/config.mirror": "x"}),
        pod("bare", on="n1"),
        deployment("free", 2),
        deployment("local", **scratch),
        deployment("expendable", annotations={safe: "true"}, **scratch),
        deployment("precious", annotations={safe: "false"}),
        deployment("claims", on="n1", resourceClaims=[{"name": "gpu", "resourceClaimName": "gpu"}]),
        deployment("guarded"),
        budget("guarded", minAvailable=1),
    )
    await dunnage()
    await running(cluster, 10)
    await cluster.create(node("n2", 16))
    await running(cluster, 11)
    await live.until(lambda state: any("budget" in (one.pinned or "") for one in state.workloads.values()))

    told = (await live.cli("drain", "n1", "--wait", status=1)).stderr
    assert "5 workloads cannot leave n1" in told
    for cause in (
        "no controller",
        "scratch is local storage",
        safe,
        "resource claim gpu",
        "budget default/guarded",
    ):
        assert cause in told
    placements = await running(cluster, 11)
    moved = sorted(name.partition("-")[0] for name, on in placements.items() if on == "n2")
    assert moved == ["agent", "expendable", "free", "free"]
    assert [taint["key"] for taint in (await cluster.get("Node", "n1"))["spec"]["taints"]] == [
        "dunnage/closed"
    ]
    await live.cli("undrain", "n1")
    await cluster.until("Node", "n1", lambda opened: not opened["spec"].get("taints"))


async def test_an_eviction_waits_for_a_budget_that_is_used_up_for_now(cluster, live, dunnage):
    kubelet = cluster.kubelet()
    front = {"tier": "front"}
    shared = budget("web", maxUnavailable=1, selector={"matchLabels": front})
    owners = [recreated(name, labels=front) for name in ("web", "api")]
    await cluster.create(node("n1"), daemon_set("agent", cpu=0), owners, shared)
    await dunnage()
    await running(cluster, 3)
    await cluster.create(node("n2"))
    await running(cluster, 4)
    await cluster.until("PodDisruptionBudget", "web", lambda one: one["status"]["disruptionsAllowed"])
    await live.until(lambda state: sum(one.migratable for one in state.workloads.values()) == 2)
    await kubelet.pause()
    drain = live.spawn("drain", "n1", "--wait")
    await eventually(lambda: ("create", "pods/eviction", 429) in cluster.requests())
    assert cluster.requests().count(("create", "pods/eviction", 201)) == 1
    kubelet.resume()
    assert await drain.exited() == 0, drain.output.read_text()
    assert sorted((await running(cluster, 4)).values()) == ["n1", "n2", "n2", "n2"]


async def test_a_move_that_a_budget_never_allows_fails_and_frees_its_room(cluster, live, dunnage):
    # No kubelet runs, so one pod is healthy and the other is not.
    await cluster.create(node("n1"), recreated("web", 2), budget("web", minAvailable=1))
    await dunnage(policy={"moves": {"patience": "1s"}})
    state = await live.until(lambda state: [one.state for one in state.workloads.values()] == ["running"] * 2)
    name = min(state.workloads)
    ready = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    await cluster.patch("Pod", name, ready, "status")
    await cluster.until("PodDisruptionBudget", "web", lambda one: one["status"]["currentHealthy"] == 1)
    await cluster.create(node("n2"))
    await live.until(lambda state: len(state.nodes) == 2)
    assert "disruption budget" in (await live.cli("move", name, "--wait", status=1)).stderr
    assert list((await live.state()).accounts) == ["n1"]
    assert "deletionTimestamp" not in (await cluster.get("Pod", name))["metadata"]


async def test_a_new_actuator_evicts_nothing_for_a_move_that_has_lost_its_destination(cluster, live, dunnage):
    kubelet = cluster.kubelet()
    await cluster.create(node("n1"), recreated("web", 2), budget("web", maxUnavailable=1))
    await dunnage("watcher", "ledger", "scheduler")
    stop = await live.start("actuator")
    moved, sick = await running(cluster, 2)
    await kubelet.pause()
    await cluster.patch("Pod", sick, {"status": {"conditions": []}}, "status")
    await cluster.until("PodDisruptionBudget", "web", lambda one: one["status"]["currentHealthy"] == 1)
    await cluster.create(node("n2"))
    await live.until(lambda state: len(state.nodes) == 2)
    await live.cli("move", f"default/{moved}")
    await eventually(lambda: ("create", "pods/eviction", 429) in cluster.requests())
    await stop()
    await cluster.delete("PodDisruptionBudget", "web")
    await cluster.patch("Node", "n2", {"spec": {"unschedulable": True}})
    await live.until(lambda state: state.nodes["n2"].cordoned)
    await live.start("actuator")
    assert [move.state for move in ended(await live.until(ended))] == ["cancelled"]
    assert ("create", "pods/eviction", 201) not in cluster.requests()


async def test_a_hot_node_sheds_a_pod_and_then_the_cluster_is_at_rest(cluster, live, dunnage):
    cluster.kubelet()
    await cluster.create(node("n1"), deployment("web", 4))
    await dunnage(modes={"descheduler": "act"}, policy={"watermark": 0.8})
    await running(cluster, 4)
    await cluster.create(node("n2"))
    state = await live.until(lambda state: ended(state) and not state.notes)
    assert [move.state for move in state.moves.values()] == ["succeeded"]
    assert sorted((await running(cluster, 4)).values()) == ["n1", "n1", "n1", "n2"]


async def test_beside_kube_scheduler_it_empties_a_node_and_asks_for_capacity(cluster, live, dunnage):
    cluster.kubelet()
    theirs = {"schedulerName": "default-scheduler"}
    await cluster.start_scheduler()
    await cluster.create(node("n1"), deployment("web", 1, **theirs))
    await running(cluster, 1)
    await cluster.create(node("n2"), pod("anchor", 2, on="n2"))
    pools = [{"name": "big", "max": 3, "template": {"capacity": {"cpu": 16, "memory": "64Gi"}}}]
    modes = {"descheduler": "act", "autoscaler": "act"}
    await dunnage(modes=modes, policy={"consolidate": True}, pools=pools)
    [move] = ended(await live.until(ended))
    assert (move.state, await cluster.bound(move.successor)) == ("succeeded", "n2")
    await cluster.until("Node", "n1", lambda opened: not opened["spec"].get("taints"))

    await cluster.create(pod("large", 12, **theirs))
    await live.until(lambda state: state.pools["big"].target == 1)
    await cluster.create(node("big-1", 16, labels={"dunnage/pool": "big"}))
    assert await cluster.bound("large") == "big-1"
    assert (await live.until(lambda state: not state.backlog)).pools["big"].launches == ()
    assert not [one for one in cluster.requests() if one[1] in ("pods/binding", "pods/status")]


async def test_a_drain_evicts_the_pod_that_the_operator_names_but_heeds_a_budget(cluster, live, dunnage):
    cluster.kubelet()
    await cluster.create(
        node("n1"), pod("bare", on="n1"), deployment("guarded"), budget("guarded", minAvailable=1)
    )
    await dunnage()
    guarded = next(name for name in await running(cluster, 2) if name != "bare")
    await live.until(lambda state: "budget" in (state.workloads[f"default/{guarded}"].pinned or ""))
    refused = await live.cli("drain", "n1", "--evict", f"default/{guarded}", status=1)
    assert "would break the disruption budget default/guarded" in refused.stderr
    told = await live.cli("drain", "n1", "--evict", "default/bare", "--wait", status=1)
    assert "1 workload cannot leave n1" in told.stderr
    assert list(await running(cluster, 1)) == [guarded]


async def test_the_dashboards_slider_shows_a_node_before_and_after_its_drain(cluster, live):
    cluster.kubelet()
    await cluster.create(node("n1"), deployment("web", 2))
    entry = {"platform": "kubernetes", "kubernetes": {"kubeconfig": await cluster.kubeconfig()}}
    live.configure(**entry)
    workers = "ledger", "watcher", "scheduler", "descheduler", "actuator", "api"
    async with served(live, *workers, **entry) as api:
        await running(cluster, 2)
        await cluster.create(node("n2"))
        await live.until(lambda state: "n2" in state.nodes)
        async with dashboard(f"{api.base_url}/#node=n1") as page:
            detail = page.locator("#detail")
            await expect(detail.locator("li", has_text="running")).to_have_count(2)
            await page.get_by_role("button", name="Freeze").click()
            frozen = await eventually(lambda: "at=" in page.url and page.url)
            await live.cli("drain", "n1", "--wait")
            await page.locator("#slider").press("End")
            await expect(detail).to_contain_text(re.compile("Closed by the operator.*0 workloads"))
            await page.locator("#slider").press("Home")
            await expect(page.locator("#shown")).to_contain_text(re.compile("As at .*, revision 1$"))
            await page.goto(frozen)
            await expect(detail.locator("li", has_text="running")).to_have_count(2)
            await expect(detail).not_to_contain_text("Closed")
