"""Connections to an API server. Each is lent to one request at a time, so its user knows where it leads."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple
from urllib.parse import unquote, urlencode, urlsplit

import aiohttp
import aiohttp_socks
import msgspec
from yarl import URL

from dunnage.platforms.kubernetes.access.credentials import Credential
from dunnage.runtime.base.addresses import without_secrets
from dunnage.runtime.base.tasks import Interrupted, describe

_TIMEOUTS = aiohttp.ClientTimeout(sock_connect=10, sock_read=70)
_SOCKS_PORT = 1080
_OUTAGES = (
    aiohttp.ClientError,
    aiohttp_socks.ProxyError,
    aiohttp_socks.ProxyConnectionError,
    aiohttp_socks.ProxyTimeoutError,
    OSError,
    EOFError,
)


class Request(NamedTuple):
    method: str
    # The path is quoted already.
    path: str
    query: Mapping[str, str]
    body: object = None
    content_type: str = "application/json"


class NotConnected(Exception):
    """The request needs a new socket, and was not allowed to open one."""


class Connection:
    """Holds at most one socket, which is opened again when it is needed."""

    def __init__(self, credential: Credential) -> None:
        self.tls = credential.tls
        # Which cluster has answered on the present socket, and when. A new socket forgets it.
        self.identity: str | None = None
        self.identified_at = 0.0
        self._may_connect = True
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_create_start.append(self._before_connecting)
        socks = _socks_connector(credential)
        self._session = aiohttp.ClientSession(
            connector=socks or aiohttp.TCPConnector(ssl=credential.tls, use_dns_cache=False),
            proxy=None if socks else credential.proxy,
            timeout=_TIMEOUTS,
            cookie_jar=aiohttp.DummyCookieJar(),
            trace_configs=[tracing],
        )

    async def send(
        self, credential: Credential, request: Request, *, may_connect: bool = True
    ) -> aiohttp.ClientResponse:
        self._may_connect = may_connect
        url = URL(f"{credential.server}{request.path}?{urlencode(request.query)}", encoded=True)
        headers = [*credential.headers, ("Content-Type", request.content_type)]
        body = None if request.body is None else msgspec.json.encode(request.body)
        return await self._session.request(
            request.method, url, data=body, headers=headers, allow_redirects=False
        )

    async def close(self) -> None:
        await self._session.close()

    async def _before_connecting(self, *_: object) -> None:
        self.identity = None
        if not self._may_connect:
            raise NotConnected


def _socks_connector(credential: Credential) -> aiohttp.BaseConnector | None:
    proxy = urlsplit(credential.proxy or "")
    if proxy.scheme != "socks5":
        return None
    return aiohttp_socks.ProxyConnector(
        host=proxy.hostname or "",
        port=proxy.port or _SOCKS_PORT,
        username=proxy.username and unquote(proxy.username),
        password=proxy.password and unquote(proxy.password),
        rdns=True,
        ssl=credential.tls,
    )


class Pool:
    def __init__(self) -> None:
        self._all: set[Connection] = set()
        self._idle: list[Connection] = []

    @asynccontextmanager
    async def connection(self, credential: Credential) -> AsyncIterator[Connection]:
        """Lends a connection, and raises its outages as `Interrupted`."""
        while self._idle and self._idle[-1].tls is not credential.tls:
            self._all.discard(outdated := self._idle.pop())
            await outdated.close()
        self._all.add(connection := self._idle.pop() if self._idle else Connection(credential))
        try:
            yield connection
        except _OUTAGES as error:
            # The text of a response's error may quote the request's headers.
            cause = error.message if isinstance(error, aiohttp.ClientResponseError) else describe(error)
            way = f" through {without_secrets(credential.proxy)}" if credential.proxy else ""
            server = without_secrets(credential.server)
            raise Interrupted(f"cannot reach the API server at {server}{way}: {cause}") from None
        finally:
            if connection in self._all:
                self._idle.append(connection)

    async def close(self) -> None:
        connections, self._all, self._idle = self._all, set(), []
        for connection in connections:
            await connection.close()
