"""A fleet's streams, and acknowledged publishing in bursts."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from uuid import uuid4

from msgspec import Struct
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext, api
from nats.js.errors import BadRequestError, NotFoundError

from dunnage.runtime.tasks import OUTAGES, Interrupted
from dunnage_schemas import subjects
from dunnage_schemas.codec import decode

ACK_SECONDS = 5
BURST = 256
DEAD_LETTERS_KEPT = 10_000
_NAME_IN_USE = 10058

Outgoing = tuple[str, bytes, dict[str, str] | None]


def stream_name(kind: str, fleet: str) -> str:
    return f"dunnage-{kind}-{fleet}"


async def ensure_streams(jetstream: JetStreamContext, fleet: str) -> None:
    """Create what is missing. A stream that exists keeps whatever limits an operator gave it."""
    refuse_when_full = api.DiscardPolicy.NEW
    for config in (
        api.StreamConfig(
            name=stream_name("log", fleet),
            subjects=[subjects.log(fleet)],
            discard=refuse_when_full,
            duplicate_window=5,
            deny_delete=True,
        ),
        api.StreamConfig(
            name=stream_name("dead", fleet),
            subjects=[subjects.dead(fleet)],
            max_msgs=DEAD_LETTERS_KEPT,
        ),
        # The description tells this inbox from an earlier one, whose sequences meant other events.
        api.StreamConfig(
            name=stream_name("in", fleet),
            description=uuid4().hex,
            subjects=[subjects.inbox(fleet)],
            discard=refuse_when_full,
        ),
    ):
        await ensure_stream(jetstream, config)


async def ensure_stream(jetstream: JetStreamContext, config: api.StreamConfig) -> None:
    assert config.name
    try:
        await jetstream.stream_info(config.name)
    except NotFoundError:
        try:
            await jetstream.add_stream(config)
        except BadRequestError as error:
            if error.err_code != _NAME_IN_USE:
                raise


class _Refusal(Struct):
    description: str = ""


class _Ack(Struct):
    seq: int = 0
    error: _Refusal | None = None


async def publish_burst(nats: Client, messages: Sequence[Outgoing]) -> list[int]:
    """Send without waiting in between, and return the stored sequences. Raises `Interrupted` at any refusal.

    nats-py's `publish_async` is not used, because a refusal never reaches its future.
    """
    if not messages:
        return []
    address, sequences = nats.new_inbox(), []
    outcome: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

    async def acknowledged(reply: Msg) -> None:
        ack = decode(reply.data, _Ack) if reply.data else _Ack(error=_Refusal("no stream takes its subject"))
        sequences.append(ack.seq)
        if (ack.error or len(sequences) == len(messages)) and not outcome.done():
            outcome.set_result(ack.error.description if ack.error else None)

    subscription = await nats.subscribe(address, cb=acknowledged)
    try:
        async with asyncio.timeout(ACK_SECONDS):
            for subject, payload, headers in messages:
                await nats.publish(subject, payload, reply=address, headers=headers)
            refusal = await outcome
    except TimeoutError:
        raise Interrupted(f"NATS did not acknowledge a message within {ACK_SECONDS} s") from None
    finally:
        with suppress(*OUTAGES):
            await subscription.unsubscribe()
    if refusal is not None:
        raise Interrupted(f"NATS refused a message: {refusal}")
    return sorted(sequences)
