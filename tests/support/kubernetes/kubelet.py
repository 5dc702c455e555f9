"""A stand-in for every node's kubelet: bound pods become Running and Ready, and terminating ones go."""

import asyncio

from tests.support.kubernetes.api import name_of, path_of
from tests.support.kubernetes.objects import RUNNING


class Kubelet:
    def __init__(self, api):
        self._api, self._paused, self._working = api, False, asyncio.Lock()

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
        elif pod["status"]["phase"] == "Pending":
            change = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": RUNNING}
            await self._api.patch("Pod", name_of(pod), change, "status", strategic=True)
