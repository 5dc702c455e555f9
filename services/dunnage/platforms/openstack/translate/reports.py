"""Turns each state of a cloud into the events that report what has changed since the last."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice

from msgspec.structs import replace

from dunnage.platforms.openstack.base import keys
from dunnage.platforms.openstack.base.cloud_state import CloudState
from dunnage.platforms.openstack.base.payloads import HypervisorObject, Server, Unreadable
from dunnage.platforms.openstack.base.settings import OpenStackSettings
from dunnage.platforms.openstack.translate.bare_metal import bare_metal_nodes, on_bare_metal
from dunnage.platforms.openstack.translate.hosts import Host, aggregates_of, hosts_of, node_of
from dunnage.platforms.openstack.translate.hypervisors import fault_if_no_object
from dunnage.platforms.openstack.translate.migration_constraints import constraints_of
from dunnage.platforms.openstack.translate.protection import is_protected
from dunnage.platforms.openstack.translate.reservations import CortexObjects, covered_servers, reservations_of
from dunnage.platforms.openstack.translate.servers import ServerInputs, unconfirmed_arrival, workload_of
from dunnage.runtime.fleet.listing import require_acceptable
from dunnage_schemas.base import Schema
from dunnage_schemas.inbound import NodeRemoval, ReservationRemoval, SyncFinish, SyncStart, WorkloadRemoval
from dunnage_schemas.listing import sweep_events
from dunnage_schemas.model import CapacityReservation, Node, Workload
from dunnage_schemas.quantities import NOTHING

# This, followed by a host's name, names the workload for allocations there that no server explains.
LEFTOVER = "allocations/"
# After a resync everything is reported again, this many objects a round, so that the inbox is not clogged.
_REPEATS = 1000
_NO_OBJECTS = CortexObjects()


class Reporter:
    def __init__(self, settings: OpenStackSettings, *, with_objects: bool = False) -> None:
        """`with_objects` says that the cloud's hosts are to have `Hypervisor` objects."""
        self._settings, self._with_objects = settings, with_objects
        # What was last reported.
        self.nodes: dict[str, Node] = {}
        self.workloads: dict[str, Workload] = {}
        self._reservations: dict[str, CapacityReservation] = {}
        self._inputs: dict[str, ServerInputs] = {}
        self._constraints = constraints_of((), ())
        # The servers that Nova listed as deleted in the last round.
        self._gone: set[str] = set()
        # By host and consumer, what was unexplained in the last round. None before the first.
        self._unexplained: set[tuple[str, str]] | None = None
        # This is set once a complete state has removed what the fleet had from before.
        self._swept = self._reservations_swept = False
        # Whether the last round saw something half done, of whose end Nova sends no notification.
        self.unsettled = False
        self._repeats: Iterator[str] = iter(())

    def repeat(self) -> None:
        self._repeats = iter([*self.nodes, *self.workloads])

    def changes(
        self,
        state: CloudState,
        objects: Mapping[str, HypervisorObject | Unreadable],
        cortex: CortexObjects = _NO_OBJECTS,
    ) -> list[Schema]:
        """Return one round's events. The first round is a sync, and so is the first with a complete state."""
        first, hosts = self._unexplained is None, hosts_of(state, objects)
        nodes, unexplained = self._nodes(state, hosts), self._unexplained
        workloads = self._servers(state, hosts, nodes, covered_servers(cortex))
        workloads |= self._leftovers(state, hosts, workloads)
        self.unsettled = (not first and unexplained != self._unexplained) or any(
            inputs.arrival and not inputs.arrival.ended for inputs in self._inputs.values()
        )
        for workload in workloads.values():
            if workload.blocked and not workload.requests and workload.node in nodes:
                fault = f"the size of {workload.name} is unknown"
                nodes[workload.node] = replace(nodes[workload.node], fault=fault)
        nodes |= (bare_metal := bare_metal_nodes(state))
        workloads |= on_bare_metal(workloads, bare_metal) if bare_metal else {}
        gone = {key for key, server in state.servers.items() if server.gone}
        # A deleted server is removed even if it was never reported, since room may be held for it.
        removed = (self.workloads.keys() - workloads.keys()) | (set() if first else gone - self._gone)
        again = set(islice(self._repeats, _REPEATS))
        events: list[Schema] = [
            *(node for name, node in nodes.items() if name in again or node != self.nodes.get(name)),
            *(item for name, item in workloads.items() if name in again or item != self.workloads.get(name)),
            *(WorkloadRemoval(name=name) for name in sorted(removed)),
            *(NodeRemoval(name=name) for name in sorted(self.nodes.keys() - nodes.keys())),
        ]
        self.nodes, self.workloads, self._gone = nodes, workloads, gone
        events += self._reservation_changes(cortex) if cortex.complete else ()
        if not self._swept and state.complete and state.gap is None:
            self._swept = True
            living = (state.servers.keys() - gone) | workloads.keys()
            sweep = [*sweep_events("workloads", living), *sweep_events("nodes", state.services)]
            return [SyncStart(), *events, *sweep, SyncFinish()]
        return [SyncStart(), *events, SyncFinish()] if first else events

    def _reservation_changes(self, cortex: CortexObjects) -> list[Schema]:
        """Removals come first, so that a reservation which replaces another finds its room."""
        earlier, found = self._reservations, reservations_of(cortex, self.nodes, self.workloads)
        events: list[Schema] = [
            *(() if self._reservations_swept else sweep_events("reservations", found)),
            *(ReservationRemoval(name=name) for name in sorted(earlier.keys() - found.keys())),
            *(reservation for name, reservation in found.items() if reservation != earlier.get(name)),
        ]
        self._reservations, self._reservations_swept = found, True
        return events

    def _nodes(self, state: CloudState, hosts: Mapping[str, Host]) -> dict[str, Node]:
        in_objects = self._settings.overcommit_in == "hypervisors"
        nodes = {
            name: replace(old, fault="Nova no longer lists exactly one hypervisor for it")
            for name, old in self.nodes.items()
            if name in state.services and name not in hosts
            if old.labels.get(keys.HYPERVISOR_TYPE) != keys.BARE_METAL
        }
        for name, host in hosts.items():
            node, old = node_of(host, ratios_in_objects=in_objects), self.nodes.get(name)
            if node.fault and old:
                # Its zone and traits are not known to have changed, so nothing is moved or restored for them.
                node = replace(old, fault=node.fault, ready=node.ready, fenced=node.fenced)
            if self._with_objects:
                node = fault_if_no_object(node, host.hypervisor_object is not None)
            if node != old and (cause := _why_rejected(node)):
                node = Node(name=name, capacity=NOTHING, fault=f"it cannot be reported: {cause}")
            unreadable = host.service.status == "UNKNOWN" or any(provider.fault for provider in host.tree)
            # A new host is not reported until Placement has it.
            if old or node.capacity or unreadable:
                nodes[name] = old if old == node else node
        return nodes

    def _servers(
        self, state: CloudState, hosts: Mapping[str, Host], nodes: Mapping[str, Node], covered: set[str]
    ) -> dict[str, Workload]:
        aggregates = (aggregate for aggregate, _ in aggregates_of(state))
        constraints = constraints_of(aggregates, nodes.values(), (host.layout for host in hosts.values()))
        self._constraints = self._constraints if constraints == self._constraints else constraints
        workloads: dict[str, Workload] = {}
        all_inputs: dict[str, ServerInputs] = {}
        hosted = ((name, each.host) for name, each in state.servers.items() if each.host and not each.gone)
        homes = Counter(group for group, _ in {(state.membership.get(name), host) for name, host in hosted})
        for name, server in state.servers.items():
            if server.gone:
                continue
            old, before = self.workloads.get(name), self._inputs.get(name)
            if server.host is None:
                workloads |= {name: old} if old else {}
                continue
            allocation = hosts[server.host].allocation(name) if server.host in hosts else {}
            read = server if isinstance(server, Server) else None
            # While a server moves, its migration holds its allocation.
            if not allocation and before and before.server.host == server.host and (not read or read.task):
                allocation = dict(before.allocation)
            migrations = state.migrations.get(name)
            inputs = all_inputs[name] = ServerInputs(
                server,
                allocation,
                state.groups.get(state.membership.get(name) or ""),
                migrations,
                state.image_of(read) if read else None,
                state.domains.get(read.tenant_id) if read else None,
                nodes[server.host].labels if server.host in nodes else None,
                self._constraints,
                unconfirmed_arrival(read, migrations, state.as_of) if read and migrations else None,
                shares_disk=server.host in hosts and hosts[server.host].shares_disk,
                host_is_down=server.host in nodes and not nodes[server.host].ready,
                protected=name in covered or bool(read and is_protected(read, self._settings)),
                group_on_one_host=homes[group] == 1 if (group := state.membership.get(name)) else False,
            )
            workloads[name] = old if old and inputs == before else self._translated(inputs)
        self._inputs = all_inputs
        return workloads

    def _translated(self, inputs: ServerInputs) -> Workload:
        try:
            workload = workload_of(inputs, older=self._settings.move_to_older_hypervisors)
            if (cause := _why_rejected(workload)) is None:
                return workload
        except ValueError as error:
            cause = str(error)
        unreadable = Unreadable(cause=cause[:300], id=inputs.server.id, host=inputs.server.host)
        return workload_of(inputs._replace(server=unreadable))

    def _leftovers(
        self, state: CloudState, hosts: Mapping[str, Host], workloads: Mapping[str, Workload]
    ) -> dict[str, Workload]:
        """Return workloads for the allocations that no server explains.

        An allocation counts once it is unexplained twice in a row, since its server may just be too new.
        """
        owners = {uuid: server for server, known in state.migrations.items() for uuid in known}
        unexplained = set()
        for name, host in hosts.items():
            for consumer in (key for provider in host.tree for key in provider.allocations):
                server = state.servers.get(owners.get(consumer, consumer))
                workload = workloads.get(server.id or "") if server else None
                here = workload and workload.node == name
                working = isinstance(server, Server) and not server.gone and (server.task or not server.host)
                busy = working or (workload and workload.migrating)
                # A migration holds the room that its server is charged until it has left. The room that a
                # server is on its way to is held by its move, or by Nova's request.
                if not (here and busy if consumer in owners else here or busy):
                    unexplained.add((name, consumer))
        amounts: dict[str, Counter[str]] = {}
        for name, consumer in unexplained if self._unexplained is None else unexplained & self._unexplained:
            amounts.setdefault(name, Counter()).update(hosts[name].allocation(consumer))
        self._unexplained = unexplained
        return {
            LEFTOVER + name: Workload(
                name=LEFTOVER + name,
                node=name,
                requests=keys.resources_of(held),
                daemon=True,
                ballast=True,
                preemptible=False,
            )
            for name, held in amounts.items()
        }


def _why_rejected(report: Node | Workload) -> str | None:
    """Return why the ledger would reject a report, and so keep its older record, or None."""
    try:
        require_acceptable(report, spare=1024)
    except ValueError as error:
        return str(error)[:300]
    return None
