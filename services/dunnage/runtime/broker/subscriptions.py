"""FastStream subscribers that come and go while a process runs, for subjects with few messages.

FastStream spends about 200 µs on each message, so the inbox, the log and the proposals use nats-py directly.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from dunnage.runtime.base.tasks import OUTAGES

if TYPE_CHECKING:
    from faststream.nats import NatsBroker


@asynccontextmanager
async def subscribed(
    broker: "NatsBroker", subject: str, handler: Callable[[bytes], Awaitable[bytes | None]]
) -> AsyncIterator[None]:
    """While the block runs, pass each message's body to `handler`. Its result answers a request."""

    async def body(message: Any) -> Any:
        return message.body

    subscriber = broker.subscriber(subject, decoder=body, persistent=False)
    subscriber(handler)
    try:
        await subscriber.start()
        yield
    finally:
        with suppress(*OUTAGES):
            await subscriber.stop()
