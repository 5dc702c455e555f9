"""NeonVM's formats on a real API server, with a stand-in for its controller."""

import json

import pytest

from tests.support import audit
from tests.support.kubernetes.neonvm import vm_node
from tests.support.kubernetes.objects import ZONE, manifest, namespace, pod, virtual_machine
from tests.support.live import eventually

UNIT = "autoscaling.neon.tech/scaling-unit"
REQUESTED = "internal.autoscaling.neon.tech/resources-requested"
APPROVED = "internal.autoscaling.neon.tech/resources-approved"
SCALES = {"autoscaling.neon.tech/enabled": "true"}
MIGRATES = {"autoscaling.neon.tech/auto-migration-enabled": "true"}
OURS = "autoscaling.neon.tech/created-by-scheduler"


def size(cpu, mem):
    return json.dumps({"vCPUs": cpu, "mem": mem})


async def approved(cluster, cpu, mem):
    def matches(vm):
        return json.loads(vm["metadata"].get("annotations", {}).get(APPROVED, "0")) == {
            "vCPUs": cpu,
            "mem": mem,
        }

    await cluster.until("VirtualMachine", "db", matches)


async def ask(cluster, cpu, mem):
    await cluster.patch("VirtualMachine", "db", {"metadata": {"annotations": {REQUESTED: size(cpu, mem)}}})


async def gone(cluster, kind):
    async def none():
        return not await cluster.list(kind)

    await eventually(none)


@pytest.fixture
async def neon(cluster):
    cluster.kubelet()
    return cluster.neonvm()


async def test_grants_are_approved_on_the_vm_in_whole_units_as_room_allows(cluster, live, dunnage, neon):
    vm = virtual_machine("db", 1, 4, labels=SCALES, annotations={UNIT: size("250m", "1Gi")})
    await cluster.create(vm_node("n1"), pod("neighbour", "1400m", on="n1"), vm)
    await dunnage()
    await approved(cluster, 1, "4Gi")
    await ask(cluster, 4, "8Gi")
    await approved(cluster, "2500m", "8Gi")
    await cluster.delete("Pod", "neighbour")
    await approved(cluster, 4, "8Gi")
    await cluster.create(pod("waiting", 2))
    await cluster.refused("waiting")
    await ask(cluster, 2, "2Gi")
    await approved(cluster, 2, "2Gi")
    assert await cluster.bound("waiting") == "n1"
    audit.assert_no_double_booking(await live.facts())


async def test_a_grant_is_not_approved_once_the_vm_asks_for_something_else(cluster, live, dunnage):
    annotations = {UNIT: size(1, "1Gi"), REQUESTED: size(3, "3Gi"), APPROVED: size(1, "1Gi")}
    guest = {"cpus": {"use": 1}, "memorySlots": {"use": 1}, "memorySlotSize": "1Gi"}
    vm = await cluster.create(
        virtual_machine("db", labels=SCALES, annotations=annotations | {REQUESTED: size(2, "2Gi")})
    )
    runner = pod(
        "runner",
        0,
        on="n1",
        labels=SCALES,
        annotations=annotations | {"vm.neon.tech/resources": json.dumps(guest)},
    )
    owner = {"apiVersion": vm["apiVersion"], "kind": vm["kind"], "name": "db", "uid": vm["metadata"]["uid"]}
    runner["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    await cluster.create(vm_node("n1"), runner)
    await dunnage()
    await eventually(lambda: ("get", "virtualmachines", 200) in cluster.requests())
    assert (await live.state()).accounts["n1"].reserved["cpu"] == 3000
    await cluster.patch("Pod", "runner", {"metadata": {"annotations": {REQUESTED: size(2, "2Gi")}}})
    await approved(cluster, 2, "2Gi")
    assert cluster.requests().count(("patch", "virtualmachines", 200)) == 1


async def test_a_grant_that_is_withdrawn_before_it_is_written_gives_its_room_back(
    cluster, live, dunnage, neon
):
    annotations = {UNIT: size(1, "1Gi"), REQUESTED: size(1, "1Gi"), APPROVED: size(1, "1Gi")}
    await cluster.create(vm_node("n1"), virtual_machine("db", labels=SCALES, annotations=annotations))
    stop = await dunnage()
    runner = await neon.runner("db")
    await cluster.bound(runner)
    await stop()
    await dunnage("ledger", "watcher", "scheduler")
    for cpu in (4, 1):
        await ask(cluster, cpu, "1Gi")
        state = await live.until(
            lambda state, cpu=cpu: state.workloads[f"default/{runner}"].reserved["cpu"] == cpu * 1000
        )
    assert state.accounts["n1"].reserved["cpu"] == 4000
    await live.start("actuator")
    await live.until(lambda state: state.accounts["n1"].reserved["cpu"] == 1000)


async def test_a_migrations_target_gets_the_reserved_node_and_the_migration_is_cleaned_up(
    cluster, live, dunnage, neon
):
    async def runs():
        return (await cluster.get("VirtualMachine", "db")).get("status", {}).get("phase") == "Running"

    await cluster.create(vm_node("n1"), virtual_machine("db", 2, labels=MIGRATES))
    stop = await dunnage()
    source = await neon.runner("db")
    await eventually(runs)
    # A new watcher stores the source's last version, which its target's coming does not change.
    await stop()
    await dunnage()
    await cluster.create(vm_node("n2", 8), vm_node("n3"), pod("filler", 2, on="n3"))
    await live.until(lambda state: len(state.accounts) == 2 and len(state.nodes) == 3 and not state.flagged)
    await live.cli("move", f"default/{source}", "--to", "n2")
    migration = await neon.migration("db")
    assert (migration["metadata"]["name"], migration["metadata"]["labels"]) == (
        f"schedplugin-{source}",
        {OURS: "true"},
    )
    assert await cluster.bound(migration["status"]["targetPodName"]) == "n2"
    state = await live.until(
        lambda state: not state.flagged and state.workloads[f"default/{source}"].migrating
    )
    assert [state.accounts[name].reserved["cpu"] for name in ("n1", "n2")] == [2000, 2000]
    assert [move.state for move in state.moves.values()] == ["running"]

    await neon.complete("db")
    state = await live.until(lambda state: not state.active_moves())
    assert ([move.state for move in state.moves.values()], sorted(state.accounts)) == (
        ["succeeded"],
        ["n2", "n3"],
    )
    await gone(cluster, "VirtualMachineMigration")
    audit.assert_no_double_booking(await live.facts())


async def test_a_failed_migration_frees_its_target_and_the_vm_cools_down(cluster, live, dunnage, neon):
    await cluster.create(
        vm_node("n1"), pod("neighbour", 2, on="n1"), virtual_machine("db", 2, labels=MIGRATES)
    )
    await dunnage(modes={"descheduler": "act"}, policy={"watermark": 0.9})
    source = await neon.runner("db")
    await cluster.bound(source)
    await cluster.create(vm_node("n2"))
    await neon.migration("db")
    await neon.fail("db")
    await gone(cluster, "VirtualMachineMigration")
    state = await live.until(lambda state: any("cooling down" in note.text for note in state.notes.values()))
    assert [(move.state, move.holder) for move in state.moves.values()] == [("failed", f"default/{source}")]
    await live.until(lambda state: list(state.accounts) == ["n1"])


async def test_someone_elses_migration_is_served_and_not_deleted(cluster, live, dunnage, neon):
    await cluster.create(vm_node("n1"), vm_node("n2"), virtual_machine("db"))
    await dunnage()
    await cluster.bound(await neon.runner("db"))
    spec = {"vmName": "db", "preventMigrationToSameHost": True}
    await cluster.create(manifest("VirtualMachineMigration", "by-hand", spec=spec))
    await neon.migration("db")
    await neon.complete("db")
    await live.until(lambda state: list(state.accounts) == ["n2"])
    assert await cluster.get("VirtualMachineMigration", "by-hand")
    assert not [one for one in cluster.requests() if one[0] == "delete"]


async def test_ignored_namespaces_count_for_fit_alone_and_metrics_carry_node_labels(cluster, live, neon):
    await cluster.create(
        vm_node("n1", labels={ZONE: "a"}), namespace("spare"), pod("spare/pause", 2, on="n1")
    )
    await cluster.create(virtual_machine("db", 4, labels=MIGRATES, overcommit={"cpu": 2}))
    access = {"kubeconfig": await cluster.kubeconfig(), "ignoredNamespaces": ["spare"]}
    policy = {"watermark": 0.75, "packLeft": {}}
    live.configure(
        platform="kubernetes",
        kubernetes=access,
        policy=policy,
        modes={"packleft": "act"},
        nodeMetrics={"labels": {"zone": ZONE}},
    )
    process = await live.spawn("run", "all").ready()
    assert await cluster.bound(await neon.runner("db")) == "n1"
    await cluster.create(pod("more"))
    await cluster.refused("more")
    assert (await live.state()).accounts["n1"].load("cpu") == 2000

    async def gauges():
        cpu = {"zone": "a", "node": "n1", "resource": "cpu"}
        fields = [
            await process.metric("dunnage_node_resources", **cpu, field=one)
            for one in ("reserved", "watermark")
        ]
        return [*fields, await process.metric("dunnage_pack_left_fullness", zone="a", state="Use")] == [
            4,
            3,
            1,
        ]

    await eventually(gauges)
