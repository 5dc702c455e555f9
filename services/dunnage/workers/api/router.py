"""Puts the api's routes together, with their guards and headers.

No request body is ever logged, since that of a platform's call may hold a user's token.
"""

import asyncio
from functools import lru_cache

from litestar import Router, get
from litestar.exceptions.http_exceptions import RequestEntityTooLarge

from dunnage.runtime.app.api_extension import ApiExtension, ApiHost
from dunnage.runtime.base.access import ApiSettings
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
            *extension.routes(
                ApiHost([guard.require_own_site_of_browser, guard.require_token], fleets.choose)
            ),
        ],
        exception_handlers={**FAILURES, RequestEntityTooLarge: lambda *_: reply(too_large, 413)},
        request_max_body_size=settings.max_body_bytes,
        response_headers=_HEADERS,
    )
