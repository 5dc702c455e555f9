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
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple
from uuid import uuid4

from msgspec import DecodeError
from msgspec.structs import replace
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api
from nats.js.errors import NotFoundError

from dunnage.files.storage.formats import check_format, cloud_event, effect_of
from dunnage.runtime.base.tasks import OUTAGES, Interrupted
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.broker import streams
from dunnage.runtime.broker.log_identity import Damaged, Label, contradiction, label_of, message_id
from dunnage.runtime.broker.reader import Reader, sequences
from dunnage.runtime.broker.streams import API_SECONDS, BURST, Outgoing, append_subject, publish_burst
from dunnage.runtime.broker.tail import Tail, Tip
from dunnage.runtime.store.inbox import Judged
from dunnage_schemas import subjects
from dunnage_schemas.facts import FORMAT, Fact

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


class MissingFacts(Interrupted):
    """A reader has come to a gap in the log."""


class Entry(NamedTuple):
    type: str
    payload: bytes


def fact_headers(tip: Tip, written: int) -> dict[str, str]:
    """Return the headers that mark a message as the fact at `tip`, in the format `written`."""
    return {_ID: tip.id, _FORMAT: str(written)}


class Log:
    def __init__(self, nats: Client, fleet: str) -> None:
        self.fleet = fleet
        self._nats, self._jetstream = nats, nats.jetstream(timeout=API_SECONDS)
        self.stream, self.tail = streams.stream_name("log", fleet), Tail()
        # These are the stream's settings as last read, and the number of reconnections at that time.
        self._config: api.StreamConfig = api.StreamConfig()
        self.label, self._read_after = Label(), -1

    @property
    def damage(self) -> Damaged | None:
        """The error to raise or report, if the log was marked as damaged when its settings were last read."""
        return Damaged(self.label.damage) if self.label.damage else None

    @property
    def is_slow(self) -> bool:
        """Whether the log takes only one fact for each round trip."""
        return (self._config.num_replicas or 1) > 1 and not self._config.allow_atomic

    @property
    def max_entry(self) -> int:
        """The largest payload that the server takes, in bytes."""
        return self._nats.max_payload - _HEADER_ROOM

    def entry(self, fact: Fact, at: datetime, traceparent: str | None = None) -> Entry:
        return Entry(fact.TYPE, cloud_event(self.fleet, str(fact.revision), fact.TYPE, fact, at, traceparent))

    async def info(self) -> api.StreamInfo:
        reconnections = self._nats.stats["reconnects"]
        info = await self._jetstream.stream_info(self.stream)
        if info.cluster and info.cluster.replicas and not info.cluster.leader:
            raise Interrupted("the log has no leader among its replicas")
        self._config, self.label, self._read_after = info.config, label_of(info.config), reconnections
        return info

    async def last_revision(self) -> int:
        return (await self.info()).state.last_seq

    async def require_open(self) -> None:
        streams.check_open(self.fleet, (await self.info()).config)

    async def check(self) -> None:
        """Raises unless the log answers, is not damaged, and ends in a format that we read."""
        with suppress(NotFoundError):
            await self.require_open()
            last = await self._jetstream.get_last_msg(self.stream, subjects.log(self.fleet))
            check_format((last.headers or {}).get(_FORMAT, 0))

    async def last_judged(self) -> Judged | None:
        """Return the last inbound event that was judged before the last fact, if its header names one."""
        with suppress(NotFoundError):
            last = await self._jetstream.get_last_msg(self.stream, ">")
            return Judged.parse((last.headers or {}).get(_JUDGED, ""))
        return None

    async def last_position(self) -> int:
        """The inbox position that the last fact holds, or 0 if that is not known."""
        with suppress(NotFoundError, DecodeError):
            return effect_of((await self._jetstream.get_last_msg(self.stream, ">")).data or b"").inbox
        return 0

    async def trim(self, tip: Tip) -> None:
        """Drop the facts before `tip`, if this is still the log that it is of."""
        # The server reads a lower sequence as an order to purge everything.
        if tip.revision > 1 and await self.holds(tip):
            await self._jetstream.purge_stream(self.stream, seq=tip.revision)

    async def holds(self, tip: Tip) -> bool:
        """Whether `tip` ends a prefix of this log."""
        if tip.revision == 0:
            return True
        try:
            stored = await self._jetstream.get_msg(self.stream, tip.revision)
        except NotFoundError:
            await self.last_revision()
            return False
        return bool((stored.headers or {}).get(_ID, "") == tip.id)

    async def verify_holds(self, tip: Tip, witness: str) -> bool:
        """Like `holds`, but raise `Damaged` if `tip` shows that the log has lost something.

        `witness` names the copy that the tip is from, such as Redis, for the error's message.
        """

        async def find_loss() -> str | None:
            return None if await self.holds(tip) else contradiction(await self.info(), tip, witness)

        if await self.holds(tip):
            return True
        await self.stop_if(find_loss)
        return False

    async def stop_if(self, find_loss: Callable[[], Awaitable[str | None]]) -> None:
        """Close the log and raise `Damaged`, if `find_loss` twice says what has been lost."""
        await self.require_open()
        if not await find_loss():
            return
        if (self._config.num_replicas or 1) > 1:
            await asyncio.sleep(_SECOND_LOOK_SECONDS)
        await self.require_open()
        seen = self._config.description
        if cause := await find_loss():
            with suppress(*OUTAGES):
                await self._close(cause, seen)
            raise Damaged(cause)

    async def _close(self, damage: str, described: str | None) -> None:
        """Have the stream take no more facts, unless its description is no longer the given one."""

        def closed(config: dict[str, Any]) -> dict[str, Any] | None:
            if config.get("description") != described:
                return None
            label = replace(label_of(api.StreamConfig(description=described)), damage=damage)
            taken = [streams.restored_subject(self.fleet)]
            return {"description": str(label), "subjects": taken, "subject_transform": None}

        await streams.reconfigure(self._nats, self.stream, closed)
        await self.info()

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
            streams.check_open(self.fleet, self._config)
            if first >= len(entries):
                return tip
            end = first + (_LARGEST_BATCH if self._config.allow_atomic else 1 if self.is_slow else BURST)
            tip = await self._append_burst(tip, entries[first:end], judged if end >= len(entries) else None)
            first = end

    async def _append_burst(self, tip: Tip, entries: Sequence[Entry], judged: Judged | None) -> Tip:
        attempt, identity, transform = uuid4().hex, self.label.identity, self._config.subject_transform
        atomic = bool(self._config.allow_atomic) and len(entries) > 1
        private = transform is not None and transform.src == append_subject(self.fleet)
        ids = (message_id(identity, attempt, place) for place in range(len(entries)))
        tips = [Tip(revision, fact_id) for revision, fact_id in enumerate(ids, tip.revision + 1)]
        burst: list[Outgoing] = []
        fence = {"Nats-Expected-Last-Sequence": str(tip.revision)}
        for entry, after in zip(entries, tips, strict=True):
            headers = fact_headers(after, FORMAT) | fence
            subject = (append_subject if private else subjects.log)(self.fleet, entry.type)
            burst.append((subject, entry.payload, headers))
            fence = {} if atomic else {"Nats-Expected-Last-Msg-Id": after.id}
        headers |= {_JUDGED: str(judged)} if judged else {}
        if (await publish_burst(self._nats, burst, atomic=atomic))[-1] != tips[-1].revision:
            raise Interrupted("the log did not store a burst where it belongs")
        for entry, after in zip(entries, tips, strict=True):
            self.tail.add(tip, tip := after, entry.payload)
            if private:
                subject = subjects.log(self.fleet, entry.type)
                await self._nats.publish(subject, entry.payload, headers=_NOT_TO_BE_STORED)
        return tip

    def reader(self, tip: Tip) -> Reader:
        return Reader(self._nats, self.stream, tip.revision)


def step(tip: Tip, message: Msg) -> tuple[Tip, bytes | None]:
    """Return the tip after the log's next message, and its event, which is None if no ledger wrote it."""
    revision, headers = sequences(message)[0], message.headers or {}
    if revision != tip.revision + 1:
        raise MissingFacts(f"the log lacks revisions {tip.revision + 1} to {revision - 1}")
    tip = Tip(revision, headers.get(_ID, ""))
    if _FORMAT not in headers:
        log.warning("ignoring a message in the log that no ledger wrote", revision=revision)
        return tip, None
    check_format(headers[_FORMAT])
    return tip, message.data
