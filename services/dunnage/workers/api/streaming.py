"""Sends replies that are too large to hold in memory, in chunks as fast as the client reads them."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from litestar.response import Stream
from msgspec.structs import asdict

from dunnage.files.writing import write_fleet
from dunnage.workers.api.pacing import Pacer
from dunnage.workers.api.replies import JSON_TYPE
from dunnage_schemas.codec import encode
from dunnage_schemas.fleetfile import FleetFile

_CHUNK_BYTES = 2**16


def streamed(chunks: AsyncIterator[bytes], headers: dict[str, str]) -> Stream:
    return Stream(chunks, media_type=JSON_TYPE, headers=headers)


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
