"""Pods that a kubelet rejects, with the real controllers making the replacements."""

import asyncio
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

from dunnage.runtime.base.tasks import end
from tests.support.kubernetes.api import ApiError, name_of
from tests.support.kubernetes.objects import deployment, node, nodes, pod, stateful_set
from tests.support.live import eventually

REJECTED = {
    "phase": "Failed",
    "reason": "OutOfcpu",
    "message": "Pod was rejected: Node didn't have enough cpu",
}


@asynccontextmanager
async def rejecting_kubelet(cluster, name):
    """Fails each new pod on one node, as a kubelet does, and gives the names of those so far."""
    rejected = []

    async def run():
        while True:
            for bound in await cluster.list(
                "Pod", fieldSelector=f"spec.nodeName={name},status.phase=Pending"
            ):
                with suppress(ApiError):
                    await cluster.patch("Pod", name_of(bound), {"status": REJECTED}, "status")
                    rejected.append(name_of(bound))
            await asyncio.sleep(0.05)

    task = asyncio.create_task(run())
    try:
        yield rejected
    finally:
        await end(task)


async def test_a_replacement_goes_to_another_node_and_old_failed_pods_do_no_harm(cluster, live, dunnage):
    await cluster.create(nodes(3), pod("filler", 3, on="n1", phase="Running"))
    await cluster.create([pod(f"old-{number}", 4, on="n1") | {"status": REJECTED} for number in range(3)])
    await dunnage()
    assert list((await live.state()).workloads) == ["default/filler"]

    async def elsewhere():
        return [name for name, on in (await cluster.placements()).items() if on not in (None, "n1")]

    async with rejecting_kubelet(cluster, "n1") as rejected:
        await cluster.create(deployment("web"))
        [replacement] = await eventually(elsewhere)
        assert len(rejected) == 1
        told = (await live.cli("explain", f"default/{replacement}")).stdout
        assert f"n1 rejected default/{rejected[0]}: OutOfcpu" in told

        # A StatefulSet deletes its failed pod at once, and makes a namesake.
        await cluster.create(stateful_set("db"))
        await cluster.until("Pod", "db-0", lambda found: found["spec"].get("nodeName") not in (None, "n1"))
        assert rejected[1:] == ["db-0"]


async def test_the_only_node_is_tried_after_a_wait_that_outlives_a_restart(cluster, live, dunnage):
    await cluster.create(node("n1"), deployment("web"))
    stop = await dunnage()

    def streak(state):
        return max((last.streak for last in state.nodes["n1"].rejections.values()), default=0)

    async with rejecting_kubelet(cluster, "n1"):
        await live.until(lambda state: streak(state) >= 2)
        await stop()
        await dunnage()
        await live.until(lambda state: streak(state) >= 3)
        await cluster.create(node("n2"))
        await live.until(lambda state: "n2" in state.accounts)
    placed = [fact.explanation.at for fact in await live.facts() if fact.TYPE == "workload.placed"]
    assert placed[1] - placed[0] >= timedelta(seconds=1)
    assert placed[2] - placed[1] >= timedelta(seconds=2)
