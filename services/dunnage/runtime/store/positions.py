"""Stores how far a worker has acted on a fleet's log, so that the next one goes on from there."""

from contextlib import suppress

from msgspec import DecodeError, Struct
from nats.aio.client import Client
from nats.js import api
from nats.js.errors import NotFoundError

from dunnage.runtime.broker.streams import API_SECONDS, ensure_stream, publish_burst
from dunnage_schemas.codec import decode, encode

_STREAM, _PREFIX = "dunnage-positions", "dunnage.position"
# A position that nobody renews goes after this long, so a fleet that is given up leaves nothing behind.
_LIFE_SECONDS = 7 * 24 * 3600


class Position(Struct, frozen=True):
    # The identity of the log.
    log: str
    # The facts after `start` are needed to understand the later ones. Those up to `done` have been acted on.
    start: int
    done: int


class StoredPosition:
    def __init__(self, nats: Client, fleet: str, name: str, replicas: int | None) -> None:
        self._nats, self._subject, self._replicas = nats, f"{_PREFIX}.{fleet}.{name}", replicas

    async def load(self) -> Position | None:
        """Call this before `save`, since it creates the stream."""
        config = api.StreamConfig(
            name=_STREAM, subjects=[f"{_PREFIX}.>"], max_msgs_per_subject=1, max_age=_LIFE_SECONDS
        )
        await ensure_stream(self._nats, config, self._replicas)
        with suppress(NotFoundError, DecodeError):
            stored = await self._nats.jetstream(timeout=API_SECONDS).get_last_msg(_STREAM, self._subject)
            return decode(stored.data or b"", Position)
        return None

    async def save(self, position: Position) -> None:
        await publish_burst(self._nats, [(self._subject, encode(position), None)])
