"""The HTTP routes of every worker process: `/healthz`, `/readyz` and `/metrics`."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import uvicorn
from faststream.asgi import AsgiResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from dunnage.runtime.tasks import alongside

# Gives the reason why the process is not ready, if it is not.
Probe = Callable[[], Awaitable[str | None]]


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the application's."""
        yield


@asynccontextmanager
async def serving(listener: socket.socket, unready: Probe) -> AsyncIterator[None]:
    async def application(scope: Any, receive: Any, send: Any) -> None:
        status, body, content_type = 200, b"ok\n", "text/plain; charset=utf-8"
        if scope["path"] == "/metrics":
            body, content_type = generate_latest(), CONTENT_TYPE_LATEST
        elif scope["path"] == "/readyz":
            if reason := await unready():
                status, body = 503, f"{reason}\n".encode()
        elif scope["path"] != "/healthz":
            status, body = 404, b"not found\n"
        await AsgiResponse(body, status, {"content-type": content_type})(scope, receive, send)

    server = _Server(
        uvicorn.Config(application, lifespan="off", ws="none", log_config=None, access_log=False)
    )
    async with alongside(server.serve([listener])):
        yield
