"""Works out whether a fleet is healthy and what it is doing, for `dunnage status` and the HTTP API."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec import Struct
from nats.js import api
from nats.js.errors import NotFoundError

from dunnage.engine.state import State
from dunnage.runtime.base.tasks import OUTAGES, now
from dunnage.runtime.broker.streams import API_SECONDS, SYNCING_SINCE, server_version, stream_name
from dunnage.runtime.fleet.damage import check_log
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.metrics.heartbeat import Heartbeat, Replica, read_heartbeats
from dunnage_schemas.facts import CURRENT
from dunnage_schemas.limits import MAX_FLEET_RESOURCES

# Beyond these, being behind is a fault and no longer a burst of work. The alert rules have the same number.
MAX_BEHIND = 5_000
MAX_WAIT_SECONDS = 30
MAX_SKEW_SECONDS = 5
_REDIS_SECONDS = 2
# These workers are expected when no process is there to say what the fleet's settings want.
_ALWAYS_WANTED = {"ledger": "act", "scheduler": "act"}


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


def unreachable_health(fleet: str, cause: str) -> Health:
    return Health(fleet, False, [cause])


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
    stopped = sorted(
        f"{beat.replicas[0].process} has stopped: {beat.mismatch}" for beat in heartbeats if beat.mismatch
    )
    problems = [*stopped, *(text for serious, text in findings if serious)]
    warnings = [text for serious, text in findings if not serious]
    return Health(
        fleet.name,
        not problems,
        problems,
        warnings,
        revision,
        replicas,
        sorted(missing),
        inbox,
        redis,
        dead,
        activity_of(state),
    )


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
            if since := (await jetstream.get_msg(stream_name("in", fleet.name), first)).time:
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
        # Only the removals that a listing caused may wait for ever, so only they are a problem.
        yield (
            unlisted > 0,
            f"no pool shrinks, because {brake.reason}; {held:,} removals are held; "
            "if they are really gone, run `dunnage confirm`",
        )
    if (own := state.tables["policy"].get(CURRENT)) and own.headroom != state.policy.headroom:
        yield False, "the stored policy has more headroom than the limit, and the rest is ignored"
    if (names := len(state.resource_names)) > MAX_FLEET_RESOURCES:
        yield False, f"the fleet has {names:,} resource names, and only {MAX_FLEET_RESOURCES} can be used"
    if state.status.paused:
        yield False, "disruptive work is paused; `dunnage resume` ends that"
    if overrun := sum(move.overrun for move in state.active_moves()):
        yield False, f"{overrun:,} of the moves have taken too long"
