"""JSON replies, and the status that each kind of failure gets.

A reply that is too large to hold in memory is sent in chunks, as fast as the client reads them.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from litestar import Response
from litestar.types import ExceptionHandlersMap
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict

from dunnage.files.errors import BadValue
from dunnage.files.writing import write_fleet
from dunnage.runtime.base.tasks import OUTAGES, describe
from dunnage.workers.api.fleets import FleetNotNamed
from dunnage.workers.api.pacing import Pacer
from dunnage_schemas.codec import encode
from dunnage_schemas.fleetfile import FleetFile

Reply = Response[bytes]

JSON_TYPE = "application/json"
EVENT_TYPE = "application/cloudevents+json"
BATCH_TYPE = "application/cloudevents-batch+json"
_CHUNK_BYTES = 2**16


class Failure(Struct):
    """400 bad input, 401 no valid token, 403 another origin or host, 404 no such fleet or workload,
    413 too large, 415 another content type, 503 try again.

    `field` is the parameter at fault, and `index` the place of the event at fault, from 0.
    `stored` says how many of the first events are known to be stored.
    """

    error: str
    field: str | UnsetType = UNSET
    index: int | UnsetType = UNSET
    stored: int | UnsetType = UNSET


def reply(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Reply:
    """A `value` that is bytes is taken to be JSON already."""
    body = value if isinstance(value, bytes) else encode(value)
    return Response(body, status_code=status, media_type=JSON_TYPE, headers=headers)


def unavailable(error: BaseException, stored: int | UnsetType = UNSET) -> Reply:
    return reply(Failure(describe(error), stored=stored), 503, {"Retry-After": "1"})


FAILURES: ExceptionHandlersMap = {
    FleetNotNamed: lambda _, error: reply(Failure(str(error), field="fleet"), 400),
    BadValue: lambda _, error: reply(Failure(str(error)), 400),
    **dict.fromkeys(OUTAGES, lambda _, error: unavailable(error)),
}


async def array_in_chunks(items: Iterable[object], pacer: Pacer) -> AsyncIterator[bytes]:
    chunk, comma = bytearray(b"["), b""
    async for item in pacer.over(items):
        chunk += comma + encode(item)
        comma = b","
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk + b"]")


async def file_in_chunks(fleet: FleetFile, pacer: Pacer) -> AsyncIterator[bytes]:
    """Yields the same JSON as `write_fleet`, by writing a small file for each slice and joining them."""

    async def lines(section: str, value: Any) -> list[bytes]:
        """Returns the lines of one section, with its opening and its closing line."""
        text = await asyncio.to_thread(write_fleet, FleetFile(**{section: value}), "json")
        return text.encode().split(b"\n")[1:-2]

    before = b"{\n"
    for section, value in asdict(fleet).items():
        if not value:
            continue
        if isinstance(value, tuple):
            last = b""
            async for chunk in pacer.slices(value):
                first, *contents, end = await lines(section, tuple(chunk))
                yield (b",\n" if last else before + first + b"\n") + b"\n".join(contents)
                last = b"\n" + end
            yield last
        else:
            yield before + b"\n".join(await lines(section, value))
        before = b",\n"
    yield b"{}\n" if before == b"{\n" else b"\n}\n"
