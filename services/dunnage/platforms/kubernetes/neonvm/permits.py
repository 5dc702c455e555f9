"""Answers the agent that scales a VM: how large may the VM be?

A request is written on the VirtualMachine, from where it reaches the ledger as the runner pod's wish. The
permit is the least of what was asked, what the log has reserved, and what the VirtualMachine shows as
approved once it carries the request. The last of these covers a decrease that is still on its way to the
ledger, since an approval is written only against the request that it was decided on.

Nothing is remembered between requests, so any replica can answer. The caller is not authenticated: its
`lastPermit` can keep room that the VM has, and never gives it more.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from uuid import uuid4

from dunnage.engine.state import State
from dunnage.platforms.kubernetes.base.kinds import MACHINES
from dunnage.platforms.kubernetes.base.wire import Machine
from dunnage.platforms.kubernetes.client.api import OPERATIONS, Api, ApiError
from dunnage.platforms.kubernetes.neonvm.approvals import pointer
from dunnage.platforms.kubernetes.translate import neon
from dunnage.runtime.fleet.ports import FleetLink
from dunnage_schemas.quantities import NOTHING, Resources
from dunnage_schemas.records import WorkloadRecord

# Neon's plugin waits as long for more to be approved.
_WAIT_SECONDS = 1.0
# This annotation names the request whose decrease is yet to be written. Any later request removes it.
_RELEASING = "dunnage/releasing"


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Request(NamedTuple):
    pod: str
    unit: Resources
    size: Resources
    last_permit: Resources | None


class Release(NamedTuple):
    """A decrease that is written only once the agent has its answer.

    An agent that gets no answer keeps its last permit, and may grow back to that without asking.
    """

    machine: str
    size: Resources
    token: str


class Answer(NamedTuple):
    permit: Resources
    release: Release | None


class Permits:
    def __init__(self, api: Api, link: FleetLink) -> None:
        self._api, self._link = api, link

    async def answer(self, request: Request) -> Answer:
        runner = _runner(await self._link.read(), request.pod)
        machine = await self._machine(runner)
        size = _least(request.size, neon.size_of(machine.spec.guest, "max"))
        kept = _least(request.last_permit or NOTHING, _reserved(runner), _approved(machine))
        wish = Resources({name: max(size[name], kept[name]) for name in neon.SCALED})
        release = None if wish == size else Release(machine.key, size, uuid4().hex)
        machine = await self._write(machine, request.unit, wish, release)
        permit = await self._permit(request.pod, machine, size)
        if permit != size:
            await self._await_grant(request.pod, wish, kept if request.last_permit else NOTHING)
            permit = await self._permit(request.pod, await self._machine(runner), size, wish)
        return Answer(permit, release)

    async def release(self, release: Release) -> None:
        operations = [
            {"op": "test", "path": pointer(_RELEASING), "value": release.token},
            {"op": "remove", "path": pointer(_RELEASING)},
            {"op": "add", "path": pointer(neon.REQUESTED), "value": neon.written(release.size)},
        ]
        try:
            await self._api.patch(MACHINES.path(release.machine), operations, OPERATIONS)
        except ApiError as error:
            # The VM is gone, or a later request has come.
            if error.status not in (404, 422):
                raise

    async def _machine(self, runner: WorkloadRecord) -> Machine:
        machine = await self._api.get(MACHINES, runner.lineage or "")
        if machine is None or machine.status.pod_name not in ("", runner.name.rpartition("/")[2]):
            raise Refusal(404, "the pod does not run its VM")
        return machine

    async def _write(
        self, machine: Machine, unit: Resources, wish: Resources, release: Release | None
    ) -> Machine:
        """Write a request on the VirtualMachine, and return the object as it then is."""
        wanted = {
            neon.UNIT: neon.written(unit),
            neon.REQUESTED: neon.written(wish),
            _RELEASING: release.token if release else None,
        }
        if all(machine.metadata.annotations.get(key) == value for key, value in wanted.items()):
            return machine
        patch = {"metadata": {"uid": machine.metadata.uid, "annotations": wanted}}
        written = MACHINES.decode(await self._api.patch(MACHINES.path(machine.key), patch))
        if not isinstance(written, Machine):
            raise Refusal(500, f"the VM cannot be read: {written.cause}")
        return written

    async def _permit(
        self, pod: str, machine: Machine, size: Resources, wish: Resources | None = None
    ) -> Resources:
        """Return the size that may be permitted now.

        With a `wish`, it may be less only if the ledger has seen that.
        """
        runner = _runner(await self._link.read(), pod)
        permit = _least(size, _reserved(runner), _approved(machine))
        if wish and permit != size and _least(runner.requests) != wish:
            raise Refusal(500, "timed out waiting for updates to be processed")
        return permit

    async def _await_grant(self, pod: str, wish: Resources, kept: Resources) -> None:
        """Wait a while for the pod to show that more is approved than the agent has."""

        def is_settled(state: State) -> bool:
            runner = state.workloads.get(pod)
            if runner is None:
                return True
            reserved = _reserved(runner)
            more = reserved == wish or any(reserved[name] > amount for name, amount in kept.items())
            return more and runner.held is None and _least(runner.requests) == wish

        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_SECONDS):
                await self._link.until(is_settled)


def _runner(state: State, pod: str) -> WorkloadRecord:
    runner = state.workloads.get(pod)
    if runner is None:
        raise Refusal(404, "pod not found")
    if runner.state != "running":
        raise Refusal(404, "pod's node is unknown")
    # Of a cluster's pods, only runners overlap with their successors.
    if not runner.overlaps:
        raise Refusal(400, runner.blocked or "pod is not associated with a VM")
    if runner.foreign:
        raise Refusal(400, "the VM is another scheduler's")
    return runner


def _least(*sizes: Mapping[str, int]) -> Resources:
    return Resources({name: min(size.get(name, 0) for size in sizes) for name in neon.SCALED})


def _reserved(runner: WorkloadRecord) -> Resources:
    return _least(runner.reserved or runner.requests)


def _approved(machine: Machine) -> Resources:
    return neon.size_in(machine, neon.APPROVED) or neon.size_of(machine.spec.guest)
