"""A fleet works on its own cluster and on no other, unless it is moved on purpose."""

import pytest

from dunnage.platforms.kubernetes.base.kinds import NODES
from dunnage.platforms.kubernetes.base.settings import Access
from dunnage.platforms.kubernetes.client.api import Api
from dunnage.runtime.base.tasks import Interrupted
from dunnage.runtime.metrics.health import check_health
from tests.support.kubernetes.kubeconfigs import kubeconfig, write
from tests.support.kubernetes.objects import node, pod
from tests.support.live import DUNNAGE, eventually


async def identity_of(cluster):
    return (await cluster.get("Namespace", "kube-system"))["metadata"]["uid"]


async def mismatches(live):
    health = await check_health(live.fleet, await live.state())
    return [problem for problem in health.problems if "is tied to the cluster" in problem]


async def test_a_fleet_stops_at_another_cluster_until_it_is_moved_there(
    cluster, second_cluster, live, tmp_path
):
    home, other = cluster, second_cluster
    # The other cluster's namesakes are the older ones.
    await other.create(node("theirs"), pod("namesake", on="theirs"), pod("waiting"))
    await home.create(node("ours"), pod("namesake", on="ours"))
    first, second = await identity_of(home), await identity_of(other)
    tokens = {home: await home.token(), other: await other.token()}
    relay = await home.relay()
    address = {"server": f"https://127.0.0.1:{relay.port}", "insecure-skip-tls-verify": True}
    access = {"kubeconfig": write(tmp_path / "config", kubeconfig(address, {"tokenFile": "token"}))}

    def lead_to(target):
        write(tmp_path / "token", tokens[target])
        relay.lead_to(target.plane.api.port)
        relay.cut()
        relay.mend()

    async def start(*workers, **settings):
        live.configure(platform="kubernetes", kubernetes=access | settings)
        return await live.start(*workers)

    async def assert_stopped():
        (problem,) = await eventually(lambda: mismatches(live))
        assert f"tied to the cluster {first}, but its kubeconfig leads to the cluster {second}" in problem
        assert {request[:2] for request in other.requests()} == {("list", "namespaces")}
        assert list((await live.state()).nodes) == ["ours"]

    lead_to(home)
    stop = await start()
    await live.until(lambda state: state.nodes and not state.undecidable)

    # The address comes to lead elsewhere under running workers, and then back.
    lead_to(other)
    await assert_stopped()
    await live.until(lambda state: state.undecidable)
    assert f"replacesCluster: {first}" in (await live.cli("status", status=1)).stdout
    await home.create(pod("meanwhile"))
    lead_to(home)
    assert await home.bound("meanwhile") == "ours"
    await stop()

    # Only the actuator is misled, and it has a binding to make.
    lead_to(other)
    stop_others = await start("ledger", "watcher", "scheduler", kubeconfig=await home.kubeconfig())
    stop = await start("actuator")
    await home.create(pod("waiting"))
    await live.until(lambda state: state.flagged.of("placed"))
    await assert_stopped()
    await stop()
    await stop_others()

    # Workers and commands start at the wrong cluster.
    stop = await start(replacesCluster="a-third")
    assert "is tied to the cluster" in (await live.cli("release", status=1)).stderr
    await assert_stopped()
    await stop()
    await live.run(*DUNNAGE, "release", "--kubeconfig", access["kubeconfig"])
    assert ("list", "nodes", 200) in other.requests()

    for target, old, name in [(other, first, "theirs"), (home, second, "ours")]:
        lead_to(target)
        stop = await start(replacesCluster=old)
        assert await target.bound("waiting") == name
        state = await live.state()
        assert (list(state.nodes), state.status.origin) == ([name], await identity_of(target))
        pods = {
            f"default/{pod['metadata']['name']}": pod["metadata"]["uid"] for pod in await target.list("Pod")
        }
        assert {workload.name: workload.uid for workload in state.workloads.values()} == pods
        await stop()

    # An open connection to the right cluster does not vouch for a new one.
    def guard(found):
        if found != first:
            raise Interrupted(found)

    api = Api(Access(**access)).guarded(guard)
    async with api.stream(NODES.path(), {"watch": "true"}):
        write(tmp_path / "token", tokens[other])
        relay.lead_to(other.plane.api.port)
        with pytest.raises(Interrupted, match=second):
            await api.get(NODES, "theirs")
    await api.close()


async def test_a_cluster_that_does_not_say_which_it_is_gets_no_request(cluster):
    """Its 403 is not the request's own, which would free a binding's room."""
    path = await cluster.kubeconfig(roles=["dunnage-schedule"])
    api = Api(Access(kubeconfig=path)).guarded(print)
    with pytest.raises(Interrupted, match="cannot tell which cluster") as raised:
        await api.get(NODES, "any")
    await api.close()
    assert type(raised.value) is Interrupted
