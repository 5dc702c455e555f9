"""Puts the simulated world behind the watcher, actuator and pool interfaces."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from uuid import uuid4

from nats.aio.client import Client
from nats.js.errors import KeyNotFoundError, KeyWrongLastSequenceError
from nats.js.kv import KeyValue

from dunnage.platforms.simulated.demand import TICK_SECONDS, fixed_nodes
from dunnage.platforms.simulated.settings import SimulatedSettings
from dunnage.platforms.simulated.world import World, fails
from dunnage.runtime.base.tasks import now
from dunnage.runtime.broker.streams import open_bucket
from dunnage.runtime.fleet.ports import Events, FleetLink
from dunnage_schemas.base import Schema, as_reported
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.inbound import (
    MoveFinish,
    NodeRemoval,
    PlacementFailure,
    PoolConfirmation,
    SyncFinish,
    SyncStart,
    WorkloadRemoval,
)
from dunnage_schemas.model import Node, Workload
from dunnage_schemas.records import Move, PoolRecord, WorkloadRecord

_UID = "simulated-"


class Simulated:
    """The simulated platform. With `pools_only`, it only provides pools for another platform's fleet.

    Workloads that it did not make, such as those of an applied file, do at once whatever they are told.
    """

    def __init__(
        self, nats: Client, fleet: str, settings: SimulatedSettings, *, pools_only: bool = False
    ) -> None:
        self._nats, self._fleet, self._settings, self._pools_only = nats, fleet, settings, pools_only
        self._bucket: KeyValue | None = None
        self._turn = asyncio.Lock()

    async def watch(self) -> AsyncIterator[Events]:
        known: dict[tuple[type, str], Schema] | None = None
        fixed = [] if self._pools_only else list(fixed_nodes(self._settings))
        while True:
            world = await self._change(
                lambda w: w.advance(now().timestamp(), self._settings, demand=not self._pools_only)
            )
            listing: dict[tuple[type, str], Schema] = {
                (Node, n.name): n for n in (*fixed, *world.nodes.values())
            }
            for name, life in world.lives.items():
                listing |= {(MoveFinish, name): life.outcome} if life.outcome else {}
                listing[Workload, name] = life.workload
            if known is None and not self._pools_only:
                nodes = frozenset(name for kind, name in listing if kind is Node)
                yield [
                    SyncStart(),
                    *listing.values(),
                    SyncFinish(nodes=nodes, workloads=frozenset(world.lives)),
                ]
            elif events := _differences(known or {}, listing):
                yield events
            known = listing
            await asyncio.sleep(TICK_SECONDS)

    async def place(self, workload: WorkloadRecord) -> Events:
        if fails(self._settings, workload.name, workload.failed_on):
            return [PlacementFailure(workload=workload.name, node=workload.node, reason="a simulated fault")]
        if _is_applied(workload):
            return [as_reported(workload, Workload)]
        await self._change(
            lambda w: w.start(workload.name, workload.node, workload.devices, workload.reserved)
        )
        return []

    async def grant(self, workload: WorkloadRecord) -> Events:
        if _is_applied(workload):
            return [as_reported(workload, Workload)]
        await self._change(lambda world: world.resize_workload(workload.name, workload.reserved))
        return []

    async def move(self, move: Move, workload: WorkloadRecord) -> Events:
        if _is_applied(workload):
            return [MoveFinish(id=move.id, outcome="succeeded")]
        await self._change(
            lambda world: world.migrate(move, now().timestamp() + self._settings.move_time.total_seconds())
        )
        return []

    async def resize(
        self, pool: PoolRecord, members: Sequence[str], remove: Sequence[str], link: FleetLink
    ) -> Events:
        ready_at = now().timestamp() + self._settings.boot_time.total_seconds()
        await self._change(lambda world: world.resize_pool(pool, pool.target or 0, members, remove, ready_at))
        return [
            *(NodeRemoval(name=name) for name in remove),
            PoolConfirmation(pool=pool.name, size=pool.target or 0),
        ]

    async def _change(self, change: Callable[[World], None]) -> World:
        """Read, change and write the world, again if someone else wrote first."""
        async with self._turn:
            self._bucket = self._bucket or await open_bucket(self._nats, "dunnage-simulated")
            while True:
                try:
                    entry = await self._bucket.get(self._fleet)
                    stored, revision = entry.value or b"", entry.revision
                    world = decode(stored, World)
                except KeyNotFoundError:
                    stored, revision, world = (
                        b"",
                        0,
                        World(id=_UID + uuid4().hex[:8], began_at=now().timestamp()),
                    )
                change(world)
                try:
                    if (written := encode(world)) != stored:
                        await self._bucket.update(self._fleet, written, last=revision)
                except KeyWrongLastSequenceError:
                    continue
                return world


def _differences(old: dict[tuple[type, str], Schema], new: dict[tuple[type, str], Schema]) -> Events:
    removals = {Node: NodeRemoval, Workload: WorkloadRemoval}
    gone = [removals[kind](name=name) for kind, name in old if (kind, name) not in new and kind in removals]
    return [*gone, *(event for key, event in new.items() if old.get(key) != event)]


def _is_applied(workload: Workload) -> bool:
    """Whether a workload came from outside the simulation, as from `dunnage apply`."""
    return not (workload.uid or "").startswith(_UID)
