"""A fleet's streams, and acknowledged publishing in bursts."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar
from uuid import uuid4

from msgspec import Struct
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import NoRespondersError
from nats.js import api
from nats.js.errors import APIError, BadRequestError, BucketNotFoundError, NotFoundError
from nats.js.kv import KeyValue

from dunnage.runtime.tasks import OUTAGES, Interrupted
from dunnage_schemas import subjects
from dunnage_schemas.codec import decode

T = TypeVar("T")

ACK_SECONDS = 5
# A request that a cluster drops while it elects a leader is never answered, so it is soon made again.
API_SECONDS = 2
BURST = 256
DEAD_LETTERS_KEPT = 10_000
_NAME_IN_USE = 10058
_TOO_FEW_SERVERS = (10005, 10023, 10074)

Outgoing = tuple[str, bytes, dict[str, str] | None]


def stream_name(kind: str, fleet: str) -> str:
    return f"dunnage-{kind}-{fleet}"


def log_stream(fleet: str) -> api.StreamConfig:
    return api.StreamConfig(
        name=stream_name("log", fleet),
        subjects=[subjects.log(fleet)],
        discard=api.DiscardPolicy.NEW,
        duplicate_window=5,
        deny_delete=True,
    )


def other_streams(fleet: str) -> list[api.StreamConfig]:
    return [
        api.StreamConfig(
            name=stream_name("dead", fleet), subjects=[subjects.dead(fleet)], max_msgs=DEAD_LETTERS_KEPT
        ),
        # The description tells this inbox from an earlier one, whose sequences meant other events.
        api.StreamConfig(
            name=stream_name("in", fleet),
            description=uuid4().hex,
            subjects=[subjects.inbox(fleet)],
            discard=api.DiscardPolicy.NEW,
        ),
    ]


async def ensure_streams(nats: Client, fleet: str, replicas: int | None) -> None:
    """Create what is missing. A stream that exists keeps whatever settings an operator gave it."""
    check_open(fleet, await ensure_stream(nats, log_stream(fleet), replicas))
    for config in other_streams(fleet):
        await ensure_stream(nats, config, replicas)


def check_open(fleet: str, log: api.StreamConfig) -> None:
    if log.subjects == [restored_subject(fleet)]:
        raise Interrupted("the fleet is being restored; if that was broken off, run it again with --replace")


def restored_subject(fleet: str) -> str:
    """Where restored facts are stored, so that nothing that follows the log takes them for new orders."""
    return f"dunnage.restored.{fleet}"


async def ensure_stream(nats: Client, config: api.StreamConfig, replicas: int | None) -> api.StreamConfig:
    assert config.name
    jetstream = nats.jetstream(timeout=API_SECONDS)
    with suppress(NotFoundError):
        return (await jetstream.stream_info(config.name)).config
    try:
        await create_replicated(
            nats, replicas, lambda count: jetstream.add_stream(config.evolve(num_replicas=count))
        )
    except BadRequestError as error:
        if error.err_code != _NAME_IN_USE:
            raise
        return (await jetstream.stream_info(config.name)).config
    return config


async def open_bucket(
    nats: Client, name: str, life: float | None = None, replicas: int | None = None
) -> KeyValue:
    jetstream = nats.jetstream(timeout=API_SECONDS)
    try:
        return await jetstream.key_value(name)
    except BucketNotFoundError:
        return await create_replicated(
            nats,
            replicas,
            lambda count: jetstream.create_key_value(bucket=name, ttl=life, history=1, replicas=count),
        )


def is_clustered(nats: Client) -> bool:
    return bool(nats._server_info.get("cluster"))


async def create_replicated(nats: Client, replicas: int | None, create: Callable[[int], Awaitable[T]]) -> T:
    """Unless `replicas` is given, a cluster keeps three copies."""
    count = replicas or (3 if is_clustered(nats) else 1)
    try:
        return await create(count)
    except APIError as error:
        if count == 1 or error.err_code not in _TOO_FEW_SERVERS:
            raise
        raise Interrupted(
            f"NATS cannot keep {count} replicas ({error.description}); add servers, or set nats.replicas"
        ) from None


class _Refusal(Struct):
    description: str = ""


class _Ack(Struct):
    seq: int = 0
    error: _Refusal | None = None


_NO_STREAM = _Ack(error=_Refusal("no stream takes its subject"))


async def _publish_one(nats: Client, message: Outgoing) -> int:
    """Like a burst of one, but with no subscription of its own, which a cluster would have to spread."""
    subject, payload, headers = message
    try:
        ack = decode((await nats.request(subject, payload, API_SECONDS, headers=headers)).data, _Ack)
    except NoRespondersError:
        ack = _NO_STREAM
    except TimeoutError:
        raise Interrupted(f"NATS did not acknowledge a message within {API_SECONDS} s") from None
    if ack.error:
        raise Interrupted(f"NATS refused a message: {ack.error.description}")
    return ack.seq


async def publish_burst(nats: Client, messages: Sequence[Outgoing]) -> list[int]:
    """Send without waiting in between, and return the stored sequences. Raises `Interrupted` at any refusal.

    nats-py's `publish_async` is not used, because a refusal never reaches its future.
    """
    if len(messages) < 2:
        return [await _publish_one(nats, message) for message in messages]
    address, sequences = nats.new_inbox(), []
    outcome: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

    async def acknowledged(reply: Msg) -> None:
        ack = decode(reply.data, _Ack) if reply.data else _NO_STREAM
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
