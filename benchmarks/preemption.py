"""Preemptors bound a second on a real API server, against the real kube-scheduler.

The sizes are those of `PreemptionBasic`, in kube-scheduler's own performance tests: each preemptor needs
three of a node's four pods gone. Each run has a new control plane. The scheduler is idle when the first
preemptor is created, and the run is timed from then to the last binding.

In that test the victims have no grace period, so deleting one ends it. Here they also run with the default
one, and a stand-in for the kubelets then ends each deleted pod at once.

A third run has no scheduler. A script that knows the outcome makes only the writes that cannot be spared, and
so shows the most that any scheduler could reach on this machine.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import aiohttp
import uvloop

from benchmarks.binding import EVENTS_PATH, NAMES_ONLY, PODS_PATH, SCHEDULERS, count, create, session
from benchmarks.deployment import cpu_seconds
from benchmarks.report import Table, ratios, show
from dunnage.platforms.kubernetes.client.api import STRATEGIC
from dunnage.runtime.base.tasks import end
from tests.support.kubernetes.objects import manifest, nodes, pod
from tests.support.kubernetes.plane import ControlPlane, control_plane

NODES, PODS_EACH, VICTIMS_EACH, RUNS = 500, 4, 3, 5
_GRACE_SECONDS = (0, 30)
_KUBELETS = 32
_QUIET_SECONDS = 2.0
_LONGEST_SECONDS = 600
_NO_SCHEDULER = "none"
_DISRUPTED = {"status": {"conditions": [{"type": "DisruptionTarget", "status": "True"}]}}


class Run(NamedTuple):
    bound: float
    # The same, if the time until the last event is written counts too.
    told: float
    victims: float
    # Milliseconds of CPU for each preemptor, until the last event.
    own_cpu: float
    plane_cpu: float


async def _changes(
    http: aiohttp.ClientSession, selector: str, version: str
) -> AsyncIterator[tuple[str, dict[str, Any]]]:
    """Yield the type and the metadata of each change to some pods. A watch that falls behind is closed."""
    while True:
        query = {"watch": "1", "fieldSelector": selector, "resourceVersion": version}
        async with http.get(PODS_PATH, params=query, headers=NAMES_ONLY) as response:
            async for line in response.content:
                if (change := json.loads(line))["type"] == "ERROR":
                    raise RuntimeError(f"the watch failed: {line[:500]!r}")
                metadata = change["object"]["metadata"]
                version = metadata["resourceVersion"]
                yield change["type"], metadata


async def _write_without_deciding(http: aiohttp.ClientSession, pods: list[dict[str, Any]]) -> None:
    """Mark and delete each node's victims, and create and bind its preemptor. Nothing is waited for."""

    async def send(method: str, path: str, body: object, style: str = "application/json") -> None:
        headers = {"Content-Type": style}
        async with http.request(method, PODS_PATH + path, json=body, headers=headers) as response:
            await response.read()

    async def work(numbers: Iterator[int]) -> None:
        for number in numbers:
            await send("POST", "", pods[number])
            for victim in range(number, NODES * VICTIMS_EACH, NODES):
                await send("PATCH", f"/low-{victim}/status", _DISRUPTED, STRATEGIC)
                await send("DELETE", f"/low-{victim}", {})
            binding = {"metadata": {"name": f"high-{number}"}, "target": {"name": f"n{number + 1}"}}
            await send("POST", f"/high-{number}/binding", binding)

    await asyncio.gather(*map(work, [iter(range(NODES))] * _KUBELETS))


async def _bind(http: aiohttp.ClientSession, pods: list[dict[str, Any]], *, scripted: bool = False) -> None:
    """Create pods, and wait until all of them have left the watch of those without a node."""
    changes = _changes(http, "spec.nodeName=", await _version(http))
    async with asyncio.timeout(_LONGEST_SECONDS), asyncio.TaskGroup() as tasks:
        tasks.create_task(_write_without_deciding(http, pods) if scripted else create(http, PODS_PATH, pods))
        for _ in pods:
            while (await anext(changes))[0] != "DELETED":
                pass


async def _version(http: aiohttp.ClientSession) -> str:
    async with http.get(PODS_PATH, params={"limit": 1}) as response:
        return (await response.json())["metadata"]["resourceVersion"]


async def _end_deleted_pods(http: aiohttp.ClientSession, version: str) -> None:
    async def end_pod(name: str) -> None:
        async with kubelets, http.delete(f"{PODS_PATH}/{name}", json={"gracePeriodSeconds": 0}) as response:
            await response.read()

    kubelets, ended = asyncio.Semaphore(_KUBELETS), set[str]()
    async with asyncio.TaskGroup() as tasks:
        async for _, metadata in _changes(http, "spec.nodeName!=", version):
            if "deletionTimestamp" in metadata and metadata["name"] not in ended:
                ended.add(metadata["name"])
                tasks.create_task(end_pod(metadata["name"]))


async def _last_event_at(http: aiohttp.ClientSession) -> float:
    """Wait for a pause in the events. Their number is not known, since kube-scheduler may drop some."""
    seen, changed_at = await count(http, EVENTS_PATH), time.monotonic()
    while time.monotonic() - changed_at < _QUIET_SECONDS:
        await asyncio.sleep(0.2)
        if (written := await count(http, EVENTS_PATH)) != seen:
            seen, changed_at = written, time.monotonic()
    return changed_at


async def _run(plane: ControlPlane, stack: ExitStack, scheduler: str, grace: int) -> Run:
    def plane_cpu() -> float:
        return cpu_seconds(plane.api.pid) + cpu_seconds(plane.etcd.pid)

    ours, low = {"schedulerName": scheduler, "terminationGracePeriodSeconds": grace}, NODES * PODS_EACH
    running = (pod(f"low-{n}", "900m", "500Mi", on=f"n{n % NODES + 1}", **ours) for n in range(low))
    preemptors = [pod(f"high-{n}", 3, "500Mi", priorityClassName="high", **ours) for n in range(NODES)]
    async with session(plane) as http:
        high = manifest("PriorityClass", "high", value=1000)
        await create(http, "/apis/scheduling.k8s.io/v1/priorityclasses", [high])
        await create(http, "/api/v1/nodes", nodes(NODES, cpu=4, memory="32Gi"))
        await create(http, PODS_PATH, running)
        own_cpu: Callable[[], float] = float
        if scheduler != _NO_SCHEDULER:
            own_cpu = await asyncio.to_thread(SCHEDULERS[scheduler], plane, stack)
            # This pod asks for nothing. Once it is bound, the scheduler has read the cluster.
            await _bind(http, [pod("probe", None, priorityClassName="high", **ours)])
        await _last_event_at(http)
        before, version = await count(http, PODS_PATH), await _version(http)
        kubelets = [asyncio.create_task(_end_deleted_pods(http, version))] if grace else []
        began, own_began, plane_began = time.monotonic(), own_cpu(), plane_cpu()
        try:
            await _bind(http, preemptors, scripted=scheduler == _NO_SCHEDULER)
            bound, told = time.monotonic() - began, await _last_event_at(http) - began
        finally:
            await end(*kubelets)
        costs = ((own_cpu() - own_began) / NODES * 1e3, (plane_cpu() - plane_began) / NODES * 1e3)
        return Run(NODES / bound, NODES / told, before + NODES - await count(http, PODS_PATH), *costs)


def run(scheduler: str, grace: int) -> Run:
    with TemporaryDirectory() as folder, control_plane(Path(folder)) as plane, ExitStack() as stack:
        plane.controllers.kill()
        return uvloop.run(_run(plane, stack, scheduler, grace))


def _compared(grace: int, runs: int) -> Table:
    turns = [[run(name, grace) for name in (*SCHEDULERS, _NO_SCHEDULER)] for _ in range(runs)]
    sides, rows = list(zip(*turns, strict=True)), []
    for name, side in zip(("kube-scheduler", "Dunnage", "No scheduler"), sides, strict=True):
        usual, figures = Run(*map(median, zip(*side, strict=True))), map(attrgetter, ("bound", "told"))
        against = [ratios(map(figure, side), map(figure, sides[0])) for figure in figures]
        costs = [f"{usual.own_cpu:.1f}", f"{usual.plane_cpu:.1f}"]
        rows.append([name, f"{usual.bound:.0f}", *against, f"{usual.victims:.0f}", *costs])
    header = ["Scheduler", "Bound a second", "Ratio", "With events", "Victims", "CPU, ms", "Its API's, ms"]
    return Table(f"{NODES} preemptors on {NODES} full nodes, with a grace period of {grace} s", header, rows)


def measure(runs: int = RUNS) -> list[Table]:
    return [_compared(grace, runs) for grace in _GRACE_SECONDS]


if __name__ == "__main__":
    show(measure())
