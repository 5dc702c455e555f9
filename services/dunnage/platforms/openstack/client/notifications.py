"""Receives Nova's versioned notifications.

A notification only makes the watcher read the API, and its content is not believed. Notifications get lost,
arrive out of order, and at the end of a live migration still name the host that was left.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal

import aio_pika
import msgspec
from aio_pika.abc import AbstractIncomingMessage, AbstractQueue

from dunnage.files.text import read_secret
from dunnage.platforms.openstack.base.errors import CloudError
from dunnage.platforms.openstack.base.settings import Broker, broker_origin
from dunnage.runtime.base.backoff import Backoff
from dunnage.runtime.base.tasks import describe
from dunnage.runtime.base.telemetry import log

Topic = Literal["servers", "hosts"]
_TOPICS: dict[str, Topic] = {
    "instance": "servers",
    "compute_task": "servers",
    "service": "hosts",
    "aggregate": "hosts",
}
_CONNECT_SECONDS = 10
# The queue is Dunnage's own and ends with its connection, so it takes nothing from others and cannot pile up.
_QUEUE = {"x-max-length": 1000}

# Each failure is reported here, once, in place of their stack traces at every try.
for _library in ("aiormq", "aio_pika"):
    logging.getLogger(_library).setLevel(logging.CRITICAL)


class _Notification(msgspec.Struct):
    event_type: str = ""
    # The message proper, as JSON text, in the envelope of the `messagingv2` driver.
    wrapped: str | None = msgspec.field(name="oslo.message", default=None)


def topic_of(body: bytes) -> Topic | None:
    """What a notification says has changed, if it is anything that Dunnage reads."""
    try:
        notification = msgspec.json.decode(body, type=_Notification)
        if notification.wrapped:
            notification = msgspec.json.decode(notification.wrapped, type=_Notification)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    event = notification.event_type
    return None if event.endswith((".start", ".exists")) else _TOPICS.get(event.partition(".")[0])


@asynccontextmanager
async def subscription(broker: Broker) -> AsyncIterator[AbstractQueue]:
    try:
        url = broker.url or (await asyncio.to_thread(read_secret, broker.url_file or "")).strip()
        origin = broker_origin(url)
    except (OSError, ValueError) as error:
        raise CloudError(f"cannot use {broker.url_file} for notifications: {describe(error)}") from None
    try:
        async with await aio_pika.connect(url, timeout=_CONNECT_SECONDS) as connection:
            channel = await connection.channel()
            queue = await channel.declare_queue(exclusive=True, arguments={**_QUEUE})
            await queue.bind(broker.exchange, f"{broker.topic}.*")
            yield queue
    except (aio_pika.AMQPException, OSError, RuntimeError) as error:
        raise CloudError(f"no notifications from {origin}: {describe(error)}") from None


async def listen(broker: Broker, notify: Callable[[Topic], None]) -> None:
    """Pass on each notification's topic, for ever. While the broker is away, the watcher only polls."""

    async def take(message: AbstractIncomingMessage) -> None:
        if topic := topic_of(message.body):
            notify(topic)

    backoff = Backoff(5.0, 5.0)
    while True:
        try:
            async with subscription(broker) as queue:
                await queue.consume(take, no_ack=True)
                log.info("Nova's notifications are being received")
                backoff.reset()
                notify("hosts")
                with suppress(aio_pika.AMQPException):
                    await queue.channel.closed()
                raise ConnectionError("the connection was closed")
        except CloudError as error:
            if backoff.is_new(str(error)):
                log.warning("Nova's notifications are interrupted", cause=str(error))
        await asyncio.sleep(backoff.next_pause())
