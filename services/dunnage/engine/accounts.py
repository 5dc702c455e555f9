"""Each node's running totals. They are derived from the workload records, and always equal a recount."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from dunnage.engine.amounts import charge, unmet
from dunnage_schemas.model import Group
from dunnage_schemas.quantities import WHOLE
from dunnage_schemas.records import WorkloadRecord

K = TypeVar("K", bound=Hashable)
_NO_NAMES: frozenset[str] = frozenset()


class Index(dict[K, set[str]], Generic[K]):
    """Names by key. A key with no names is absent, and reads as empty."""

    def of(self, key: K) -> set[str] | frozenset[str]:
        return self.get(key, _NO_NAMES)

    def file(self, key: K | None, name: str, present: bool) -> None:
        if key is None:
            return
        if present:
            self.setdefault(key, set()).add(name)
        elif key in self:
            self[key].discard(name)
            if not self[key]:
                del self[key]


def _count(counts: dict[K, int], key: K, change: int) -> None:
    if total := counts.get(key, 0) + change:
        counts[key] = total
    else:
        counts.pop(key, None)


def _count_all(counts: dict[str, int], amounts: Mapping[str, int], sign: int) -> None:
    for resource, amount in amounts.items():
        _count(counts, resource, sign * amount)


@dataclass(slots=True)
class Account:
    """One node's totals. No dict holds a zero."""

    # The workloads whose `node` this is, and those whose move ends here.
    residents: set[str] = field(default_factory=set)
    incoming: set[str] = field(default_factory=set)
    # How many of both are migratable.
    movable: int = 0
    # The charges of both. It exceeds the node's limit only through overload that was observed.
    reserved: dict[str, int] = field(default_factory=dict)
    # The part of `reserved` that is leaving.
    migrating: dict[str, int] = field(default_factory=dict)
    # What the workloads that are not leaving wish for beyond their charge.
    unmet: dict[str, int] = field(default_factory=dict)
    # Thousandths in use, by resource and device number.
    devices: dict[tuple[str, int], int] = field(default_factory=dict)
    # Members here by the group as each of them states it, and those of them that are not leaving by name.
    members: dict[Group, int] = field(default_factory=dict)
    staying: dict[str, int] = field(default_factory=dict)

    @property
    def empty(self) -> bool:
        return not self.residents and not self.incoming

    def load(self, resource: str) -> int:
        """What the watermark is compared with: what will stay, at the size that it wishes."""
        return self.reserved.get(resource, 0) - self.migrating.get(resource, 0) + self.unmet.get(resource, 0)

    def member_count(self, group: str) -> int:
        return sum(count for stated, count in self.members.items() if stated.name == group)

    def enter(self, workload: WorkloadRecord, sign: int, *, incoming: bool) -> None:
        names = self.incoming if incoming else self.residents
        (names.add if sign > 0 else names.remove)(workload.name)
        self.movable += sign * workload.migratable
        charged = charge(workload)
        _count_all(self.reserved, charged, sign)
        leaving = not incoming and (workload.migrating or workload.target is not None)
        if leaving:
            _count_all(self.migrating, charged, sign)
        elif workload.step:
            _count_all(self.unmet, unmet(workload), sign)
        for resource, numbers in (workload.target_devices if incoming else workload.devices).items():
            for number in numbers:
                _count(self.devices, (resource, number), sign * min(charged.get(resource, 0), WHOLE))
        if workload.group:
            _count(self.members, workload.group, sign)
            if not leaving:
                _count(self.staying, workload.group.name, sign)


_UNUSED = Account()


class Accounts(dict[str, Account]):
    """The accounts that are not empty. A workload may be seen before its node, so the node may be unknown."""

    def __init__(self) -> None:
        # The nodes that hold or expect a member of each group.
        self.group_nodes = Index[str]()

    def of(self, node: str) -> Account:
        """A node's account, to read only."""
        return self.get(node, _UNUSED)

    def enter(self, workload: WorkloadRecord, node: str, sign: int) -> None:
        account = self.get(node) or self.setdefault(node, Account())
        account.enter(workload, sign, incoming=node != workload.node)
        if group := workload.group:
            self.group_nodes.file(group.name, node, sign > 0 or account.member_count(group.name) > 0)
        if account.empty:
            del self[node]
