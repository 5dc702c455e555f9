"""A pool's size and timers. The ledger and the autoscaler count the same way."""

from dataclasses import dataclass, fields
from datetime import timedelta

from dunnage.engine.state import State
from dunnage_schemas.model import Template
from dunnage_schemas.records import NodeRecord, PoolRecord


@dataclass(frozen=True, slots=True)
class Timers:
    """The fields of `Scaling`, at their defaults."""

    unneeded_for: timedelta = timedelta(minutes=10)
    use_below: float = 0.5
    delay_after_growth: timedelta = timedelta(minutes=10)
    provision_timeout: timedelta = timedelta(minutes=15)
    back_off: timedelta = timedelta(minutes=5)
    max_back_off: timedelta = timedelta(minutes=30)


def timers_of(state: State, pool: PoolRecord) -> Timers:
    given = {
        field.name: getattr(scaling, field.name)
        for scaling in (state.policy.autoscaler, pool.scaling)
        for field in fields(Timers)
        if scaling is not None and getattr(scaling, field.name) is not None
    }
    return Timers(**given)


def members(state: State, pool: str) -> list[NodeRecord]:
    """A pool's registered nodes, less those that it has been told to remove."""
    return [node for name in sorted(state.nodes_by_pool.of(pool)) if not (node := state.nodes[name]).removing]


def size_of(state: State, pool: PoolRecord) -> int:
    """The size that the provider should be at: members, and launches that have not registered."""
    return len(members(state, pool.name)) + len(pool.launches)


def is_usable(node: NodeRecord, template: Template) -> bool:
    """Whether a new node has finished starting: open, with no start-up taint, and with its devices."""
    return (
        node.ready
        and not node.cordoned
        and all(taint in template.taints or taint.effect == "PreferNoSchedule" for taint in node.taints)
        and all(node.devices.get(name) or node.capacity.get(name) for name in template.devices)
    )
