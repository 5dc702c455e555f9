"""Connections to an API server. Each is lent to one request at a time, so its user knows where it leads.

aiohttp opens the sockets, and writes and parses the messages. Its sessions are not used, since they cost more
than all of that, and hide which socket a request gets. The parts that are used may change in a minor release.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple
from urllib.parse import unquote, urlencode, urlsplit

import aiohttp
import aiohttp_socks
import msgspec
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError, StreamWriter
from multidict import CIMultiDict
from yarl import URL

from dunnage.platforms.kubernetes.access.credentials import Credential
from dunnage.runtime.base.addresses import without_secrets
from dunnage.runtime.base.tasks import Interrupted, describe

_TIMEOUTS = aiohttp.ClientTimeout(sock_connect=10, sock_read=70)
# A socket that has been idle for longer may have been dropped silently on the way.
_IDLE_SECONDS = 15.0
_IDEMPOTENT = ("GET", "PUT", "DELETE")
_OF_ADDRESS = ("Host", "Authorization", "Proxy-Authorization")
_SOCKS_PORT = 1080
_BAD_ANSWERS = (aiohttp.ClientResponseError, HttpProcessingError)
_OUTAGES = (
    aiohttp.ClientError,
    HttpProcessingError,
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


class Response(NamedTuple):
    status: int
    # The connection serves another request only if this is read to its end.
    content: aiohttp.StreamReader


class Connection:
    """Holds at most one socket, which is opened again when it is needed."""

    def __init__(self, credential: Credential) -> None:
        self.tls = credential.tls
        # Which cluster has answered on the present socket, and when. A new socket forgets it.
        self.identity: str | None = None
        self.identified_at = 0.0
        socks = _socks_connector(credential)
        self._connector = socks or aiohttp.TCPConnector(ssl=credential.tls, use_dns_cache=False)
        self._proxy = URL(credential.proxy) if credential.proxy and not socks else None
        self._socket: aiohttp.connector.Connection | None = None
        self._loop, self._used_at = asyncio.get_running_loop(), 0.0
        # What each request's target starts with, and the headers that follow from the server's address.
        self._prefix, self._headers = "", list[tuple[str, str]]()

    async def send(self, credential: Credential, request: Request, *, may_connect: bool = True) -> Response:
        if (protocol := self._reusable()) is not None:
            try:
                return await self._exchange(protocol, credential, request)
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                # The server may have closed the idle socket at that very moment.
                if request.method not in _IDEMPOTENT:
                    raise
        self._disconnect()
        if not may_connect:
            raise NotConnected
        return await self._exchange(await self._connect(credential), credential, request)

    def release(self) -> None:
        """Call when the last response is no longer read."""
        if self._reusable() is None:
            self._disconnect()

    async def close(self) -> None:
        self._disconnect()
        await self._connector.close()

    def _reusable(self) -> ResponseHandler | None:
        protocol = self._socket.protocol if self._socket else None
        if protocol is None or protocol.should_close or not protocol.is_connected():
            return None
        return protocol if self._loop.time() - self._used_at < _IDLE_SECONDS else None

    def _disconnect(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = self.identity = None

    async def _connect(self, credential: Credential) -> ResponseHandler:
        server = URL(credential.server, encoded=True)
        opening = aiohttp.ClientRequest("GET", server, proxy=self._proxy, loop=self._loop)
        self._socket = await self._connector.connect(opening, [], _TIMEOUTS)
        # A proxy is told the whole address, unless it only passes TLS on.
        is_forwarded = self._proxy and not opening.is_ssl()
        self._prefix = (str(server.origin()) if is_forwarded else "") + server.raw_path.rstrip("/")
        self._headers = [(name, opening.headers[name]) for name in _OF_ADDRESS if name in opening.headers]
        protocol, self._used_at = self._socket.protocol, self._loop.time()
        assert protocol is not None
        protocol.set_response_params(read_until_eof=True, read_timeout=_TIMEOUTS.sock_read)
        return protocol

    async def _exchange(
        self, protocol: ResponseHandler, credential: Credential, request: Request
    ) -> Response:
        body = b"" if request.body is None else msgspec.json.encode(request.body)
        headers = CIMultiDict(self._headers)
        headers.extend(credential.headers)
        headers["Content-Type"], headers["Content-Length"] = request.content_type, str(len(body))
        target = self._prefix + request.path + (f"?{urlencode(request.query)}" if request.query else "")
        try:
            writer = StreamWriter(protocol, self._loop)
            await writer.write_headers(f"{request.method} {target} HTTP/1.1", headers)
            protocol.start_timeout()
            await writer.write_eof(body)
            message, content = await protocol.read()
            while message.code < 200:
                message, content = await protocol.read()
        except BaseException:
            # The answer may still come, and would pass for the next request's.
            self._disconnect()
            raise
        self._used_at = self._loop.time()
        return Response(message.code, content)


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
            cause = error.message if isinstance(error, _BAD_ANSWERS) else describe(error)
            way = f" through {without_secrets(credential.proxy)}" if credential.proxy else ""
            server = without_secrets(credential.server)
            raise Interrupted(f"cannot reach the API server at {server}{way}: {cause}") from None
        finally:
            connection.release()
            if connection in self._all:
                self._idle.append(connection)

    async def close(self) -> None:
        connections, self._all, self._idle = self._all, set(), []
        for connection in connections:
            await connection.close()
