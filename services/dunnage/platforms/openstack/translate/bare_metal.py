"""Translates an Ironic compute service into a node, which exists only for tenant filters to judge.

One service stands for many machines, and Placement alone can tell which of them are free. So the node has no
room, its servers take none, and it is cordoned, which keeps every planner away from it.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from dunnage.platforms.openstack.base import keys
from dunnage.platforms.openstack.base.cloud_state import CloudState
from dunnage.platforms.openstack.translate.hosts import aggregates_of
from dunnage_schemas.model import Node, Workload
from dunnage_schemas.quantities import NOTHING


def bare_metal_nodes(state: CloudState) -> dict[str, Node]:
    """Return the nodes. Each has its service's aggregates, and the traits that all its machines share."""
    nodes = {}
    for name, service in state.services.items():
        machines = state.hypervisors.get(name, ())
        if {machine.hypervisor_type for machine in machines} != {keys.BARE_METAL}:
            continue
        aggregates = [aggregate for aggregate, members in aggregates_of(state) if name in members]
        providers = (state.providers.get(machine.id) for machine in machines)
        traits = [set(provider.traits) for provider in providers if provider]
        labels = keys.host_labels(zone=service.zone, hypervisor_type=keys.BARE_METAL, aggregates=aggregates)
        nodes[name] = Node(
            name=name,
            capacity=NOTHING,
            labels=labels,
            traits=tuple(sorted(set.intersection(*traits))) if traits else (),
            writable_ratios=(),
            ready=service.state == "up",
            cordoned=True,
            keep=True,
        )
    return nodes


def on_bare_metal(workloads: Mapping[str, Workload], nodes: Mapping[str, Node]) -> dict[str, Workload]:
    """Return the servers of those nodes, without what they need of a machine."""
    return {
        name: replace(
            workload,
            requests=NOTHING,
            selector={},
            traits=(),
            forbidden_traits=(),
            node_affinity=(),
            migratable=False,
            pinned="it is on bare metal",
            no_restart="it is on bare metal",
        )
        for name, workload in workloads.items()
        if workload.node in nodes
    }
