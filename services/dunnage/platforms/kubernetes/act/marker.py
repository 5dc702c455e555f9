"""Shows decisions in the cluster: labels and taints on nodes, and conditions on pods."""

from typing import Any

from dunnage.platforms.kubernetes.act.event_recorder import EventRecorder, timestamp
from dunnage.platforms.kubernetes.base.kinds import NODES, PODS
from dunnage.platforms.kubernetes.base.wire import Node, Pod
from dunnage.platforms.kubernetes.client.api import Api
from dunnage.platforms.kubernetes.translate import marks
from dunnage.runtime.fleet.ports import Events
from dunnage_schemas.records import NodeRecord, WorkloadRecord

_UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}


class ClusterMarker:
    def __init__(self, api: Api, recorder: EventRecorder) -> None:
        self._api, self._recorder = api, recorder

    async def mark(self, node: NodeRecord) -> Events:
        def patch(found: Node) -> dict[str, Any] | None:
            if found.metadata.uid != node.uid:
                return None
            groups = marks.our_groups(found, node.shows.marks)
            return marks.patch_for(found, groups, node.marks, closed=node.drain is not None)

        await self._api.rewrite(NODES, node.name, patch)
        return []

    async def explain(self, workload: WorkloadRecord, nominated: str | None) -> Events:
        """Show why a pod fits nowhere. A gated pod is left alone, since the API server explains that."""
        message = workload.reason

        def patch(pod: Pod) -> dict[str, Any] | None:
            shown = pod.status.condition("PodScheduled")
            if pod.metadata.uid != workload.uid or pod.spec.node_name or pod.spec.scheduling_gates:
                return None
            if shown.message == message and pod.status.nominated_node_name == (nominated or ""):
                return None
            condition = {**_UNSCHEDULABLE, "message": message}
            since = {} if shown.status == "False" else {"lastTransitionTime": timestamp()}
            return pod.patch() | {
                "status": {"conditions": [condition | since], "nominatedNodeName": nominated}
            }

        if "/" in workload.name and await self._api.rewrite(PODS, workload.name, patch, "status"):
            await self._recorder.record(workload, "FailedScheduling", message or "")
        return []
