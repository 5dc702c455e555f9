"""Publishing as another system would, with plain nats-py."""

import asyncio
from collections.abc import Iterable
from datetime import datetime

from nats.aio.client import Client

from dunnage_schemas import subjects
from dunnage_schemas.base import Schema
from dunnage_schemas.inbound import TYPE_OF, encode_event

FLEET = "default"
IN_FLIGHT = 256
_LOG = f"dunnage-log-{FLEET}"


def events(reports: Iterable[Schema]) -> Iterable[tuple[str, bytes]]:
    return ((subjects.inbox(FLEET, TYPE_OF[type(report)]), encode_event(report)) for report in reports)


async def publish(nats: Client, messages: Iterable[tuple[str, bytes]]) -> None:
    """Return once all are acknowledged."""
    jetstream = nats.jetstream(publish_async_max_pending=IN_FLIGHT)
    for subject, payload in messages:
        await jetstream.publish_async(subject, payload)
    await jetstream.publish_async_completed()


async def count_logged(nats: Client, *types: str) -> int:
    counts = (await nats.jetstream(timeout=60).stream_info(_LOG, subjects.log(FLEET))).state.subjects or {}
    return sum(counts.get(subjects.log(FLEET, one), 0) for one in types)


async def logged(nats: Client, count: int, *types: str) -> datetime:
    """Wait until the log has so many facts of these types, and return when its last was stored."""
    while await count_logged(nats, *types) < count:
        await asyncio.sleep(0.2)
    last = await nats.jetstream().get_last_msg(_LOG, subjects.log(FLEET))
    assert last.time is not None
    return last.time
