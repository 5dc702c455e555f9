"""Pods bound a second on a real API server, against the real kube-scheduler.

Each run has a new control plane with the same nodes and the same backlog of pods, and is timed from its first
binding to its last.
"""

import asyncio
import json
import ssl
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import aiohttp
import uvloop

from benchmarks import fleets
from benchmarks.deployment import cpu_seconds, deployment
from benchmarks.manifests import node_of, pod_of
from benchmarks.report import Table, ratios, show
from tests.support.kubernetes.plane import ControlPlane, control_plane

PODS, RUNS = 3_000, 3
_QPS = 5_000
PODS_PATH, EVENTS_PATH = "/api/v1/namespaces/default/pods", "/api/v1/namespaces/default/events"
NAMES_ONLY = {"Accept": "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"}

# It returns a reading of the CPU seconds of all that it has started.
Start = Callable[[ControlPlane, ExitStack], Callable[[], float]]


class Run(NamedTuple):
    bound: float
    # The same, if the time until the last `Scheduled` event is written counts too.
    told: float
    # Milliseconds of CPU for each pod.
    own_cpu: float
    plane_cpu: float


def _kube_scheduler(plane: ControlPlane, _: ExitStack) -> Callable[[], float]:
    plane.start_scheduler(
        {"clientConnection": {"kubeconfig": str(plane.kubeconfig), "qps": _QPS, "burst": _QPS}}
    )
    return lambda: cpu_seconds(plane.scheduler.pid)


def _dunnage(plane: ControlPlane, stack: ExitStack) -> Callable[[], float]:
    deployed = stack.enter_context(deployment())
    fleet = {"platform": "kubernetes", "kubernetes": {"kubeconfig": str(plane.kubeconfig)}}
    (settings := deployed.folder / "settings.json").write_text(json.dumps({"fleets": {"default": fleet}}))
    for worker in ("ledger", "scheduler", "actuator", "watcher"):
        deployed.start(worker, "-c", str(settings))
    return lambda: sum(deployed.cpu_seconds().values())


SCHEDULERS: dict[str, Start] = {"default-scheduler": _kube_scheduler, "dunnage": _dunnage}


async def create(http: aiohttp.ClientSession, path: str, items: Iterable[dict[str, Any]]) -> None:
    async def take(rest: Iterable[dict[str, Any]]) -> None:
        for item in rest:
            async with http.post(path, json=item) as response:
                await response.read()

    await asyncio.gather(*map(take, [iter(items)] * 16))


async def _bindings(http: aiohttp.ClientSession) -> AsyncIterator[None]:
    """A pod leaves this watch when it is bound. The server closes a watch that falls behind."""
    query = {"watch": "1", "fieldSelector": "spec.nodeName="}
    while True:
        line = last = b""
        async with http.get(PODS_PATH, params=query, headers=NAMES_ONLY) as response:
            async for line in response.content:
                if line.startswith(b'{"type":"DELETED"'):
                    last = line
                    yield
        if not last:
            raise RuntimeError(f"the watch ended without a binding, after {line[:500]!r}")
        query["resourceVersion"] = json.loads(last)["object"]["metadata"]["resourceVersion"]


def session(plane: ControlPlane) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        plane.url,
        headers={"Authorization": f"Bearer {plane.token}"},
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=plane.certificate)),
        timeout=aiohttp.ClientTimeout(sock_read=120),
        raise_for_status=True,
    )


async def _run(plane: ControlPlane, stack: ExitStack, scheduler: str, nodes: int, constrained: bool) -> Run:
    async with session(plane) as http:
        await create(http, "/api/v1/nodes", map(node_of, fleets.nodes(nodes)))
        workloads = fleets.Services().workloads(PODS)
        await create(http, PODS_PATH, (pod_of(one, scheduler, constrained=constrained) for one in workloads))
        starting = asyncio.create_task(asyncio.to_thread(SCHEDULERS[scheduler], plane, stack))
        bindings = _bindings(http)
        await anext(bindings)
        began, plane_began = time.monotonic(), cpu_seconds(plane.api.pid) + cpu_seconds(plane.etcd.pid)
        own_began = (own_cpu := await starting)()
        for _ in range(PODS - 1):
            await anext(bindings)
        bound = time.monotonic() - began
        while await count(http, EVENTS_PATH) < PODS:
            await asyncio.sleep(0.1)
        told, own = time.monotonic() - began, own_cpu() - own_began
        in_plane = cpu_seconds(plane.api.pid) + cpu_seconds(plane.etcd.pid) - plane_began
        await bindings.aclose()
    return Run(PODS / bound, PODS / told, own / PODS * 1e3, in_plane / PODS * 1e3)


async def count(http: aiohttp.ClientSession, path: str) -> int:
    async with http.get(path, params={"limit": 1}) as response:
        page = await response.json()
    return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)


def run(scheduler: str, nodes: int, constrained: bool) -> Run:
    with TemporaryDirectory() as folder, control_plane(Path(folder)) as plane, ExitStack() as stack:
        plane.controllers.kill()
        return uvloop.run(_run(plane, stack, scheduler, nodes, constrained))


def measure(runs: int = RUNS) -> list[Table]:
    rates, costs = [], []
    for nodes in (1_000, 5_000):
        for constrained in (True, False):
            turns = [[run(name, nodes, constrained) for name in SCHEDULERS] for _ in range(runs)]
            peers, own = zip(*turns, strict=True)
            peer, ours = (Run(*map(median, zip(*side, strict=True))) for side in (peers, own))
            case = [f"{nodes:,}", "mixed" if constrained else "none"]
            figures = map(attrgetter, ("bound", "told", "own_cpu"))
            bound, told, cpu = (ratios(map(figure, own), map(figure, peers)) for figure in figures)
            rates.append([*case, f"{peer.bound:.0f}", f"{ours.bound:.0f}", bound, told])
            costs.append([*case, *(f"{used:.1f}" for side in (peer, ours) for used in side[2:]), cpu])
    case = ["Nodes", "Constraints", "kube-scheduler"]
    return [
        Table("Pods bound a second", [*case, "Dunnage", "Ratio", "With events"], rates),
        Table("CPU for each pod, in ms", [*case, "Its API", "Dunnage", "Its API", "Ratio"], costs),
    ]


if __name__ == "__main__":
    show(measure())
