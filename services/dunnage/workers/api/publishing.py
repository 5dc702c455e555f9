"""Takes CloudEvents over HTTP into a fleet's inbox.

Ordered: every event of a request is checked before any is stored, and each is stored before the next is
sent. So whatever goes wrong, the inbox holds a prefix of the request. In parallel: requests.
"""

import asyncio
from codecs import BOM_UTF8
from contextlib import suppress
from urllib.parse import unquote

from litestar import post
from litestar.exceptions import HTTPException
from litestar.handlers import HTTPRouteHandler
from msgspec import DecodeError, Raw, ValidationError

from dunnage.engine.rules import Invalid
from dunnage.files.errors import BadValue
from dunnage.runtime.base.tasks import OUTAGES
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.store.inbox import parse_event
from dunnage.workers.api.fleets import ServedFleets
from dunnage.workers.api.query import Query, Request
from dunnage.workers.api.replies import Reply, reply, unavailable
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.inbound import InboundEvent
from dunnage_schemas.limits import TOO_DEEP, is_too_deep

EVENT_TYPE = "application/cloudevents+json"
BATCH_TYPE = "application/cloudevents-batch+json"
JSON_TYPE = "application/json"
# The ledger remembers why it refused this many events, so all refusals of one batch can be told.
MAX_BATCH = 1000


def handler(fleets: ServedFleets) -> HTTPRouteHandler:
    @post("/events")
    async def publish(request: Request) -> Reply:
        query = Query(request, "wait")
        served, waits = fleets.served(query.fleet), query.flag("wait")
        payloads, batched = await _payloads(request)
        fleet, events, sequences = served.fleet, list[tuple[str, bytes]](), list[int]()
        async for payload in served.pacer.over(payloads):
            try:
                events.append((_checked_type(payload, fleet.nats.max_payload), payload))
            except Invalid as error:
                place = f"event {len(events) + 1} of {len(payloads)}: " if batched else ""
                return reply({"error": f"{place}{error}", "index": len(events), "stored": 0}, 400)
        try:
            for event in events:
                sequences += await served.fleet.inbox.forward([event], asking=False)
        except OUTAGES as error:
            return unavailable(error, stored=len(sequences))
        outcome = await _outcome(fleet, sequences) if waits else {}
        return reply({"stored": len(sequences), **outcome}, 200 if outcome else 202)

    return publish


async def _payloads(request: Request) -> tuple[list[bytes], bool]:
    """Each event in structured JSON, and whether they came as a batch."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    binary = "ce-type" in request.headers and media_type in (JSON_TYPE, "")
    # A page of any origin may send a form's types or none, unless it adds a header.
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
    """The event whose attributes are the `ce-` headers, and whose data is the body."""
    try:
        event: dict[str, object] = {
            name.removeprefix("ce-"): unquote(value.encode("latin-1"), errors="strict")
            for name, value in request.headers.items()
            if name.startswith("ce-")
        }
        return encode(event | {"data": decode(body or b"null", Raw)})
    except UnicodeError:
        raise BadValue("a ce- header is not UTF-8") from None
    except DecodeError as error:
        raise BadValue(f"the body, which is the event's data, is not JSON: {error}") from None


def _checked_type(payload: bytes, most_bytes: int) -> str:
    """The event's type, if the ledger can read the event. Raises `Invalid` with the cause."""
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


async def _outcome(fleet: Fleet, sequences: list[int]) -> dict[str, object]:
    """What the ledger made of stored events, or nothing if it does not say in time."""
    with suppress(*OUTAGES):
        async with asyncio.timeout(fleet.settings.request_timeout.total_seconds()):
            verdict = await fleet.ledger.judged(sequences)
        reasons = enumerate(map(verdict.refused_events.get, sequences))
        refused = [{"index": index, "reason": reason} for index, reason in reasons if reason]
        return {"revision": verdict.revision, "refused": refused}
    return {}
