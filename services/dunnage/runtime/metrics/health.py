"""Works out whether a fleet is healthy and what it is doing, for `dunnage status` and the HTTP API.

Each process sends a heartbeat once a second for each of its fleets, which says how its workers are doing.
A heartbeat is a key beside the leases, so it expires as they do. Only `status` and recovery read it.
"""

import asyncio
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Literal
from uuid import uuid4

from msgspec import DecodeError, Struct
from msgspec.structs import asdict
from nats.js import api
from nats.js.errors import NotFoundError

from dunnage.engine.planners.dead_nodes import dead_nodes, describe
from dunnage.engine.rules.maintenance import progress_of
from dunnage.engine.rules.status import LEDGER
from dunnage.engine.state import State
from dunnage.runtime.base.settings import Mode
from dunnage.runtime.base.tasks import OUTAGES, now
from dunnage.runtime.broker.streams import API_SECONDS, LEASE_BUCKET, SYNCING_SINCE, server_version
from dunnage.runtime.fleet.context import FleetContext, Role
from dunnage.runtime.fleet.damage import check_log
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.fleet.lease import open_leases
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.facts import CURRENT
from dunnage_schemas.limits import MAX_FLEET_RESOURCES

_BEAT_SECONDS = 1.0
_FAREWELL_SECONDS = 0.5
# Beyond these, being behind is a fault and no longer a burst of work. The alert rules have the same number.
MAX_BEHIND = 5_000
MAX_WAIT_SECONDS = 30
MAX_SKEW_SECONDS = 5
_REDIS_SECONDS = 2
# So many dead nodes are named, each with so many of its workloads.
_MOST_NAMED = 10
# These workers are expected when no process is there to say what the fleet's settings want.
_ALWAYS_WANTED = {"ledger": "act", "scheduler": "act"}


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
    deciding = asdict(modes)
    if deciding.pop("evacuation") == "act":
        deciding["descheduler"] = "act"
    return wanted | {name: mode for name, mode in deciding.items() if mode != "off"}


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


class Activity(Struct, frozen=True):
    """What the fleet holds, and what is under way."""

    nodes: int
    workloads: int
    # Workloads without a node: those that have yet to be judged, and those that no node fits.
    pending: int
    unschedulable: int
    # Moves that are planned or running.
    moving: int
    # Notes: what workers in `observe` mode would do, and what stands in a worker's way.
    proposed: int
    obstacles: int
    paused: bool


class InboxBacklog(Struct, frozen=True, rename="camel"):
    """The events that the ledger has yet to judge."""

    waiting: int
    oldest_seconds: float


class Health(Struct, frozen=True, rename="camel"):
    """The answer of `status`. A field that could not be read is null."""

    fleet: str
    # True exactly if there are no problems.
    healthy: bool
    problems: Sequence[str]
    warnings: Sequence[str] = ()
    revision: int | None = None
    workers: Sequence[Replica] = ()
    missing: Sequence[str] = ()
    inbox: InboxBacklog | None = None
    redis_behind: int | None = None
    dead_letters: int | None = None
    activity: Activity | None = None


def activity_of(state: State) -> Activity:
    backlog, proposed = state.backlog, sum(note.proposed is not None for note in state.notes.values())
    return Activity(
        nodes=len(state.nodes),
        workloads=len(state.workloads),
        pending=len(backlog.pending) + len(backlog.foreign),
        unschedulable=sum(map(len, backlog.unschedulable.values())),
        moving=sum(len(state.moves_by_state.of(phase)) for phase in ("planned", "running")),
        proposed=proposed,
        obstacles=len(state.notes) - proposed,
        paused=state.status.paused,
    )


async def check_health(fleet: Fleet, state: State) -> Health:
    """Check a fleet, given a recent state of it. Raises one of `OUTAGES` if NATS is away or has lost data."""
    await check_log(fleet)
    heartbeats, revision = await read_heartbeats(fleet), await fleet.log.last_revision()
    replicas = [replica for beat in heartbeats for replica in beat.replicas]
    replicas.sort(key=lambda replica: (replica.worker, replica.process))
    missing = _missing(heartbeats, replicas)
    judged = max([state.inbox, *(beat.judged for beat in heartbeats)])
    inbox = await _backlog(fleet, judged, _nats_skew(heartbeats))
    redis, dead = await _redis_behind(fleet, revision), await fleet.dead.count()
    findings = [*_of_workers(replicas, missing), *_of_servers(inbox, redis, dead), *_of_state(state)]
    findings += _of_clocks(heartbeats)
    findings += _of_log(server_version(fleet.nats), (await fleet.log.info()).config)
    mismatched = (beat for beat in heartbeats if beat.mismatch)
    stopped = sorted(f"{beat.replicas[0].process} has stopped: {beat.mismatch}" for beat in mismatched)
    problems = [*stopped, *(text for serious, text in findings if serious)]
    warnings = [text for serious, text in findings if not serious]
    readings = revision, replicas, sorted(missing), inbox, redis, dead, activity_of(state)
    return Health(fleet.name, not problems, problems, warnings, *readings)


def _missing(heartbeats: Sequence[Heartbeat], replicas: Sequence[Replica]) -> dict[str, str]:
    """Return the mode of each worker that is wanted and does not run. Where settings differ, `act` wins."""
    stated = [pair for beat in heartbeats for pair in beat.wanted.items()] or _ALWAYS_WANTED.items()
    running = {replica.worker for replica in replicas}
    return {worker: mode for worker, mode in sorted(stated, reverse=True) if worker not in running}


async def _backlog(fleet: Fleet, judged: int, nats_skew: float) -> InboxBacklog:
    stored = (await fleet.inbox.info()).state
    first, waited = max(judged + 1, stored.first_seq), 0.0
    if waiting := max(0, stored.last_seq - first + 1):
        with suppress(NotFoundError):
            jetstream = fleet.nats.jetstream(timeout=API_SECONDS)
            if since := (await jetstream.get_msg(fleet.inbox.stream, first)).time:
                waited = max(0, (now() - since).total_seconds() + nats_skew)
    return InboxBacklog(waiting, round(waited, 1))


async def _redis_behind(fleet: Fleet, revision: int) -> int | None:
    try:
        async with asyncio.timeout(_REDIS_SECONDS):
            await fleet.snapshot.check()
            return max(0, revision - await fleet.snapshot.revision())
    except OUTAGES:
        return None


# Each finding says whether it makes the fleet unhealthy, and has a message.
Findings = Iterator[tuple[bool, str]]


def _of_workers(replicas: Sequence[Replica], missing: dict[str, str]) -> Findings:
    for worker, mode in sorted(missing.items()):
        yield mode == "act", f"no {worker} is running" + ("" if mode == "act" else ", so none observes")
    for worker in dict.fromkeys(replica.worker for replica in replicas):
        own = [replica for replica in replicas if replica.worker == worker]
        working = any(replica.ready and replica.role != "standby" for replica in own)
        if not working and all(replica.ready for replica in own):
            yield True, f"no {worker} leads yet"
        for replica in own:
            name = f"the {worker} in {replica.process}"
            if replica.fault:
                yield True, f"{name} failed with {replica.fault}, and its log says why"
            elif not replica.ready:
                yield not working, f"{name} is not ready"
            elif (replica.behind or 0) > MAX_BEHIND:
                yield replica.role != "standby", f"{name} is {replica.behind:,} revisions behind"


def _of_servers(inbox: InboxBacklog, redis: int | None, dead: int) -> Findings:
    if inbox.oldest_seconds > MAX_WAIT_SECONDS:
        yield True, f"an event has waited in the inbox for {inbox.oldest_seconds:,.0f} s"
    if redis is None:
        yield True, "Redis cannot be read"
    elif redis > MAX_BEHIND:
        yield True, f"Redis is {redis:,} revisions behind the log"
    if dead:
        yield False, f"{dead:,} of the events were rejected; `dunnage dead` lists them"


def _nats_skew(heartbeats: Sequence[Heartbeat]) -> float:
    return max((beat.skews["nats"] for beat in heartbeats), key=abs, default=0)


def _of_clocks(heartbeats: Sequence[Heartbeat]) -> Findings:
    """Warn of clocks that are off. That is no problem, since the fleet keeps its own time."""
    skews = {beat.replicas[0].process: beat.skews["host"] for beat in heartbeats}
    for place, seconds in (("NATS", _nats_skew(heartbeats)), *sorted(skews.items())):
        if abs(seconds) > MAX_SKEW_SECONDS:
            side = "ahead of" if seconds > 0 else "behind"
            yield False, f"the clock of {place} is {abs(seconds):,.0f} s {side} the fleet's time"


def _of_log(version: tuple[int, int, int], config: api.StreamConfig) -> Findings:
    """Warn if the log cannot be durable. NATS does not tell whether `sync_interval: always` is really set."""
    server = f"NATS {'.'.join(map(str, version))}"
    if version < SYNCING_SINCE:
        yield False, f"{server} cannot sync each write to disk, so a loss of power can lose facts; upgrade it"
    elif config.storage == api.StorageType.MEMORY or config.persist_mode == api.PersistMode.ASYNC:
        yield False, "the log's stream is set to acknowledge facts before they are on disk"
    if (config.num_replicas or 1) > 1 and not config.allow_atomic:
        yield False, f"the replicated log takes one fact at a time, since {server} gives it no atomic batches"


def _of_state(state: State) -> Findings:
    if obstacle := state.undecidable:
        yield state.status.stale, f"nothing is decided, because {obstacle}"
    for kind, brake in sorted(state.status.brakes.items()):
        unlisted = len(state.held.of((kind, False)))
        held = unlisted + len(state.held.of((kind, True)))
        text = f"no pool shrinks, because {brake.reason}; {held:,} removals are held"
        # Only the removals that a listing caused may wait for ever, so only they are a problem.
        yield unlisted > 0, f"{text}; if they are really gone, run `dunnage confirm`"
    if (own := state.tables["policy"].get(CURRENT)) and own.headroom != state.policy.headroom:
        yield False, "the stored policy has more headroom than the limit, and the rest is ignored"
    if (names := len(state.resource_names)) > MAX_FLEET_RESOURCES:
        yield False, f"the fleet has {names:,} resource names, and only {MAX_FLEET_RESOURCES} can be used"
    dead = dead_nodes(state)
    for name in list(dead)[:_MOST_NAMED]:
        yield False, describe(state, name, dead[name], _MOST_NAMED)
    if len(dead) > _MOST_NAMED:
        yield (
            False,
            f"{len(dead):,} nodes in all are not ready and hold workloads; `dunnage get notes` names them",
        )
    unkept = [state.notes[key].text for key in sorted(state.notes_by_worker.of(LEDGER))]
    yield from ((False, text) for text in unkept[:_MOST_NAMED])
    if len(unkept) > _MOST_NAMED:
        yield False, "more reservations are short; `dunnage get reservations` lists them"
    if state.policy.failover and state.workloads and not state.protected:
        yield False, "the policy has `failover`, but no room is kept, since no running workload is protected"
    if state.status.paused:
        yield False, "disruptive work is paused; `dunnage resume` ends that"
    if roll := state.status.maintenance:
        text = f"the maintenance of {roll.selection} has {progress_of(state)}"
        yield False, f"{text}; `dunnage maintain --status` lists them"
    if overrun := sum(move.overrun for move in state.active_moves()):
        yield False, f"{overrun:,} of the moves have taken too long"
