"""Tells how far other programs have read a stream, through their durable consumers."""

from typing import Any

from msgspec import Struct
from nats.aio.client import Client
from nats.js import api
from nats.js.errors import NotFoundError

from dunnage.runtime.base.tasks import Interrupted
from dunnage.runtime.broker.reader import NAME_PREFIX
from dunnage.runtime.broker.streams import API_SECONDS
from dunnage_schemas.codec import decode


class _Names(Struct):
    total: int = 0
    error: dict[str, Any] | None = None
    consumers: list[str] | None = None


async def foreign_consumers(nats: Client, stream: str) -> list[str]:
    """Name all consumers but our readers. A full listing would wait for those on a server that is down."""
    names: list[str] = []
    while True:
        reply = await nats.request(
            f"$JS.API.CONSUMER.NAMES.{stream}", b'{"offset":%d}' % len(names), API_SECONDS
        )
        if (page := decode(reply.data, _Names)).error:
            raise Interrupted(f"NATS does not list the consumers of {stream}")
        names += page.consumers or ()
        if not page.consumers or len(names) >= page.total:
            return [name for name in names if not name.startswith(NAME_PREFIX)]


async def durable_consumers(nats: Client, stream: str) -> dict[str, api.ConsumerInfo | None]:
    """Describe the durable consumers by name. A consumer that does not answer is given as None."""
    found: dict[str, api.ConsumerInfo | None] = {}
    for name in await foreign_consumers(nats, stream):
        try:
            consumer = await nats.jetstream(timeout=API_SECONDS).consumer_info(stream, name)
        except NotFoundError:
            continue
        except TimeoutError:
            found[name] = None
        else:
            if consumer.config.durable_name:
                found[name] = consumer
    return found


async def last_delivered(nats: Client, stream: str) -> tuple[int, str]:
    """Return the highest sequence that a durable consumer was given, and that consumer's name."""
    delivered = (
        (consumer.delivered.stream_seq, name)
        for name, consumer in (await durable_consumers(nats, stream)).items()
        if consumer and consumer.delivered and consumer.delivered.consumer_seq
    )
    return max(delivered, default=(0, ""))
