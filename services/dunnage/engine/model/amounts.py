"""What a node offers and what a workload is charged, in exact integers."""

from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from itertools import chain
from math import ceil

from dunnage_schemas.model import Node, Template, Workload
from dunnage_schemas.quantities import NOTHING, WHOLE, Resources
from dunnage_schemas.records import WorkloadRecord
from dunnage_schemas.reservations import Occupant

# Each part has a name and its amounts.
Parts = tuple[tuple[str, Resources], ...]


@lru_cache(maxsize=1024)
def exact(ratio: float) -> Fraction:
    """The ratio as it was written: 1.1 is eleven tenths, not the nearest binary fraction."""
    return Fraction(str(ratio))


def scaled(amount: int, ratio: float) -> int:
    fraction = exact(ratio)
    return amount * fraction.numerator // fraction.denominator


def limits(node: Template) -> dict[str, int]:
    """The most that may be reserved on a node: capacity times ratio, and its devices."""
    offered = {resource: count * WHOLE for resource, count in node.devices.items()}
    for resource, total in node.capacity.items():
        ratio = node.overcommit.get(resource)
        offered[resource] = total if ratio is None else scaled(total, ratio)
    return offered


def size_in(node: Template, resource: str) -> int:
    """How much of a resource a node really has, whatever its overcommit."""
    return node.capacity.get(resource, 0) or node.devices.get(resource, 0) * WHOLE


def resource_names(node: Template) -> tuple[str, ...]:
    return (*node.capacity, *node.devices)


def watermarks(node: Node, fraction: float | None) -> dict[str, int]:
    """The load above which a node sheds workloads. Devices have none."""
    if fraction is None:
        return {}
    offered = limits(node)
    return {name: scaled(offered[name], fraction) for name in node.capacity if name not in node.no_watermark}


def occupied(workload: Workload) -> Resources:
    """What a workload has, or needs in order to start."""
    if isinstance(workload, WorkloadRecord) and workload.held is not None:
        return workload.held
    return workload.requests if workload.reserved is None else workload.reserved


def discounted(workload: Workload, amounts: Resources) -> Resources:
    """Amounts divided by the workload's own overcommit, rounding up, and no less than its least charge."""
    if ratios := workload.overcommit:
        divided = {name: ceil(amount / exact(ratios.get(name, 1))) for name, amount in amounts.items()}
        amounts = Resources(divided)
    return largest(amounts, workload.min_charge) if workload.min_charge else amounts


def charge(workload: Workload) -> Resources:
    """What a workload counts for on its node."""
    if workload.overcommit or workload.min_charge is not NOTHING:
        return discounted(workload, occupied(workload))
    return occupied(workload)


def shared_parts(workload: Workload) -> Parts:
    """The parts of a workload's charge that count once on a node. Together they never exceed it."""
    left, parts = dict(charge(workload)), []
    for name, part in sorted(workload.shared.items()):
        amounts = {resource: min(amount, left.get(resource, 0)) for resource, amount in part.items()}
        left |= {resource: left.get(resource, 0) - amount for resource, amount in amounts.items()}
        parts.append((name, part if part == amounts else Resources(amounts)))
    return tuple(parts)


def without_parts(charged: Resources, parts: Parts) -> Resources:
    left = dict(charged)
    for _, part in parts:
        left |= {resource: left[resource] - amount for resource, amount in part.items() if amount}
    return Resources(left)


def least_charge(workload: Workload) -> Resources:
    """What a workload adds to a node that already has all that it shares."""
    return without_parts(charge(workload), shared_parts(workload)) if workload.shared else charge(workload)


def unmet(workload: Occupant) -> Resources:
    """How much more it would be charged if its wish were granted."""
    if workload.reserved is None:
        return NOTHING
    charged = charge(workload)
    wished = discounted(workload, workload.requests)
    return Resources({name: wish - charged[name] for name, wish in wished.items() if wish > charged[name]})


def is_moving_away(workload: WorkloadRecord) -> bool:
    """Whether it has a move away from its node. A successor has that move too, but arrived after it."""
    return workload.move is not None and workload.arrival < planned_in(workload.move)


def planned_in(move_id: str) -> int:
    """The revision that planned a move."""
    return int(move_id[1:])


def is_leaving(occupant: Occupant) -> bool:
    """Whether it is moving away or shutting down, so that its node will get the room back."""
    if isinstance(occupant, WorkloadRecord):
        return occupant.migrating or occupant.ending or is_moving_away(occupant)
    return False


def total_charge(workloads: Iterable[Workload]) -> Counter[str]:
    total = Counter[str]()
    for workload in workloads:
        for name, amount in charge(workload).items():
            if amount:
                total[name] = total.get(name, 0) + amount
    return total


def largest(*amounts: Resources) -> Resources:
    """The largest amount of each resource."""
    return Resources({name: max(each.get(name, 0) for each in amounts) for name in chain(*amounts)})
