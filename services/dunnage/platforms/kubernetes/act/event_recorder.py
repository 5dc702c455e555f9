"""Writes events on pods.

The name of a `Scheduled` or `Preempted` event follows from the order that it tells of, so the API server
refuses a repeat. These two are tried again while the server is away. Any other event that cannot be written
is logged and dropped.
"""

from datetime import datetime
from hashlib import sha256
from uuid import uuid4

from dunnage.platforms.kubernetes.base.kinds import EVENTS
from dunnage.platforms.kubernetes.client.api import Api, ApiError
from dunnage.runtime.base.tasks import Interrupted, now
from dunnage.runtime.base.telemetry import log
from dunnage_schemas.records import WorkloadRecord

# A 500 may come from a webhook for one namespace, and waiting for that would hold up all other events.
_PASSING = (401, 408, 429, 502, 503, 504)


def timestamp(at: datetime | None = None) -> str:
    return f"{at or now():%Y-%m-%dT%H:%M:%SZ}"


class EventRecorder:
    def __init__(self, api: Api, scheduler_name: str) -> None:
        self._api, self._scheduler_name = api, scheduler_name

    async def placed(self, workload: WorkloadRecord, revision: int, at: datetime) -> None:
        message = f"Successfully assigned {workload.name} to {workload.node}"
        await self._write(workload, revision, "Scheduled", message, at)

    async def evicted(self, victim: WorkloadRecord, taker: WorkloadRecord | None, at: datetime) -> None:
        """The taker may be another tenant's, so only its uid is given."""
        assert victim.eviction is not None
        by = f" by pod {taker.uid}" if taker else ""
        since = "" if victim.eviction.taker else f", since {victim.eviction.reason}"
        message = f"Preempted{by} on node {victim.node}{since}"
        await self._write(victim, victim.eviction.revision, "Preempted", message, at, action="Preempting")

    async def record(self, workload: WorkloadRecord, reason: str, message: str) -> None:
        try:
            await self._write(workload, uuid4(), reason, message, now())
        except Interrupted as error:
            _log_dropped(workload, error)

    async def _write(
        self,
        workload: WorkloadRecord,
        occasion: object,
        reason: str,
        message: str,
        at: datetime,
        action: str = "",
    ) -> None:
        namespace, _, name = workload.name.partition("/")
        if not name:
            return
        digest = sha256(f"{workload.uid} {reason} {occasion}".encode()).hexdigest()[:16]
        pod = {"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": workload.uid}
        event = {
            "metadata": {"name": f"{name[:200].rstrip('.-')}.{digest}"},
            "involvedObject": pod,
            "type": "Warning" if reason.startswith("Failed") else "Normal",
            "reason": reason,
            "action": action,
            "message": message[:1024],
            "source": {"component": self._scheduler_name},
            "reportingComponent": self._scheduler_name,
            "count": 1,
            **dict.fromkeys(("firstTimestamp", "lastTimestamp"), timestamp(at)),
        }
        try:
            await self._api.call("POST", EVENTS.path(f"{namespace}/"), event)
        except ApiError as error:
            if error.status in _PASSING:
                raise
            if error.status != 409:
                _log_dropped(workload, error)


def _log_dropped(workload: WorkloadRecord, error: Interrupted) -> None:
    log.warning("an event was not written", about=workload.name, cause=str(error))
