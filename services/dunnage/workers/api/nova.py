"""The routes that Nova's scheduler and a Kubernetes API server call."""

import asyncio
from typing import Any

from litestar import Response, post, route
from litestar.exceptions import MethodNotAllowedException, ServiceUnavailableException
from litestar.handlers import HTTPRouteHandler

from dunnage.platforms.openstack.cortex.admission import review
from dunnage.platforms.openstack.cortex.request import ROUTE, Malformed, read_request
from dunnage.runtime.tasks import OUTAGES, describe
from dunnage.runtime.telemetry import OFFERS, log
from dunnage.workers.api.guard import Guard
from dunnage.workers.api.query import Request
from dunnage.workers.api.served import Fleets


def handlers(fleets: Fleets, guard: Guard) -> list[HTTPRouteHandler]:
    # Litestar would answer OPTIONS by itself.
    @route(
        ROUTE, http_method=["POST", "OPTIONS"], status_code=200, guards=[guard.site_of_browser, guard.token]
    )
    async def external(request: Request) -> Response[dict[str, list[str]]]:
        if request.method != "POST":
            raise MethodNotAllowedException(headers={"Allow": "POST"})
        fleet = fleets.choose(request.query_params.get("fleet"))
        body = await request.body()
        try:
            asked = read_request(body)
            advisor = fleets.served(fleet).advisor
            hosts = await advisor.hosts(asked)
        except Malformed:
            OFFERS.labels(fleet, "malformed").inc()
            raise
        except OUTAGES as error:
            OFFERS.labels(fleet, "unavailable").inc()
            log.warning("Nova got no answer", fleet=fleet, cause=describe(error))
            raise ServiceUnavailableException(describe(error)) from None
        OFFERS.labels(fleet, "answered" if hosts else "vetoed").inc()
        return Response({"hosts": hosts}, headers={"Dunnage-Mode": advisor.mode})

    # It reads and changes nothing, and an API server sends no token unless it is specially set up to.
    @post("/validate-cortex-cloud-v1alpha1-pipeline", status_code=200)
    async def admit(request: Request) -> dict[str, Any]:
        return await asyncio.to_thread(review, await request.body())

    return [external, admit]
