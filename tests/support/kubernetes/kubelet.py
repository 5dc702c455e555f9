"""A stand-in for every node's kubelet: bound pods become Running and Ready, and terminating ones go."""

import asyncio
from datetime import UTC, datetime
from time import monotonic

from tests.support.kubernetes.api import name_of, path_of
from tests.support.kubernetes.objects import RUNNING

[READY] = RUNNING["conditions"]
STARTING = {"phase": "Running", "conditions": [READY | {"status": "False"}]}


class Kubelet:
    def __init__(self, api):
        self._api, self._paused, self._working = api, False, asyncio.Lock()
        # How many seconds a pod runs before it is ready. It may be changed at any time.
        self.ready_after, self._started = 0, {}

    async def pause(self):
        """Once this returns, no pod is touched."""
        async with self._working:
            self._paused = True

    def resume(self):
        self._paused = False

    async def reconcile(self):
        async with self._working:
            if not self._paused:
                for pod in await self._api.list("Pod", fieldSelector="spec.nodeName!="):
                    await self._tend(pod)

    async def _tend(self, pod):
        metadata = pod["metadata"]
        if metadata.get("deletionGracePeriodSeconds"):
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
            await self._api.call("DELETE", path_of("Pod", name_of(pod)), options)
        elif pod["status"]["phase"] == "Pending" and self.ready_after:
            self._started[metadata["uid"]] = monotonic()
            await self._report(pod, STARTING)
        elif pod["status"]["phase"] == "Pending" or self._has_warmed_up(metadata["uid"]):
            now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
            await self._report(pod, RUNNING | {"conditions": [READY | {"lastTransitionTime": now}]})
            self._started.pop(metadata["uid"], None)

    def _has_warmed_up(self, uid):
        return uid in self._started and monotonic() - self._started[uid] >= self.ready_after

    async def _report(self, pod, status):
        change = {"metadata": {"resourceVersion": pod["metadata"]["resourceVersion"]}, "status": status}
        await self._api.patch("Pod", name_of(pod), change, "status", strategic=True)
