"""Syncs, during which nothing is decided, and the listings that remove what a platform no longer has."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from msgspec.structs import replace

from dunnage.engine.rules import Facts, brakes, plain_objects
from dunnage.engine.rules.identity import forget
from dunnage.engine.rules.status import set_status
from dunnage.engine.state import State
from dunnage_schemas.inbound import (
    BudgetRemoval,
    Listing,
    QuotaRemoval,
    Removal,
    ReservationRemoval,
    SyncFinish,
    SyncListing,
    SyncStart,
    VolumeRemoval,
)
from dunnage_schemas.records import NodeRecord, Sync, WorkloadRecord

LONGEST_SYNC = timedelta(days=1)


def start_sync(state: State, start: SyncStart, now: datetime) -> Facts:
    renewed = state.status.syncs.get(start.id)
    revision = renewed.revision if renewed else state.revision + 1
    sync = Sync(revision=revision, deadline=now + min(start.timeout, LONGEST_SYNC))
    syncs = state.status.syncs | {start.id: sync}
    yield from set_status(state, replace(state.status, syncs=syncs), "a sync started")


def finish_sync(state: State, finish: SyncFinish, now: datetime) -> Facts:
    """Only the platform's own sync, which has no id, makes a fleet synced."""
    yield from sweep(state, finish, now)
    status = state.status
    if finish.origin and status.origin not in (None, finish.origin):
        # They would drop the old origin's objects if the fleet went back to it.
        yield from forget("tombstones", state.tombstones)
    syncs = {name: other for name, other in status.syncs.items() if name != finish.id}
    status = replace(status, syncs=syncs, synced=status.synced or not finish.id)
    yield from set_status(state, replace(status, origin=finish.origin or status.origin), "a sync finished")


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
    # Forgetting one of these wrongly removes no workload and no node, so no brake is needed.
    from_platform = {name for name, quota in state.quotas.items() if quota.source}
    reservations = {name for name, record in state.capacity_reservations.items() if record.source}
    for removal, known, listed in (
        (VolumeRemoval, state.volumes.keys(), listing.volumes),
        (QuotaRemoval, from_platform, listing.quotas),
        (BudgetRemoval, state.budgets.keys(), listing.budgets),
        (ReservationRemoval, reservations, listing.reservations),
    ):
        for name in () if listed is None else _covered(listing, known - listed):
            yield from plain_objects.judge(state, removal(name=name), now)


def _covered(listing: Listing, names: Iterable[str]) -> list[str]:
    start, stop = (listing.start, listing.stop) if isinstance(listing, SyncListing) else ("", None)
    return sorted(name for name in names if start <= name and (stop is None or name < stop))


def _unlisted(
    state: State, records: Mapping[str, NodeRecord | WorkloadRecord], listing: Listing, live: frozenset[str]
) -> Iterable[Removal]:
    sync = state.status.syncs.get(listing.id)
    version = listing.version if listing.origin in (None, state.status.origin) else None
    for name in _covered(listing, records.keys() - live):
        record = records[name]
        if version is not None and record.version is not None:
            if record.version <= version:
                yield Removal(name=name, version=version)
        elif sync and record.seen < sync.revision:
            yield Removal(name=name)
