"""The actuator is killed after each of the writes that bind a pod with claims, and another takes over.

Each number of writes is a case, with a node, a pod and claims of its own. A gate stops each case at its
number, so that one kill ends them all.
"""

from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import pytest
from msgspec.structs import replace

from dunnage.platforms.kubernetes.act.actuator import ClusterActuator
from dunnage.platforms.kubernetes.act.event_recorder import EventRecorder
from dunnage.platforms.kubernetes.base.settings import Access
from dunnage.platforms.kubernetes.client.api import Api
from dunnage.runtime.fleet.ports import Underway
from tests.support import audit
from tests.support.kubernetes.allocations import (
    assert_can_start,
    assert_no_device_was_given_twice,
    claims_of,
    devices_of,
    users_of,
)
from tests.support.kubernetes.api import name_of
from tests.support.kubernetes.claims import (
    NO_PROVISIONER,
    claim_template,
    device_class,
    device_request,
    local_disk,
    resource_claim,
    resource_slice,
    storage_class,
    using,
    volume_claim,
)
from tests.support.kubernetes.objects import HOSTNAME, claimed, node, pod
from tests.support.kubernetes.provisioner import NODE_LOCAL
from tests.support.kubernetes.relay import Gate
from tests.support.live import eventually

pytestmark = pytest.mark.usefixtures("roles_suffice")
# One for each of two volumes, two for each of two resource claims, and the binding.
WRITES = 7
CASES = {f"after{count}": count for count in range(WRITES + 1)}


def classes():
    return [
        storage_class("local", NO_PROVISIONER),
        storage_class("lvm", parameters=NODE_LOCAL),
        device_class("gpu"),
        claim_template("one", device_request("gpu")),
        claim_template("two", device_request("gpu", count=2)),
    ]


def node_and_claims(case):
    """The case's node has just one disk and two devices, so its pod needs them all."""
    return [
        [node(case), local_disk(f"{case}-disk", "local", case), resource_slice(case, 2)],
        [volume_claim(f"{case}-static", "local"), volume_claim(f"{case}-new", "lvm")],
        resource_claim(f"{case}-named", device_request("gpu")),
    ]


def subject(case):
    volumes, devices = claimed(f"{case}-static", f"{case}-new"), using(f"{case}-named", templates=["one"])
    return pod(case, volumes=volumes, resourceClaims=devices, nodeSelector={HOSTNAME: case})


def rivals(case):
    urgent = {"nodeSelector": {HOSTNAME: case}, "priorityClassName": "system-cluster-critical"}
    return [
        volume_claim(f"{case}-rival", "local"),
        pod(f"{case}-wants-disk", volumes=claimed(f"{case}-rival"), **urgent),
        pod(f"{case}-wants-devices", resourceClaims=using(templates=["two"]), **urgent),
    ]


@asynccontextmanager
async def stopped_actuator(cluster, live, dunnage, *, answers_last):
    """Gives an actuator's process and its gate, once each case has got as far as it may and has rivals."""
    cluster.provisioner()
    start = await cluster.create(classes())
    await cluster.create([[node_and_claims(case), subject(case)] for case in CASES])
    await dunnage("ledger", "watcher", "scheduler", policy={"preemption": False})
    async with Gate(cluster.plane, CASES, answers_last=answers_last).opened() as gate:
        live.configure(
            platform="kubernetes", kubernetes={"kubeconfig": await cluster.kubeconfig(through=gate)}
        )
        [actuator] = await live.spawn_ready("actuator")
        *unfinished, finished = CASES
        await eventually(lambda: gate.stuck >= set(unfinished) and len(gate.written[finished]) == WRITES)
        assert {case: len(paths) for case, paths in gate.written.items()} == CASES
        assert gate.written[finished][-1].endswith("/binding"), "WRITES must count every write"
        await cluster.create([rivals(case) for case in CASES])
        names = [f"default/{case}-wants-{what}" for case in CASES for what in ("disk", "devices")]
        await live.until(
            lambda state: all(name in state.workloads for name in names) and not state.backlog.pending
        )
        yield actuator, gate
    await assert_no_device_was_given_twice(cluster, start)
    audit.assert_no_double_booking(await live.facts())


async def owner_of_disk(cluster, case):
    return (await cluster.get("PersistentVolume", f"{case}-disk"))["spec"]["claimRef"]["name"]


async def assert_has_all_its_claims(cluster, case):
    assert await cluster.bound(case) == case
    assert await owner_of_disk(cluster, case) == f"{case}-static"
    for name in (f"{case}-static", f"{case}-new"):
        assert (await cluster.get("PersistentVolumeClaim", name))["spec"].get("volumeName")
    assert sorted(await assert_can_start(cluster, case)) == ["g0", "g1"]


@pytest.mark.parametrize(
    ("answered", "killed"),
    [(True, True), (False, True), (False, False)],
    ids=["killed after the answer", "killed before the answer", "only the answer is lost"],
)
async def test_the_binding_is_finished_and_the_rivals_get_nothing(cluster, live, dunnage, answered, killed):
    async with stopped_actuator(cluster, live, dunnage, answers_last=answered) as (actuator, gate):
        if killed:
            actuator.kill()
        gate.lift()
        stop = await live.start("actuator") if killed else None
        for case in CASES:
            await assert_has_all_its_claims(cluster, case)
            await cluster.refused(f"{case}-wants-disk")
            await cluster.refused(f"{case}-wants-devices")
            [claim] = await claims_of(cluster, f"{case}-wants-devices")
            assert not devices_of(claim)
        if stop:
            await stop()
    assert len(await cluster.list("PersistentVolume")) == 2 * len(CASES)
    assert len(await live.facts("workload.placed")) == len(CASES)


async def test_what_a_pod_had_is_freed_if_it_is_deleted_while_no_actuator_runs(cluster, live, dunnage):
    async with stopped_actuator(cluster, live, dunnage, answers_last=False) as (actuator, gate):
        actuator.kill()
        gate.lift()
        for case in CASES:
            await cluster.delete("Pod", case)
        stop = await live.start("actuator")
        for case in CASES:
            await cluster.bound(f"{case}-wants-devices")
            assert sorted(await assert_can_start(cluster, f"{case}-wants-devices")) == ["g0", "g1"]
            named = await cluster.get("ResourceClaim", f"{case}-named")
            assert (devices_of(named), users_of(named)) == ([], [])
            await cluster.delete("ResourceClaim", f"{case}-named")
            # A volume claim outlives its pod, and keeps a disk that it was given.
            if any(path.endswith("-disk") for path in gate.written[case]):
                await cluster.refused(f"{case}-wants-disk")
                assert await owner_of_disk(cluster, case) == f"{case}-static"
            else:
                await cluster.bound(f"{case}-wants-disk")
                assert await owner_of_disk(cluster, case) == f"{case}-rival"

        async def only_the_rivals_claims_are_left():
            return all("-wants-" in name_of(claim) for claim in await cluster.list("ResourceClaim"))

        await eventually(only_the_rivals_claims_are_left)
        await live.until(lambda state: not state.flagged.of("placed"))
        await stop()


async def test_an_actuator_that_has_not_heard_of_a_pods_deletion_gives_it_nothing(cluster, live, dunnage):
    await cluster.create(classes())
    await cluster.create([node_and_claims("late"), subject("late")])
    await dunnage("ledger", "watcher", "scheduler")
    state = await live.until(lambda state: "default/late" in state.flagged.of("placed"))
    placed = state.workloads["default/late"]
    await cluster.delete("Pod", "late")
    api = Api(Access(kubeconfig=await cluster.kubeconfig()))
    try:
        actuator = ClusterActuator(api, EventRecorder(api, "dunnage"), timedelta(minutes=10))
        for record in placed, replace(placed, volume_claims=()):
            with suppress(Underway):
                await actuator.place(record)
    finally:
        await api.close()
    assert "claimRef" not in (await cluster.get("PersistentVolume", "late-disk"))["spec"]
    assert not (await cluster.get("ResourceClaim", "late-named"))["metadata"].get("finalizers")


async def test_a_namesake_that_comes_while_no_actuator_runs_takes_over_the_named_claims(
    cluster, live, dunnage
):
    async with stopped_actuator(cluster, live, dunnage, answers_last=False) as (actuator, gate):
        actuator.kill()
        gate.lift()
        for case in CASES:
            for name in (f"{case}-wants-disk", f"{case}-wants-devices", case):
                await cluster.delete("Pod", name)
        uids = {case: (await cluster.create(subject(case)))["metadata"]["uid"] for case in CASES}
        stop = await live.start("actuator")
        for case, uid in uids.items():
            await assert_has_all_its_claims(cluster, case)
            await cluster.until(
                "ResourceClaim", f"{case}-named", lambda claim, uid=uid: users_of(claim) == [uid]
            )
        await stop()
