"""The HTTP server that Neon's autoscaler-agent calls. It serves only version 5.0 of that protocol.

The agent sends no credentials, so this shares no socket with anything that needs them.
"""

import asyncio
from functools import partial

import msgspec
from aiohttp import web

from dunnage.platforms.kubernetes.base.settings import NeonVmSettings
from dunnage.platforms.kubernetes.base.wire import Wire
from dunnage.platforms.kubernetes.client.api import Api
from dunnage.platforms.kubernetes.neonvm.permits import Answer, Permits, Refusal, Request
from dunnage.platforms.kubernetes.translate import neon
from dunnage.runtime.base.tasks import OUTAGES, Interrupted, describe
from dunnage.runtime.base.telemetry import PERMITS, log
from dunnage.runtime.fleet.ports import FleetLink

# Neon numbers its versions in order, and 5.0 is the seventh.
_VERSION = 7
_MAX_BODY_BYTES = 1024
# It is well within the ten seconds after which the agent stops listening.
_ANSWER_SECONDS = 4.0


class _Name(Wire, frozen=True):
    namespace: str = ""
    name: str = ""


class _Body(Wire, frozen=True):
    proto_version: int = 0
    pod: _Name = _Name()
    compute_unit: neon.Size = neon.Size()
    resources: neon.Size = neon.Size()
    last_permit: neon.Size | None = None


class AgentListener:
    def __init__(self, api: Api, settings: NeonVmSettings, *, scheduling: bool) -> None:
        self._api, self._settings, self._scheduling = api, settings, scheduling

    async def serve(self, fleet: str, link: FleetLink) -> None:
        server = web.Server(partial(self._respond, fleet, Permits(self._api, link)), access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=1)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, *self._settings.host_and_port).start()
            except OSError as error:
                raise Interrupted(f"cannot listen on {self._settings.listen}: {error.strerror}") from None
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()

    async def _respond(self, fleet: str, permits: Permits, http: web.BaseRequest) -> web.Response:
        try:
            answer = await self._answer(permits, http)
        except Refusal as refusal:
            PERMITS.labels(fleet, str(refusal.status)).inc()
            return web.Response(status=refusal.status, text=str(refusal))
        PERMITS.labels(fleet, "200").inc()
        body = b'{"permit":%b}' % neon.written(answer.permit).encode()
        response = web.Response(body=body, content_type="application/json")
        if answer.release:
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await response.prepare(http)
                    await response.write_eof()
                    await permits.release(answer.release)
            except OUTAGES as error:
                log.warning("a VM keeps its room until its agent asks again", cause=describe(error))
        return response

    async def _answer(self, permits: Permits, http: web.BaseRequest) -> Answer:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                request = await _read(http)
                if not self._scheduling:
                    raise Refusal(503, "the scheduler does not act, so nothing is granted")
                return await permits.answer(request)
        except (*OUTAGES, ValueError) as error:
            log.warning("a VM's agent got no permit", cause=describe(error))
            raise Refusal(500, "the request could not be processed in time") from None


async def _read(http: web.BaseRequest) -> Request:
    if http.method != "POST":
        raise Refusal(400, "must be POST")
    try:
        await http.content.readexactly(_MAX_BODY_BYTES + 1)
    except asyncio.IncompleteReadError as whole:
        return _decoded(whole.partial)
    except web.RequestPayloadError:
        pass
    raise Refusal(400, "bad JSON")


def _decoded(payload: bytes) -> Request:
    try:
        body = msgspec.json.decode(payload, type=_Body)
        unit, size = body.compute_unit.amounts(), body.resources.amounts()
        last_permit = body.last_permit.amounts() if body.last_permit else None
    except (msgspec.DecodeError, ValueError):
        raise Refusal(400, "bad JSON") from None
    if body.proto_version != _VERSION:
        raise Refusal(400, f"protocol version mismatch: need v5.0 ({_VERSION}) but got {body.proto_version}")
    if not all(unit.values()):
        raise Refusal(400, "computeUnit fields must be non-zero")
    return Request(f"{body.pod.namespace}/{body.pod.name}", unit, size, last_permit)
