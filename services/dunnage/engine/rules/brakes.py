"""The brake on removals that would take an implausible share of a fleet's workloads or nodes.

The loss is measured from the fleet's recent peak, so arrivals make up for removals, and removals that were
to be expected lower the peak. While a brake is on, no pool shrinks.

What a listing merely lacks stays as it is until a later listing or an operator confirms it. A removal that
names its object is better evidence, and its sender may never list anything. So such an object is kept only
while nothing needs its room, and its removal stands once `holdFor` has passed without a contradiction.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from msgspec.structs import replace

from dunnage.engine.model.shape import shape_of
from dunnage.engine.rules import Facts, nodes, workloads
from dunnage.engine.rules.identity import KEYS_PER_FACT, are_namesakes, forget, is_older, removes
from dunnage.engine.state import State
from dunnage_schemas import facts
from dunnage_schemas.inbound import Listing, Removal, RemovalConfirmation, SyncListing, WorkloadRemoval
from dunnage_schemas.model import Node, Workload
from dunnage_schemas.records import Brake, HeldRemoval, Kind, NodeRecord, Peak, WorkloadRecord

# A peak counts for this long.
WINDOW = timedelta(minutes=10)
# A peak is kept only to within this share, so that ordinary churn logs nothing about it.
_TOLERANCE = 0.1
# A fleet of few nodes may lose this many times the policy's number of workloads. Named removals go through
# up to as many times its numbers, though the brake is on.
_LENIENCE = 10
_REMOVE = {"workloads": workloads.remove, "nodes": nodes.remove}
_GONE = "the platform reported that it is gone, and that is yet to be confirmed"

Record = NodeRecord | WorkloadRecord


def remove(state: State, removal: Removal, now: datetime) -> Facts:
    """Judge the removal of one named object."""
    kind: Kind = "workloads" if isinstance(removal, WorkloadRemoval) else "nodes"
    records, held = _records(state, kind), state.removals.get(_key(kind, removal.name))
    record = records.get(removal.name)
    if record is None or not removes(removal, record):
        yield from _REMOVE[kind](state, removal, now)
        return
    if held and held.named:
        return
    yield from _note_peak(state, kind, now)
    peak, expected = _peak(state, kind, now), bool(held) or _is_expected(record, removal)
    lost = peak.count - len(records) + 1 if peak else 0
    if peak and not expected and _is_implausible(state, kind, lost, peak.count):
        brake, hold_for = state.status.brakes.get(kind), state.policy.brakes.hold_for
        if brake is None or brake.until is None or brake.until < peak.at + hold_for:
            reason = f"at least {lost:,} of {peak.count:,} {kind} were removed within minutes"
            yield _brake(state, kind, Brake(reason=reason, revision=state.revision + 1, until=now + hold_for))
        if lost > _LENIENCE * _most(state, kind) and not _is_room_needed(state):
            yield from _hold_named(state, kind, record, removal, now)
            return
    excused = peak and expected and lost > _TOLERANCE * peak.count
    lowered = replace(peak, count=peak.count - 1) if peak and excused else None
    yield from _carry_out(state, kind, removal, now, lowered)


def _is_expected(record: Record, removal: Removal) -> bool:
    if isinstance(record, NodeRecord):
        return bool(record.drain or record.cordoned or not record.ready)
    rejected = isinstance(removal, WorkloadRemoval) and removal.rejected_by
    return bool(record.state != "running" or record.ending or record.move or record.daemon or rejected)


def _hold_named(state: State, kind: Kind, record: Record, removal: Removal, now: datetime) -> Facts:
    """The object is marked, so that nothing is placed on it, moves it or counts on it."""
    held = _held(state, kind, removal, named=True)
    if isinstance(record, NodeRecord):
        yield from nodes.give_up(state, record.name, now)
        yield _updated(replace(record, fault=record.fault or _GONE), held)
    else:
        yield _updated(replace(record, ending=True), held)


def sweep(state: State, kind: Kind, listing: Listing, lacking: Sequence[Removal], now: datetime) -> Facts:
    """Judge a listing of one kind, or a part of one. `lacking` is what it would remove."""
    records, live = _records(state, kind), getattr(listing, kind)
    if kind in state.status.brakes:
        yield from _take_back(state, kind, listing, live)
    confirmed, doubtful = list[Removal](), list[Removal]()
    for removal in lacking:
        held = state.removals.get(_key(kind, removal.name))
        if listing.confirmed or (held and (held.named or _is_later(state, listing, held))):
            confirmed.append(removal)
        elif held is None:
            doubtful.append(removal)
    if confirmed:
        yield _with_peak(state, kind, Peak(count=len(records) - len(confirmed), at=now))
    elif doubtful:
        yield from _note_peak(state, kind, now)
    if doubtful and _is_doubted(state, kind, listing, len(records) - len(lacking), now):
        yield from _hold_unlisted(state, kind, listing, doubtful)
    else:
        confirmed += doubtful
    for removal in confirmed:
        yield from _carry_out(state, kind, removal, now)
    yield from _settle_run(state, kind, listing, live, now)


def _is_doubted(state: State, kind: Kind, listing: Listing, left: int, now: datetime) -> bool:
    """Whether an earlier part of the listing is held, or it leaves too few, counting what it brought."""
    brake, peak = state.status.brakes.get(kind), _peak(state, kind, now)
    if brake and state.held.of((kind, False)) and not _is_later(state, listing, brake):
        return True
    if peak is None or not _is_implausible(state, kind, peak.count - left, peak.count):
        return False
    sync, new = state.status.syncs.get(listing.id), 0
    if sync and kind == "workloads":
        new = sum(workload.arrival > sync.revision for workload in state.workloads.values())
    return _is_implausible(state, kind, peak.count - new - left, peak.count - new)


def _hold_unlisted(state: State, kind: Kind, listing: Listing, removals: Sequence[Removal]) -> Facts:
    old = state.status.brakes.get(kind)
    if old is None or _is_later(state, listing, old) or not state.held.of((kind, False)):
        reason = f"a listing lacked at least {len(removals):,} of {len(_records(state, kind)):,} {kind}"
        until, revision = old.until if old else None, state.revision + 1
        brake = Brake(reason=reason, revision=revision, version=listing.version, until=until)
        yield _brake(state, kind, brake)
    for first in range(0, len(removals), KEYS_PER_FACT):
        some = removals[first : first + KEYS_PER_FACT]
        held: dict[str, HeldRemoval | None] = {
            _key(kind, removal.name): _held(state, kind, removal, named=False) for removal in some
        }
        yield facts.RecordsKept(changes=facts.Changes(removals=held))


def _take_back(state: State, kind: Kind, listing: Listing, live: frozenset[str]) -> Facts:
    """Drop the held removals of what a later listing has, and of what has gone by other means."""
    records, unlisted = _records(state, kind), state.held.of((kind, False))
    for name in sorted(state.held.of((kind, True)) & live & records.keys()):
        record = records[name]
        if _is_later(state, listing, state.removals[_key(kind, name)]):
            if isinstance(record, NodeRecord):
                yield _updated(replace(record, fault=None if record.fault == _GONE else record.fault), None)
            else:
                yield _updated(replace(record, ending=False), None)
    keys = (_key(kind, name) for name in (unlisted & live) | (unlisted - records.keys()))
    yield from forget("removals", (key for key in keys if _is_later(state, listing, state.removals[key])))


def _settle_run(state: State, kind: Kind, listing: Listing, live: frozenset[str], now: datetime) -> Facts:
    """The end of a later listing confirms a run of removals, unless the listing has what they took."""
    brake = state.status.brakes.get(kind)
    if brake is None or not _is_later(state, listing, brake):
        return
    if any(f"{kind[:-1]}/{name}" in state.tombstones for name in live - _records(state, kind).keys()):
        until = now + state.policy.brakes.hold_for
        renewed = replace(brake, revision=state.revision + 1, version=listing.version, until=until)
        yield _brake(state, kind, renewed)
    elif brake.until and not (isinstance(listing, SyncListing) and listing.stop is not None):
        yield _brake(state, kind, replace(brake, until=None))


def _is_later(state: State, listing: Listing, earlier: Brake | HeldRemoval) -> bool:
    """Whether a listing began after the brake or the held removal. A repeat of a listing confirms nothing."""
    sync = state.status.syncs.get(listing.id)
    if sync and sync.revision > earlier.revision:
        return True
    return listing.version is not None and earlier.version is not None and listing.version > earlier.version


def before_report(state: State, report: Node | Workload, now: datetime, *, asking: bool = False) -> Facts:
    """A report cancels an object's held removal, unless it is late or is about a new object of that name."""
    kind: Kind = "nodes" if isinstance(report, Node) else "workloads"
    key, record = _key(kind, report.name), _records(state, kind).get(report.name)
    if (held := state.removals.get(key)) is None:
        return
    if record and held.named:
        late = report.version is not None and held.version is not None and report.version <= held.version
        anew = isinstance(report, Workload) and (asking or report.node is None)
        if late or anew or is_older(report, record) or are_namesakes(report, record):
            yield from _carry_out(state, kind, held, now)
            return
    if not (record and is_older(report, record) and not are_namesakes(report, record)):
        yield from forget("removals", [key])


def confirm(state: State, _: RemovalConfirmation, now: datetime) -> Facts:
    """An operator says that all that is held is really gone."""
    for kind in sorted(state.status.brakes, reverse=True):
        yield from _release(state, kind, state.held.of((kind, False)) | state.held.of((kind, True)), now)
        yield _brake(state, kind, None)


def review(state: State, now: datetime, judged_until: datetime) -> Facts:
    """Let named removals through once they stand or their room is needed, and end a brake that is over.

    `holdFor` goes by `judged_until`, since a later event may still contradict a removal.
    """
    for kind, brake in sorted(state.status.brakes.items()):
        if brake.until and brake.until > (latest := now + state.policy.brakes.hold_for) + WINDOW:
            # The clock was ahead, or the policy has changed.
            yield _brake(state, kind, replace(brake, until=latest))
        over, named = brake.until is None or brake.until <= judged_until, state.held.of((kind, True))
        if named and not (over or _is_room_needed(state)):
            named = named & _in_the_way(state) if kind == "workloads" else set()
        yield from _release(state, kind, named, now)
        if over and not state.held.of((kind, False)):
            yield _brake(state, kind, None)


def _is_room_needed(state: State) -> bool:
    backlog = state.backlog
    if backlog.unschedulable or backlog.foreign:
        return True
    first = state.workloads[backlog.pending[0].name] if backlog.pending else None
    return first is not None and not state.pipeline.fitting(shape_of(first)).any()


def _in_the_way(state: State) -> set[str]:
    """The workloads on the nodes that an operator drains, or where one wishes for another size."""
    wishing = {state.workloads[name].node or "" for name in state.flagged.of("resizing")}
    pressed = wishing | state.nodes_by_drainer.of("operator")
    return {name for node in pressed for name in state.accounts.of(node).residents}


def _release(state: State, kind: Kind, names: Iterable[str], now: datetime) -> Facts:
    for name in sorted(names):
        yield from _carry_out(state, kind, state.removals[_key(kind, name)], now)


def _carry_out(
    state: State, kind: Kind, removal: Removal | HeldRemoval, now: datetime, peak: Peak | None = None
) -> Facts:
    """The fact that removes the object also forgets that it was held, and stores any new `peak`."""
    key = _key(kind, removal.name)
    for fact in _REMOVE[kind](state, removal, now):
        more: dict[str, Any] = {}
        if isinstance(fact, facts.NodeRemoved | facts.WorkloadRemoved):
            more |= {"removals": {key: None}} if key in state.removals else {}
            more |= {"status": _with_peak(state, kind, peak).changes.status} if peak else {}
        yield replace(fact, changes=replace(fact.changes, **more)) if more else fact
    if key in state.removals:
        yield from forget("removals", [key])


def _is_implausible(state: State, kind: Kind, lost: int, among: int) -> bool:
    small = kind == "workloads" and len(state.nodes) <= state.policy.brakes.nodes
    plausible = _most(state, kind) * (_LENIENCE if small else 1)
    return lost > plausible and lost > state.policy.brakes.share * among


def _most(state: State, kind: Kind) -> int:
    """The loss that is plausible in a fleet of any size."""
    return state.policy.brakes.nodes if kind == "nodes" else state.policy.brakes.workloads


def _peak(state: State, kind: Kind, now: datetime) -> Peak | None:
    peak = state.status.peaks.get(kind)
    return peak if peak and peak.at <= now < peak.at + WINDOW else None


def _note_peak(state: State, kind: Kind, now: datetime) -> Facts:
    count, peak = len(_records(state, kind)), _peak(state, kind, now)
    if _is_implausible(state, kind, count, count) and (peak is None or count > peak.count * (1 + _TOLERANCE)):
        yield _with_peak(state, kind, Peak(count=count, at=now))


def _with_peak(state: State, kind: Kind, peak: Peak) -> facts.RecordsKept:
    status = replace(state.status, peaks=state.status.peaks | {kind: peak})
    return facts.RecordsKept(changes=facts.Changes(status={facts.CURRENT: status}))


def _brake(state: State, kind: Kind, brake: Brake | None) -> facts.StatusChanged:
    """Put a brake on, or with None end it and accept the fleet's size as it is."""
    status = state.status
    if brake:
        status = replace(status, brakes=status.brakes | {kind: brake})
    else:
        brakes = {other: kept for other, kept in status.brakes.items() if other != kind}
        peaks = {other: peak for other, peak in status.peaks.items() if other != kind}
        status = replace(status, brakes=brakes, peaks=peaks)
    reason = f"removals are held: {brake.reason}" if brake else f"removals of {kind} are no longer held"
    return facts.StatusChanged(reason=reason, changes=facts.Changes(status={facts.CURRENT: status}))


def _updated(record: Record, held: HeldRemoval | None) -> facts.NodeUpdated | facts.WorkloadUpdated:
    name = record.name
    if isinstance(record, NodeRecord):
        changes = facts.Changes(nodes={name: record}, removals={_key("nodes", name): held})
        return facts.NodeUpdated(node=name, changes=changes)
    changes = facts.Changes(workloads={name: record}, removals={_key("workloads", name): held})
    return facts.WorkloadUpdated(workload=name, changes=changes)


def _held(state: State, kind: Kind, removal: Removal, *, named: bool) -> HeldRemoval:
    name, uid, version, revision = removal.name, removal.uid, removal.version, state.revision + 1
    return HeldRemoval(kind=kind, name=name, uid=uid, version=version, revision=revision, named=named)


def _key(kind: Kind, name: str) -> str:
    return f"{kind}/{name}"


def _records(state: State, kind: Kind) -> Mapping[str, Record]:
    return state.nodes if kind == "nodes" else state.workloads
