"""Ends the victims of preemption with the writes that kube-scheduler makes.

A victim is deleted, and not evicted through the API, since the decision has already weighed its disruption
budgets. Both writes name the pod's uid, so a new pod of the same name is never touched.
"""

from dunnage.platforms.kubernetes.act.event_recorder import timestamp
from dunnage.platforms.kubernetes.base.kinds import PODS
from dunnage.platforms.kubernetes.client.api import STRATEGIC, Api, ApiError
from dunnage.runtime.fleet.ports import Events
from dunnage_schemas.records import WorkloadRecord

# A Job's failure policy can tell by this that the pod was not at fault.
_DISRUPTION = {"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}


class PodEvictor:
    def __init__(self, api: Api, scheduler_name: str) -> None:
        self._api, self._scheduler_name = api, scheduler_name

    async def evict(self, victim: WorkloadRecord, taker: WorkloadRecord | None) -> Events:
        if "/" not in victim.name or victim.uid is None:
            return []
        purpose = _purpose(victim, taker)
        condition = {"message": f"{self._scheduler_name}: {purpose}", "lastTransitionTime": timestamp()}
        patch = {"metadata": {"uid": victim.uid}, "status": {"conditions": [_DISRUPTION | condition]}}
        try:
            pod = PODS.decode(await self._api.patch(PODS.path(victim.name, "status"), patch, STRATEGIC))
            if pod.metadata.deletion_timestamp:
                return []
            await self._api.call("DELETE", PODS.path(victim.name), {"preconditions": {"uid": victim.uid}})
        except ApiError as error:
            # A namesake is refused as a conflict or as invalid, but so may the victim itself be.
            if error.status == 404 or (error.status in (409, 422) and not await self._api.pod_of(victim)):
                return []
            raise
        return []


def _purpose(victim: WorkloadRecord, taker: WorkloadRecord | None) -> str:
    """Return the condition's text, which never has the name of another tenant's pod."""
    assert victim.eviction is not None
    if victim.eviction.taker is None:
        return f"preempting, since {victim.eviction.reason}"
    is_reclaimed = taker is not None and taker.priority <= victim.priority
    whom = "a pod whose quota is owed the room" if is_reclaimed else "a higher priority pod"
    return f"preempting to accommodate {whom}"
