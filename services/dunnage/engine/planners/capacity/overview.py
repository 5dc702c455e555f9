"""How much of each resource the fleet has left, and how many more of its most common sizes fit."""

from collections import Counter

from msgspec import Struct

from dunnage.engine.model.amounts import charge
from dunnage.engine.model.wording import counted
from dunnage.engine.planners.capacity.fit import NEWCOMER, count_fitting
from dunnage.engine.planners.capacity.loss import Tick
from dunnage.engine.state import State
from dunnage_schemas.model import Workload
from dunnage_schemas.quantities import Resources

_SIZES = 5


class Room(Struct, rename="camel"):
    """One resource of all nodes, in bytes or thousandths. `closed` is unused on nodes that take nothing."""

    resource: str
    total: int
    used: int
    # Unused slots of reservations, and failover room.
    set_aside: int
    closed: int
    free: int
    most_on_one_node: int


class Size(Struct):
    requests: Resources
    workloads: int
    fit: int


class Overview(Struct):
    """What is left of each resource, and how many more of the most common sizes fit."""

    resources: list[Room]
    sizes: list[Size]
    summary: list[str]


def overview_of(state: State, tick: Tick) -> Overview:
    nodes, rooms = state.columns, []
    for name, column in sorted(nodes.resources.items()):
        left = (column.limit - column.reserved).clip(0)
        parts = column.limit, column.reserved, column.set_aside, left[~nodes.open], left[nodes.open]
        total, reserved, aside, closed, free = (sum(part.tolist()) for part in parts)
        most = int(left[nodes.open].max(initial=0))
        rooms.append(Room(name, total, reserved - aside, aside, closed, free, most))
    counts = Counter(charge(each) for each in state.workloads.values() if not each.daemon)
    sizes = sorted(
        (size for size in counts if any(size.values())), key=lambda size: (-counts[size], str(size))
    )
    common = [
        Size(size, counts[size], count_fitting(state, Workload(name=NEWCOMER, requests=size), tick).fit)
        for size in sizes[:_SIZES]
    ]
    summary = f"The fleet has {counted(len(state.nodes), 'node')}, with {int(nodes.open.sum()):,} open."
    return Overview(rooms, common, [summary])
