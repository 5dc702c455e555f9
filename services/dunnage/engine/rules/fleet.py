"""What concerns a fleet as a whole: its settings, policy, syncs, pauses, metrics and notes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from hashlib import sha256

from msgspec.structs import replace

from dunnage.engine.model.policies import as_policy
from dunnage.engine.rules import Facts, Invalid, brakes, pools
from dunnage.engine.rules.identity import forget
from dunnage.engine.scoring.steps.catalog import policy_faults
from dunnage.engine.state import State
from dunnage_schemas.codec import encode
from dunnage_schemas.facts import (
    CURRENT,
    Changes,
    MetricRecorded,
    NoteCleared,
    NoteRaised,
    PolicyChanged,
    StatusChanged,
)
from dunnage_schemas.inbound import Listing, Removal, SyncFinish, SyncListing, SyncStart
from dunnage_schemas.model import Metric, Pool
from dunnage_schemas.policy import Policy, PolicyExtension
from dunnage_schemas.proposals import SetNote
from dunnage_schemas.quantities import Duration
from dunnage_schemas.records import NodeRecord, Status, Sync, WorkloadRecord

LONGEST_SYNC = timedelta(days=1)


@dataclass(frozen=True, slots=True)
class Setup:
    """What the ledger knows from its settings."""

    inbox: str
    # Whether a watcher lists the fleet, so that nothing may be decided before its first sync.
    watched: bool = False
    stale_after: Duration | None = None
    policy: Policy | None = None
    pools: tuple[Pool, ...] = ()


def restate(state: State, status: Status, reason: str) -> Facts:
    if status != state.tables["status"].get(CURRENT):
        yield StatusChanged(reason=reason, changes=Changes(status={CURRENT: status}))


def configure(state: State, setup: Setup, now: datetime) -> Facts:
    """Take from the settings what has changed in them since they were last taken."""
    status = replace(state.status, inbox=setup.inbox, stale_after=setup.stale_after)
    if not setup.watched or state.revision == 0:
        status = replace(status, synced=not setup.watched)
    yield from restate(state, status, "the ledger read its settings")
    seeds: dict[str, Policy | Pool] = {f"pool/{pool.name}": pool for pool in setup.pools}
    if setup.policy is not None:
        seeds["policy"] = setup.policy
    digests = {key: sha256(encode(seed)).hexdigest()[:16] for key, seed in seeds.items()}
    for key, seed in seeds.items():
        if status.seeds.get(key) != digests[key]:
            yield from (
                pools.observe(state, seed, now) if isinstance(seed, Pool) else change_policy(state, seed)
            )
    yield from restate(state, replace(status, seeds=status.seeds | digests), "the settings seeded the fleet")


def change_policy(state: State, policy: Policy) -> Facts:
    """The pipeline that it names may be one that an extension brings."""
    yield from _set_policy(state, CURRENT, policy)


def extend_policy(state: State, extension: PolicyExtension) -> Facts:
    yield from _set_policy(state, f"from/{extension.source}", as_policy(extension))


def _set_policy(state: State, key: str, policy: Policy) -> Facts:
    if policy == state.tables["policy"].get(key, Policy()):
        return
    with state.speculation():
        state.put("policy", key, policy)
        for path, cause in policy_faults(state.policy):
            raise Invalid(f"{path}: {cause}")
    withdrawn = key != CURRENT and policy == Policy()
    yield PolicyChanged(changes=Changes(policy={key: None if withdrawn else policy}))


def start_sync(state: State, start: SyncStart, now: datetime) -> Facts:
    renewed = state.status.syncs.get(start.id)
    sync = Sync(
        revision=renewed.revision if renewed else state.revision + 1,
        deadline=now + min(start.timeout, LONGEST_SYNC),
    )
    syncs = state.status.syncs | {start.id: sync}
    yield from restate(state, replace(state.status, syncs=syncs), "a sync started")


def finish_sync(state: State, finish: SyncFinish, now: datetime) -> Facts:
    """Only the platform's own sync, which has no id, makes a fleet synced."""
    yield from sweep(state, finish, now)
    status = state.status
    if finish.origin and status.origin not in (None, finish.origin):
        # They would drop the old origin's objects if the fleet went back to it.
        yield from forget("tombstones", state.tombstones)
    syncs = {name: other for name, other in status.syncs.items() if name != finish.id}
    synced, origin = status.synced or not finish.id, finish.origin or status.origin
    yield from restate(state, replace(status, syncs=syncs, synced=synced, origin=origin), "a sync finished")


def sweep(state: State, listing: Listing, now: datetime) -> Facts:
    """Remove what a listing lacks, unless that is too much to believe."""
    if listing.workloads is not None:
        # No platform lists a workload that it has yet to start. Its hold ends by itself.
        live = listing.workloads | state.flagged.of("expected")
        lacking = list(_unlisted(state, state.workloads, listing, live))
        yield from brakes.sweep(state, "workloads", listing, lacking, now)
    if listing.nodes is not None:
        lacking = list(_unlisted(state, state.nodes, listing, listing.nodes))
        yield from brakes.sweep(state, "nodes", listing, lacking, now)


def _unlisted(
    state: State,
    records: Mapping[str, NodeRecord | WorkloadRecord],
    listing: Listing,
    live: frozenset[str],
) -> Iterable[Removal]:
    start, stop = (listing.start, listing.stop) if isinstance(listing, SyncListing) else ("", None)
    sync = state.status.syncs.get(listing.id)
    version = listing.version if listing.origin in (None, state.status.origin) else None
    names = records.keys() - live
    for name in sorted(name for name in names if start <= name and (stop is None or name < stop)):
        record = records[name]
        if version is not None and record.version is not None:
            if record.version <= version:
                yield Removal(name=name, version=version)
        elif sync and record.seen < sync.revision:
            yield Removal(name=name)


def pause(state: State, paused: bool) -> Facts:
    if state.status.paused != paused:
        reason = "an operator paused the fleet" if paused else "an operator resumed the fleet"
        yield from restate(state, replace(state.status, paused=paused), reason)


def metric_key(
    name: str, *, node: str | None = None, workload: str | None = None, project: str | None = None
) -> str:
    """A metric is about its workload if it names one, or else about its node and project."""
    return encode((name, workload) if workload else (name, node, project)).decode()


def record_metric(state: State, metric: Metric, at: datetime, now: datetime) -> Facts:
    key = metric_key(metric.name, node=metric.node, workload=metric.workload, project=metric.project)
    at = min(metric.at or at, now)
    old, metric = state.metrics.get(key), replace(metric, at=at)
    if old is None or old.at is None or (at >= old.at and metric != old):
        yield MetricRecorded(changes=Changes(metrics={key: metric}))


def set_note(state: State, proposal: SetNote) -> Facts:
    note, changes = proposal.note, Changes(notes={proposal.key: proposal.note})
    if note == state.notes.get(proposal.key):
        return
    if note is None:
        yield NoteCleared(changes=changes)
    else:
        yield NoteRaised(
            worker=note.worker, text=note.text, proposed=note.proposed is not None, changes=changes
        )
