"""Finds a protected workload a standby node for each failover key: where it restarts if its domain fails.

A domain's standbys are a placement of all its protected workloads on the other domains. They need not suit
those of any other domain, since only one fails at a time.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dunnage.engine.model.amounts import charge, total_charge
from dunnage.engine.model.matching import is_among
from dunnage.engine.model.shape import NO_SLOT, Shape, shape_of, topology_of
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import EVERY_ROW, Ints, Mask, RowNumbers, Rows, Scores
from dunnage.engine.scoring.steps.set_aside import clashes, in_domain
from dunnage.engine.scoring.steps.topology import near
from dunnage.engine.scoring.steps.weighers import crowds_devices
from dunnage.engine.state import State
from dunnage.engine.usage.devices import devices_needed
from dunnage.engine.usage.gangs import gang_of
from dunnage.engine.usage.standby import Domain
from dunnage_schemas.constraints import NAME_KEY
from dunnage_schemas.facts import Changes, RecordsKept
from dunnage_schemas.quantities import WHOLE
from dunnage_schemas.records import NodeRecord, Standby, WorkloadRecord
from dunnage_schemas.reservations import Occupant

# The table and the key of a workload or a reservation.
Holder = tuple[str, str]


def holder_of(occupant: Occupant) -> Holder:
    return (
        ("workloads", occupant.name)
        if isinstance(occupant, WorkloadRecord)
        else ("reservations", occupant.key)
    )


def kept(occupant: Occupant) -> RecordsKept:
    if isinstance(occupant, WorkloadRecord):
        return RecordsKept(changes=Changes(workloads={occupant.name: occupant}))
    return RecordsKept(changes=Changes(reservations={occupant.key: occupant}))


def hosted(state: State, node: str) -> Iterator[Holder]:
    """Yield the holders that have a standby on a node."""
    standbys = state.accounts.standbys
    for key in (entry.topology_key for entry in state.policy.failover):
        yield from (("workloads", name) for name in standbys.workloads.of((node, key)))
        yield from (("reservations", name) for name in standbys.reservations.of((node, key)))


def precedence(state: State, holder: Holder) -> tuple[object, ...]:
    """Sorts by priority and then the largest first. Those that may need a peer come after their peers."""
    if (occupant := state.tables[holder[0]].get(holder[1])) is None:
        return ()
    size = [-amount for amount in charge(occupant).values()]
    return bool(occupant.peer_affinity), -occupant.priority, size, holder


def held(state: State, holder: Holder) -> Occupant:
    occupant: Occupant = state.tables[holder[0]][holder[1]]
    return occupant


def is_moving(state: State, occupant: Occupant) -> bool:
    """A workload that moves keeps its standbys until it has arrived."""
    return isinstance(occupant, WorkloadRecord) and state.reservation("move", occupant.name) is not None


def squeezed_on(state: State, node: str) -> Iterator[Holder]:
    """Yield the holders of the standbys on a node whose domains need more there than it has left."""
    nodes, account, needs = state.columns, state.accounts.of(node), state.accounts.standbys.needs
    # Room that is being freed is charged on top of those that still have it.
    rooms = map(state.reservations.__getitem__, account.reservations)
    freed, rows = total_charge(room for room in rooms if room.freeing), np.array([nodes.row_of[node]])
    for resource, kept_there in account.standby.items():
        room = room_for(nodes, ("", ""), resource, rows).item() + freed[resource]
        for holder in hosted(state, node) if room < kept_there else ():
            own = (each for each in held(state, holder).standby if each.node == node)
            if any(needs[each.key, each.domain].get(node, {}).get(resource, 0) > room for each in own):
                yield holder


def keys_for(state: State, occupant: Occupant) -> list[str]:
    if not occupant.protected or occupant.daemon or occupant.ending:
        return []
    return [entry.topology_key for entry in state.policy.failover]


def domain_of(node: NodeRecord, key: str) -> Domain:
    return key, node.name if key == NAME_KEY else topology_of(node).get(key, "")


def standbys_of(state: State, name: str) -> list[Standby]:
    """The standbys that a workload has, itself or through its reservations."""
    stored, keys = state.workloads.get(name), sorted(state.reservations_by_taker.of(name))
    holders: list[Occupant] = [*map(state.reservations.__getitem__, keys), *filter(None, [stored])]
    return [standby for holder in holders for standby in holder.standby]


def restart_shape(occupant: Occupant) -> Shape:
    """What a workload asks of a node after a failure, less the rules that draw it to other workloads."""
    group = occupant.group if occupant.group and occupant.group.policy == "anti-affinity" else None
    return shape_of(occupant)._replace(
        group=group,
        peer_affinity=tuple(rule for rule in occupant.peer_affinity if rule.apart and not rule.weight),
        spread=(),
        gang=None,
        failed_on=(),
        source=None,
        tolerates_cordon=False,
        tolerates_unready=False,
        slot=NO_SLOT,
        urgent=True,
    )


def find(state: State, occupant: Occupant, node: str, hints: Sequence[Standby] = ()) -> tuple[Standby, ...]:
    """The standbys of a workload on `node`, for the keys that allow one. The state must not count it.

    It keeps the nodes of `hints` if they will do.
    """
    found: list[Standby] = []
    for key in keys_for(state, occupant):
        known = [*(hint.node for hint in hints if hint.key == key), *(standby.node for standby in found)]
        if standby := Search(state, occupant, node, key).standby(known):
            found.append(standby)
    return tuple(found)


def room_for(nodes: Columns, domain: Domain, resource: str, rows: Rows) -> Ints:
    """How much more each row could take if a domain failed. Below zero, its standbys there do not fit."""
    column = nodes.resource(resource)
    standby = column.standby[rows]
    room: Ints = column.limit[rows] - column.reserved[rows] + standby
    if resource in nodes.device_resources:
        unused = column.unused[rows] + (standby - column.set_aside[rows]) // WHOLE
        room = np.where(column.devices[rows] > 0, np.minimum(room, unused * WHOLE), room)
    return room - _needed(nodes, domain, resource, rows)


def _needed(nodes: Columns, domain: Domain, resource: str, rows: Rows) -> Ints:
    return nodes.amounts(domain, nodes.accounts.standbys.needs.get(domain, {}), resource, rows)


class Search:
    """Looks for one standby of a workload on `node`. The state must not count the workload."""

    def __init__(self, state: State, occupant: Occupant, node: str, key: str) -> None:
        source = state.nodes[node]
        self._state, self._nodes, self._occupant, self._source = state, state.columns, occupant, source
        self.domain, self._shape = domain_of(source, key), restart_shape(occupant)
        self._asked = {name: amount for name, amount in self._shape.charge.items() if amount}
        # Whether others will follow it to its standby node.
        self._leads = False

    def standby(self, known: Sequence[str]) -> Standby | None:
        """It is on the first of the `known` nodes that will do, or else on the best."""
        if not (chosen := self._first_of(known) or self._best()):
            return None
        shares = (name for name, amount in charge(self._occupant).items() if amount % WHOLE)
        whole = tuple(name for name in shares if name in self._state.nodes[chosen].devices)
        return Standby(key=self.domain[0], domain=self.domain[1], node=chosen, whole=whole)

    def _first_of(self, names: Sequence[str]) -> str | None:
        row_of = self._nodes.row_of
        rows = self.allowed(np.array([row_of[name] for name in names if name in row_of], np.intp))
        return self._nodes.name(rows[0]) if len(rows) else None

    def _best(self) -> str | None:
        rows = self.allowed(EVERY_ROW)
        for cost in self._costs():
            if len(rows) > 1 and (costs := cost(rows)) is not None:
                rows = rows[costs == costs.min()]
        return self._nodes.name(self._nodes.by_name(rows)) if len(rows) else None

    def allowed(self, rows: Rows) -> RowNumbers:
        nodes = self._nodes
        if not (isinstance(rows, slice) or len(rows)):
            return rows
        allowed = self._state.pipeline.fitting(self._shape, rows) & ~self._failing()[rows]
        for name, amount in self._asked.items():
            kept: Ints | int = amount
            if amount % WHOLE and name in nodes.device_resources:
                kept = np.where(
                    nodes.resource(name).devices[rows] > 0, devices_needed(amount) * WHOLE, amount
                )
            allowed &= room_for(nodes, self.domain, name, rows) >= kept
        for clashing in clashes(nodes, self._shape, self.domain):
            allowed &= ~clashing[rows]
        for tied in self._ties():
            allowed &= tied[rows]
        return np.flatnonzero(allowed) if isinstance(rows, slice) else rows[allowed]

    def _failing(self) -> Mask:
        key = self.domain[0]
        return (
            self._nodes.named([self._source.name]) if key == NAME_KEY else in_domain(self._nodes, self.domain)
        )

    def _around(self, key: str) -> Mask:
        """The rows that share the source's domain of another key, and would outlast the failure."""
        return near(self._nodes, key, {self._source.name: 1}) & ~self._failing() & self._nodes.present

    def _ties(self) -> Iterator[Mask]:
        """Yield the rows that each rule of spread or affinity allows.

        A workload stays in a rule's domain if part of that outlasts the failure, since the rule's counts then
        stay as they are. Otherwise those that belong together restart together.
        """
        for rule in self._occupant.spread:
            if not rule.soft and (around := self._around(rule.topology_key)).any():
                yield around
        for key, standbys, may_lead in self._companions():
            hosts = {each.node: 1 for each in standbys if (each.key, each.domain) == self.domain}
            if (around := self._around(key)).any():
                yield around
            elif hosts or not may_lead:
                yield near(self._nodes, key, hosts)
            else:
                self._leads = True

    def _companions(self) -> Iterator[tuple[str, Sequence[Standby], bool]]:
        """Yield each affinity's topology key, its peers' standbys, and whether it can do without a peer."""
        state, occupant = self._state, self._occupant
        if occupant.group and occupant.group.policy == "affinity":
            members = (each for each in state.residents(self._source.name) if each.group == occupant.group)
            yield NAME_KEY, [standby for member in members for standby in member.standby], True
        if occupant.gang and occupant.gang.topology_key and (gang := gang_of(occupant)):
            members = (state.workloads[name] for name in state.workloads_by_gang.of(gang))
            yield occupant.gang.topology_key, [each for member in members for each in member.standby], True
        for rule in occupant.peer_affinity:
            if not (rule.apart or rule.weight):
                peers = state.accounts.neighbours.tally(rule.peers)
                yield rule.topology_key, list(peers.standby), is_among(rule.peers, self._shape.tags)

    def _costs(self) -> Iterator[Callable[[RowNumbers], Scores | Ints | Mask | None]]:
        """Yield what the choice keeps low, most important first."""
        nodes = self._nodes
        # Its own zone is already closed to the workloads that keep apart from it.
        for rule in self._shape.peer_affinity:
            yield (~self._around(rule.topology_key)).__getitem__
        if self._leads:
            yield lambda rows: -self._left(rows)
        yield self._increase
        yield lambda rows: crowds_devices(nodes, self._shape, rows)
        yield self._is_idle
        yield self._load_of_domain
        yield self._left

    def _increase(self, rows: RowNumbers) -> Scores:
        """How much of the workload would be failover room that no other domain needs there already."""
        nodes, total = self._nodes, np.zeros(len(rows))
        for name, amount in self._asked.items():
            spare = nodes.resource(name).standby[rows] - _needed(nodes, self.domain, name, rows)
            total += np.maximum(amount - spare, 0) / amount
        return total

    def _is_idle(self, rows: RowNumbers) -> Mask:
        idle: Mask = self._nodes.population[rows] == 0
        for name in self._asked:
            idle &= self._nodes.resource(name).standby[rows] == 0
        return idle

    def _load_of_domain(self, rows: RowNumbers) -> Scores:
        """A domain cannot use the room that it holds for others, so an even share for each wastes least."""
        nodes, load = self._nodes, np.zeros(len(self._nodes))
        for name, amount in self._asked.items():
            load += _needed(nodes, self.domain, name, EVERY_ROW) / amount
        of_row = nodes.domains(self.domain[0]).of_row
        by_domain = np.bincount(of_row, load).astype(np.float64).round(6)
        return by_domain[of_row[rows]]

    def _left(self, rows: RowNumbers) -> Scores:
        left = np.zeros(len(rows))
        for name, amount in self._asked.items():
            left += room_for(self._nodes, self.domain, name, rows) / amount
        return left
