"""Sends requests to one API server.

Whatever goes wrong is raised as `Interrupted`: an `ApiError` if the server answered. A write may have taken
effect all the same, unless its error is an `ApiError` that is not `is_transient`.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from copy import copy
from time import monotonic
from typing import TypeVar

import msgspec

from dunnage.platforms.kubernetes.access.connections import Connection, NotConnected, Pool, Request, Response
from dunnage.platforms.kubernetes.access.credentials import Credential, Credentials
from dunnage.platforms.kubernetes.base.kinds import NAMESPACES, PODS, Kind
from dunnage.platforms.kubernetes.base.settings import Access
from dunnage.platforms.kubernetes.base.wire import Object, Pod, Unreadable, Wire
from dunnage.runtime.base.tasks import Interrupted
from dunnage_schemas.records import WorkloadRecord

W = TypeVar("W", bound=Object)
# A guard is given the identity of the cluster that answers, and raises `Interrupted` if it is wrong.
Guard = Callable[[str], None]

MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
OPERATIONS = "application/json-patch+json"

# The shipped roles may list namespaces, but not get one.
_IDENTITY = Request("GET", NAMESPACES.path(), {"fieldSelector": "metadata.name=kube-system"})
# A proxy that ends TLS can change its target under an open connection, so a busy one is asked again.
_IDENTITY_SECONDS = 10.0
_CONFLICT_TRIES = 20
# A stream that keeps up pauses after each read, so that its reader does not wake for every line.
_SMALL_CHUNK, _GATHER_SECONDS = 65_536, 0.02


class _Namespaces(Wire, frozen=True):
    items: tuple[Object, ...] = ()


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
            failure = msgspec.json.decode(body, type=_Status)
        except msgspec.DecodeError:
            failure = _Status()
        status = status or failure.code
        causes = [cause.message for cause in failure.details.causes if cause.message not in failure.message]
        return cls(status, " ".join([failure.message or f"the API server answered {status}", *causes])[:1000])

    @property
    def is_transient(self) -> bool:
        """Whether the request may succeed if it is repeated. After a 5xx, a write may have been committed."""
        return self.status in (401, 408, 429) or self.status >= 500


class Api:
    def __init__(self, access: Access, *, attended: bool = False) -> None:
        """With `attended`, a person runs a command, and a credential plug-in may use the terminal."""
        self._credentials, self._pool = Credentials(access, attended=attended), Pool()
        self._guard: Guard | None = None

    def guarded(self, guard: Guard) -> "Api":
        """Return a client on the same connections that sends only if `guard` accepts the cluster."""
        guarded = copy(self)
        guarded._guard = guard
        return guarded

    async def identity(self) -> str:
        """Return the uid of the namespace kube-system, which lasts as long as the cluster does."""
        return _identity_in(await self._read(_IDENTITY, None))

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

    async def pod_of(self, workload: WorkloadRecord) -> Pod | None:
        """Read a workload's pod. Returns None if that is gone, even if another pod has its name."""
        pod = await self.get(PODS, workload.name) if "/" in workload.name else None
        return pod if pod and pod.metadata.uid == workload.uid else None

    async def call(self, method: str, path: str, body: object = None, query: Mapping[str, str] = {}) -> bytes:
        return await self._read(Request(method, path, query, body), self._guard)

    async def patch(self, path: str, changes: object, style: str = MERGE) -> bytes:
        return await self._read(Request("PATCH", path, {}, changes, style), self._guard)

    async def rewrite(
        self, kind: Kind[W], key: str, patch_for: Callable[[W], object], subresource: str = ""
    ) -> bool:
        """Read and patch, again if someone else wrote in between. Returns whether anything was written.

        The patch must name the version that it read. A pod's is a strategic merge patch.
        """
        for _ in range(_CONFLICT_TRIES):
            found = await self.get(kind, key)
            if (patch := patch_for(found) if found else None) is None:
                return False
            try:
                await self.patch(kind.path(key, subresource), patch, STRATEGIC if kind is PODS else MERGE)
                return True
            except ApiError as error:
                if error.status not in (404, 409):
                    raise
        raise Interrupted(f"the {kind.name} {key} keeps being changed by others")

    @asynccontextmanager
    async def stream(self, path: str, query: Mapping[str, str]) -> AsyncIterator[AsyncIterator[list[bytes]]]:
        """Open a response, and yield its whole lines, as many at a time as have come."""

        async def lines(response: Response) -> AsyncIterator[list[bytes]]:
            rest = b""
            async for chunk in response.content.iter_any():
                *whole, rest = (rest + chunk).split(b"\n")
                yield whole
                if len(chunk) < _SMALL_CHUNK:
                    await asyncio.sleep(_GATHER_SECONDS)

        async with self._response(Request("GET", path, query), self._guard) as response:
            yield lines(response)

    async def close(self) -> None:
        await self._credentials.close()
        await self._pool.close()

    async def _read(self, request: Request, guard: Guard | None) -> bytes:
        async with self._response(request, guard) as response:
            return await response.content.read()

    @asynccontextmanager
    async def _response(self, request: Request, guard: Guard | None) -> AsyncIterator[Response]:
        for last_try in (False, True):
            credential = await self._credentials.get()
            async with self._pool.connection(credential) as connection:
                try:
                    response = await _send(connection, credential, request, guard)
                except ApiError as error:
                    if error.status == 401:
                        self._credentials.refuse(credential)
                    if last_try or error.status != 401:
                        raise
                else:
                    yield response
                    return


async def _send(
    connection: Connection, credential: Credential, request: Request, guard: Guard | None
) -> Response:
    """Send a request. A guarded one first asks a new connection which cluster it has reached."""
    if guard:
        if connection.identity and monotonic() - connection.identified_at < _IDENTITY_SECONDS:
            guard(connection.identity)
            with suppress(NotConnected):
                return await _accepted(await connection.send(credential, request, may_connect=False))
        connection.identity, connection.identified_at = await _identify(connection, credential), monotonic()
        guard(connection.identity)
    return await _accepted(await connection.send(credential, request))


async def _identify(connection: Connection, credential: Credential) -> str:
    try:
        response = await _accepted(await connection.send(credential, _IDENTITY))
        return _identity_in(await response.content.read())
    except ApiError as error:
        if error.status == 401:
            raise
        # The caller would take a 403 or a 404 for the answer to its own request.
        raise Interrupted(f"cannot tell which cluster this is: {error}") from None


async def _accepted(response: Response) -> Response:
    if response.status < 300:
        return response
    raise ApiError.of(await response.content.read(), response.status)


def _identity_in(listing: bytes) -> str:
    with suppress(msgspec.DecodeError):
        for namespace in msgspec.json.decode(listing, type=_Namespaces).items:
            if namespace.metadata.name == "kube-system" and namespace.metadata.uid:
                return namespace.metadata.uid
    raise Interrupted("cannot tell which cluster this is: the server lists no namespace kube-system")
