"""The api's routes. No body is ever logged, since Nova's holds a user's token."""

import asyncio
from collections.abc import Mapping
from hmac import compare_digest
from typing import Any

from litestar import Request, Response, Router, post, route
from litestar.connection import ASGIConnection
from litestar.exceptions import (
    MethodNotAllowedException,
    NotAuthorizedException,
    NotFoundException,
    ServiceUnavailableException,
)
from litestar.exceptions.http_exceptions import RequestEntityTooLarge
from litestar.handlers import BaseRouteHandler

from dunnage.platforms.openstack.cortex.admission import review
from dunnage.platforms.openstack.cortex.request import ROUTE, Malformed, read_request
from dunnage.runtime.access import ApiSettings
from dunnage.runtime.tasks import OUTAGES, Interrupted, describe
from dunnage.runtime.telemetry import OFFERS, log
from dunnage.workers.api.advisor import Advisor

_Request = Request[Any, Any, Any]


def routes(settings: ApiSettings, advisors: Mapping[str, Advisor | None]) -> Router:
    """`advisors` has a key for each fleet, and None until that fleet's worker has started."""

    def authorized(connection: ASGIConnection[Any, Any, Any, Any], _: BaseRouteHandler) -> None:
        try:
            token = settings.current_token()
        except Interrupted as error:
            log.error("the api refuses every request", cause=str(error))
            raise ServiceUnavailableException("the api cannot read its token") from None
        scheme, _space, given = connection.headers.get("authorization", "").partition(" ")
        valid = scheme.lower() == "bearer" and compare_digest(given.strip().encode("latin-1"), token or b"")
        if token is not None and not (token and valid):
            raise NotAuthorizedException(
                "give the api's bearer token", headers={"WWW-Authenticate": "Bearer"}
            )

    def chosen(request: _Request) -> str:
        fleet: str | None = request.query_params.get("fleet")
        if not fleet and len(advisors) > 1:
            raise Malformed("fleet", f"there are several; choose one with ?fleet=: {', '.join(advisors)}")
        if fleet and fleet not in advisors:
            raise NotFoundException(f"this api serves no fleet {fleet!r:.80}")
        return fleet or next(iter(advisors))

    # Litestar would answer OPTIONS by itself.
    @route(ROUTE, http_method=["POST", "OPTIONS"], status_code=200, guards=[authorized])
    async def external(request: _Request) -> Response[dict[str, list[str]]]:
        if request.method != "POST":
            raise MethodNotAllowedException(headers={"Allow": "POST"})
        fleet = chosen(request)
        body = await request.body()
        try:
            asked = read_request(body)
            if (advisor := advisors[fleet]) is None:
                raise Interrupted("the api is starting")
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
    async def admit(request: _Request) -> dict[str, Any]:
        return await asyncio.to_thread(review, await request.body())

    def malformed(_: _Request, error: Malformed) -> Response[dict[str, str]]:
        return Response({"error": str(error), "field": error.field}, status_code=400)

    def too_large(_request: _Request, _: RequestEntityTooLarge) -> Response[dict[str, str]]:
        cause = f"the body is larger than api.maxBodyBytes, which is {settings.max_body_bytes}"
        return Response({"error": cause}, status_code=413)

    return Router(
        "/",
        route_handlers=[external, admit],
        exception_handlers={Malformed: malformed, RequestEntityTooLarge: too_large},
        request_max_body_size=settings.max_body_bytes,
    )
