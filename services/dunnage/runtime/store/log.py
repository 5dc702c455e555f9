"""A fleet's log. Appending is the commit, and the fence against a second writer.

Facts are appended in atomic batches, each of which is stored whole, and only if the log ends at the revision
that it was judged on. They are offered under a private subject and announced under the public one once they
are stored, so that no plain subscriber hears of a fact that the stream refuses.

A server before 2.12.1 has no batches, and would store all but a batch's first message unfenced. There each
message names its predecessor's id instead. If the log is replicated too, it takes one message at a time: each
replica tests that id against its own memory, which a restart in mid-burst empties.

Ids are new for every attempt, so that no refusal can pass for a duplicate.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime
from math import inf
from typing import Any, NamedTuple
from uuid import uuid4

from msgspec import DecodeError
from msgspec.structs import replace
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import NotFoundError

from dunnage.files.storage.raw_state import check_format, effect_of
from dunnage.runtime.base.tasks import OUTAGES, Interrupted
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.broker.log_identity import Damaged, Label, contradiction, label_of, message_id
from dunnage.runtime.broker.reader import Reader, foreign_consumers, sequences
from dunnage.runtime.broker.streams import (
    API_SECONDS,
    BURST,
    Outgoing,
    append_subject,
    check_open,
    publish_burst,
    reconfigure,
    restored_subject,
    stream_name,
)
from dunnage.runtime.broker.tail import Tail, Tip
from dunnage.runtime.store.inbox import Judged
from dunnage_schemas import subjects
from dunnage_schemas.codec import encode
from dunnage_schemas.facts import FORMAT, DeadLetter, Error, Event, Fact

_ID = "Nats-Msg-Id"
_FORMAT = "Dunnage-Format"
_JUDGED = "Dunnage-Judged"
# The stream takes the public subjects too, so that clients find it by them. This keeps it from storing an
# announcement.
_NOT_TO_BE_STORED = {"Nats-Expected-Stream": "none"}
_LARGEST_BATCH = 1000
# A replica that has just become the leader may not know the log's end yet.
_SECOND_LOOK_SECONDS = 1.0
_HEADER_ROOM = 1024
_FILLERS_AT_ONCE = 10_000


class MissingFacts(Interrupted):
    """A reader has come to a gap in the log."""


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
        # As the stream's settings were last read, and after how many reconnections that was.
        self._config: api.StreamConfig = api.StreamConfig()
        self.label, self._read_after = Label(), -1

    @property
    def is_slow(self) -> bool:
        """Whether it takes one fact for each round trip."""
        return (self._config.num_replicas or 1) > 1 and not self._config.allow_atomic

    @property
    def max_entry(self) -> int:
        """The largest payload that the server takes, in bytes."""
        return self._nats.max_payload - _HEADER_ROOM

    def entry(self, fact: Fact, at: datetime) -> Entry:
        return Entry(fact.TYPE, cloud_event(self.fleet, str(fact.revision), fact, at))

    async def info(self) -> api.StreamInfo:
        reconnections = self._nats.stats["reconnects"]
        info = await self._jetstream.stream_info(self._stream)
        if info.cluster and info.cluster.replicas and not info.cluster.leader:
            raise Interrupted("the log has no leader among its replicas")
        self._config, self.label, self._read_after = info.config, label_of(info.config), reconnections
        return info

    async def last_revision(self) -> int:
        return (await self.info()).state.last_seq

    async def require_open(self) -> None:
        check_open(self.fleet, (await self.info()).config)

    async def check(self) -> None:
        """Raises unless the log answers, is not damaged, and ends in a format that we read."""
        with suppress(NotFoundError):
            await self.require_open()
            last = await self._jetstream.get_last_msg(self._stream, subjects.log(self.fleet))
            check_format((last.headers or {}).get(_FORMAT, 0))

    async def last_judged(self) -> Judged | None:
        """The last inbound event that had been judged when the last fact was logged, if that says."""
        with suppress(NotFoundError):
            last = await self._jetstream.get_last_msg(self._stream, ">")
            return Judged.parse((last.headers or {}).get(_JUDGED, ""))
        return None

    async def last_position(self) -> int:
        """The inbox position that the last fact holds, or 0 if that is not known."""
        with suppress(NotFoundError, DecodeError):
            return effect_of((await self._jetstream.get_last_msg(self._stream, ">")).data or b"").inbox
        return 0

    async def begun_at(self) -> datetime | None:
        """When its oldest fact was logged."""
        state = (await self.info()).state
        return (await self._jetstream.get_msg(self._stream, state.first_seq)).time if state.messages else None

    async def first_unread(self) -> tuple[float, str | None]:
        """The first revision that some durable consumer has yet to acknowledge, or may have, and its name."""
        behind = [
            (one.ack_floor.stream_seq + 1 if one and one.ack_floor else 0, name)
            async for name, one in self._durable_consumers()
            if one is None or one.num_pending or one.num_ack_pending
        ]
        return min(behind, default=(inf, None))

    async def delivered(self) -> list[tuple[int, str]]:
        """The last revision that each durable consumer was given, with its name."""
        return [
            (one.delivered.stream_seq, name)
            async for name, one in self._durable_consumers()
            if one and one.delivered and one.delivered.consumer_seq
        ]

    async def has_durable_consumers(self) -> bool:
        return bool([name async for name, _ in self._durable_consumers()])

    async def _durable_consumers(self) -> AsyncIterator[tuple[str, api.ConsumerInfo | None]]:
        """One that does not answer is given as None."""
        for name in await foreign_consumers(self._nats, self._stream):
            try:
                consumer = await self._jetstream.consumer_info(self._stream, name)
            except NotFoundError:
                continue
            except TimeoutError:
                yield name, None
            else:
                if consumer.config.durable_name:
                    yield name, consumer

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

    async def vouches_for(self, tip: Tip, witness: str) -> bool:
        """Like `holds`, but raises `Damaged` if a witness's tip shows that the log has lost something."""

        async def look() -> str | None:
            return None if await self.holds(tip) else contradiction(await self.info(), tip, witness)

        if await self.holds(tip):
            return True
        await self.stop_if(look)
        return False

    async def stop_if(self, look: Callable[[], Awaitable[str | None]]) -> None:
        """Close the log and raise `Damaged`, if `look` twice finds something lost."""
        await self.require_open()
        if not await look():
            return
        if (self._config.num_replicas or 1) > 1:
            await asyncio.sleep(_SECOND_LOOK_SECONDS)
        await self.require_open()
        seen = self._config.description
        if cause := await look():
            with suppress(*OUTAGES):
                await self.close(cause, seen)
            raise Damaged(cause)

    async def close(self, damage: str, described: str | None) -> None:
        """Have the stream take no more facts, unless its description is no longer the given one."""

        def closed(config: dict[str, Any]) -> dict[str, Any] | None:
            if config.get("description") != described:
                return None
            label = replace(label_of(api.StreamConfig(description=described)), damage=damage)
            return {
                "description": str(label),
                "subjects": [restored_subject(self.fleet)],
                "subject_transform": None,
            }

        await reconfigure(self._nats, self._stream, closed)
        await self.info()

    async def open(self, label: Label) -> None:
        """Have a log that was restored or recovered take facts."""
        taken = [subjects.log(self.fleet), restored_subject(self.fleet)]
        await reconfigure(self._nats, self._stream, lambda _: {"description": str(label), "subjects": taken})

    async def append(self, tip: Tip, entries: Sequence[Entry], judged: Judged | None = None) -> Tip:
        """Log entries straight after `tip`. With none, only confirm that the log still ends there.

        After an error, any prefix of the entries may have been logged.
        """
        if not entries and await self.last_revision() != tip.revision:
            raise Interrupted("another ledger has written to the log")
        first = 0
        while True:
            # After a reconnection, the server may be an older one.
            while self._read_after != self._nats.stats["reconnects"] or not self._nats.is_connected:
                await self.info()
            check_open(self.fleet, self._config)
            if first >= len(entries):
                return tip
            end = first + (_LARGEST_BATCH if self._config.allow_atomic else 1 if self.is_slow else BURST)
            tip = await self._append_burst(tip, entries[first:end], judged if end >= len(entries) else None)
            first = end

    async def _append_burst(self, tip: Tip, entries: Sequence[Entry], judged: Judged | None) -> Tip:
        attempt, identity, transform = uuid4().hex, self.label.identity, self._config.subject_transform
        atomic = bool(self._config.allow_atomic) and len(entries) > 1
        private = transform is not None and transform.src == append_subject(self.fleet)
        tips = [
            Tip(tip.revision + 1 + place, message_id(identity, attempt, place))
            for place in range(len(entries))
        ]
        burst: list[Outgoing] = []
        fence = {"Nats-Expected-Last-Sequence": str(tip.revision)}
        for place, (entry, after) in enumerate(zip(entries, tips, strict=True), 1):
            headers = {_ID: after.id, _FORMAT: str(FORMAT), **fence}
            if atomic:
                headers |= {"Nats-Batch-Id": attempt, "Nats-Batch-Sequence": str(place)}
            burst.append(
                (
                    (append_subject if private else subjects.log)(self.fleet, entry.type),
                    entry.payload,
                    headers,
                )
            )
            fence = {} if atomic else {"Nats-Expected-Last-Msg-Id": after.id}
        headers |= ({"Nats-Batch-Commit": "1"} if atomic else {}) | ({_JUDGED: str(judged)} if judged else {})
        if (await publish_burst(self._nats, burst, atomic=atomic))[-1] != tips[-1].revision:
            raise Interrupted("the log did not store a burst where it belongs")
        for entry, after in zip(entries, tips, strict=True):
            self.tail.add(tip, tip := after, entry.payload)
            if private:
                await self._nats.publish(
                    subjects.log(self.fleet, entry.type), entry.payload, headers=_NOT_TO_BE_STORED
                )
        return tip

    async def clear(self) -> None:
        """Drop every fact of a closed log. Its sequences, its limits and its consumers stay."""
        await self._jetstream.purge_stream(self._stream)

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

    async def restore(self, identity: str, after: int, events: Sequence[bytes]) -> Tip:
        """Store facts of an earlier log under a subject that nobody acts on."""
        subject, attempt = restored_subject(self.fleet), uuid4().hex
        tips = [
            Tip(after + number, message_id(identity, attempt, number)) for number in range(len(events) + 1)
        ]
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
        raise MissingFacts(f"the log lacks revisions {tip.revision + 1} to {revision - 1}")
    tip = Tip(revision, headers.get(_ID, ""))
    if _FORMAT not in headers:
        log.warning("ignoring a message in the log that no ledger wrote", revision=revision)
        return tip, None
    check_format(headers[_FORMAT])
    return tip, message.data
