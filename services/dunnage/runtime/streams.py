"""A fleet's streams, and acknowledged publishing in bursts."""

import asyncio
from collections.abc import Iterable
from uuid import uuid4

from nats.js import JetStreamContext, api
from nats.js.errors import BadRequestError, NotFoundError

from dunnage_schemas import subjects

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


async def publish_burst(jetstream: JetStreamContext, messages: Iterable[Outgoing]) -> list[api.PubAck]:
    """Send without waiting in between, then wait for every acknowledgement or raise the first error."""
    futures: list[asyncio.Future[api.PubAck]] = []
    try:
        async with asyncio.timeout(ACK_SECONDS):
            for subject, payload, headers in messages:
                futures.append(await jetstream.publish_async(subject, payload, headers=headers))
            return [await future for future in futures]
    finally:
        for future in futures:
            if not future.cancel() and not future.cancelled():
                future.exception()
