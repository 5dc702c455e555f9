"""Writes grants as approvals on a VirtualMachine. NeonVM copies them to the pod, which confirms them."""

from collections.abc import Mapping

from dunnage.platforms.kubernetes.base.kinds import MACHINES
from dunnage.platforms.kubernetes.base.wire import Pod
from dunnage.platforms.kubernetes.client.api import OPERATIONS, Api
from dunnage.platforms.kubernetes.translate import neon
from dunnage.runtime.fleet.ports import Events, NotYet, Underway
from dunnage_schemas.inbound import GrantConfirmation
from dunnage_schemas.records import WorkloadRecord


async def approve(api: Api, machine: str, workload: WorkloadRecord) -> Events:
    """Approve a grant only while the VM asks for what it was decided on."""
    found = await api.get(MACHINES, machine)
    if found is None or workload.reserved is None:
        return []
    if any(workload.reserved.get(name, 0) > workload.requests.get(name, 0) for name in neon.SCALED):
        raise NotYet(f"the VirtualMachine {machine} now asks for less than its grant")
    asked = {neon.REQUESTED: workload.requests, neon.UNIT: workload.step}
    if not all(_is_size(neon.size_in(found, key), size) for key, size in asked.items()):
        raise NotYet(f"the VirtualMachine {machine} has changed its request")
    approved = neon.size_in(found, neon.APPROVED)
    if approved and any(
        workload.reserved[name] < min(approved[name], workload.requests[name]) for name in neon.SCALED
    ):
        # Its agent may have a permit for that much, and the room is still held.
        raise NotYet(f"the VirtualMachine {machine} asks again for what it was about to give up")
    if _is_size(approved, workload.reserved):
        # A grant that was withdrawn before it was written leaves the pod as it was, with nothing to report.
        pod = await api.pod_of(workload)
        if pod is None or not _is_size(neon.size_in(pod, neon.APPROVED), workload.reserved):
            raise Underway
        return [GrantConfirmation(workload=workload.name, uid=workload.uid, reserved=workload.reserved)]
    tests = [{"op": "test", "path": pointer(key), "value": found.metadata.annotations[key]} for key in asked]
    approval = {"op": "add", "path": pointer(neon.APPROVED), "value": neon.written(workload.reserved)}
    await api.patch(MACHINES.path(machine), [*tests, approval], OPERATIONS)
    raise Underway


async def approve_first(api: Api, pod: Pod) -> None:
    """Approve the size that a VM has, which it is charged for, unless something is approved by now."""
    machine = neon.machine_of(pod) or ""
    found = await api.get(MACHINES, machine)
    if found and neon.APPROVED not in found.metadata.annotations:
        approval = {neon.APPROVED: neon.written(neon.guest_size(pod))}
        await api.patch(MACHINES.path(machine), found.patch(annotations=approval))


def _is_size(size: Mapping[str, int] | None, expected: Mapping[str, int]) -> bool:
    return size is not None and all(size[name] == expected.get(name) for name in neon.SCALED)


def pointer(annotation: str) -> str:
    return "/metadata/annotations/" + annotation.replace("/", "~1")
