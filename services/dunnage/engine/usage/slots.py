"""Counts the slots of capacity reservations on each node, and how much of them is in use.

A node is charged for its workloads as ever, and for the part of its slots that they leave unused. So a
workload gives its slot back just by ending.
"""

from collections.abc import Mapping

from dunnage.engine.model.amounts import charge
from dunnage.engine.model.indexes import AmountsBy, Index, count_all
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import CapacityReservationRecord, WorkloadRecord
from dunnage_schemas.reservations import Occupant


def fits_slot(charged: Resources, size: Resources) -> bool:
    """Whether a workload needs some of what a slot has, and no more of that than there is."""
    needed = [(charged.get(name, 0), amount) for name, amount in size.items() if amount]
    return any(need for need, _ in needed) and all(need <= amount for need, amount in needed)


class Slots:
    def __init__(self) -> None:
        # The size of the slots of each project's reservations.
        self.sizes: dict[str, dict[str, Resources]] = {}
        # These two hold amounts by reservation and then by node.
        self.used: dict[str, AmountsBy[str]] = {}
        self.unused: dict[str, AmountsBy[str]] = {}
        self.used_in_all: AmountsBy[str] = {}
        # The workloads that count in each reservation, and the reservations that have slots on each node.
        self.users = Index[str]()
        self.on_node = Index[str]()
        self._records: dict[str, CapacityReservationRecord] = {}

    def enter_reservation(self, record: CapacityReservationRecord, present: bool) -> None:
        if record.met is None:
            return
        sizes = self.sizes.setdefault(record.met.project, {})
        if present:
            sizes[record.name], self._records[record.name] = record.size, record
        else:
            del sizes[record.name], self._records[record.name]
        if not sizes:
            del self.sizes[record.met.project]
        for node in record.nodes:
            self.on_node.set_member(node, record.name, present)

    def enter_user(self, reservation: str, user: Occupant, node: str, sign: int) -> None:
        count_all(self.used.setdefault(reservation, {}), node, charge(user), sign)
        count_all(self.used_in_all, reservation, charge(user), sign)
        if not self.used[reservation]:
            del self.used[reservation]
        if isinstance(user, WorkloadRecord):
            self.users.set_member(reservation, user.name, sign > 0)

    def renew(self, reservation: str, node: str) -> Mapping[str, int]:
        """Recount what is unused of a reservation's slots on a node, and return by how much that changed."""
        record, unused = self._records.get(reservation), self.unused.setdefault(reservation, {})
        change = {name: -amount for name, amount in unused.get(node, {}).items()}
        used = self.used.get(reservation, {}).get(node, {})
        if record and (slots := record.nodes.get(node)):
            for name, amount in record.size.items():
                change[name] = change.get(name, 0) + max(amount * slots - used.get(name, 0), 0)
        count_all(unused, node, change, 1)
        if not unused:
            del self.unused[reservation]
        return change
