"""The routes that Nova's scheduler and a Kubernetes API server call."""

import asyncio
from typing import Any

from litestar import post, route
from litestar.exceptions import MethodNotAllowedException
from litestar.handlers import HTTPRouteHandler

from dunnage.platforms.openstack.base.keys import DOMAIN
from dunnage.platforms.openstack.cortex.admission import review
from dunnage.platforms.openstack.cortex.request import ROUTE, HintNeeded, Malformed, read_request
from dunnage.runtime.base.tasks import OUTAGES, describe
from dunnage.runtime.base.telemetry import OFFERS, log
from dunnage.workers.api.advisor import Advisor
from dunnage.workers.api.guard import Guard
from dunnage.workers.api.query import Request
from dunnage.workers.api.replies import Reply, reply
from dunnage.workers.api.served import Fleets

_FENCES = "Dunnage-Fences"


def handlers(fleets: Fleets, guard: Guard) -> list[HTTPRouteHandler]:
    # Litestar would answer OPTIONS by itself.
    @route(
        ROUTE, http_method=["POST", "OPTIONS"], status_code=200, guards=[guard.site_of_browser, guard.token]
    )
    async def external(request: Request) -> Reply:
        if request.method != "POST":
            raise MethodNotAllowedException(headers={"Allow": "POST"})
        fleet = fleets.choose(request.query_params.get("fleet"))
        body, advisor = await request.body(), None
        supplies_domain = request.headers.get("Dunnage-Supplies") == DOMAIN
        try:
            advisor = fleets.served(fleet).advisor
            hosts = await advisor.hosts(read_request(body), supplies_domain=supplies_domain)
        except Malformed as error:
            if not isinstance(error, HintNeeded):
                OFFERS.labels(fleet, "malformed").inc()
            return reply({"error": str(error), "field": error.field}, 400, _fences(advisor))
        except OUTAGES as error:
            OFFERS.labels(fleet, "unavailable").inc()
            log.warning("Nova got no answer", fleet=fleet, cause=describe(error))
            return reply({"error": describe(error)}, 503, _fences(advisor))
        OFFERS.labels(fleet, "answered" if hosts else "vetoed").inc()
        headers = {"Dunnage-Mode": advisor.mode, _FENCES: "none"} | _fences(advisor)
        return reply({"hosts": hosts}, headers=headers)

    # It reads and changes nothing, and an API server sends no token unless it is specially set up to.
    @post("/validate-cortex-cloud-v1alpha1-pipeline", status_code=200)
    async def admit(request: Request) -> dict[str, Any]:
        return await asyncio.to_thread(review, await request.body())

    return [external, admit]


def _fences(advisor: Advisor | None) -> dict[str, str]:
    """A failure tells of fences too. Only an answer is sure enough to say that there are none."""
    kinds = advisor.fences() if advisor else ()
    return {_FENCES: ", ".join(sorted(kinds))} if kinds else {}
