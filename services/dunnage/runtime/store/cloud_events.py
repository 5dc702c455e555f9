"""Turns the other modes of CloudEvents into structured JSON, which is all that the ledger reads."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from urllib.parse import unquote

from msgspec import DecodeError, Raw
from nats.aio.msg import Msg

from dunnage_schemas import subjects
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.inbound import INBOUND, MAX_BATCH, InboundEvent

_PREFIX = "ce-"


def structured(headers: Mapping[str, str] | None, body: bytes) -> bytes:
    """Return an event in structured JSON. In binary mode, the headers are its attributes."""
    given = ((name.lower(), value) for name, value in (headers or {}).items())
    attributes = {
        name.removeprefix(_PREFIX): unquote(value) for name, value in given if name.startswith(_PREFIX)
    }
    if "type" not in attributes:
        return body
    try:
        return encode({**attributes, "data": decode(body or b"null", Raw)})
    except DecodeError:
        return encode({**attributes, "data_base64": body})


def single_events(message: Msg, prefix: str) -> list[Msg]:
    """Return a message of the inbox, whose subjects have `prefix`, as one for each event that it holds.

    A batch on a type's own subject keeps that, so it cannot carry what its sender may not publish.
    """
    if message.headers and (payload := structured(message.headers, message.data)) is not message.data:
        return [replace(message, data=payload)]
    if not message.data[:64].lstrip().startswith(b"["):
        return [message]
    with suppress(DecodeError):
        if len(batch := decode(message.data, list[Raw])) <= MAX_BATCH:
            is_mixed = message.subject == prefix + subjects.BATCH
            events = [replace(message, data=bytes(event)) for event in batch]
            return (
                [replace(each, subject=prefix + _type_of(each.data)) for each in events]
                if is_mixed
                else events
            )
    return [message]


def _type_of(event: bytes) -> str:
    with suppress(DecodeError):
        if (event_type := decode(event, InboundEvent).type) in INBOUND:
            return event_type
    return subjects.BATCH
