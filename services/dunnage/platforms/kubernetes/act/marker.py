"""Shows decisions in the cluster: labels and taints on nodes, and events and conditions on pods.

An event that cannot be written is logged and dropped. An event costs the API server as much as a binding
does. So those that only say that all went well wait for a pause in the bindings and evictions, though
never for long.
"""

import asyncio
from collections import deque
from time import monotonic
from typing import Any

from dunnage.platforms.kubernetes.base.kinds import EVENTS, NODES, PODS
from dunnage.platforms.kubernetes.base.wire import Node, Pod
from dunnage.platforms.kubernetes.client.api import Api
from dunnage.platforms.kubernetes.translate import marks
from dunnage.runtime.base.tasks import Interrupted, end, now
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.fleet.ports import Events
from dunnage_schemas.records import NodeRecord, WorkloadRecord

_UNSCHEDULABLE = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
_PAUSE_SECONDS = 0.2
_MAX_WAIT_SECONDS = 30.0
_MAX_WAITING = 50_000
_AT_ONCE = 16
_CLOSING_SECONDS = 2.0


def timestamp() -> str:
    return f"{now():%Y-%m-%dT%H:%M:%SZ}"


class ClusterMarker:
    def __init__(self, api: Api, scheduler_name: str) -> None:
        self._api, self._scheduler_name = api, scheduler_name
        # Each entry has the time at which it was queued, and the arguments of `record`. The oldest is first.
        self._waiting: deque[tuple[float, WorkloadRecord, str, str, str, str]] = deque(maxlen=_MAX_WAITING)
        self._writer: asyncio.Task[None] | None = None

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
            if nominated:
                self.record_later(workload, "FailedScheduling", message or "")
            else:
                await self.record(workload, "FailedScheduling", message or "")
        return []

    async def record(
        self, workload: WorkloadRecord, reason: str, message: str, at: str = "", action: str = ""
    ) -> None:
        namespace, _, name = workload.name.partition("/")
        pod = {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": workload.uid}
        event = {
            "metadata": {"generateName": f"{name[:50].rstrip('.-')}-"},
            "involvedObject": pod,
            "type": "Warning" if reason.startswith("Failed") else "Normal",
            "reason": reason,
            "action": action,
            "message": message[:1024],
            "source": {"component": self._scheduler_name},
            "reportingComponent": self._scheduler_name,
            "count": 1,
            **dict.fromkeys(("firstTimestamp", "lastTimestamp"), at or timestamp()),
        }
        try:
            await self._api.call("POST", EVENTS.path(f"{namespace}/"), event)
        except Interrupted as error:
            log.warning("an event was not written", about=workload.name, cause=str(error))

    def record_later(self, workload: WorkloadRecord, reason: str, message: str, action: str = "") -> None:
        self._waiting.append((monotonic(), workload, reason, message, timestamp(), action))
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write())

    async def close(self) -> None:
        if self._writer:
            await asyncio.wait([self._writer], timeout=_CLOSING_SECONDS)
            await end(self._writer)

    async def _write(self) -> None:
        waiting = self._waiting
        while waiting:
            due = min(waiting[-1][0] + _PAUSE_SECONDS, waiting[0][0] + _MAX_WAIT_SECONDS)
            if (early := due - monotonic()) > 0:
                await asyncio.sleep(early)
            else:
                some = [waiting.popleft() for _ in range(min(_AT_ONCE, len(waiting)))]
                await asyncio.gather(*(self.record(*entry[1:]) for entry in some))
