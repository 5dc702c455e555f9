"""A pool's size and timers. The ledger and the autoscaler count the same way."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from datetime import datetime, timedelta

from msgspec.structs import asdict, replace

from dunnage.engine.model.amounts import limits
from dunnage.engine.state import State
from dunnage_schemas.model import OWN_NAME, Node, Template
from dunnage_schemas.policy import Policy
from dunnage_schemas.quantities import WHOLE, Resources
from dunnage_schemas.records import NodeRecord, PoolRecord, Resizes


@dataclass(frozen=True, slots=True)
class Timers:
    """The fields of `Scaling`, at their defaults."""

    unneeded_for: timedelta = timedelta(minutes=10)
    use_below: float = 0.5
    delay_after_growth: timedelta = timedelta(minutes=10)
    provision_timeout: timedelta = timedelta(minutes=15)
    back_off: timedelta = timedelta(minutes=5)
    max_back_off: timedelta = timedelta(minutes=30)
    many_missing: int = 3
    many_missing_share: float = 0.45


def timers_of(state: State, pool: PoolRecord) -> Timers:
    given = {
        field.name: getattr(scaling, field.name)
        for scaling in (state.policy.autoscaler, pool.scaling)
        for field in fields(Timers)
        if scaling is not None and getattr(scaling, field.name) is not None
    }
    return Timers(**given)


def has_settled(state: State, pool: PoolRecord, now: datetime) -> bool:
    """Whether enough time has passed since it grew for it to shrink."""
    return pool.grew_at is None or now - pool.grew_at >= timers_of(state, pool).delay_after_growth


def recent_resizes(state: State, now: datetime) -> Resizes:
    """The resizes of the present period, which begins with its first resize."""
    last = state.status.resizes
    current = last and last.since <= now < last.since + state.policy.brakes.period
    return last if last and current else Resizes(since=now, nodes=len(state.nodes))


def may_add(state: State, now: datetime) -> int:
    """How many more nodes the pools may be asked for in this period."""
    brakes, recent = state.policy.brakes, recent_resizes(state, now)
    return max(0, max(brakes.add_nodes, int(brakes.add_share * recent.nodes)) - recent.added)


def may_remove(state: State, now: datetime) -> int:
    """How many more nodes the pools may be told to remove in this period."""
    brakes, recent = state.policy.brakes, recent_resizes(state, now)
    return max(0, max(brakes.remove_nodes, int(brakes.remove_share * recent.nodes)) - recent.removed)


def members(state: State, pool: str) -> list[NodeRecord]:
    """A pool's registered nodes, less those that it has been told to remove."""
    return [node for name in sorted(state.nodes_by_pool.of(pool)) if not (node := state.nodes[name]).removing]


def _removing(state: State, pool: str) -> list[str]:
    closed = (state.nodes_by_pool.of(pool) & names for names in state.nodes_by_drainer.values())
    return [name for names in closed for name in names if state.nodes[name].removing]


def leaving(state: State, pool: str) -> list[str]:
    """The nodes to be removed now. One that has gained a workload meanwhile waits until it is empty again."""
    return sorted(name for name in _removing(state, pool) if state.accounts.of(name).empty)


def size_of(state: State, pool: PoolRecord) -> int:
    """The size that the provider should be at: members, and launches that have not registered."""
    staying = len(state.nodes_by_pool.of(pool.name)) - len(_removing(state, pool.name))
    return staying + len(pool.launches) + len(pool.unjoined)


def wanted_size(state: State, pool: PoolRecord) -> int | None:
    """The size of an unconfirmed resize, for as long as the nodes that are to go are still there."""
    return None if pool.target is None else pool.target + len(_removing(state, pool.name))


def _overdue(state: State, pool: PoolRecord, now: datetime) -> list[str]:
    timeout = timers_of(state, pool).provision_timeout
    return sorted(machine for machine, since in pool.unjoined.items() if now - since > timeout)


def why_frozen(state: State, pool: PoolRecord, now: datetime) -> str | None:
    """Why a pool neither grows nor gives up machines: a fault, or unjoined machines may be in use."""
    if pool.fault or not pool.unjoined:
        return pool.fault
    missing, joined = len(pool.unjoined), len(state.nodes_by_pool.of(pool.name))
    if not joined and pool.grew_at is None:
        return (
            f"Dunnage asked for none of its {missing} machines and none is a node here, "
            "so it is left alone: it may belong to another fleet"
        )
    if not _overdue(state, pool, now):
        return None
    timers = timers_of(state, pool)
    if pool.doubt:
        doubt = pool.doubt
    elif missing > timers.many_missing and missing > timers.many_missing_share * (missing + joined):
        doubt = "with so many missing the fault is more likely in how they join or are matched"
    else:
        return None
    return f"{missing} of its {missing + joined} machines did not join, and are kept: {doubt}"


def lost_machines(state: State, pool: PoolRecord, now: datetime) -> list[str]:
    """The machines that have not joined in time, and are to be given up now."""
    kept = state.status.paused or state.braked or why_frozen(state, pool, now)
    return [] if kept else _overdue(state, pool, now)


def naming_labels(nodes: Iterable[Node]) -> set[str]:
    """The keys under which nodes have their own name."""
    return {key for node in nodes for key, value in node.labels.items() if value == node.name}


def launched(template: Template, name: str, policy: Policy, naming: Iterable[str]) -> Node:
    """The node that is expected of a template. It has its name under the labels in `naming` too."""
    defaults = policy.autoscaler.template_defaults.items()
    capacity = {resource: amount for resource, amount in defaults if resource not in template.devices}
    named = (*naming, *(key for key, value in template.labels.items() if value == OWN_NAME))
    return replace(
        Node(**asdict(template), name=name),
        capacity=Resources(capacity | dict(template.capacity)),
        labels=template.labels | dict.fromkeys(named, name),
    )


def is_usable(node: NodeRecord, template: Template) -> bool:
    """Whether a new node has finished starting: open, with no start-up taint, and with every resource."""
    return (
        node.ready
        and not node.cordoned
        and all(taint in template.taints or taint.effect == "PreferNoSchedule" for taint in node.taints)
        and all(limits(node).get(name) for name, amount in limits(template).items() if amount)
    )


def delivered(node: NodeRecord, template: Template) -> Template | None:
    """What a new node really has of its template, if that is less. The next is expected to be like it."""
    offered = Resources({name: count * WHOLE for name, count in node.devices.items()} | dict(node.capacity))
    capacity = {name: min(amount, offered.get(name, 0)) for name, amount in template.capacity.items()}
    devices = {name: min(count, offered.get(name, 0) // WHOLE) for name, count in template.devices.items()}
    present = ((key, value) for key, value in template.labels.items() if key in node.labels)
    labels = {key: value for key, value in present if value in (node.labels[key], OWN_NAME)}
    traits = tuple(trait for trait in template.traits if trait in node.traits)
    ratios = {name: min(ratio, node.overcommit.get(name, 1)) for name, ratio in template.overcommit.items()}
    real = replace(
        template,
        capacity=Resources(capacity),
        devices=devices,
        labels=labels,
        traits=traits,
        overcommit=ratios,
    )
    return None if real == template else real
