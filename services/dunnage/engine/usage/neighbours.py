"""Counts workloads by node, for the steps that judge peer rules, spread, services and ports.

A tally of some peers is made when it is first asked for, and then kept up with every change.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count as counter

from dunnage.engine.model.amounts import is_leaving
from dunnage.engine.model.indexes import Index, count
from dunnage.engine.model.matching import PeersIndex, Tags, anchor_of, is_among, tags_of
from dunnage_schemas.constraints import PeerRule, Peers
from dunnage_schemas.records import Standby, WorkloadRecord
from dunnage_schemas.reservations import Occupant, Reservation

_MAX_TALLIES = 4096
# At most this many labels are indexed. Peers that are selected by another are sought in their projects.
_MAX_INDEXED_LABELS = 16
_stamps = counter()


@dataclass(slots=True)
class Tally:
    """Workloads by node. A moving one is `present` on its node, and its reservation is also `staying`.

    Room that was bought is only `present`. If it counted toward a spread, the takers in one zone would
    keep each other from starting until the other zones had theirs.
    """

    present: dict[str, int] = field(default_factory=dict)
    staying: dict[str, int] = field(default_factory=dict)
    # Where they would restart after a failure.
    standby: dict[Standby, int] = field(default_factory=dict)
    # No two states of any tally have the same stamp, so it can stand for the counts in a cache key.
    stamp: int = field(default_factory=lambda: next(_stamps))

    def enter(self, occupant: Occupant, sign: int) -> None:
        if occupant.node is not None and occupant.state != "expected":
            self.stamp = next(_stamps)
            count(self.present, occupant.node, sign)
            for standby in occupant.standby:
                count(self.standby, standby, sign)
            if not (is_leaving(occupant) or (isinstance(occupant, Reservation) and occupant.party)):
                count(self.staying, occupant.node, sign)


class Neighbours:
    def __init__(
        self, workloads: Mapping[str, WorkloadRecord], reservations: Mapping[str, Reservation]
    ) -> None:
        # For each port number and protocol, its users by node and address.
        self.ports: dict[tuple[int, str], dict[tuple[str, str], int]] = {}
        # Every workload of each service, also those that have no node.
        self.replicas = Index[str]()
        self._of_service: dict[str, Tally] = {}
        self._workloads, self._reservations = workloads, reservations
        # The workloads on nodes, by their value of each label that was asked about. None is the project.
        self._by_label: dict[str | None, Index[str]] = {}
        # Least recently used first.
        self._tallies: dict[tuple[Peers, ...], Tally] = {}
        self._tallied = PeersIndex[tuple[Peers, ...]]()
        # The workloads that state each rule. None of these tallies is empty.
        self._holders: dict[PeerRule, Tally] = {}
        self._held = PeersIndex[PeerRule]()

    def enter_replica(self, name: str, service: str, present: bool) -> None:
        self.replicas.set_member(service, name, present)
        if service not in self.replicas:
            self._of_service.pop(service, None)

    def enter(self, workload: Occupant, node: str, sign: int) -> None:
        """Count a workload or a reservation on its node, or with a `sign` of -1 stop counting it."""
        if workload.service in self._of_service:
            self._of_service[workload.service].enter(workload, sign)
        if isinstance(workload, WorkloadRecord):
            for label, index in self._by_label.items():
                index.set_member(_value(workload, label), workload.name, sign > 0)
        if self._tallies:
            tags = tags_of(workload)
            for key in self._tallied.concerning(tags):
                if all(is_among(peers, tags) for peers in key[1:]):
                    self._tallies[key].enter(workload, sign)
        for rule in workload.peer_affinity:
            self._enter_rule(rule, workload, sign)
        for port in workload.ports:
            users = self.ports.setdefault((port.number, port.protocol), {})
            count(users, (node, port.address), sign)
            if not users:
                del self.ports[port.number, port.protocol]

    def tally(self, *key: Peers) -> Tally:
        """The workloads that are among all of these peers."""
        tally = self._tallies.pop(key, None)
        if tally is None:
            if len(self._tallies) >= _MAX_TALLIES:
                oldest = next(iter(self._tallies))
                del self._tallies[oldest]
                self._tallied.set_member(oldest, oldest[0], False)
            tally = Tally()
            occupants: list[Occupant] = [*self._candidates(key[0]), *self._reservations.values()]
            for workload in occupants:
                tags = tags_of(workload)
                if all(is_among(peers, tags) for peers in key):
                    tally.enter(workload, 1)
            self._tallied.set_member(key, key[0], True)
        self._tallies[key] = tally
        return tally

    def service_tally(self, service: str) -> Tally:
        """Where a service's replicas are."""
        if (tally := self._of_service.get(service)) is None:
            tally = Tally()
            for name in self.replicas.of(service):
                tally.enter(self._workloads[name], 1)
            for reservation in self._reservations.values():
                if reservation.service == service:
                    tally.enter(reservation, 1)
            if service in self.replicas:
                self._of_service[service] = tally
        return tally

    def of_project(self, project: str) -> list[WorkloadRecord]:
        """A project's workloads that are on nodes, in no particular order."""
        return self._having(None, [project])

    def rules_about(self, tags: Tags) -> list[tuple[PeerRule, Tally]]:
        """The rules of workloads on nodes that count this one among their peers, and where those are."""
        return [(rule, self._holders[rule]) for rule in self._held.concerning(tags)]

    def _enter_rule(self, rule: PeerRule, workload: Occupant, sign: int) -> None:
        if rule not in self._holders:
            self._holders[rule] = Tally()
            self._held.set_member(rule, rule.peers, True)
        self._holders[rule].enter(workload, sign)
        if not self._holders[rule].present:
            del self._holders[rule]
            self._held.set_member(rule, rule.peers, False)

    def _candidates(self, peers: Peers) -> Iterable[WorkloadRecord]:
        anchor = anchor_of(peers)
        if anchor and (anchor.key in self._by_label or len(self._by_label) < _MAX_INDEXED_LABELS):
            return self._having(anchor.key, anchor.values)
        if peers.projects is not None and peers.project_labels is None:
            return self._having(None, peers.projects)
        return self._workloads.values()

    def _having(self, label: str | None, values: Iterable[str]) -> list[WorkloadRecord]:
        if label not in self._by_label:
            index = self._by_label[label] = Index[str]()
            for workload in self._workloads.values():
                if workload.node is not None and workload.state != "expected":
                    index.set_member(_value(workload, label), workload.name, True)
        return [self._workloads[name] for value in set(values) for name in self._by_label[label].of(value)]


def _value(workload: WorkloadRecord, label: str | None) -> str | None:
    return workload.project if label is None else workload.labels.get(label)
