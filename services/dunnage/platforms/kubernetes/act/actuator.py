"""Binds, evicts and migrates pods, each by its uid.

If an answer leaves open whether a call took effect, the error is raised, so the room stays reserved and the
call is repeated. A refusal is reported as a failure only once the pod shows that nothing happened.
"""

from datetime import timedelta

from dunnage.engine.rules.disclosure import why_moved
from dunnage.platforms.kubernetes.act.device_allocator import DeviceAllocator
from dunnage.platforms.kubernetes.act.event_recorder import EventRecorder
from dunnage.platforms.kubernetes.act.replacer import detach, evict
from dunnage.platforms.kubernetes.act.volume_binder import ClaimFailure, VolumeBinder
from dunnage.platforms.kubernetes.base.kinds import PODS
from dunnage.platforms.kubernetes.base.wire import Pod
from dunnage.platforms.kubernetes.client.api import Api, ApiError
from dunnage.platforms.kubernetes.neonvm.approvals import approve
from dunnage.platforms.kubernetes.neonvm.migrations import Migrations
from dunnage.platforms.kubernetes.translate import neon
from dunnage.platforms.kubernetes.translate.detachment import detachment_of
from dunnage.runtime.fleet.ports import Events, NotYet, Underway
from dunnage_schemas.inbound import MoveFinish, PlacementFailure
from dunnage_schemas.records import Move, WorkloadRecord


class ClusterActuator:
    def __init__(self, api: Api, recorder: EventRecorder, volume_timeout: timedelta) -> None:
        self._api, self._recorder, self._migrations = api, recorder, Migrations(api)
        self._volumes, self._devices = VolumeBinder(api, volume_timeout), DeviceAllocator(api)

    async def place(self, workload: WorkloadRecord) -> Events:
        """Bind a pod's volumes, then allocate its devices, and then bind the pod."""
        try:
            # A volume stays with its claim, so a pod whose deletion is yet to be logged must get none.
            if (workload.volume_claims or workload.device_claims) and not await self._live_pod(workload):
                return []
            if workload.volume_claims:
                await self._volumes.bind(workload)
                raise Underway
            await self._devices.allocate(workload)
            await self._bind(workload)
        except (ApiError, ClaimFailure) as error:
            if isinstance(error, ApiError) and error.is_transient:
                raise
            return await self._give_up(workload, str(error))
        return []

    async def _live_pod(self, workload: WorkloadRecord) -> Pod | None:
        """Read a workload's pod. Returns None if it is gone or terminating."""
        pod = await self._api.pod_of(workload)
        return None if pod is None or pod.metadata.deletion_timestamp else pod

    async def _give_up(self, workload: WorkloadRecord, reason: str) -> Events:
        pod = await self._api.pod_of(workload)
        if pod and pod.spec.node_name:
            return []
        try:
            await self._devices.deallocate(workload)
        except ApiError as error:
            # What was allocated is reported as given, and is tried again with the next placement.
            if error.is_transient:
                raise
        if pod:
            await self._recorder.record(
                workload, "FailedScheduling", f"Binding to {workload.node} failed: {reason}"
            )
        return [PlacementFailure(workload=workload.name, node=workload.node, reason=reason)]

    async def _bind(self, workload: WorkloadRecord) -> None:
        binding = {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": workload.name.rpartition("/")[2], "uid": workload.uid},
            "target": {"kind": "Node", "name": workload.node},
        }
        await self._api.call("POST", PODS.path(workload.name, "binding"), binding)

    async def grant(self, workload: WorkloadRecord) -> Events:
        """Approve a VM's new size. No other pod is resizable, and a VM's lineage is its VirtualMachine."""
        return await approve(self._api, workload.lineage, workload) if workload.lineage else []

    async def move(self, move: Move, workload: WorkloadRecord) -> Events:
        if workload.lineage is None:
            return [MoveFinish(id=move.id, outcome="failed", reason="it is not a pod of the cluster")]
        if (pod := await self._movable_pod(workload)) is None:
            return []
        try:
            if machine := neon.machine_of(pod):
                if workload.held is not None:
                    # The target pod is made with the approval of that moment, and gets no more room later.
                    raise NotYet("its last grant is not confirmed")
                await self._migrations.create(pod, machine, move.id)
            elif not move.starts_first:
                await evict(self._api, pod)
            elif not await detach(self._api, pod, move):
                return [MoveFinish(id=move.id, outcome="failed", reason="it is no longer a Deployment's pod")]
        except ApiError as error:
            if error.status == 429 or (error.status == 409 and move.starts_first):
                raise NotYet(str(error)) from None
            if error.is_transient and neon.machine_of(pod):
                raise
            if await self._movable_pod(workload):
                if error.is_transient:
                    # The answer may never change, and a successor that comes late can do without its room.
                    raise NotYet(str(error)) from None
                return [MoveFinish(id=move.id, outcome="failed", reason=str(error))]
        else:
            message = f"Moving from {move.source} to {move.to}: {why_moved(move)}"
            await self._recorder.record(workload, "Moving", message)
        return []

    async def _movable_pod(self, workload: WorkloadRecord) -> Pod | None:
        """Read a workload's pod. Returns None if it is gone, terminating or being moved already."""
        pod = await self._live_pod(workload)
        if pod is None or neon.is_in_migration(pod) or detachment_of(pod):
            return None
        return pod
