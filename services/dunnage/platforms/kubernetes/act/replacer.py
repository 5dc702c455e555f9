"""The steps of a move that starts a Deployment's new pod first: detach the old one, then evict or restore it.

Each step is one write that names the version of the pod that it read, and works from what the cluster shows.
So a step can be repeated, by any replica, and a crash between two steps leaves nothing half done.
"""

from dunnage.platforms.kubernetes.base.kinds import PODS, REPLICA_SETS
from dunnage.platforms.kubernetes.base.wire import Pod
from dunnage.platforms.kubernetes.client.api import STRATEGIC, Api, ApiError
from dunnage.platforms.kubernetes.neonvm.migrations import Migrations
from dunnage.platforms.kubernetes.translate import neon
from dunnage.platforms.kubernetes.translate.detachment import attaching_patch, detaching_patch, detachment_of
from dunnage.platforms.kubernetes.translate.owners import controller_of
from dunnage.runtime.fleet.ports import Events, NotYet
from dunnage_schemas.inbound import MoveFinish
from dunnage_schemas.records import Move, WorkloadRecord


async def evict(api: Api, pod: Pod, **preconditions: str) -> None:
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.metadata.name},
        "deleteOptions": {"preconditions": {"uid": pod.metadata.uid, **preconditions}},
    }
    await api.call("POST", PODS.path(pod.key, "eviction"), eviction)


async def detach(api: Api, pod: Pod, move: Move) -> bool:
    """Take a pod from its ReplicaSet. Returns False if it is not a Deployment's pod."""
    owner = controller_of(pod)
    replica_set = owner and await api.get(REPLICA_SETS, f"{pod.metadata.namespace}/{owner.name}")
    if not (owner and replica_set and replica_set.metadata.uid == owner.uid):
        return False
    if patch := detaching_patch(pod, replica_set, move.id):
        await api.patch(PODS.path(pod.key), patch, STRATEGIC)
    return patch is not None


class PodReplacer:
    def __init__(self, api: Api) -> None:
        self._api, self._migrations = api, Migrations(api)

    async def retire(self, move: Move, workload: WorkloadRecord) -> Events:
        """Evict a detached pod, once its ReplicaSet counts enough pods that are past `minReadySeconds`."""
        pod = await self._api.pod_of(workload)
        if pod is None or pod.metadata.deletion_timestamp:
            return []
        detachment = detachment_of(pod)
        if detachment is None or detachment.move != move.id:
            return [MoveFinish(id=move.id, outcome="failed", reason="the pod was put back in its ReplicaSet")]
        owner = await self._api.get(REPLICA_SETS, f"{pod.metadata.namespace}/{detachment.replica_set}")
        if owner is None or owner.status.available_replicas < min(detachment.available, owner.spec.replicas):
            raise NotYet(f"{detachment.replica_set} has fewer available pods than before")
        try:
            await evict(self._api, pod, resourceVersion=pod.metadata.resource_version)
        except ApiError as error:
            if error.status in (404, 409, 429):
                raise NotYet(str(error)) from None
            if error.is_transient:
                raise
            return [MoveFinish(id=move.id, outcome="failed", reason=str(error))]
        return []

    async def restore(self, workload: WorkloadRecord) -> Events:
        """Give a pod back to its ReplicaSet, or end a VM's migration, which would be prepared for ever."""
        if workload.overlaps:
            await self._migrations.delete(neon.migration_key(workload.name), workload.detached_for)
            return []

        def patch(pod: Pod) -> dict[str, object] | None:
            detachment = detachment_of(pod)
            return attaching_patch(pod) if detachment and detachment.move == workload.detached_for else None

        await self._api.rewrite(PODS, workload.name, patch)
        return []
