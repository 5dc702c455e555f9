"""A watch on the API server that sees every change to a pod, and keeps each app's lowest ready count."""

import asyncio
import json
from collections import Counter
from contextlib import asynccontextmanager

from dunnage.runtime.base.tasks import end
from tests.support.kubernetes.api import name_of, path_of
from tests.support.live import eventually


def is_ready(pod):
    conditions = {
        (condition["type"], condition["status"]) for condition in pod["status"].get("conditions", [])
    }
    return ("Ready", "True") in conditions and "deletionTimestamp" not in pod["metadata"]


def app_of(pod):
    return pod["metadata"].get("labels", {}).get("app")


def ready_counts(pods):
    return Counter(app_of(pod) for pod in pods if is_ready(pod) and app_of(pod))


class Readiness:
    def __init__(self, pods):
        self._pods = {name_of(pod): pod for pod in pods}
        self.lowest, self.ownerless = dict(ready_counts(pods)), set()

    def see(self, kind, pod):
        self._pods[name_of(pod)] = pod
        if kind == "DELETED":
            del self._pods[name_of(pod)]
        counts = ready_counts(self._pods.values())
        self.lowest = {app: min(lowest, counts[app]) for app, lowest in self.lowest.items()}
        if app_of(pod) and not pod["metadata"].get("ownerReferences"):
            self.ownerless.add(name_of(pod))

    def has_seen(self, pods):
        return {name_of(pod): pod for pod in pods} == {
            name: {key: pod[key] for key in ("metadata", "spec", "status")}
            for name, pod in self._pods.items()
        }


@asynccontextmanager
async def watching_readiness(api):
    """When the block ends, the watch has caught up with the cluster."""
    listing = await api.call("GET", path_of("Pod"))
    readiness = Readiness(listing["items"])

    async def follow():
        query = {"watch": "true", "resourceVersion": listing["metadata"]["resourceVersion"]}
        async with api.http.stream("GET", path_of("Pod"), params=query, timeout=None) as response:
            async for line in response.aiter_lines():
                event = json.loads(line)
                readiness.see(event["type"], event["object"])

    async def caught_up():
        assert not task.done(), task.exception()
        return readiness.has_seen(await api.list("Pod"))

    task = asyncio.create_task(follow())
    try:
        yield readiness
        await eventually(caught_up)
    finally:
        await end(task)
    assert not readiness.ownerless
