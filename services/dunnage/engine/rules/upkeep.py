"""What the passing of time does: syncs are given up, a fleet goes stale, moves lapse, and records expire."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from dunnage.engine.rules import Facts, moves, succession
from dunnage.engine.rules.identity import forget
from dunnage.engine.rules.mobility import why_cancel
from dunnage.engine.rules.status import set_status
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, MoveOverran, NodeUpdated

LONG_AGO = datetime.min.replace(tzinfo=UTC)
# An event with a source and an id is applied once within this window.
RECEIPT_LIFE = timedelta(minutes=10)
TOMBSTONE_LIFE = timedelta(hours=1)
REJECTION_LIFE = timedelta(minutes=10)
METRIC_LIFE = timedelta(hours=1)
MOVE_LIFE = timedelta(hours=24)
# How long the explanation of an answer is kept if no workload has its name.
ANSWER_LIFE = timedelta(hours=24)


def watch_clock(state: State, heard_at: datetime, now: datetime) -> Facts:
    """Give up overdue syncs, and mark the fleet stale or fresh. `heard_at` is when its last event came."""
    status = state.status
    syncs = {name: sync for name, sync in status.syncs.items() if sync.deadline > now}
    if syncs != status.syncs:
        yield from set_status(state, status := replace(status, syncs=syncs), "a sync timed out")
    stale = status.stale_after is not None and now - heard_at > status.stale_after
    if stale != status.stale:
        reason = "the fleet went stale" if stale else "the fleet is fresh"
        yield from set_status(state, replace(status, stale=stale), reason)


def review_moves(state: State, now: datetime, judged_until: datetime) -> Facts:
    """Cancel the planned moves that no longer hold, follow successors, and raise the alarm on slow moves.

    Time-outs go by `judged_until`, before which every event has been judged.
    """
    for move in state.active_moves():
        if move.state == "running":
            yield from succession.advance(state, move.id, now, judged_until)
        elif obstacle := why_cancel(state, state.workloads[move.workload], move.to, move.cause):
            yield from moves.end(state, move, "cancelled", obstacle, now)
    for move in state.active_moves():
        if not move.overrun and judged_until - move.planned_at > state.policy.moves.overrun_after:
            changes = Changes(moves={move.id: replace(move, overrun=True)})
            yield MoveOverran(**moves.head(move), changes=changes)


def expire(state: State, now: datetime, started_at: datetime) -> Facts:
    """Receipts and tombstones age only from `started_at`, when the ledger started.

    Publishers repeat themselves after an outage, and what looks like an outage may be a clock's jump.
    """
    answers = state.explanations.keys() - state.workloads.keys()
    aging: dict[str, tuple[timedelta, Iterable[tuple[str, datetime | None]]]] = {
        "receipts": (RECEIPT_LIFE, state.receipts.items()),
        "tombstones": (TOMBSTONE_LIFE, ((key, tombstone.at) for key, tombstone in state.tombstones.items())),
        "metrics": (METRIC_LIFE, ((key, metric.at) for key, metric in state.metrics.items())),
        "moves": (MOVE_LIFE, ((key, move.finished_at) for key, move in state.moves.items())),
        "explanations": (ANSWER_LIFE, ((key, state.explanations[key].at) for key in answers)),
    }
    for table, (life, times) in aging.items():
        if table in ("receipts", "tombstones") and now - started_at <= life:
            continue
        yield from forget(table, (key for key, at in times if at is not None and now - at > life))
    for name in sorted({name for names in state.nodes_by_rejected.values() for name in names}):
        node = state.nodes[name]
        recent = {owner: last for owner, last in node.rejections.items() if now - last.at <= REJECTION_LIFE}
        if recent != node.rejections:
            yield NodeUpdated(node=name, changes=Changes(nodes={name: replace(node, rejections=recent)}))
