"""Each node's running totals. They are derived from the workloads and reservations, and equal a recount."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dunnage.engine.model.amounts import charge, is_leaving, shared_parts, unmet
from dunnage.engine.model.indexes import Index, K, count
from dunnage.engine.model.shape import NO_SLOT
from dunnage.engine.usage.gangs import Gangs
from dunnage.engine.usage.holdings import Holdings
from dunnage.engine.usage.neighbours import Neighbours
from dunnage.engine.usage.selections import Selections
from dunnage.engine.usage.slots import Slots
from dunnage.engine.usage.standby import Standbys
from dunnage.engine.usage.tenancy import Tenancy
from dunnage.engine.usage.workload_profile import WorkloadProfiles
from dunnage_schemas.limits import MAX_DEVICES
from dunnage_schemas.model import Group
from dunnage_schemas.quantities import WHOLE, Resources
from dunnage_schemas.records import CapacityReservationRecord, WorkloadRecord
from dunnage_schemas.reservations import Occupant, Reservation

# Most nodes' sets of daemons and reservations are empty, and share this one.
_EMPTY = frozenset[str]()


def _count_all(counts: dict[str, int], amounts: Mapping[str, int], sign: int) -> None:
    for resource, amount in amounts.items():
        if total := counts.get(resource, 0) + sign * amount:
            counts[resource] = total
        else:
            counts.pop(resource, None)


def _is_first_or_last(users: dict[K, int], key: K, sign: int) -> bool:
    """Count a user of something, and return whether that has come into use or gone out of use."""
    count(users, key, sign)
    return users.get(key, 0) == (sign > 0)


@dataclass(slots=True)
class Account:
    """One node's totals. No dict holds a zero."""

    # The workloads whose `node` this is, daemons apart, and the keys of the reservations here.
    residents: set[str] = field(default_factory=set)
    daemons: frozenset[str] = _EMPTY
    reservations: frozenset[str] = _EMPTY
    # How many of them are migratable.
    movable: int = 0
    # The charges of them all. It exceeds the node's limit only through overload that was observed.
    reserved: dict[str, int] = field(default_factory=dict)
    # How many slots of capacity reservations are here.
    slots: int = 0
    # The part of `reserved` that nothing uses: unused slots and failover room. `standby` is the latter.
    set_aside: dict[str, int] = field(default_factory=dict)
    standby: dict[str, int] = field(default_factory=dict)
    # The part of `reserved` that daemons have.
    overhead: dict[str, int] = field(default_factory=dict)
    # The part of `reserved` that is leaving.
    migrating: dict[str, int] = field(default_factory=dict)
    # What the workloads that are not leaving wish for beyond their charge.
    unmet: dict[str, int] = field(default_factory=dict)
    # The part of `reserved` that is ballast, and not leaving.
    ballast: dict[str, int] = field(default_factory=dict)
    # Thousandths in use, by resource and device number.
    devices: dict[tuple[str, int], int] = field(default_factory=dict)
    # How many occupants have each device through a claim, by its resource and name, and by its number.
    claimed: dict[tuple[str, str], int] = field(default_factory=dict)
    claimed_numbers: dict[tuple[str, int], int] = field(default_factory=dict)
    # How many occupants have each shared part. `reserved` counts it once.
    sharers: dict[tuple[str, Resources], int] = field(default_factory=dict)
    # The counts of group members here: all of them by their own `Group`, and those that stay by its name.
    members: dict[Group, int] = field(default_factory=dict)
    staying: dict[str, int] = field(default_factory=dict)

    @property
    def empty(self) -> bool:
        """Failover room does not count, since it can be kept on another node."""
        return not (self.residents or self.reservations or self.slots)

    @property
    def names(self) -> set[str]:
        """The names of its workloads, daemons included."""
        return self.residents | self.daemons

    def load(self, resource: str) -> int:
        """What the watermark is compared with: what will stay, at the size that it wishes."""
        staying = self.reserved.get(resource, 0) - self.migrating.get(resource, 0)
        staying -= self.set_aside.get(resource, 0)
        return staying - self.ballast.get(resource, 0) + self.unmet.get(resource, 0)

    def put_aside(self, change: Mapping[str, int]) -> None:
        _count_all(self.reserved, change, 1)
        _count_all(self.set_aside, change, 1)

    def member_count(self, group: str) -> int:
        return sum(number for stated, number in self.members.items() if stated.name == group)

    def enter(self, workload: Occupant, sign: int) -> None:
        """Add a workload or a reservation, or with a `sign` of -1 take it away."""
        if isinstance(workload, Reservation):
            self.reservations = self.reservations ^ {workload.key} or _EMPTY
        elif workload.daemon:
            self.daemons = self.daemons ^ {workload.name} or _EMPTY
        else:
            (self.residents.add if sign > 0 else self.residents.remove)(workload.name)
        self.movable += sign * workload.migratable
        charged = charge(workload)
        _count_all(self.reserved, charged, sign)
        if workload.daemon:
            _count_all(self.overhead, charged, sign)
        leaving = is_leaving(workload)
        if leaving:
            _count_all(self.migrating, charged, sign)
        elif workload.ballast:
            _count_all(self.ballast, charged, sign)
        elif workload.step:
            _count_all(self.unmet, unmet(workload), sign)
        for part in shared_parts(workload) if workload.shared else ():
            if not _is_first_or_last(self.sharers, part, sign):
                _count_all(self.reserved, part[1], -sign)
        if workload.devices or workload.device_claims:
            self._enter_devices(workload, charged, sign)
        if workload.group:
            count(self.members, workload.group, sign)
            if not leaving:
                count(self.staying, workload.group.name, sign)

    def _enter_devices(self, workload: Occupant, charged: Resources, sign: int) -> None:
        """A claimed device is used up, however many workloads share its claim."""
        claimed = [(each.resource, each.name) for claim in workload.device_claims for each in claim.devices]
        for device in claimed:
            count(self.claimed, device, sign)
        if sum(map(len, workload.devices.values())) > MAX_DEVICES:
            return
        for resource, numbers in workload.devices.items():
            is_claimed = bool(claimed) and any(resource == own for own, _ in claimed)
            for number in numbers:
                if not is_claimed:
                    count(self.devices, (resource, number), sign * min(charged.get(resource, 0), WHOLE))
                elif _is_first_or_last(self.claimed_numbers, (resource, number), sign):
                    count(self.devices, (resource, number), sign * WHOLE)


_UNUSED = Account()


class Accounts(dict[str, Account]):
    """The accounts that hold something. A workload may be seen before its node, so that may be unknown."""

    def __init__(
        self, workloads: Mapping[str, WorkloadRecord], reservations: Mapping[str, Reservation]
    ) -> None:
        self.neighbours = Neighbours(workloads, reservations)
        self.profiles = WorkloadProfiles(workloads)
        self.selections = Selections(workloads)
        # The nodes that hold or expect a member of each group.
        self.group_nodes = Index[str]()
        # The nodes that have each shared part.
        self.part_nodes = Index[tuple[str, Resources]]()
        self.holdings = Holdings()
        self.gangs = Gangs()
        self.tenancy = Tenancy(workloads, reservations)
        self.slots, self.standbys = Slots(), Standbys()

    def of(self, node: str) -> Account:
        """A node's account, to read only."""
        return self.get(node, _UNUSED)

    def enter(self, workload: Occupant, node: str, sign: int) -> None:
        account = self._opened(node)
        account.enter(workload, sign)
        self.neighbours.enter(workload, node, sign)
        self.tenancy.enter(workload, node, sign)
        if workload.gang:
            self.gangs.enter(workload, node, sign)
        if group := workload.group:
            self.group_nodes.set_member(group.name, node, sign > 0 or account.member_count(group.name) > 0)
        for part in shared_parts(workload) if workload.shared else ():
            self.part_nodes.set_member(part, node, part in account.sharers)
        if workload.volume_claims or workload.device_claims:
            self.holdings.enter(workload, node, sign)
        if workload.slot and workload.slot != NO_SLOT:
            self.slots.enter_user(workload.slot, workload, node, sign)
            account.put_aside(self.slots.renew(workload.slot, node))
        self._close_if_unused(node)
        for standby in workload.standby:
            other, change = self._opened(standby.node), self.standbys.enter(workload, standby, sign)
            other.put_aside(change)
            _count_all(other.standby, change, 1)
            self._close_if_unused(standby.node)

    def enter_slots(self, record: CapacityReservationRecord, sign: int) -> None:
        self.slots.enter_reservation(record, sign > 0)
        for node, slots in record.nodes.items():
            account = self._opened(node)
            account.slots += sign * slots
            account.put_aside(self.slots.renew(record.name, node))
            self._close_if_unused(node)

    def _opened(self, node: str) -> Account:
        return self.get(node) or self.setdefault(node, Account())

    def _close_if_unused(self, node: str) -> None:
        account = self[node]
        if account.empty and not (account.daemons or account.standby):
            del self[node]
