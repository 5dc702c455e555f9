"""Reads a stream in order from a given sequence, and tells how far other programs have read it.

The reader keeps no position on the server: its consumer is private, unacknowledged and short-lived. It gives
every message once and in order, or raises `Interrupted`, after which its owner opens another from where it
stands. Requests for more are sent ahead, so a lone message is not held back to fill a batch.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from uuid import uuid4

from msgspec import Struct
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import NotFoundError

from dunnage.runtime.base.tasks import OUTAGES, Interrupted, wait
from dunnage.runtime.broker.streams import API_SECONDS, is_clustered
from dunnage_schemas.codec import decode

BATCH = 256
# The newer form of a delivery's reply subject starts with two more: a domain and an account.
_OLD_REPLY_TOKENS = 9
NAME_PREFIX = "dunnage-reader-"
# A cluster may put a consumer on a server that is down, so there one is soon asked for again.
_CLUSTER_WAITS = (0.3, 0.3, 0.3, 0.3, 0.6, 0.6, API_SECONDS)
# After this long without a message, the reader asks the server whether it has missed one.
IDLE_SECONDS = 1.0


def sequences(message: Msg) -> tuple[int, int]:
    """Return a message's stream sequence and consumer sequence, at a fifth of the cost of `metadata`."""
    tokens = message.reply.split(".")
    first = 5 if len(tokens) == _OLD_REPLY_TOKENS else 7
    return int(tokens[first]), int(tokens[first + 1])


class Reader:
    def __init__(self, nats: Client, stream: str, after: int, subject: str | None = None) -> None:
        """With `subject`, which may have wildcards, it gives only the messages that match."""
        # The last sequence given out.
        self.position = after
        # Set while messages are waiting. An owner with other things to wait for may set it too.
        self.arrived = asyncio.Event()
        self._nats, self._stream, self._subject = nats, stream, subject
        self._name, self._address = "", nats.new_inbox()
        self._waiting: list[Msg] = []
        self._asked = self._taken = 0
        self._checked_at = asyncio.get_running_loop().time()
        self._owed = 0

    @asynccontextmanager
    async def opened(self) -> AsyncIterator["Reader"]:
        await self._create()
        subscription = await self._nats.subscribe(self._address, cb=self._receive)
        try:
            await self._ask()
            yield self
        finally:
            with suppress(*OUTAGES):
                await subscription.unsubscribe()
                await self._delete()

    async def take(self, most: int = BATCH) -> list[Msg]:
        """The next messages. The list is empty if none came for a while, or if the owner set `arrived`."""
        if not self.arrived.is_set():
            await wait(self.arrived, IDLE_SECONDS)
        batch, self._waiting = self._waiting[:most], self._waiting[most:]
        if not self._waiting:
            self.arrived.clear()
        clock = asyncio.get_running_loop().time()
        if not batch:
            if clock - self._checked_at >= IDLE_SECONDS:
                await self._check()
                self._checked_at = clock
            return []
        self._checked_at = clock
        fresh = []
        for message in batch:
            self._taken += 1
            in_stream, delivered = sequences(message) if message.reply else (0, 0)
            if delivered != self._taken:
                raise Interrupted(f"the reading of {self._stream} was broken off")
            # The server starts early when asked for a sequence that it does not have yet.
            if in_stream > self.position:
                self.position = in_stream
                fresh.append(message)
        await self._ask()
        return fresh

    async def pending(self) -> bool:
        """Whether the stream has more than was given out."""
        info = await self._nats.jetstream(timeout=API_SECONDS).consumer_info(self._stream, self._name)
        return bool(info.num_pending or (info.delivered and info.delivered.consumer_seq > self._taken))

    async def _create(self) -> None:
        config = api.ConsumerConfig(
            deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=self.position + 1,
            filter_subject=self._subject,
            ack_policy=api.AckPolicy.NONE,
            inactive_threshold=30,
            mem_storage=True,
            num_replicas=1,
        )
        for seconds in _CLUSTER_WAITS if is_clustered(self._nats) else (API_SECONDS,):
            config.name = self._name = NAME_PREFIX + uuid4().hex
            with suppress(TimeoutError):
                await self._nats.jetstream(timeout=seconds).add_consumer(self._stream, config)
                return
            await self._delete()
        raise Interrupted(f"NATS does not answer for {self._stream}")

    async def _delete(self) -> None:
        await self._nats.publish(f"$JS.API.CONSUMER.DELETE.{self._stream}.{self._name}")

    async def _receive(self, message: Msg) -> None:
        self._waiting.append(message)
        self.arrived.set()

    async def _ask(self) -> None:
        while self._asked - self._taken <= BATCH:
            self._asked += BATCH
            subject = f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._name}"
            await self._nats.publish(subject, b'{"batch":%d}' % BATCH, reply=self._address)

    async def _check(self) -> None:
        """Fail if the consumer is gone, has lost our requests, or had sent more at the last check."""
        info = await self._nats.jetstream(timeout=API_SECONDS).consumer_info(self._stream, self._name)
        if not self._waiting and (self._owed > self._taken or (info.num_pending and not info.num_waiting)):
            raise Interrupted(f"messages of {self._stream} were lost on the way")
        self._owed = info.delivered.consumer_seq if info.delivered else 0


async def stored(nats: Client, stream: str) -> AsyncIterator[Msg]:
    """Yield the messages that a stream has now, less any that are removed meanwhile."""
    state = (await nats.jetstream(timeout=API_SECONDS).stream_info(stream)).state
    if not state.messages:
        return
    async with Reader(nats, stream, state.first_seq - 1).opened() as reader:
        while True:
            for message in (messages := await reader.take()):
                if message.metadata.sequence.stream <= state.last_seq:
                    yield message
            if reader.position >= state.last_seq or not (messages or await reader.pending()):
                return


class _Names(Struct):
    total: int = 0
    error: dict[str, Any] | None = None
    consumers: list[str] | None = None


async def foreign_consumers(nats: Client, stream: str) -> list[str]:
    """Name all consumers but our readers. A full listing would wait for those on a server that is down."""
    names: list[str] = []
    while True:
        offset = b'{"offset":%d}' % len(names)
        reply = await nats.request(f"$JS.API.CONSUMER.NAMES.{stream}", offset, API_SECONDS)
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
