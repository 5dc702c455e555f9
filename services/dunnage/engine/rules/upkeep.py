"""What the passing of time does: syncs are given up, a silent fleet goes stale, and old records expire."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from msgspec.structs import replace

from dunnage.engine.rules import Facts
from dunnage.engine.rules.fleet import restate
from dunnage.engine.rules.identity import forget
from dunnage.engine.state import State

# An event with a source and an id is applied once within this window.
RECEIPT_LIFE = timedelta(minutes=10)
TOMBSTONE_LIFE = timedelta(hours=1)
METRIC_LIFE = timedelta(hours=1)
MOVE_LIFE = timedelta(hours=24)


def watch_clock(state: State, heard_at: datetime, now: datetime) -> Facts:
    """`heard_at` is when the fleet's last event came."""
    status = state.status
    syncs = {name: sync for name, sync in status.syncs.items() if sync.deadline > now}
    if syncs != status.syncs:
        yield from restate(state, status := replace(status, syncs=syncs), "a sync timed out")
    stale = status.stale_after is not None and now - heard_at > status.stale_after
    if stale != status.stale:
        yield from restate(
            state, replace(status, stale=stale), "the fleet went stale" if stale else "the fleet is fresh"
        )


def expire(state: State, now: datetime) -> Facts:
    aging: dict[str, tuple[timedelta, Iterable[tuple[str, datetime | None]]]] = {
        "receipts": (RECEIPT_LIFE, state.receipts.items()),
        "tombstones": (TOMBSTONE_LIFE, ((key, one.at) for key, one in state.tombstones.items())),
        "metrics": (METRIC_LIFE, ((key, one.at) for key, one in state.metrics.items())),
        "moves": (MOVE_LIFE, ((key, one.finished_at) for key, one in state.moves.items())),
    }
    for table, (life, times) in aging.items():
        yield from forget(table, (key for key, at in times if at is not None and now - at > life))
