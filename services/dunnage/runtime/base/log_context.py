"""Makes a log line name the event that caused it, by that CloudEvent's `id` and `source`."""

from contextlib import suppress

from msgspec import DecodeError, Struct
from msgspec.json import Decoder
from nats.aio.msg import Msg
from structlog.contextvars import bind_contextvars, unbind_contextvars

_LONGEST = 512


class _Named(Struct):
    id: object = None
    source: object = None


_NAMED = Decoder(_Named)


def of_event(payload: bytes) -> dict[str, object]:
    """Return an inbound event's id and source as log fields, however wrong the rest of the event is."""
    with suppress(DecodeError, UnicodeDecodeError, RecursionError):
        named = _NAMED.decode(payload)
        given = {"event_id": named.id, "event_source": named.source}
        return {field: str(value)[:_LONGEST] for field, value in given.items() if type(value) in (str, int)}
    return {}


def of_message(message: Msg) -> dict[str, object]:
    """Return the log fields of an inbox message. Its sequence names it even if the event has no id."""
    return {"inbox_sequence": message.metadata.sequence.stream, **of_event(message.data)}


def follow_fact(fleet: str, revision: int) -> None:
    """Make the log lines of this task, and of the tasks that it starts, name a fact from now on."""
    bind_contextvars(event_id=str(revision), event_source=f"/dunnage/{fleet}")


def follow_none() -> None:
    """Stop naming an event in this task's log lines."""
    unbind_contextvars("event_id", "event_source")
