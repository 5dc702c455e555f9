"""The fields by which a log line names the event that caused it: that CloudEvent's `id` and `source`."""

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
    """Whichever of the two an inbound event has, however wrong the rest of it is."""
    with suppress(DecodeError, UnicodeDecodeError, RecursionError):
        named = _NAMED.decode(payload)
        given = {"event_id": named.id, "event_source": named.source}
        return {field: str(value)[:_LONGEST] for field, value in given.items() if type(value) in (str, int)}
    return {}


def of_message(message: Msg) -> dict[str, object]:
    """The sequence also names an event that has no id."""
    return {"inbox_sequence": message.metadata.sequence.stream, **of_event(message.data)}


def follow_fact(fleet: str, revision: int) -> None:
    """From now on, this task's lines name a fact, and so do those of the tasks that it starts."""
    bind_contextvars(event_id=str(revision), event_source=f"/dunnage/{fleet}")


def follow_none() -> None:
    unbind_contextvars("event_id", "event_source")
