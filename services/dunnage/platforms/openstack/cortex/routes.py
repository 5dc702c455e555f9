"""What OpenStack adds to the api: Nova's call, the webhook for `Pipeline` objects, and loading pipelines."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import litestar
from litestar import Response, post, route
from litestar.exceptions import MethodNotAllowedException
from litestar.handlers import HTTPRouteHandler
from litestar.types import Guard
from msgspec import DecodeError, Struct

from dunnage.platforms.openstack.base.keys import DOMAIN
from dunnage.platforms.openstack.cortex.advisor import Advisor
from dunnage.platforms.openstack.cortex.pipelines import Pipelines
from dunnage.platforms.openstack.cortex.request import ROUTE, HintNeeded, Malformed, check_depth, read_request
from dunnage.platforms.openstack.cortex.settings import CortexSettings
from dunnage.platforms.openstack.cortex.sources import Source, read_objects
from dunnage.runtime.base.tasks import OUTAGES, Interrupted, describe
from dunnage.runtime.base.telemetry import OFFERS, log
from dunnage.runtime.fleet.context import FleetContext
from dunnage_schemas.codec import decode

_Request = litestar.Request[Any, Any, Any]
_Reply = Response[dict[str, Any]]

_FENCES = "Dunnage-Fences"


class CortexFleet(NamedTuple):
    settings: CortexSettings
    # With no sources at all, the fleet keeps whatever pipelines it has.
    sources: Mapping[str, Source | None]
    # Whether the fleet is a cloud whose `Hypervisor` objects are not read.
    lacks_hypervisors: bool
    protected_flavors: Sequence[str]


class CortexApi:
    """The `ApiExtension` that answers Nova for each of the api's fleets."""

    def __init__(self, fleets: Mapping[str, CortexFleet]) -> None:
        self._fleets = fleets
        self._advisors: dict[str, Advisor] = {}

    async def run(self, context: FleetContext) -> None:
        settings, sources, lacks_hypervisors, protected_flavors = self._fleets[context.fleet.name]
        pipelines = Pipelines(context, sources, lacks_hypervisors=lacks_hypervisors)
        self._advisors[context.fleet.name] = Advisor(context, settings, pipelines, protected_flavors)
        if sources:
            await pipelines.keep_loaded()

    def routes(self, guards: Sequence[Guard], choose: Callable[[str | None], str]) -> list[HTTPRouteHandler]:
        # Litestar would answer OPTIONS by itself.
        @route(ROUTE, http_method=["POST", "OPTIONS"], status_code=200, guards=guards)
        async def schedule(request: _Request) -> _Reply:
            if request.method != "POST":
                raise MethodNotAllowedException(headers={"Allow": "POST"})
            return await self._answer(request, choose(request.query_params.get("fleet")))

        return [schedule, _validate_pipeline]

    async def _answer(self, request: _Request, fleet: str) -> _Reply:
        body, advisor = await request.body(), self._advisors.get(fleet)
        supplies_domain = request.headers.get("Dunnage-Supplies") == DOMAIN
        try:
            if advisor is None:
                raise Interrupted("the api is starting, or has not reached NATS yet")
            hosts = await advisor.hosts(read_request(body), supplies_domain=supplies_domain)
        except Malformed as error:
            if not isinstance(error, HintNeeded):
                OFFERS.labels(fleet, "malformed").inc()
            return _bad_request(error, _fence_headers(advisor))
        except OUTAGES as error:
            OFFERS.labels(fleet, "unavailable").inc()
            log.warning("Nova got no answer", fleet=fleet, cause=describe(error))
            return Response({"error": describe(error)}, status_code=503, headers=_fence_headers(advisor))
        OFFERS.labels(fleet, "answered" if hosts else "vetoed").inc()
        headers = {"Dunnage-Mode": advisor.mode, _FENCES: "none"} | _fence_headers(advisor)
        return Response({"hosts": hosts}, headers=headers)


@post("/validate-cortex-cloud-v1alpha1-pipeline", status_code=200)
async def _validate_pipeline(request: _Request) -> _Reply:
    """It has no guards, since it touches no fleet, and a Kubernetes API server usually sends no token."""
    try:
        return Response(await asyncio.to_thread(review, await request.body()))
    except Malformed as error:
        return _bad_request(error, {})


def _bad_request(error: Malformed, headers: dict[str, str]) -> _Reply:
    return Response({"error": str(error), "field": error.field}, status_code=400, headers=headers)


def _fence_headers(advisor: Advisor | None) -> dict[str, str]:
    """A failure names the fences too. Only a successful answer is sure enough to say that there are none."""
    kinds = advisor.fences() if advisor else ()
    return {_FENCES: ", ".join(sorted(kinds))} if kinds else {}


class _Admission(Struct):
    uid: str
    # A deletion has none.
    object: dict[str, Any] | None = None


class _Review(Struct):
    request: _Admission


def review(body: bytes) -> dict[str, Any]:
    """Answers a Kubernetes API server that asks whether a `Pipeline` object is valid. Raises `Malformed`."""
    check_depth(body)
    try:
        request = decode(body, _Review).request
    except DecodeError as error:
        raise Malformed("", f"this is not an AdmissionReview: {error}") from None
    reading = read_objects([] if request.object is None else [request.object])
    response = {"uid": request.uid, "allowed": not reading.faults, "warnings": reading.warnings}
    if reading.faults:
        response["status"] = {"code": 403, "message": "; ".join(reading.faults.values())}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
