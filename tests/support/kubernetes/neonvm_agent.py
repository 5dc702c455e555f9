"""A stand-in for Neon's autoscaler-agent (pkg/agent) on every node.

It finds the scheduler as `schedwatch` does, and asks and scales as `core/state.go` does, with shorter waits.
The test gives each VM's goal, in place of metrics and the monitor in the guest.
"""

from dataclasses import dataclass
from math import inf
from time import monotonic

import httpx

from dunnage_schemas.quantities import parse_amount
from tests.support.kubernetes.api import name_of
from tests.support.kubernetes.neonvm import VM, phase_of, using

GIB = 2**30
UNIT = (250, GIB)
# The agent's own are 15 s between requests, 3 s after a failure, and 2 s after a denial.
_TICK, _AFTER_FAILURE, _AFTER_DENIAL = 3.0, 0.3, 0.2


def units(count):
    return UNIT[0] * count, UNIT[1] * count


def written(size):
    cpu, memory = size
    return {"vCPUs": f"{cpu}m" if cpu % 1000 else cpu // 1000, "mem": f"{memory // GIB}Gi"}


def read(size):
    return parse_amount("cpu", size["vCPUs"]), parse_amount("memory", size["mem"])


def request(pod, size, last_permit=None):
    namespace, _, name = pod.rpartition("/")
    return {
        "protoVersion": 7,
        "pod": {"namespace": namespace or "default", "name": name},
        "computeUnit": written(UNIT),
        "resources": written(size),
        "lastPermit": last_permit and written(last_permit),
        "metrics": {"loadAvg1M": 0.5},
    }


def exceeds(size, other):
    return any(mine > theirs for mine, theirs in zip(size, other, strict=True))


@dataclass
class Runner:
    """What the agent keeps of one pod. It believes its own writes, and not the VM's spec."""

    using: tuple
    permit: tuple | None = None
    asked: tuple | None = None
    asked_at: float = -inf
    failed_at: float = -inf


class Agent:
    def __init__(self, api, http, port, scheduler_name="autoscale-scheduler"):
        self._api, self._http, self._port, self._scheduler_name = api, http, port, scheduler_name
        self.goals, self.runners = {}, {}
        # Each answer with the status 200, as (pod, what was asked, the permit).
        self.answers = []

    async def reconcile(self):
        ours = {vm["status"]["podName"]: vm for vm in await self._api.list(VM) if self._is_ours(vm)}
        self.runners = {pod: self.runners.get(pod) or Runner(using(vm)) for pod, vm in ours.items()}
        for pod, vm in ours.items():
            runner = self.runners[pod]
            goal = self.goals.get(name_of(vm), runner.using)
            await self._scale(vm, runner, goal)
            await self._ask(f"{vm['metadata']['namespace']}/{pod}", runner, goal)

    def _is_ours(self, vm):
        return (
            phase_of(vm) in ("Running", "Scaling", "PreMigrating")
            and vm["status"].get("node")
            and vm["metadata"].get("labels", {}).get("autoscaling.neon.tech/enabled") == "true"
            and vm["spec"]["schedulerName"] == self._scheduler_name
        )

    async def _scheduler(self):
        """The address of the newest ready pod that has the scheduler's name."""
        ready = [
            pod
            for pod in await self._api.list("Pod", labelSelector=f"name={self._scheduler_name}")
            if pod["metadata"]["namespace"] == "kube-system"
            and pod["status"].get("podIP")
            and any(
                (it["type"], it["status"]) == ("Ready", "True") for it in pod["status"].get("conditions", ())
            )
        ]
        newest = max(ready, key=lambda pod: pod["metadata"]["creationTimestamp"], default=None)
        return newest and newest["status"]["podIP"]

    async def _scale(self, vm, runner, goal):
        """It shrinks before it tells the scheduler, and grows up to its permit without asking."""
        target = tuple(map(min, goal, map(max, runner.permit or runner.using, runner.using)))
        if target != runner.using:
            slots = target[1] // parse_amount("memory", vm["spec"]["guest"]["memorySlotSize"])
            changes = {"/spec/guest/cpus/use": f"{target[0]}m", "/spec/guest/memorySlots/use": slots}
            patch = [{"op": "replace", "path": path, "value": value} for path, value in changes.items()]
            await self._api.patch(VM, name_of(vm), patch)
            runner.using = target

    async def _ask(self, pod, runner, goal):
        wanted, now = tuple(map(max, goal, runner.using)), monotonic()
        denied = (
            runner.permit and exceeds(runner.asked, runner.permit) and now - runner.asked_at < _AFTER_DENIAL
        )
        anew = runner.permit and wanted != runner.permit and not denied
        if now - runner.failed_at < _AFTER_FAILURE or not (anew or now - runner.asked_at >= _TICK):
            return
        runner.asked, runner.asked_at = wanted if anew else runner.using, now
        if permit := await self._post(request(pod, runner.asked, runner.permit)):
            self.answers.append((pod, runner.asked, permit))
            if all(permit) and not exceeds(permit, runner.asked) and not exceeds(runner.using, permit):
                runner.permit = permit
                return
        runner.failed_at = monotonic()

    async def _post(self, body):
        if not (address := await self._scheduler()):
            return None
        try:
            response = await self._http.post(f"http://{address}:{self._port}/", json=body, timeout=10)
        except httpx.TransportError:
            return None
        return read(response.json()["permit"]) if response.status_code == 200 else None
