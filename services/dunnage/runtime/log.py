"""A fleet's log. Appending is the commit, and the fence against a second writer.

A burst's first message is stored only if the log ends at the revision that it was judged on, and each later
one only straight after its predecessor. Ids are new for every attempt, so that no refusal can pass for a
duplicate.

A replicated log takes one message at a time. Each replica tests the predecessor's id against its own memory,
which a restart in mid-burst empties, and it would then refuse what the others have stored.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from math import inf
from typing import NamedTuple
from uuid import uuid4

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import NotFoundError

from dunnage.files.image import check_format
from dunnage.runtime.reader import Reader, foreign_consumers, sequences
from dunnage.runtime.streams import API_SECONDS, BURST, Outgoing, publish_burst, restored_subject, stream_name
from dunnage.runtime.tail import Tail, Tip
from dunnage.runtime.tasks import Interrupted
from dunnage.runtime.telemetry import log
from dunnage_schemas import subjects
from dunnage_schemas.codec import encode
from dunnage_schemas.facts import FORMAT, DeadLetter, Error, Event, Fact

_ID = "Nats-Msg-Id"
_FORMAT = "Dunnage-Format"
_HEADER_ROOM = 1024
_FILLERS_AT_ONCE = 10_000


class Entry(NamedTuple):
    type: str
    payload: bytes


def cloud_event(fleet: str, event_id: str, data: Fact | DeadLetter | Error, at: datetime) -> bytes:
    return encode(Event(id=event_id, source=f"/dunnage/{fleet}", type=data.TYPE, time=at, data=data))


class Log:
    def __init__(self, nats: Client, fleet: str) -> None:
        self.fleet = fleet
        self._nats, self._jetstream = nats, nats.jetstream(timeout=API_SECONDS)
        self._stream, self.tail = stream_name("log", fleet), Tail()
        # None until the stream's settings have been read.
        self.replicated: bool | None = None

    @property
    def max_entry(self) -> int:
        """The largest payload that the server takes, in bytes."""
        return self._nats.max_payload - _HEADER_ROOM

    def entry(self, fact: Fact, at: datetime) -> Entry:
        return Entry(fact.TYPE, cloud_event(self.fleet, str(fact.revision), fact, at))

    async def info(self) -> api.StreamInfo:
        info = await self._jetstream.stream_info(self._stream)
        if info.cluster and info.cluster.replicas and not info.cluster.leader:
            raise Interrupted("the log has no leader among its replicas")
        self.replicated = (info.config.num_replicas or 1) > 1
        return info

    async def last_revision(self) -> int:
        return (await self.info()).state.last_seq

    async def check(self) -> None:
        """Raises unless the log answers, and ends in a format that we read."""
        with suppress(NotFoundError):
            last = await self._jetstream.get_last_msg(self._stream, subjects.log(self.fleet))
            check_format((last.headers or {}).get(_FORMAT, 0))

    async def begun_at(self) -> datetime | None:
        """When its oldest fact was logged."""
        state = (await self.info()).state
        return (await self._jetstream.get_msg(self._stream, state.first_seq)).time if state.messages else None

    async def first_unread(self) -> tuple[float, str | None]:
        """The first revision that some durable consumer has yet to acknowledge, or may have, and its name."""
        behind = []
        for name in await foreign_consumers(self._nats, self._stream):
            try:
                one = await self._jetstream.consumer_info(self._stream, name)
            except NotFoundError:
                continue
            except TimeoutError:
                return 0, name
            if one.config.durable_name and one.ack_floor and (one.num_pending or one.num_ack_pending):
                behind.append((one.ack_floor.stream_seq + 1, name))
        return min(behind, default=(inf, None))

    async def trim(self, tip: Tip) -> None:
        """Drop the facts before `tip`, if this is still the log that it is of."""
        # The server reads a lower sequence as an order to purge everything.
        if tip.revision > 1 and await self.holds(tip):
            await self._jetstream.purge_stream(self._stream, seq=tip.revision)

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
        if self.replicated is None:
            await self.info()
        size = 1 if self.replicated else BURST
        for first in range(0, len(entries), size):
            tip = await self._append_burst(tip, entries[first : first + size])
        return tip

    async def _append_burst(self, tip: Tip, entries: Sequence[Entry]) -> Tip:
        attempt, fence = uuid4().hex, {"Nats-Expected-Last-Sequence": str(tip.revision)}
        tips = [Tip(tip.revision + 1 + place, f"{attempt}-{place}") for place in range(len(entries))]
        burst: list[Outgoing] = []
        for entry, after in zip(entries, tips, strict=True):
            headers = {_ID: after.id, _FORMAT: str(FORMAT), **fence}
            burst.append((subjects.log(self.fleet, entry.type), entry.payload, headers))
            fence = {"Nats-Expected-Last-Msg-Id": after.id}
        if (await publish_burst(self._nats, burst))[-1] != tips[-1].revision:
            raise Interrupted("the log did not store a burst where it belongs")
        for entry, after in zip(entries, tips, strict=True):
            self.tail.add(tip, tip := after, entry.payload)
        return tip

    async def start_at(self, revision: int) -> None:
        """Have a log that is being restored give its next message this revision.

        NATS before 2.10 ignores a stream's `first_seq`, so there the earlier sequences are used up.
        """
        subject = restored_subject(self.fleet)
        while (missing := revision - 1 - await self.last_revision()) > 0:
            for _ in range(min(missing, _FILLERS_AT_ONCE) - 1):
                await self._nats.publish(subject)
            await self._jetstream.publish(subject, timeout=60)
            await self._jetstream.purge_stream(self._stream)

    async def restore(self, after: int, events: Sequence[bytes]) -> Tip:
        """Store facts of an earlier log under a subject that nobody acts on."""
        subject, attempt = restored_subject(self.fleet), uuid4().hex
        tips = [Tip(after + number, f"{attempt}-{number}") for number in range(len(events) + 1)]
        burst: list[Outgoing] = [
            (subject, event, {_ID: tip.id, _FORMAT: str(FORMAT)})
            for event, tip in zip(events, tips[1:], strict=True)
        ]
        if await publish_burst(self._nats, burst) != [tip.revision for tip in tips[1:]]:
            raise Interrupted(f"NATS did not store the facts after revision {after} where they belong")
        return tips[-1]

    def reader(self, tip: Tip) -> Reader:
        return Reader(self._nats, self._stream, tip.revision)


def step(tip: Tip, message: Msg) -> tuple[Tip, bytes | None]:
    """The tip after the next message of the log, and its event unless no ledger wrote it."""
    revision, headers = sequences(message)[0], message.headers or {}
    if revision != tip.revision + 1:
        raise Interrupted(f"the log lacks revisions {tip.revision + 1} to {revision - 1}")
    tip = Tip(revision, headers.get(_ID, ""))
    if _FORMAT not in headers:
        log.warning("ignoring a message in the log that no ledger wrote", revision=revision)
        return tip, None
    check_format(headers[_FORMAT])
    return tip, message.data
