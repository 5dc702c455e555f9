"""A fleet's log. Appending is the commit, and the fence against a second writer.

A burst's first message is stored only if the log ends at the revision that it was judged on, and each later
one only straight after its predecessor. Ids are new for every attempt, so that no refusal can pass for a
duplicate.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple
from uuid import uuid4

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.errors import NotFoundError

from dunnage.runtime.reader import Reader
from dunnage.runtime.streams import BURST, Outgoing, publish_burst, stream_name
from dunnage.runtime.tasks import Interrupted
from dunnage.runtime.telemetry import log
from dunnage_schemas import subjects
from dunnage_schemas.codec import encode
from dunnage_schemas.facts import FORMAT, DeadLetter, Error, Event, Fact

_ID = "Nats-Msg-Id"
_FORMAT = "Dunnage-Format"
_HEADER_ROOM = 1024


class Tip(NamedTuple):
    """The end of a prefix of the log. Its id tells this log from another with the same revisions."""

    revision: int = 0
    id: str = ""


class Entry(NamedTuple):
    type: str
    payload: bytes


class NewerFormat(Exception):
    """Stored data was written by a later Dunnage."""


def check_format(written: str | bytes) -> None:
    if int(written) > FORMAT:
        raise NewerFormat(f"the data is in format {int(written)} and this Dunnage reads {FORMAT}: upgrade it")


def cloud_event(fleet: str, event_id: str, data: Fact | DeadLetter | Error, at: datetime) -> bytes:
    return encode(Event(id=event_id, source=f"/dunnage/{fleet}", type=data.TYPE, time=at, data=data))


class Log:
    def __init__(self, nats: Client, fleet: str) -> None:
        self.fleet = fleet
        self._nats, self._jetstream = nats, nats.jetstream()
        self._stream = stream_name("log", fleet)

    @property
    def max_entry(self) -> int:
        """The largest payload that the server takes, in bytes."""
        return self._nats.max_payload - _HEADER_ROOM

    def entry(self, fact: Fact, at: datetime) -> Entry:
        return Entry(fact.TYPE, cloud_event(self.fleet, str(fact.revision), fact, at))

    async def last_revision(self) -> int:
        return (await self._jetstream.stream_info(self._stream)).state.last_seq

    async def holds(self, tip: Tip) -> bool:
        """Whether `tip` ends a prefix of this log."""
        if tip.revision == 0:
            return True
        try:
            stored = await self._jetstream.get_msg(self._stream, tip.revision)
        except NotFoundError:
            await self.last_revision()
            return False
        return bool((stored.headers or {}).get(_ID, "") == tip.id)

    async def append(self, tip: Tip, entries: Sequence[Entry]) -> Tip:
        """Log entries straight after `tip`. With none, only confirm that the log still ends there.

        After an error, any prefix of the entries may have been logged.
        """
        if not entries and await self.last_revision() != tip.revision:
            raise Interrupted("another ledger has written to the log")
        for first in range(0, len(entries), BURST):
            attempt, fence = uuid4().hex, {"Nats-Expected-Last-Sequence": str(tip.revision)}
            burst: list[Outgoing] = []
            for entry in entries[first : first + BURST]:
                tip = Tip(tip.revision + 1, f"{attempt}-{len(burst)}")
                headers = {_ID: tip.id, _FORMAT: str(FORMAT), **fence}
                burst.append((subjects.log(self.fleet, entry.type), entry.payload, headers))
                fence = {"Nats-Expected-Last-Msg-Id": tip.id}
            if (await publish_burst(self._nats, burst))[-1] != tip.revision:
                raise Interrupted("the log did not store a burst where it belongs")
        return tip

    def reader(self, tip: Tip) -> Reader:
        return Reader(self._nats, self._stream, tip.revision)


def step(tip: Tip, message: Msg) -> tuple[Tip, bytes | None]:
    """The tip after the next message of the log, and its event unless no ledger wrote it."""
    revision, headers = message.metadata.sequence.stream, message.headers or {}
    if revision != tip.revision + 1:
        raise Interrupted(f"the log lacks revisions {tip.revision + 1} to {revision - 1}")
    tip = Tip(revision, headers.get(_ID, ""))
    if _FORMAT not in headers:
        log.warning("ignoring a message in the log that no ledger wrote", revision=revision)
        return tip, None
    check_format(headers[_FORMAT])
    return tip, message.data
