"""A fleet's state as gauges. One process exports each, so that a sum counts nothing twice.

No label holds a workload's name, and only the opt-in gauges hold every node's. Other names that users choose
are labels up to a limit.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from datetime import datetime
from statistics import fmean
from typing import get_args

import numpy as np

from dunnage.engine.model.amounts import limits, total_charge, watermarks
from dunnage.engine.planners.dead_nodes import dead_nodes
from dunnage.engine.rules.failover import uncovered
from dunnage.engine.rules.freed_room import all_rooms
from dunnage.engine.rules.pool_size import size_of, why_frozen
from dunnage.engine.rules.slots import is_in_force
from dunnage.engine.state import State
from dunnage.runtime.base.settings import NodeMetrics
from dunnage.runtime.metrics import tenancy
from dunnage.runtime.metrics.scraping import Gauge, Sample
from dunnage_schemas.model import PackState
from dunnage_schemas.quantities import WHOLE, counts_bytes
from dunnage_schemas.records import Kind, NodeRecord

MOST_NAMED = {
    "resources": 16,
    "pools": 100,
    "groups": 20,
    "quotas": 100,
    "reservations": 100,
    "dead_nodes": 100,
}
_NODE_STATES = ("open", "draining", "cordoned", "not_ready")
_BANDS = 10

_CONDITION = Gauge("dunnage_fleet_condition", "1 while the fleet is syncing, stale or paused.")
_BRAKE = Gauge("dunnage_brake", "1 while removals of workloads or nodes are in doubt.")
_NODES = Gauge("dunnage_nodes", "Nodes, by whether they take workloads.")
_DEAD = Gauge("dunnage_dead_node_workloads", "The workloads of a node that is not ready.")
_BY_FULLNESS = Gauge("dunnage_nodes_by_fullness", "Nodes, by the share of CPU or memory in use, in tenths.")
_OVER = Gauge("dunnage_nodes_over", "Nodes that are above their limit, or their watermark.")
_RESOURCES = Gauge("dunnage_fleet_resources", "The sum over all nodes, in cores, bytes or units.")
_WORKLOADS = Gauge("dunnage_workloads", "Workloads, by state.")
_OLDEST = Gauge("dunnage_oldest_wait_seconds", "The time since the first of the waiting workloads arrived.")
_QUOTA_RESOURCES = Gauge(
    "dunnage_quota_resources", "What a quota has and waits for, in cores, bytes or units."
)
_QUOTA_WAITING = Gauge("dunnage_quota_waiting_workloads", "A quota's workloads that have no node.")
_SLOTS = Gauge(
    "dunnage_reservation_slots", "The slots that a reservation wants and holds, and its workloads."
)
_UNCOVERED_DOMAINS = Gauge(
    "dunnage_failover_uncovered_domains", "Failure domains that have lost their cover."
)
_UNCOVERED_WORKLOADS = Gauge(
    "dunnage_failover_uncovered_workloads", "Protected workloads for which no room to restart is kept."
)
_GANGS = Gauge("dunnage_gangs", "Gangs, by state.")
_VICTIMS = Gauge("dunnage_victims", "Evicted workloads that have not ended yet.")
_MOVES = Gauge("dunnage_moves", "Moves that have not ended.")
_OVERDUE = Gauge("dunnage_moves_overdue", "Moves that have taken longer than the policy allows.")
_POOL_NODES = Gauge("dunnage_pool_nodes", "A pool's bounds, its size with launches, and its joined nodes.")
_POOL_BLOCKED = Gauge("dunnage_pool_blocked", "1 while a pool cannot grow because of a failure.")
_PACKED = Gauge("dunnage_pack_left_nodes", "An assignment group's nodes, by pack-left state.")
_PACKED_FULLNESS = Gauge("dunnage_pack_left_mean_fullness", "The mean share of those nodes that is in use.")
_NOTES = Gauge("dunnage_notes", "A worker's obstacles, and what it would do in act mode.")
_OMITTED = Gauge(
    "dunnage_omitted", "The objects of each kind that are past its limit, and so have no series."
)
_NODE_RESOURCES = Gauge("dunnage_node_resources", "A node's CPU in cores and memory in bytes.")
_NODE_FULLNESS = Gauge("dunnage_pack_left_fullness", "The share of a packed node that is in use.")


def of_fleet(state: State, now: datetime) -> Iterator[Sample]:
    status = state.status
    yield _CONDITION(bool(status.syncs) or not status.synced, condition="syncing")
    yield _CONDITION(status.stale, condition="stale")
    yield _CONDITION(status.paused, condition="paused")
    yield from (_BRAKE(kind in status.brakes, kind=kind) for kind in get_args(Kind))
    yield from _nodes(state)
    yield from _dead_nodes(state)
    yield from _resources(state)
    yield from _workloads(state, now)
    yield from _quotas(state)
    yield from _reservations(state, now)
    yield from _failover(state)
    gangs = Counter(gang.state for gang in tenancy.gang_statuses(state))
    yield from (_GANGS(gangs[stage], state=stage) for stage in get_args(tenancy.GangState))
    overdue = Counter(state.workloads[name].overdue for name in state.flagged.of("evicted"))
    yield _VICTIMS(overdue[False], state="ending")
    yield _VICTIMS(overdue[True], state="overdue")
    for stage in ("planned", "running"):
        yield _MOVES(len(state.moves_by_state.of(stage)), state=stage)
    yield _OVERDUE(sum(move.overrun for move in state.active_moves()))
    yield from _pools(state, now)
    yield from _pack_left(state)
    notes = Counter((note.worker, note.proposed is None) for note in state.notes.values())
    for (worker, obstacle), count in notes.items():
        yield _NOTES(count, worker=worker, kind="obstacle" if obstacle else "proposed")


def of_each_node(state: State, chosen: NodeMetrics) -> Iterator[Sample]:
    columns = state.columns
    shares = columns.fullness().tolist()
    for name, node in state.nodes.items():
        own = {label: node.labels.get(key, "") for label, key in chosen.labels.items()} | {"node": name}
        account, offered = state.accounts.of(name), limits(node)
        fields = {
            "total": offered,
            "reserved": tenancy.reserved_on(state, name),
            "migrating": account.migrating,
        }
        if state.policy.watermark is not None:
            fields["watermark"] = watermarks(node, state.policy.watermark)
        for resource in offered.keys() & {"cpu", "memory"}:
            for field, amounts in fields.items():
                value = _in_units(resource, amounts.get(resource, 0))
                yield _NODE_RESOURCES(value, resource=resource, field=field, **own)
        for group, mark in node.marks.items():
            if mark.pack_left:
                place = {"group": group, "assignment": mark.assignment or "", "state": mark.pack_left}
                yield _NODE_FULLNESS(shares[columns.row_of[name]], **place, **own)


def _in_units(resource: str, amount: float) -> float:
    return amount / (1 if counts_bytes(resource) else WHOLE)


def _named(kind: str, names: Collection[str], first: Collection[str] = ()) -> tuple[list[str], Sample]:
    """The names that get series, and a count of the rest."""
    chosen = sorted(names, key=lambda name: (name not in first, name))[: MOST_NAMED[kind]]
    return chosen, _OMITTED(len(names) - len(chosen), kind=kind)


def _node_state(node: NodeRecord) -> str:
    if not node.ready:
        return "not_ready"
    return "draining" if node.is_emptying else "cordoned" if node.cordoned or node.drain else "open"


def _nodes(state: State) -> Iterator[Sample]:
    counts = Counter(map(_node_state, state.nodes.values()))
    yield from (_NODES(counts[stage], state=stage) for stage in _NODE_STATES)
    columns = state.columns
    shares = columns.fullness()[list(columns.row_of.values())]
    bands = np.minimum(shares * _BANDS, _BANDS - 1).astype(np.intp)
    for band, count in enumerate(np.bincount(bands, minlength=_BANDS).tolist()):
        yield _BY_FULLNESS(count, at_least=f"{band / _BANDS:.1f}")


def _dead_nodes(state: State) -> Iterator[Sample]:
    dead = dead_nodes(state)
    names, omitted = _named("dead_nodes", dead)
    yield omitted
    yield from (_DEAD(len(dead[name]), node=name) for name in names)


def _resources(state: State) -> Iterator[Sample]:
    columns = state.columns
    overloaded, above = np.zeros((2, len(columns)), np.bool_)
    for column in columns.resources.values():
        overloaded |= column.reserved - column.set_aside > column.limit
        above |= column.load > column.watermark
    rooms = [room for room in all_rooms(state) if room.node in state.nodes]
    for node in {room.node or "" for room in rooms}:
        overloaded[columns.row_of[node]] = bool(state.overloaded_resources(state.nodes[node]))
    yield _OVER(int(overloaded.sum()), bound="limit")
    yield _OVER(int(above.sum()), bound="watermark")
    names, omitted = _named("resources", columns.resources, first=("cpu", "memory"))
    yield omitted
    freeing = total_charge(rooms)
    for name in names:
        column = columns.resource(name)
        total, reserved = column.limit.sum(dtype=float), column.reserved.sum(dtype=float) - freeing[name]
        failover = column.standby.sum(dtype=float)
        aside = {"failover": failover, "free_slots": column.set_aside.sum(dtype=float) - failover}
        for field, amount in {"total": total, "reserved": reserved, **aside}.items():
            yield _RESOURCES(_in_units(name, amount), resource=name, field=field)


def _quotas(state: State) -> Iterator[Sample]:
    """A quota has series only for the resources that it names."""
    names, omitted = _named("quotas", state.quotas)
    yield omitted
    for use in tenancy.quota_uses(state, names):
        quota = use.quota
        yield _QUOTA_WAITING(use.waiting_workloads, quota=quota.name)
        fields = {
            "guaranteed": quota.guaranteed,
            "used": use.used,
            "borrowed": use.borrowed,
            "waiting": use.waiting,
        }
        for name in _named("resources", {*quota.guaranteed, *quota.max}, first=("cpu", "memory"))[0]:
            for field, amounts in (fields | {"max": quota.max} if name in quota.max else fields).items():
                value = _in_units(name, amounts.get(name, 0))
                yield _QUOTA_RESOURCES(value, quota=quota.name, resource=name, field=field)


def _reservations(state: State, now: datetime) -> Iterator[Sample]:
    records = state.capacity_reservations
    names, omitted = _named("reservations", records, first={name for name in records if records[name].reason})
    yield omitted
    for record in map(records.__getitem__, names):
        wanted = record.count if is_in_force(record, now) else 0
        yield _SLOTS(wanted, reservation=record.name, field="wanted")
        yield _SLOTS(sum(record.nodes.values()), reservation=record.name, field="held")
        yield _SLOTS(
            len(state.accounts.slots.users.of(record.name)), reservation=record.name, field="workloads"
        )


def _failover(state: State) -> Iterator[Sample]:
    lost = uncovered(state)
    for key in (entry.topology_key for entry in state.policy.failover):
        domains = [names for (own, _), names in lost.items() if own == key]
        yield _UNCOVERED_DOMAINS(len(domains), key=key)
        yield _UNCOVERED_WORKLOADS(sum(map(len, domains)), key=key)


def _workloads(state: State, now: datetime) -> Iterator[Sample]:
    backlog, workloads = state.backlog, state.workloads
    unschedulable = [key for queue in backlog.unschedulable.values() for key in queue]
    waiting = {"pending": backlog.pending, "unschedulable": unschedulable, "foreign": backlog.foreign}
    for stage, queue in waiting.items():
        first = min((workloads[key.name].arrived_at for key in queue), default=now)
        yield _OLDEST(max(0.0, (now - first).total_seconds()), state=stage)
    counts = {stage: len(queue) for stage, queue in waiting.items()}
    counts |= {stage: len(state.flagged.of(stage)) for stage in ("placed", "expected")}
    counts["running"] = len(workloads) - sum(counts.values())
    counts["expected"] += len(state.reservations_by_purpose.of("second-hold"))
    yield from (_WORKLOADS(count, state=stage) for stage, count in counts.items())


def _pools(state: State, now: datetime) -> Iterator[Sample]:
    names, omitted = _named("pools", state.pools)
    yield omitted
    for name in names:
        pool, joined = state.pools[name], len(state.nodes_by_pool.of(name))
        fields = {"min": pool.min, "max": pool.max, "size": size_of(state, pool), "joined": joined}
        yield from (_POOL_NODES(count, pool=name, field=field) for field, count in fields.items())
        backing_off = pool.back_off_until is not None and now < pool.back_off_until
        yield _POOL_BLOCKED(backing_off or why_frozen(state, pool, now) is not None, pool=name)


def _pack_left(state: State) -> Iterator[Sample]:
    columns = state.columns
    fullness = columns.fullness().tolist()
    shares: dict[tuple[str, str], list[float]] = defaultdict(list)
    for name, node in state.nodes.items():
        for group, mark in node.marks.items():
            if mark.pack_left:
                shares[group, mark.pack_left].append(fullness[columns.row_of[name]])
    groups, omitted = _named("groups", {group for group, _ in shares})
    yield omitted
    for group in groups:
        for stage in get_args(PackState):
            yield _PACKED(len(found := shares[group, stage]), group=group, state=stage)
            if found:
                yield _PACKED_FULLNESS(fmean(found), group=group, state=stage)
