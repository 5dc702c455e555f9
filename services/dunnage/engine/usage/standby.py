"""Counts the room that each failure domain's protected workloads need on their standby nodes.

Only one domain fails at a time, so a node is charged, for each resource, the most that any one needs there.
"""

from collections.abc import Hashable, Iterator, Mapping

from dunnage.engine.model.amounts import charge
from dunnage.engine.model.indexes import AmountsBy, Index, count, count_all
from dunnage_schemas.constraints import Port
from dunnage_schemas.model import Group
from dunnage_schemas.quantities import WHOLE
from dunnage_schemas.records import Standby, WorkloadRecord
from dunnage_schemas.reservations import Occupant

# A topology key and one of its values.
Domain = tuple[str, str]


def kept_for(occupant: Occupant, standby: Standby) -> Mapping[str, int]:
    charged = charge(occupant)
    if not standby.whole:
        return charged
    return {
        name: -(-size // WHOLE) * WHOLE if name in standby.whole else size for name, size in charged.items()
    }


def port_key(port: Port) -> Hashable:
    return port.number, port.protocol


def _exclusive(occupant: Occupant) -> Iterator[Hashable]:
    """What only a few on one node can have: a place in an anti-affinity group, and ports."""
    if occupant.group and occupant.group.policy == "anti-affinity":
        yield occupant.group.name
    yield from map(port_key, occupant.ports)


class Standbys:
    def __init__(self) -> None:
        # What each domain needs on each node.
        self.needs: dict[Domain, AmountsBy[str]] = {}
        # The workloads, and the keys of the reservations, that have each node as a standby for some key.
        self.workloads = Index[tuple[str, str]]()
        self.reservations = Index[tuple[str, str]]()
        # How many would take each group's name or each port, by node and then by failing domain.
        self.takers: dict[Hashable, dict[str, dict[Domain, int]]] = {}
        # The terms that they state of each group.
        self.groups: dict[str, dict[Group, int]] = {}
        # For each node and resource, how many domains need each amount.
        self._levels: dict[tuple[str, str], dict[int, int]] = {}

    def enter(self, occupant: Occupant, standby: Standby, sign: int) -> Mapping[str, int]:
        """Count a standby, and return by how much its node's charge changes."""
        domain, node = (standby.key, standby.domain), standby.node
        if isinstance(occupant, WorkloadRecord):
            self.workloads.set_member((node, standby.key), occupant.name, sign > 0)
        else:
            self.reservations.set_member((node, standby.key), occupant.key, sign > 0)
        for thing in _exclusive(occupant):
            count_all(self.takers.setdefault(thing, {}), node, {domain: 1}, sign)
            if not self.takers[thing]:
                del self.takers[thing]
        if occupant.group and occupant.group.policy == "anti-affinity":
            count_all(self.groups, occupant.group.name, {occupant.group: 1}, sign)
        needs, amounts = self.needs.setdefault(domain, {}), kept_for(occupant, standby)
        before = needs.get(node, {})
        change = {
            name: self._shift(node, name, before.get(name, 0), sign * amount)
            for name, amount in amounts.items()
            if amount
        }
        count_all(needs, node, amounts, sign)
        if not needs:
            del self.needs[domain]
        return change

    def _shift(self, node: str, resource: str, need: int, change: int) -> int:
        """Change one domain's need, and return by how much the largest need changes."""
        levels = self._levels.setdefault((node, resource), {})
        before = max(levels, default=0)
        if need:
            count(levels, need, -1)
        if need + change:
            count(levels, need + change, 1)
        if not levels:
            del self._levels[node, resource]
        return max(levels, default=0) - before
