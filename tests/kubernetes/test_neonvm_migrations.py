"""However a move goes wrong, its VM ends up running, and is not restarted on Dunnage's account."""

import pytest

from tests.support.kubernetes.api import name_of
from tests.support.kubernetes.neonvm import MIGRATION, VM, phase_of, vm_node
from tests.support.kubernetes.objects import manifest, virtual_machine
from tests.support.live import eventually

MIGRATES = {"autoscaling.neon.tech/auto-migration-enabled": "true"}


class Scene:
    """The VM db runs on n1, and n2 is empty."""

    def __init__(self, cluster, live, dunnage):
        self.cluster, self.live, self._dunnage = cluster, live, dunnage
        self.kubelet, self.neon = cluster.kubelet(), cluster.neonvm()

    async def start(self, **entry):
        await self.cluster.create(vm_node("n1"), virtual_machine("db", 1, 2, labels=MIGRATES))
        self.stop = await self._dunnage(**entry)
        await self.cluster.until(VM, "db", lambda vm: phase_of(vm) == "Running")
        self.source = await self.neon.runner("db")
        await self.cluster.create(vm_node("n2"))
        await self.live.until(lambda state: len(state.nodes) == 2 and not state.flagged)

    async def move(self):
        await self.live.cli("move", f"default/{self.source}")

    async def stall(self):
        """Begin a move whose target pod gets its node and does not start. Returns that pod's name."""
        await self.kubelet.pause()
        await self.move()
        target = (await self.neon.migration("db", "Pending"))["status"]["targetPodName"]
        assert await self.cluster.bound(target) == "n2"
        return target

    async def migrations_end(self):
        async def none():
            return not await self.cluster.list(MIGRATION)

        await eventually(none)
        self.kubelet.resume()

    async def outcome(self):
        """The moves that were finished, and how often the VM has been restarted, once it runs."""
        await self.migrations_end()

        async def runs():
            vm = await self.cluster.get(VM, "db")
            pods = [name_of(pod) for pod in await self.cluster.list("Pod") if phase_of(pod) == "Running"]
            return vm if (phase_of(vm), pods) == ("Running", [vm["status"].get("podName")]) else None

        vm = await eventually(runs)
        await self.live.until(lambda state: not state.active_moves() and len(state.workloads) == 1)
        outcomes = [fact.outcome for fact in await self.live.facts("move.finished")]
        return outcomes, vm["status"].get("restartCount", 0)


@pytest.fixture
async def scene(cluster, live, dunnage):
    return Scene(cluster, live, dunnage)


async def test_a_target_that_never_starts_ends_the_migration(scene):
    await scene.start(policy={"moves": {"readyWithin": "3s"}})
    await scene.stall()
    assert await scene.outcome() == (["failed"], 0)


async def test_a_target_that_its_kubelet_rejects_does_not_leave_the_vm_premigrating(scene, cluster):
    await scene.start()
    status = {"phase": "Failed", "reason": "OutOfcpu", "message": "Pod was rejected: no room"}
    await cluster.patch("Pod", await scene.stall(), {"status": status}, "status")
    assert await scene.outcome() == (["failed"], 0)


async def test_a_migration_that_waits_for_a_vm_that_is_stuck_scaling_is_withdrawn(scene, cluster):
    await scene.start(policy={"moves": {"patience": "2s"}})
    scene.neon.clinging.add("db")
    await cluster.patch(VM, "db", {"spec": {"guest": {"memorySlots": {"use": 1}}}})
    await cluster.until(VM, "db", lambda vm: phase_of(vm) == "Scaling")
    await scene.move()
    await scene.live.until(lambda state: not state.active_moves())
    await scene.migrations_end()
    scene.neon.clinging.clear()
    assert await scene.outcome() == (["failed"], 0)
    assert ("create", "virtualmachinemigrations", 201) in cluster.requests()


@pytest.mark.parametrize("copying", [False, True])
async def test_a_vm_whose_source_dies_has_not_moved_and_is_restarted(scene, cluster, copying):
    await scene.start()
    await scene.stall()
    if copying:
        scene.kubelet.resume()
        await scene.neon.migration("db")
    await cluster.delete("Pod", scene.source)
    assert await scene.outcome() == (["failed"], 1)


async def test_an_old_migration_is_kept_while_a_newer_one_is_premigrating(scene, cluster, dunnage):
    await scene.start()
    await scene.move()
    await scene.neon.migration("db")
    await scene.stop()
    old = await scene.neon.complete("db")
    await cluster.until(MIGRATION, name_of(old), lambda found: "sourcePodName" not in found["status"])
    await scene.kubelet.pause()
    await cluster.create(manifest(MIGRATION, "by-hand", spec={"vmName": "db"}))
    await scene.neon.migration("db", "Pending")
    await dunnage()
    await eventually(lambda: cluster.requests().count(("get", "virtualmachines", 200)) > 1)
    assert "deletionTimestamp" not in (await cluster.get(MIGRATION, name_of(old)))["metadata"]
    scene.kubelet.resume()
    await scene.neon.complete("db")
    await cluster.delete(MIGRATION, "by-hand")
    assert (await scene.outcome())[1] == 0
