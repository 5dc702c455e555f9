"""Takes CloudEvents over HTTP into a fleet's inbox.

Ordered: every event of a request is checked before any is stored, and each is stored before the next is
sent. So whatever goes wrong, the inbox holds a prefix of the request. In parallel: requests.
"""

import asyncio
from codecs import BOM_UTF8
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import unquote

from litestar.exceptions import HTTPException
from msgspec import UNSET, DecodeError, Meta, Raw, Struct, UnsetType, ValidationError

from dunnage.engine.rules import Invalid
from dunnage.files.errors import BadValue
from dunnage.runtime.admin.views import Natural
from dunnage.runtime.base.tasks import OUTAGES
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.store.cloud_events import structured
from dunnage.runtime.store.inbox import parse_event
from dunnage.workers.api.fleets import ServedFleets, connected
from dunnage.workers.api.openapi import InboundEvent as AnyEvent
from dunnage.workers.api.openapi import Route
from dunnage.workers.api.query import FLEET, TEXT, Parameter, Query, Request
from dunnage.workers.api.replies import BATCH_TYPE, EVENT_TYPE, JSON_TYPE, Failure, Reply, reply, unavailable
from dunnage_schemas.codec import decode
from dunnage_schemas.inbound import MAX_BATCH, InboundEvent
from dunnage_schemas.limits import TOO_DEEP, is_too_deep

_Batch = Annotated[list[AnyEvent], Meta(max_length=MAX_BATCH)]
_Data = Annotated[dict[str, Any], Meta(description="The data in binary mode")]


class Refusal(Struct):
    index: Natural
    reason: str


class Stored(Struct):
    """With `revision`, the ledger has judged the events, and what came of them is in the log up to there."""

    stored: Natural
    revision: int | UnsetType = UNSET
    refused: list[Refusal] | UnsetType = UNSET


@Route(
    "publishEvents",
    "/v1/events",
    Stored,
    [
        FLEET,
        Parameter("wait", "Answer once the ledger has judged them", {"type": "boolean"}),
        Parameter("ce-type", "The type in binary mode", place="header"),
        Parameter("ce-source", "The source in binary mode", place="header"),
        Parameter("ce-id", "The id in binary mode", place="header"),
        Parameter("ce-traceparent", "The trace context in binary mode", place="header"),
        Parameter("ce-time", "The time in binary mode", TEXT | {"format": "date-time"}, "header"),
    ],
    statuses={200: "The events are stored and judged", 202: "The events are stored"},
    body={EVENT_TYPE: [AnyEvent], BATCH_TYPE: [_Batch], JSON_TYPE: [AnyEvent, _Batch, _Data]},
)
async def publish(fleets: ServedFleets, query: Query) -> Reply:
    """Store events in the fleet's inbox, in order.

    All are checked before any is stored. With a ce-type header, the body is one event's data.
    """
    fleet, waits = fleets.served(query.fleet), query.flag("wait")
    payloads, batched = await _payloads(query.request)
    most_bytes, events, sequences = connected(fleet).nats.max_payload, list[tuple[str, bytes]](), list[int]()
    async for payload in fleets.pacer.over(payloads):
        try:
            events.append((_checked_type(payload, most_bytes), payload))
        except Invalid as error:
            place = f"event {len(events) + 1} of {len(payloads)}: " if batched else ""
            return reply(Failure(f"{place}{error}", index=len(events), stored=0), 400)
    try:
        for event in events:
            sequences += await connected(fleet).inbox.forward([event], asking=False)
    except OUTAGES as error:
        return unavailable(error, stored=len(sequences))
    if waits and (judged := await _judged(fleet, sequences)):
        return reply(judged)
    return reply(Stored(len(sequences)), 202)


async def _payloads(request: Request) -> tuple[list[bytes], bool]:
    """Returns each event in structured JSON, and whether they came as a batch."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    binary = "ce-type" in request.headers and media_type in (JSON_TYPE, "")
    # Other content types are refused, since a page of any origin may send them without asking first.
    if not binary and media_type not in (EVENT_TYPE, BATCH_TYPE, JSON_TYPE):
        wanted = f"send the Content-Type {EVENT_TYPE}, {BATCH_TYPE} or {JSON_TYPE}"
        raise HTTPException(f"{wanted}, not {media_type!r:.80}" if media_type else wanted, status_code=415)
    body = (await request.body()).removeprefix(BOM_UTF8).strip()
    if binary:
        return [_structured(request, body)], False
    if media_type == EVENT_TYPE or (media_type == JSON_TYPE and not body.startswith(b"[")):
        return [body], False
    try:
        batch = decode(body, list[Raw])
    except DecodeError as error:
        raise BadValue(f"not a batch of CloudEvents, which is a JSON array: {error}") from None
    if len(batch) > MAX_BATCH:
        cause = f"the batch has {len(batch):,} events, and the limit is {MAX_BATCH:,}"
        raise HTTPException(cause, status_code=413)
    return list(map(bytes, batch)), True


def _structured(request: Request, body: bytes) -> bytes:
    """Returns the event whose attributes are the `ce-` headers, and whose data is the body."""
    try:
        given = ((name, value) for name, value in request.headers.items() if name.startswith("ce-"))
        headers = {name: value.encode("latin-1").decode() for name, value in given}
        for value in headers.values():
            unquote(value, errors="strict")
        decode(body or b"null", Raw)
        return structured(headers, body)
    except UnicodeError:
        raise BadValue("a ce- header is not UTF-8") from None
    except DecodeError as error:
        raise BadValue(f"the body, which is the event's data, is not JSON: {error}") from None


def _checked_type(payload: bytes, most_bytes: int) -> str:
    """Returns the event's type, if the ledger can read the event. Raises `Invalid` with the cause."""
    if len(payload) > most_bytes:
        raise Invalid(f"the event is too large: {len(payload)} bytes, and NATS takes {most_bytes}")
    if is_too_deep(payload):
        raise Invalid(f"the event is {TOO_DEEP}")
    try:
        event_type = decode(payload, InboundEvent).type
    except DecodeError as error:
        listed = isinstance(error, ValidationError) and payload.startswith(b"[")
        raise Invalid(f"not a CloudEvent in JSON: {error}" + f"; a batch is {BATCH_TYPE}" * listed) from None
    parse_event(event_type, payload)
    return event_type


async def _judged(fleet: Fleet, sequences: list[int]) -> Stored | None:
    """Returns what the ledger made of stored events, or None if it does not say in time."""
    with suppress(*OUTAGES):
        async with asyncio.timeout(fleet.settings.request_timeout.total_seconds()):
            verdict = await fleet.ledger.judged(sequences)
        reasons = enumerate(map(verdict.refused_events.get, sequences))
        refused = [Refusal(index, reason) for index, reason in reasons if reason]
        return Stored(len(sequences), verdict.revision, refused)
    return None
