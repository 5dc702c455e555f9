"""The api worker: the routes under `/v1` with their guards, their OpenAPI document, and the dashboard.

It may import the runtime and the layers below it. A platform adds its own routes as an `ApiExtension`.
No request body is ever logged, since that of a platform's call may hold a user's token.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Protocol

from litestar import Router, get, types
from litestar.exceptions.http_exceptions import RequestEntityTooLarge
from litestar.handlers import HTTPRouteHandler

from dunnage.runtime.app.application import Worker
from dunnage.runtime.app.web import Secure, Site
from dunnage.runtime.base.access import ApiSettings
from dunnage.runtime.fleet.context import FleetContext
from dunnage.workers.api import dashboard, openapi, publishing, reading
from dunnage.workers.api.fleets import ServedFleets
from dunnage.workers.api.guard import Guard
from dunnage.workers.api.replies import FAILURES, Reply, reply
from dunnage_schemas.codec import encode

_ROUTES = [*reading.ROUTES, publishing.publish]
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class ApiExtension(Protocol):
    """What a platform adds to the api. Neither imports the other, so the command line joins them."""

    def routes(
        self, guards: Sequence[types.Guard], choose: Callable[[str | None], str]
    ) -> list[HTTPRouteHandler]:
        """Returns one set of routes for all fleets. One that reads or changes a fleet must have the guards.

        `choose` turns the parameter `fleet` into a served fleet's name, or raises the api's refusal.
        """

    async def run(self, context: FleetContext) -> None:
        """Does the background work for one fleet. After an error it is called again."""


@lru_cache(maxsize=1)
def openapi_document() -> bytes:
    return encode(openapi.document(_ROUTES))


@get("/openapi.json")
async def _serve_document() -> Reply:
    return reply(await asyncio.to_thread(openapi_document))


def build_router(settings: ApiSettings, fleets: ServedFleets, extension: ApiExtension) -> Router:
    guard = Guard(settings)
    public = [route.handler(fleets) for route in _ROUTES]
    too_large = {"error": f"the body is larger than api.maxBodyBytes, which is {settings.max_body_bytes}"}
    return Router(
        "/",
        route_handlers=[
            Router("/", route_handlers=public, guards=[guard.require_own_site, guard.require_token]),
            _serve_document,
            *dashboard.handlers(fleets, guard),
            *extension.routes([guard.require_own_site_of_browser, guard.require_token], fleets.choose),
        ],
        exception_handlers={**FAILURES, RequestEntityTooLarge: lambda *_: reply(too_large, 413)},
        request_max_body_size=settings.max_body_bytes,
        response_headers=_HEADERS,
    )


def worker(
    settings: ApiSettings, fleet_names: Iterable[str], secure: Secure | None, extension: ApiExtension
) -> Worker:
    fleets = ServedFleets(fleet_names)

    async def run(context: FleetContext) -> None:
        fleets.start(context.fleet)
        await extension.run(context)

    return Worker(run, site=Site(partial(build_router, settings, fleets, extension), secure))
