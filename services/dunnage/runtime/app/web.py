"""A process's HTTP server: `/healthz`, `/readyz` and `/metrics`, and the routes of a worker that has some."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import uvicorn
from litestar import Litestar, Request, Response, Router, route
from litestar.exceptions import HTTPException
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from dunnage.runtime.base.tasks import Interrupted, task_group
from dunnage.runtime.base.telemetry import log

# A probe returns why the process is not ready, for one fleet or for all, and with or without Redis.
Probe = Callable[[str | None, bool], Awaitable[str | None]]
# This is longer than clients and proxies keep an idle connection, so none uses one as it is closed.
_IDLE_SECONDS = 75


class Certificate:
    """A certificate and its key, read again when their files change."""

    def __init__(self, chain: Path, key: Path) -> None:
        self._files = chain, key
        self._loaded: tuple[list[int], ssl.SSLContext] | None = None

    def context(self) -> ssl.SSLContext:
        """Return the TLS context.

        Raises `Interrupted` if the files are unusable and no earlier pair was loaded.
        """
        try:
            stamp = [path.stat().st_ctime_ns for path in self._files]
            if self._loaded is None or self._loaded[0] != stamp:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(*self._files, password="")
                context.sni_callback = lambda connection, *_: setattr(connection, "context", self.context())
                self._loaded = stamp, context
        except OSError as error:
            chain, key = self._files
            cause = f"cannot use the certificate {chain} with the key {key}: {error.strerror}"
            if self._loaded is None:
                raise Interrupted(cause) from None
            log.warning("the earlier certificate stays in use", cause=cause)
        return self._loaded[1]


class Secure(NamedTuple):
    """A second socket, on which the same routes are served as HTTPS."""

    listener: socket.socket
    certificate: Certificate


class Site(NamedTuple):
    """The HTTP routes of a worker."""

    routes: Callable[[], Router]
    secure: Secure | None = None


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the application, which uvicorn would otherwise take over."""
        yield


def _health(unready: Probe) -> Router:
    @route("/healthz", http_method=["GET", "HEAD"], media_type="text/plain")
    async def healthy() -> str:
        return "ok\n"

    @route("/readyz", http_method=["GET", "HEAD"], media_type="text/plain")
    async def ready(request: Request[Any, Any, Any]) -> Response[str]:
        query = request.query_params
        reason = await unready(query.get("fleet") or None, query.get("redis") != "optional")
        return Response(f"{reason or 'ok'}\n", status_code=503 if reason else 200)

    @route("/metrics", http_method=["GET", "HEAD"])
    async def metrics() -> Response[bytes]:
        text = await asyncio.to_thread(generate_latest)
        return Response(text, headers={"content-type": CONTENT_TYPE_LATEST})

    return Router("/", route_handlers=[healthy, ready, metrics])


def _failure(request: Request[Any, Any, Any], error: Exception) -> Response[dict[str, str]]:
    if isinstance(error, HTTPException):
        return Response({"error": error.detail}, status_code=error.status_code, headers=error.headers)
    log.error("a request failed", path=request.scope["path"], exc_info=error)
    return Response({"error": "the request failed, and the log says why"}, status_code=500)


@asynccontextmanager
async def serving(listener: socket.socket, unready: Probe, site: Site | None = None) -> AsyncIterator[None]:
    application = Litestar(
        [_health(unready), *([site.routes()] if site else [])],
        exception_handlers={Exception: _failure},
        logging_config=None,
        openapi_config=None,
    )
    secure = [_serve(application, *site.secure)] if site and site.secure else []
    async with task_group(_serve(application, listener), *secure):
        yield


async def _serve(app: Litestar, listener: socket.socket, certificate: Certificate | None = None) -> None:
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_config=None, access_log=False, timeout_keep_alive=_IDLE_SECONDS
    )
    config.load()
    config.ssl = certificate.context() if certificate else None
    server = _Server(config)
    try:
        await server.serve([listener])
    finally:
        for accepting in getattr(server, "servers", ()):
            accepting.close()
