"""Each process reports, once a second and for each of its fleets, how its workers are doing.

A heartbeat is a key beside the leases, so it expires as they do. Only `status` and recovery read it.
"""

import asyncio
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal
from uuid import uuid4

from msgspec import DecodeError, Struct
from nats.js.errors import NotFoundError

from dunnage.runtime.base.settings import Mode
from dunnage.runtime.base.tasks import OUTAGES
from dunnage.runtime.broker.streams import API_SECONDS, LEASE_BUCKET
from dunnage.runtime.fleet.context import FleetContext, Role
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.lease import open_leases
from dunnage_schemas.codec import decode, encode

_BEAT_SECONDS = 1.0
_FAREWELL_SECONDS = 0.5


class Replica(Struct, frozen=True):
    """One worker in one process."""

    worker: str
    # Its host and process id.
    process: str
    mode: Mode
    # `idle` is a watcher or an actuator whose platform has nothing for it to do.
    role: Literal[Role, "idle"]
    ready: bool
    # How many revisions of the log it has yet to read. Null if it does not read the log.
    behind: int | None
    # The kind of error with which it has just failed, and been started again.
    fault: str | None = None


class Heartbeat(Struct, frozen=True):
    replicas: tuple[Replica, ...]
    # The workers that the fleet has work for, by this process's settings.
    wanted: dict[str, Literal["act", "observe"]]
    # The process knows the events up to this inbox sequence to be judged. The log cannot tell that, since
    # events that change nothing are not logged.
    judged: int
    # This is set if the process reaches another cluster than the one that the fleet is tied to.
    mismatch: str | None
    # How many seconds the clocks of its `host` and of `nats` are ahead of the fleet's time.
    skews: dict[str, float]


def _wanted(fleet: Fleet) -> dict[str, Literal["act", "observe"]]:
    platform, modes = fleet.platform, fleet.settings.modes
    wanted: dict[str, Literal["act", "observe"]] = {"ledger": "act"}
    if platform.needs_watcher:
        wanted["watcher"] = "act"
    if platform.needs_actuator:
        wanted["actuator"] = "act"
    return wanted | {
        name: mode for name in modes.__struct_fields__ if (mode := getattr(modes, name)) != "off"
    }


def _heartbeat(fleet: Fleet, contexts: Sequence[FleetContext], end: int) -> Heartbeat:
    process, wanted = f"{socket.gethostname()}:{os.getpid()}", _wanted(fleet)

    def replica(context: FleetContext) -> Replica:
        mirror, ready = context.mirror, context.ready()
        reads = mirror.live or mirror.tip.revision or not ready
        behind = max(0, end - mirror.tip.revision) if reads else None
        idle = context.worker in ("watcher", "actuator") and context.worker not in wanted
        role: Literal[Role, "idle"] = "idle" if idle else context.role
        return Replica(context.worker, process, context.mode, role, ready, behind, context.fault)

    judged = max(context.mirror.state.inbox for context in contexts)
    mismatch = fleet.platform.guard.problem if fleet.platform.guard else None
    return Heartbeat(tuple(map(replica, contexts)), wanted, judged, mismatch, fleet.clock.skews())


async def send_heartbeats(fleet: Fleet, contexts: Sequence[FleetContext]) -> None:
    bucket, key = await open_leases(fleet), f"{fleet.name}.beat.{uuid4().hex}"
    try:
        while True:
            # The key stays the same after an outage, so that no process is listed twice.
            with suppress(*OUTAGES):
                await bucket.put(key, encode(_heartbeat(fleet, contexts, await fleet.log.last_revision())))
            await asyncio.sleep(_BEAT_SECONDS)
    finally:
        if fleet.nats.is_connected:
            with suppress(*OUTAGES):
                async with asyncio.timeout(_FAREWELL_SECONDS):
                    await bucket.delete(key)


async def read_heartbeats(fleet: Fleet) -> list[Heartbeat]:
    """Return the last heartbeat of each process that has sent one within the life of a lease."""
    jetstream, stream, heartbeats = fleet.nats.jetstream(timeout=API_SECONDS), f"KV_{LEASE_BUCKET}", []
    with suppress(NotFoundError):
        info = await jetstream.stream_info(stream, f"$KV.{LEASE_BUCKET}.{fleet.name}.beat.*")
        for subject in info.state.subjects or ():
            # A key may have expired meanwhile, and a deleted one is empty.
            with suppress(NotFoundError, DecodeError):
                message = await jetstream.get_last_msg(stream, subject)
                heartbeats.append(decode(message.data or b"", Heartbeat))
    return heartbeats
