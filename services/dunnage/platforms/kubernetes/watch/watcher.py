"""The watcher: one informer for each kind, merged into one ordered stream of events.

The changes of each kind stay in order. Kinds are independent, so a pod that is seen before its claim is
blocked until the claim comes. While a required kind is not being followed, a sync is open, and so decisions
pause. Housekeeping runs in parallel, and sees the cluster only as far as it has been published.

Only the cluster that the fleet is tied to is read. A large cluster takes longer to translate than a lease
lasts, so each batch is translated in a thread.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from dunnage.platforms.kubernetes.base.kinds import BUDGETS, FOR_TENANTS, GROUPS, NODES, PODS, WATCHED, Kind
from dunnage.platforms.kubernetes.base.settings import ClusterOptions
from dunnage.platforms.kubernetes.base.wire import version_of
from dunnage.platforms.kubernetes.client.api import Api
from dunnage.platforms.kubernetes.client.informer import Changed, Listed, Lost, follow
from dunnage.platforms.kubernetes.watch.cluster_state import ClusterState
from dunnage.platforms.kubernetes.watch.housekeeping import Housekeeper
from dunnage.runtime.base.backoff import Backoff
from dunnage.runtime.base.tasks import Interrupted, end
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.fleet.cluster_guard import ClusterGuard
from dunnage.runtime.fleet.listing import HEARTBEAT, origin_events
from dunnage.runtime.fleet.ports import Events
from dunnage_schemas.base import Schema
from dunnage_schemas.inbound import NodeRemoval, SyncFinish, SyncStart, WorkloadRemoval
from dunnage_schemas.listing import sweep_events
from dunnage_schemas.model import Node

T = TypeVar("T")
Update = Listed[Any] | Changed[Any] | Lost
_QUEUED = 256
# Each batch costs every worker some work, whatever its size, and a pod that changes twice in one is reported
# once. So after a batch, changes gather for so many times as long as it took, within these bounds.
_GATHER_FACTOR, _MIN_GATHER_SECONDS, _MAX_GATHER_SECONDS = 20, 0.04, 0.25
_EVENTS_AT_ONCE = 1000


class ClusterWatcher:
    def __init__(self, api: Api, guard: ClusterGuard, options: ClusterOptions, beat_seconds: float) -> None:
        self._api, self._guard, self._options, self._beat_seconds = api, guard, options, beat_seconds

    async def watch(self) -> AsyncIterator[Events]:
        yield [SyncStart()]
        stored, backoff, beat_at = await self._guard.origin(), Backoff(1.0, 1.0), monotonic()
        while True:
            try:
                origin = await self._api.identity()
                if stored not in (None, self._options.settings.replaces_cluster):
                    self._guard.check(stored, origin)
                break
            except Interrupted as error:
                if backoff.is_new(str(error)):
                    log.warning("the cluster is not followed", cause=str(error))
            await asyncio.sleep(backoff.next_pause())
            if monotonic() - beat_at > self._beat_seconds:
                beat_at = monotonic()
                yield [SyncStart()]
        if origin != stored:
            log.info("the fleet is tied to this cluster", identity=origin, replaces=stored)
            yield origin_events(origin, forget=stored is not None)
        async with aclosing(self._follow(origin)) as batches:
            async for events in batches:
                yield events

    async def _follow(self, origin: str) -> AsyncGenerator[Events, None]:
        api = self._api.guarded(partial(self._guard.check, origin))
        queue: asyncio.Queue[tuple[Kind[Any], Update] | Exception | None] = asyncio.Queue(_QUEUED)

        async def relay(kind: Kind[Any]) -> None:
            try:
                async for update in follow(api, kind, kind.decode):
                    await queue.put((kind, update))
            except Exception as error:  # noqa: BLE001 - raised by the reader of the queue
                await queue.put(error)

        async def beat() -> None:
            while True:
                await asyncio.sleep(self._beat_seconds)
                await queue.put(None)

        progress = _SyncTracker(ClusterState(self._options, log.warning), origin)
        housekeeper = Housekeeper(api, progress.state)
        tasks = [asyncio.create_task(work) for work in (*map(relay, WATCHED), beat(), housekeeper.run())]
        try:
            while True:
                seconds = None if progress.syncing else progress.state.startup_taints.seconds_left()
                items = await _take(queue, seconds)
                began = monotonic()
                if error := next((item for item in items if isinstance(item, Exception)), None):
                    raise error
                updates = [item for item in items if isinstance(item, tuple)]
                events = await asyncio.to_thread(progress.events, updates, beat=None in items)
                for first in range(0, len(events), _EVENTS_AT_ONCE):
                    yield events[first : first + _EVENTS_AT_ONCE]
                if not progress.syncing:
                    regrouped = any(isinstance(event, Node | NodeRemoval | SyncFinish) for event in events)
                    housekeeper.update(groups=regrouped or any(kind is GROUPS for kind, _ in updates))
                if not queue.full():
                    gathering = (monotonic() - began) * _GATHER_FACTOR
                    await asyncio.sleep(min(max(gathering, _MIN_GATHER_SECONDS), _MAX_GATHER_SECONDS))
        finally:
            await end(*tasks)


async def _take(queue: asyncio.Queue[T], seconds: float | None) -> list[T]:
    """Wait for an item, and return all that are queued. Returns none if `seconds` pass first."""
    try:
        async with asyncio.timeout(seconds):
            first = await queue.get()
    except TimeoutError:
        return []
    return [first, *(queue.get_nowait() for _ in range(queue.qsize()))]


def _is_plain_removal(event: Schema) -> bool:
    return isinstance(event, NodeRemoval) or (isinstance(event, WorkloadRemoval) and not event.rejected_by)


class _SyncTracker:
    """Applies the informers' updates, and keeps a sync open while any kind is unlisted or lost."""

    def __init__(self, state: ClusterState, origin: str) -> None:
        self.state, self.syncing, self._origin = state, True, origin
        self._unlisted = set(WATCHED)
        self._lost: set[Kind[Any]] = set()
        self._swept = False

    def _take(self, kind: Kind[Any], update: Update) -> None:
        if isinstance(update, Lost):
            if not kind.optional:
                self._lost.add(kind)
            elif update.forbidden:
                self._unlisted.discard(kind)
            return
        self._lost.discard(kind)
        self.state.versions[kind] = version_of(update.version)
        if isinstance(update, Listed):
            self._unlisted.discard(kind)
            self.state.store.replace(kind, update.objects, served=bool(update.version))
            self._swept = self._swept and kind not in (PODS, NODES)
        else:
            for item, exists in update.changes:
                self.state.store.put(kind, item.key, item if exists else None)

    def events(self, updates: list[tuple[Kind[Any], Update]], *, beat: bool) -> list[Schema]:
        for kind, update in updates:
            self._take(kind, update)
        if self._unlisted or self._lost:
            opening, self.syncing = beat or not self.syncing, True
            return [SyncStart()] if opening else []
        events = self.state.events()
        if self._swept and not self.syncing:
            return [*events, HEARTBEAT] if beat else events
        # The sync may have timed out meanwhile, and the sweep needs it open.
        events, origin = [SyncStart(), *events], self._origin
        if not self._swept:
            # What a listing lacks is left to the sweep, which holds it back if it is too much to believe.
            events = [event for event in events if not _is_plain_removal(event)]
            events += sweep_events("workloads", self.state.workloads, self.state.versions[PODS], origin)
            events += sweep_events("nodes", self.state.nodes, self.state.versions[NODES], origin)
            events += sweep_events("volumes", self.state.volumes.reported)
            # These are listed by their objects, so that one which cannot be translated stays as it last was.
            store = self.state.store
            events += sweep_events("budgets", store.of(BUDGETS))
            events += sweep_events("quotas", (name for kind in FOR_TENANTS for name in store.of(kind)))
        self.syncing, self._swept = False, True
        return [*events, SyncFinish(origin=origin)]
