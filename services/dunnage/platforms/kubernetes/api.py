"""Requests to one API server, through the official client but with our own, quicker decoding.

Whatever goes wrong is raised as `Interrupted`: an `ApiError` if the server answered.
"""

import asyncio
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

import aiohttp
import msgspec
from kubernetes.aio.client import ApiClient

from dunnage.platforms.kubernetes import credentials
from dunnage.platforms.kubernetes.kinds import Kind
from dunnage.platforms.kubernetes.settings import Access
from dunnage.platforms.kubernetes.wire import Object, Unreadable, Wire
from dunnage.runtime.endpoints import without_secrets
from dunnage.runtime.tasks import Interrupted, describe
from dunnage.runtime.telemetry import log

W = TypeVar("W", bound=Object)

MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
OPERATIONS = "application/json-patch+json"

_RELOAD_SECONDS = 60.0
_PATIENT = aiohttp.ClientTimeout(sock_connect=10, sock_read=70)


class _Cause(Wire, frozen=True):
    message: str = ""


class _Details(Wire, frozen=True):
    causes: tuple[_Cause, ...] = ()


class _Status(Wire, frozen=True):
    code: int = 0
    message: str = ""
    details: _Details = _Details()


class ApiError(Interrupted):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @classmethod
    def of(cls, body: bytes, status: int = 0) -> "ApiError":
        try:
            told = msgspec.json.decode(body, type=_Status)
        except msgspec.DecodeError:
            told = _Status()
        status = status or told.code
        causes = [one.message for one in told.details.causes if one.message not in told.message]
        return cls(status, " ".join([told.message or f"the API server answered {status}", *causes])[:1000])

    @property
    def is_passing(self) -> bool:
        """Whether it says more about the server or our token than about the request."""
        return self.status in (401, 408, 429, 502, 503, 504)


class Api:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._client: ApiClient | None = None
        self._transport: object = None
        self._loaded_at = 0.0
        self._loading = asyncio.Lock()

    async def get(self, kind: Kind[W], key: str) -> W | None:
        try:
            found = kind.decode(await self.call("GET", kind.path(key)))
        except ApiError as error:
            if error.status == 404:
                return None
            raise
        if isinstance(found, Unreadable):
            raise Interrupted(f"the {kind.name} {key} cannot be read: {found.cause}")
        return found

    async def call(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = "application/json",
        query: Mapping[str, str] = {},
    ) -> bytes:
        async with self._response(method, path, body, content_type, query) as response:
            return await response.read()

    async def patch(self, path: str, changes: object, style: str = MERGE) -> None:
        await self.call("PATCH", path, changes, style)

    @asynccontextmanager
    async def stream(self, path: str, query: Mapping[str, str]) -> AsyncIterator[AsyncIterator[list[bytes]]]:
        """A response's whole lines, as many at a time as have come."""

        async def lines(response: aiohttp.ClientResponse) -> AsyncIterator[list[bytes]]:
            rest = b""
            async for chunk in response.content.iter_any():
                *whole, rest = (rest + chunk).split(b"\n")
                yield whole

        async with self._response("GET", path, None, "application/json", query) as response:
            yield lines(response)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()  # type: ignore[no-untyped-call]

    @asynccontextmanager
    async def _response(
        self, method: str, path: str, body: object, content_type: str, query: Mapping[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        clock = asyncio.get_running_loop().time
        fresh_since = clock() - _RELOAD_SECONDS
        for last_try in (False, True):
            client, sent_at = await self._connected(fresh_since), clock()
            request = await client.param_serialize(
                method,
                path,
                query_params=list(query.items()),
                header_params={"Accept": "application/json", "Content-Type": content_type},
                body=body,
                auth_settings=[credentials.TOKEN],
            )
            with _outages(client):
                async with (await client.call_api(*request, _request_timeout=_PATIENT)).response as response:
                    if response.status < 300:
                        yield response
                        return
                    if last_try or response.status != 401:
                        raise ApiError.of(await response.read(), response.status)
            fresh_since = sent_at

    async def _connected(self, fresh_since: float) -> ApiClient:
        async with self._loading:
            if self._client is None or self._loaded_at <= fresh_since:
                try:
                    await self._reload()
                except credentials.BadCredentials as error:
                    if self._client is None:
                        raise
                    log.warning("the last credentials stay in use", cause=str(error))
                self._loaded_at = asyncio.get_running_loop().time()
            assert self._client is not None
            return self._client

    async def _reload(self) -> None:
        configuration = await credentials.load(self._access)
        try:
            transport = credentials.transport(configuration)
            if self._client and transport == self._transport:
                self._client.configuration.api_key.update(configuration.api_key)
                return
            client = ApiClient(configuration)
        except (OSError, ssl.SSLError) as error:
            raise credentials.BadCredentials(f"a certificate or key cannot be used: {error}") from None
        client.user_agent = "dunnage"
        await self.close()
        self._client, self._transport = client, transport


@contextmanager
def _outages(client: ApiClient) -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError, TimeoutError) as error:
        host = without_secrets(client.configuration.host)
        # The text of a response's error may quote the request's headers.
        cause = error.message if isinstance(error, aiohttp.ClientResponseError) else describe(error)
        raise Interrupted(f"cannot reach the API server at {host}: {cause}") from None
