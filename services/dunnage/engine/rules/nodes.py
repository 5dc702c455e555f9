"""The rules for reports and removals of nodes."""

from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.rules import (
    Facts,
    identity,
    maintenance,
    moves,
    placements,
    pools,
    purchases,
    ratios,
    specimens,
    surveys,
)
from dunnage.engine.rules.pool_size import updated
from dunnage.engine.rules.reservations import changes_for, with_devices
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, NodeRemoved, NodeUpdated, RecordsKept, WorkloadUpdated
from dunnage_schemas.model import Node
from dunnage_schemas.policy import FLEET_GROUP
from dunnage_schemas.records import NodeRecord


def observe(state: State, report: Node, now: datetime) -> Facts:
    old = state.nodes.get(report.name)
    if identity.is_stale(state, "node", report, old):
        return
    if old and identity.are_namesakes(report, old):
        yield from remove(state, old, now)
        old = None
    if old and (pool := state.pools.get(old.pool or "")):
        yield from updated(pool, specimens.before_withdrawal(state, pool, old, report, now))
    record = surveys.as_matched(state, old, _updated(state, old, report))
    if (report.devices and (old is None or old.devices != report.devices)) or _has_new_inventory(old, report):
        yield from _assign_devices(state, record)
    record, changed_pools = pools.register(state, old, record)
    if record != old:
        changes = Changes(nodes={report.name: replace(record, seen=state.revision + 1)}, pools=changed_pools)
        yield NodeUpdated(node=report.name, changes=changes)


def _has_new_inventory(old: NodeRecord | None, report: Node) -> bool:
    return report.inventory != (old.inventory if old else {})


def _updated(state: State, old: NodeRecord | None, report: Node) -> NodeRecord:
    fields = identity.reported_fields(report, old)
    if old is None:
        return NodeRecord(**fields, marks=report.shows.marks, drain=maintenance.drain_for(state, report.name))
    # Marks that the platform had before Dunnage knew of them are its starting point.
    found = {group: mark for group, mark in report.shows.marks.items() if group not in old.shows.marks}
    # Those that it no longer has go with it, unless they are of a group of the policy.
    dropped = old.shows.marks.keys() - report.shows.marks.keys()
    if dropped:
        dropped -= {FLEET_GROUP, *(group.name for group in state.policy.assignment_groups)}
    fields["marks"] = {group: mark for group, mark in (found | old.marks).items() if group not in dropped}
    # A report that is silent about a ratio which Dunnage has set leaves it in force.
    before = {name: ratio for name, ratio in old.overcommit_before.items() if name not in report.devices}
    fields["overcommit"] = {name: old.overcommit.get(name, 1.0) for name in before} | report.overcommit
    return replace(old, **fields, overcommit_before=before, overcommit_due=ratios.still_due(old, report))


def _assign_devices(state: State, node: NodeRecord) -> Facts:
    """Give devices to the workloads and reservations that were on a node before its devices were."""
    account = state.accounts.of(node.name)
    held = (state.reservations[key] for key in account.reservations)
    for name in sorted(account.names | {hold.name for hold in held if hold.purpose == "hold"}):
        record = with_devices(state, state.workloads[name], node)
        if record != state.workloads[name]:
            yield WorkloadUpdated(workload=name, changes=changes_for(state, record))
    for key in sorted(state.accounts.of(node.name).reservations):
        reservation = with_devices(state, state.reservations[key], node)
        if reservation != state.reservations[key]:
            yield RecordsKept(changes=Changes(reservations={key: reservation}))


def remove(state: State, removal: identity.Identity, now: datetime) -> Facts:
    """Forget a node. Workloads that were seen running there stay until the platform says otherwise."""
    name = removal.name
    old = state.nodes.get(name)
    if old is None or not identity.removes(removal, old):
        yield from identity.keep_tombstone(state, "node", now, removal)
        return
    yield from give_up(state, name, now)
    if (pool := state.pools.get(old.pool or "")) and not old.removing:
        yield from updated(pool, specimens.before_losing(state, pool, [name], now))
    yield from identity.forget("metrics", state.metrics_by_owner.of(("node", name)))
    changes = Changes(nodes={name: None}, tombstones=identity.tombstone_for(state, "node", now, old, removal))
    yield NodeRemoved(node=name, changes=changes)


def give_up(state: State, name: str, now: datetime) -> Facts:
    """Call off the moves, purchases and placements that count on a node that is gone."""
    for move in state.active_moves():
        if move.state == "planned" and name in (move.source, move.to):
            yield from moves.end(state, move, "cancelled", f"the node {name} was removed", now)
    yield from purchases.give_up(state, name)
    for resident in sorted(state.accounts.of(name).names & state.flagged.of("placed")):
        yield placements.released(state, state.workloads[resident], f"the node {name} was removed")
