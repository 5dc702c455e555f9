"""A fleet's inbox: publishing to it, and reading its events."""

import json
import re
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from difflib import get_close_matches
from hashlib import sha256
from typing import NamedTuple

from msgspec import DecodeError, ValidationError
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import NotFoundError

from dunnage.engine.rules import Invalid
from dunnage.runtime.broker.reader import Reader
from dunnage.runtime.broker.streams import BURST, NotStored, Outgoing, publish_burst, stream_name
from dunnage.runtime.store.cloud_events import single_events
from dunnage_schemas import subjects
from dunnage_schemas.base import Schema, with_zone
from dunnage_schemas.codec import convert, decode, encode
from dunnage_schemas.inbound import INBOUND, MAX_BATCH, MAX_EVENT, TYPE_OF, InboundEvent, encode_event
from dunnage_schemas.limits import TOO_DEEP, excess, is_too_deep
from dunnage_schemas.records import Explanation

_ASKING = "Dunnage-Asking"
_DECISION = "Dunnage-Decision"
# JetStream takes 64 KiB of headers.
_MAX_DECISION = 16_384
# The client reads a message's time in two ways, which round differently.
ROUNDING = timedelta(microseconds=10)
# A batch of fewer events costs NATS more than it saves.
_SMALLEST_BATCH = 8
_LISTINGS = ("sync.listed", "sync.finished")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class Parsed(NamedTuple):
    data: Schema
    # This is a digest of the event's source and id, if it has both.
    receipt: str | None
    time: datetime | None
    traceparent: str | None
    # The data as it was written.
    written: bytes


class Judged(NamedTuple):
    """Names a judged event. Its time tells it from a later event that gets the same sequence after a loss."""

    sequence: int
    at: datetime

    def __str__(self) -> str:
        return f"{self.sequence} {self.at.isoformat()}"

    @classmethod
    def of(cls, message: Msg) -> "Judged":
        return cls(message.metadata.sequence.stream, message.metadata.timestamp)

    @classmethod
    def parse(cls, text: str) -> "Judged | None":
        sequence, _, at = text.partition(" ")
        with suppress(ValueError):
            return cls(int(sequence), datetime.fromisoformat(at))
        return None


def parse_event(event_type: str, payload: bytes) -> Parsed:
    """Read an event that was published as `event_type`. Raises `Invalid` with the cause."""
    if payload[:64].lstrip().startswith(b"["):
        raise Invalid(f"not a CloudEvent in JSON, nor a batch of at most {MAX_BATCH:,} of them")
    if event_type == subjects.BATCH:
        raise Invalid(
            f"this subject takes a JSON array of events, each with a known type: {_type_fault(payload)}"
        )
    if event_type not in INBOUND:
        near = get_close_matches(event_type, INBOUND, 1)
        hint = f"; did you mean {near[0]!r}?" if near else ""
        raise Invalid(f"unknown event type {event_type!r:.100}{hint}")
    if len(payload) > MAX_EVENT and event_type not in _LISTINGS:
        raise Invalid(f"the event is too large: {len(payload)} bytes, and the limit is {MAX_EVENT}")
    if is_too_deep(payload):
        raise Invalid(f"the event is {TOO_DEEP}")
    try:
        event = decode(payload, InboundEvent)
    except DecodeError as error:
        raise Invalid(f"not a CloudEvent in JSON: {error}") from None
    if event.type != event_type:
        raise Invalid(f"the event's type is {event.type!r}, but its subject takes {event_type!r}")
    if is_too_deep(written := event.data_base64 or b""):
        raise Invalid(f"the event is {TOO_DEEP}")
    written = written or bytes(event.data)
    # An empty policy is a valid one, so leaving it out by mistake would switch everything off.
    absent = written.strip() in (b"", b"null")
    if absent and event_type == "policy.changed":
        raise Invalid("the event has no data")
    try:
        data = _lenient(written := b"{}" if absent else written, INBOUND[event_type])
    except DecodeError as error:
        raise Invalid(f"bad data for {event_type}: {error}".replace("`$", "`$.data")) from None
    if found := excess(data, written if event.data_base64 else payload):
        raise Invalid(f"bad data for {event_type}: {found[1]} - at `$.data{found[0]}`")
    receipt = sha256(encode((event.source, event.id))).hexdigest()[:32] if event.source and event.id else None
    is_traced = isinstance(event.traceparent, str) and _TRACEPARENT.fullmatch(event.traceparent)
    return Parsed(
        data, receipt, with_zone(event.time), str(event.traceparent) if is_traced else None, written
    )


def _type_fault(payload: bytes) -> str:
    try:
        return f"it got one of the type {decode(payload, InboundEvent).type!r:.100}"
    except DecodeError as error:
        return str(error)


def _lenient(data: bytes, kind: type[Schema]) -> Schema:
    """Null stands for an absent field, as Go writes an empty map or list."""
    try:
        return decode(data, kind)
    except ValidationError as error:
        if "got `null`" not in str(error):
            raise
    tree = json.loads(data, object_hook=lambda keys: {k: v for k, v in keys.items() if v is not None})
    return convert(tree, kind)


class Inbox:
    def __init__(self, nats: Client, fleet: str) -> None:
        self._nats, self._jetstream, self._fleet = nats, nats.jetstream(), fleet
        self.stream = stream_name("in", fleet)
        self._prefix = subjects.inbox(fleet, "")
        # Whether the stream takes atomic batches, and the number of reconnections when that was read.
        self._is_atomic, self._read_after = False, -1

    async def publish(self, events: Sequence[Schema], *, asking: bool = False) -> list[int]:
        """Store events in order, and return their sequences. `asking` is for all but a platform's reports."""
        encoded = [(TYPE_OF[type(data)], encode_event(data)) for data in events]
        return await self.forward(encoded, asking=asking)

    async def forward(self, events: Sequence[tuple[str, bytes]], *, asking: bool) -> list[int]:
        """Like `publish`, for events that are already encoded, each with its type."""
        sequences: list[int] = []
        burst: list[Outgoing] = []
        for kind, payload in events:
            # A sync must not be finished unless all of its listing was stored.
            if len(burst) == BURST or kind in _LISTINGS:
                sequences += await self._store(burst)
                burst = []
            burst.append((self._prefix + kind, payload, {_ASKING: "true"} if asking else None))
        return sequences + await self._store(burst)

    async def _store(self, burst: list[Outgoing]) -> list[int]:
        """NATS syncs an atomic batch to disk once, and other messages one by one."""
        if len(burst) >= _SMALLEST_BATCH and await self._takes_batches():
            # The inbox may still have room for some of them.
            with suppress(NotStored):
                [last] = await publish_burst(self._nats, burst, atomic=True)
                return list(range(last - len(burst) + 1, last + 1))
        return await publish_burst(self._nats, burst)

    async def _takes_batches(self) -> bool:
        """After a reconnection, the server may be an older one."""
        if (reconnections := self._nats.stats["reconnects"]) != self._read_after:
            self._is_atomic, self._read_after = bool((await self.info()).config.allow_atomic), reconnections
        return self._is_atomic and self._nats.is_connected

    async def ask(self, kind: str, payload: bytes, decision: Explanation | None) -> int:
        """Store a placement request's event, with the decision that the ledger is to judge along with it."""
        headers = {_ASKING: "true"}
        if decision and len(written := b64encode(encode(decision))) <= _MAX_DECISION:
            headers[_DECISION] = written.decode()
        return (await publish_burst(self._nats, [(self._prefix + kind, payload, headers)]))[0]

    @staticmethod
    def decision(message: Msg) -> Explanation | None:
        if message.headers and _DECISION in message.headers:
            with suppress(ValueError, DecodeError):
                return decode(b64decode(message.headers[_DECISION]), Explanation)
        return None

    @staticmethod
    def is_asking(message: Msg) -> bool:
        return _ASKING in (message.headers or {})

    def events_in(self, message: Msg) -> list[Msg]:
        """Return a message for each event in this one, in structured JSON."""
        return single_events(message, self._prefix)

    def parse(self, message: Msg) -> Parsed:
        return parse_event(message.subject.removeprefix(self._prefix), message.data)

    def is_sign_of_life(self, message: Msg) -> bool:
        """Whether a message shows that the platform is alive. Metrics and requests come from elsewhere."""
        return message.subject.removeprefix(self._prefix).startswith(("node.", "workload.", "sync."))

    def reader(self, after: int) -> Reader:
        return Reader(self._nats, self.stream, after)

    async def info(self) -> api.StreamInfo:
        return await self._jetstream.stream_info(self.stream)

    async def has_replaced(self, judged: Judged) -> bool:
        """Whether another event now has the sequence of one that was judged."""
        try:
            at = (await self._jetstream.get_msg(self.stream, judged.sequence)).time
        except NotFoundError:
            return False
        return at is not None and abs(at - judged.at) > ROUNDING

    async def trim(self, judged: int) -> None:
        """Drop the events before `judged`, whose outcome is logged. Purging that too may take a newer one."""
        await self._jetstream.purge_stream(self.stream, seq=judged)
