"""Decides who is answered: whoever has a token, if one is set, and never a web page of another site.

A browser lets any page send requests to a loopback port, and lets a page read the answers once its own name
resolves there. The first shows in the Origin and Sec-Fetch-Site headers, the second in Host.
"""

from collections.abc import Callable
from contextlib import suppress
from hmac import compare_digest
from typing import Any
from urllib.parse import urlsplit

from litestar.connection import ASGIConnection
from litestar.exceptions import NotAuthorizedException, PermissionDeniedException, ServiceUnavailableException
from litestar.handlers import BaseRouteHandler

from dunnage.runtime.base.access import ApiSettings, is_loopback
from dunnage.runtime.base.tasks import Interrupted
from dunnage.runtime.base.telemetry import log

Connection = ASGIConnection[Any, Any, Any, Any]


class Guard:
    """The `require_` methods are Litestar guards. They are coroutines so that they need no thread."""

    def __init__(self, settings: ApiSettings) -> None:
        self._settings = settings

    def may_read(self, connection: Connection) -> bool:
        read_token = self._settings.current_read_token
        return self._may_write(connection) or _has_token(connection, _current(read_token))

    def _may_write(self, connection: Connection) -> bool:
        token = _current(self._settings.current_token)
        return token is None or _has_token(connection, token)

    async def require_token(self, connection: Connection, _: BaseRouteHandler) -> None:
        if not self.may_read(connection):
            challenge = {"WWW-Authenticate": "Bearer"}
            raise NotAuthorizedException("give the api's bearer token", headers=challenge)
        if connection.scope.get("method") != "GET" and not self._may_write(connection):
            raise PermissionDeniedException("this token may only read")

    async def require_own_site(self, connection: Connection, _: BaseRouteHandler) -> None:
        headers, settings = connection.headers, self._settings
        host, origin = headers.get("host", ""), headers.get("origin")
        foreign = origin is not None and origin.partition("://")[2].lower() != host.lower()
        if foreign or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise PermissionDeniedException("a page of another origin may not use this api")
        if not (settings.token or settings.token_file or settings.open is True or _names_loopback(host)):
            raise PermissionDeniedException(
                "with no token, this api answers only as localhost or a loopback address: "
                "set api.tokenFile, or opt out with api.open: true"
            )

    async def require_own_site_of_browser(self, connection: Connection, handler: BaseRouteHandler) -> None:
        """Lets programs POST under any host name. A browser's POST always has an Origin, and is checked."""
        if "origin" in connection.headers:
            await self.require_own_site(connection, handler)


def _current(token: Callable[[], bytes | None]) -> bytes | None:
    try:
        return token()
    except Interrupted as error:
        log.error("the api refuses a request", cause=str(error))
        raise ServiceUnavailableException("the api cannot read its token") from None


def _has_token(connection: Connection, token: bytes | None) -> bool:
    scheme, _, given = connection.headers.get("authorization", "").partition(" ")
    is_bearer = scheme.lower() == "bearer"
    return bool(token and is_bearer and compare_digest(given.strip().encode("latin-1"), token))


def _names_loopback(host: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    return False
