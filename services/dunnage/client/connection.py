"""Publishes to one fleet, asks it questions, and reads its log."""

import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import nats
from msgspec import Raw
from nats.aio.client import Client as Connection
from nats.js.api import ConsumerConfig, DeliverPolicy

from dunnage_schemas import subjects
from dunnage_schemas.base import Schema
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.facts import FACTS, Error, Event, Fact, WorkloadPlaced, WorkloadUnschedulable
from dunnage_schemas.inbound import MAX_BATCH, TYPE_OF, SyncFinish, SyncStart
from dunnage_schemas.listing import ListedKind, sweep_events
from dunnage_schemas.model import Node, Workload
from dunnage_schemas.orders import Orders

_REPLY_SECONDS = 30.0
_HEADER_ROOM = 1024
# A consumer that cannot deliver the revision that was asked for starts with a later one.
_TRIMMED = "the log no longer has revision {}; it goes on with {}"


class Refused(Exception):
    """Dunnage has answered with an error. With `retry`, the same request may succeed later."""

    def __init__(self, reason: str, *, retry: bool = False) -> None:
        super().__init__(reason)
        self.retry = retry


class Client:
    def __init__(self, connection: Connection, fleet: str = "default") -> None:
        subjects.check_fleet_name(fleet)
        self.connection, self.fleet = connection, fleet
        self._jetstream = connection.jetstream()

    async def publish(self, *events: Schema, traceparent: str | None = None) -> None:
        """Store events in the fleet's inbox, in this order. A `Node` or `Workload` is sent as observed."""
        for batch in _batches(events, traceparent, self.connection.max_payload - _HEADER_ROOM):
            (event_type, payload), *others = batch
            if others:
                event_type, payload = subjects.BATCH, encode([Raw(event) for _, event in batch])
            await self._jetstream.publish(subjects.inbox(self.fleet, event_type), payload, _REPLY_SECONDS)

    async def sync(
        self, nodes: Iterable[Node] | None = None, workloads: Iterable[Workload] | None = None
    ) -> None:
        """Report all nodes, all workloads or both. Of a kind that is given, the fleet forgets any other."""
        given: Mapping[ListedKind, Iterable[Node | Workload] | None] = {
            "nodes": nodes,
            "workloads": workloads,
        }
        listed = {kind: list(reports) for kind, reports in given.items() if reports is not None}
        reports = (report for reports in listed.values() for report in reports)
        sweeps = (
            part for kind in listed for part in sweep_events(kind, (each.name for each in listed[kind]))
        )
        await self.publish(SyncStart(), *reports, *sweeps, SyncFinish())

    async def place(
        self, workload: Workload, *, traceparent: str | None = None
    ) -> WorkloadPlaced | WorkloadUnschedulable:
        """Ask for a node. A workload that fits nowhere is recorded all the same, and placed once it fits."""
        event = await self._ask(subjects.place(self.fleet), _event(workload, traceparent), _REPLY_SECONDS)
        if event.type == WorkloadPlaced.TYPE:
            return decode(event.data, WorkloadPlaced)
        return decode(event.data, WorkloadUnschedulable)

    async def orders(self, timeout: float = _REPLY_SECONDS) -> Orders:
        """Ask what the fleet's platform still has to carry out."""
        return decode((await self._ask(subjects.orders(self.fleet), b"", timeout)).data, Orders)

    async def facts(self, after: int = 0) -> AsyncIterator[Fact]:
        """Yield the facts that follow a revision, for ever. Raises `Refused` if the log has dropped one.

        With 0 it starts at the oldest that the log still has.
        """
        start = ConsumerConfig(deliver_policy=DeliverPolicy.BY_START_SEQUENCE, opt_start_seq=after + 1)
        log = await self._jetstream.subscribe(subjects.log(self.fleet), ordered_consumer=True, config=start)
        try:
            async for message in log.messages:
                revision = message.metadata.sequence.stream
                if after and revision > after + 1:
                    raise Refused(_TRIMMED.format(after + 1, revision))
                # Any other message was not written by a ledger.
                if revision > after and "Dunnage-Format" in (message.headers or {}):
                    event = decode(message.data, Event[Raw])
                    yield decode(event.data, FACTS.get(event.type, Fact))
                after = max(after, revision)
        finally:
            if not self.connection.is_closed:
                await log.unsubscribe()

    async def _ask(self, subject: str, payload: bytes, timeout: float) -> Event[Raw]:
        event = decode((await self.connection.request(subject, payload, timeout)).data, Event[Raw])
        if event.type == Error.TYPE:
            error = decode(event.data, Error)
            raise Refused(error.reason, retry=error.retry)
        return event


@asynccontextmanager
async def connect(fleet: str = "default", url: str | None = None, **options: Any) -> AsyncIterator[Client]:
    """Connect to NATS at `url`, or where Dunnage's commands would. `options` are those of `nats.connect`."""
    connection = await nats.connect(url or _default_url(), **options)
    try:
        yield Client(connection, fleet)
    finally:
        await connection.close()


def _default_url() -> str:
    """`dunnage up` and Compose keep NATS's address, with its password, in their data folder."""
    url = os.environ.get("DUNNAGE_NATS_URL", "nats://127.0.0.1:4222")
    host, _, port = url.rpartition(":")
    saved = Path(os.environ.get("DUNNAGE_DATA", "dunnage-data"), f"nats-{port}.url")
    return saved.read_text() if host in ("nats://127.0.0.1", "nats://localhost") and saved.exists() else url


def _event(data: Schema, traceparent: str | None) -> bytes:
    trace = {"traceparent": traceparent} if traceparent else {}
    return encode({"type": TYPE_OF[type(data)], **trace, "data": data})


def _batches(
    events: Iterable[Schema], traceparent: str | None, room: int
) -> Iterator[list[tuple[str, bytes]]]:
    batch, size = list[tuple[str, bytes]](), 0
    for data in events:
        event = _event(data, traceparent)
        if batch and (len(batch) == MAX_BATCH or size + len(event) > room):
            yield batch
            batch, size = [], 0
        batch.append((TYPE_OF[type(data)], event))
        size += len(event) + 1
    if batch:
        yield batch
