"""The rules for pools: their settings, their resizes, and the new nodes that join them."""

from collections.abc import Iterable
from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.rules import Facts, Refused, failover, misfits, pool_size, purchases, specimens
from dunnage.engine.rules.back_off import backed_off
from dunnage.engine.rules.identity import is_stale, keep_tombstone, removes, reported_fields, tombstone_for
from dunnage.engine.rules.node_controls import refuse_if_paused_or_braked, reopened
from dunnage.engine.rules.pool_size import updated
from dunnage.engine.state import State
from dunnage_schemas.facts import CURRENT, Changes, PoolRemoved, PoolResized
from dunnage_schemas.inbound import PoolConfirmation, PoolFailure, PoolRemoval
from dunnage_schemas.model import Pool
from dunnage_schemas.proposals import Resize
from dunnage_schemas.records import Drain, NodeRecord, PoolRecord, Replacement


def observe(state: State, report: Pool, now: datetime) -> Facts:
    old = state.pools.get(report.name)
    if is_stale(state, "pool", report, old):
        return
    record = configured(old, report, now)
    yield from updated(old, record if report.size is None else _sized(state, record, report.size, now))


def configured(old: PoolRecord | None, report: Pool, now: datetime, basis: str | None = None) -> PoolRecord:
    """The record with all that a report says, but for its size.

    A provider that works its templates out gives the `basis` for them, which tells a new kind of node.
    """
    fields = reported_fields(report, old)
    fields["size"] = old.size if old else None
    if old is None:
        return PoolRecord(**fields)
    changed = (old.template, old.domains) != (report.template, report.domains)
    if changed if basis is None else basis != old.basis:
        # Nothing that was learned from its nodes need hold for the new kind.
        old = replace(old, specimen=None, storage=(), misfits=(), broken=0, broken_at=None, changed_at=now)
    fields["delivered"] = None if changed else old.delivered
    return replace(old, **fields)


def confirm(state: State, report: PoolConfirmation, now: datetime) -> Facts:
    if old := state.pools.get(report.pool):
        yield from updated(old, _sized(state, old, report.size, now))


def _sized(state: State, pool: PoolRecord, size: int, now: datetime) -> PoolRecord:
    """A reported size is adopted, unless it may predate a resize that the provider has not confirmed."""
    if pool.target not in (None, size):
        return replace(pool, size=size)
    missing = max(0, size - len(pool_size.members(state, pool.name)) - len(pool.unjoined))
    return replace(pool, size=size, target=None, launches=(pool.launches + (now,) * missing)[:missing])


def remove(state: State, removal: PoolRemoval, now: datetime) -> Facts:
    old = state.pools.get(removal.name)
    if old and removes(removal, old):
        yield from _keep(state, state.nodes_by_pool.of(old.name), "its pool was removed", now)
        changes = Changes(pools={old.name: None}, tombstones=tombstone_for(state, "pool", now, old, removal))
        yield PoolRemoved(pool=old.name, changes=changes)
    else:
        yield from keep_tombstone(state, "pool", now, removal)


def register(
    state: State, old: NodeRecord | None, node: NodeRecord
) -> tuple[NodeRecord, dict[str, PoolRecord | None]]:
    """Count a new member against its pool's oldest launch."""
    pool = state.pools.get(node.pool or "")
    if pool and pool.launches and (old is None or old.pool != node.pool):
        node = replace(node, joining_since=pool.launches[0])
        pool = replace(pool, launches=pool.launches[1:])
        if not pool.launches:
            pool = replace(pool, target=None, launches_failed=False)
        return node, {pool.name: pool}
    return node, {}


def fail(state: State, failure: PoolFailure, now: datetime) -> Facts:
    """A failed removal is undone here. Failed launches are left for the autoscaler to give up."""
    old = state.pools.get(failure.pool)
    if old is None:
        return
    pooled = state.nodes_by_pool.of(old.name)
    named = pooled & set(failure.nodes) if failure.nodes or old.launches else pooled
    yield from _keep(state, named, f"its removal failed: {failure.reason}", now)
    lost = old.launches_failed or bool(old.launches and not failure.nodes)
    yield from updated(old, replace(old, target=None, launches_failed=lost, error=failure.reason))


def _keep(state: State, names: Iterable[str], reason: str, now: datetime) -> Facts:
    """Call off the removal of those nodes that were to go."""
    for name in sorted(names):
        if state.nodes[name].removing:
            yield reopened(state.nodes[name], reason, now)


def resize(state: State, proposal: Resize, now: datetime) -> Facts:
    pool = state.pools.get(proposal.pool)
    size = pool_size.size_of(state, pool) if pool else None
    if pool is None or size != proposal.size or proposal.abandon > len(pool.launches):
        raise Refused("the pool is gone or its size has changed")
    if pool.fault and (proposal.add or proposal.remove):
        raise Refused(pool.fault)
    if proposal.machines and not set(proposal.machines) <= set(pool_size.lost_machines(state, pool, now)):
        raise Refused("a machine has joined, or is to be kept")
    if any(name not in state.nodes or state.nodes[name].removing for name in proposal.replaces):
        raise Refused("a node that was to be replaced is gone")
    lost = {machine: pool.unjoined[machine] for machine in proposal.machines}
    target = proposal.size + proposal.add - len(proposal.remove) - proposal.abandon - len(lost)
    if (proposal.add and target > pool.max) or (proposal.remove and target < pool.min):
        raise Refused(f"a size of {target} is outside {pool.min} to {pool.max}")
    ended = len(proposal.remove) + len(lost)
    if proposal.add > pool_size.may_add(state, now) or ended > pool_size.may_remove(state, now):
        raise Refused("the pools would change faster than the policy's brakes allow")
    drain = Drain(by="autoscaler", reason=proposal.reason)
    leaving = [replace(_removable(state, pool, name), drain=drain, removing=True) for name in proposal.remove]
    yield from failover.vacate(state, proposal.remove)
    launches = pool.launches[proposal.abandon :] + (now,) * proposal.add
    record = replace(pool, target=target, launches=launches, sized=state.revision + 1)
    if pool.surveyed:
        record = replace(
            record,
            added=pool.added + proposal.add,
            abandoned=pool.abandoned + proposal.abandon,
            unjoined={machine: at for machine, at in pool.unjoined.items() if machine not in lost},
            given_up=pool.given_up | lost,
        )
    if proposal.add:
        record = replace(record, grew_at=now, error=None)
    if proposal.abandon or lost:
        # A launch that times out unexplained may be a machine that runs and cannot join.
        silent = () if pool.launches_failed else pool.launches[: proposal.abandon]
        error = pool.error if pool.launches_failed else proposal.reason
        record = backed_off(
            state, record, error, now, paid_since=max((*silent, *lost.values()), default=None)
        )
        record = replace(record, launches_failed=False)
    if pool.newest in proposal.remove:
        # Its daemons may have come after it started.
        record = misfits.noted_for_headroom(state, record, state.nodes[pool.newest], now)
    if proposal.remove:
        record = specimens.before_losing(state, record, proposal.remove, now)
    replaced = _replaced(state, proposal, now) if proposal.replaces else []
    changes = Changes(pools={pool.name: record}, nodes={node.name: node for node in (*replaced, *leaving)})
    if proposal.add or ended:
        recent = pool_size.recent_resizes(state, now)
        recent = replace(recent, added=recent.added + proposal.add, removed=recent.removed + ended)
        changes = replace(changes, status={CURRENT: replace(state.status, resizes=recent)})
    yield PoolResized(
        pool=pool.name,
        target=target,
        add=proposal.add,
        remove=proposal.remove,
        reason=proposal.reason,
        changes=changes,
    )
    yield from purchases.trim(state, now)


def _replaced(state: State, proposal: Resize, now: datetime) -> list[NodeRecord]:
    """An earlier attempt that is still on record has failed, or its nodes would be gone."""
    earlier = (node.replacement for node in state.nodes.values() if node.replacement and not node.drain)
    failures = max((wish.failures + 1 for wish in earlier if wish.pool == proposal.pool), default=0)
    wish = Replacement(pool=proposal.pool, at=now, failures=failures)
    return [replace(state.nodes[name], replacement=wish) for name in proposal.replaces]


def _removable(state: State, pool: PoolRecord, name: str) -> NodeRecord:
    node = state.nodes.get(name)
    refuse_if_paused_or_braked(state)
    if node is None or node.pool != pool.name or node.removing or not state.accounts.of(name).empty:
        raise Refused(f"{name} is not an empty member of the pool")
    if node.fault:
        raise Refused(f"it is not known what runs on {name}")
    if node.keep and node.kept_because:
        raise Refused(f"{name} is kept, because {node.kept_because}")
    if node.keep or (node.drain and node.drain.by == "operator"):
        raise Refused(f"an operator keeps {name}")
    return node
