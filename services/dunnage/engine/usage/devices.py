"""Which of a node's devices a workload gets."""

from collections.abc import Mapping

from dunnage.engine.usage.accounts import Account
from dunnage_schemas.base import Devices
from dunnage_schemas.model import Node
from dunnage_schemas.quantities import WHOLE, Resources


def devices_needed(amount: int) -> int:
    """Less than one device is a share of a single one. More is rounded up to whole devices."""
    return -(-amount // WHOLE)


def is_assigned(node: Node | None, charged: Resources, held: Devices) -> bool:
    """Whether `assign` has nothing to add or drop."""
    counts: Mapping[str, int] = node.devices if node else {}
    for resource in (*held, *counts):
        numbers = held.get(resource, ())
        needed = devices_needed(charged.get(resource, 0))
        if not min(needed, counts.get(resource, 0)) <= len(set(numbers)) == len(numbers) <= needed:
            return False
    return all(held.values())


def assign(node: Node | None, account: Account, charged: Resources, held: Devices) -> Devices:
    """Keep the devices in `held` and add the tightest that fit, or else the least overloaded.

    `account` must not count the workload itself.
    """
    assigned: Devices = {}
    for resource, amount in charged.items():
        needed = devices_needed(amount)
        kept = list(dict.fromkeys(held.get(resource, ())))[:needed]
        offered = node.devices.get(resource, 0) if node else 0
        others = [number for number in range(offered) if number not in kept]
        left = {n: WHOLE - account.devices.get((resource, n), 0) - min(amount, WHOLE) for n in others}
        others.sort(key=lambda number: (left[number] < 0, abs(left[number])))
        if numbers := kept + others[: needed - len(kept)]:
            assigned[resource] = tuple(sorted(numbers))
    return assigned
