"""Translates a compute host into a node."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dunnage.platforms.openstack.base import keys
from dunnage.platforms.openstack.base.cloud_state import CloudState
from dunnage.platforms.openstack.base.payloads import (
    ComputeService,
    Hypervisor,
    HypervisorObject,
    Inventory,
    Provider,
    Server,
    Unreadable,
)
from dunnage.platforms.openstack.translate import flavors
from dunnage.platforms.openstack.translate.layouts import LAYOUT, Layout, layout_of, name_of
from dunnage_schemas.model import Node

HYPERVISOR_VERSION = "hypervisor_version"
# An annotation: the cluster whose `Hypervisor` object holds the node's ratios.
CLUSTER = "hypervisor_cluster"
# Keys of an aggregate's metadata, for what Nova's API does not show of its hosts.
CELL_KEY, HUGE_PAGES_KEY, STORAGE_KEY = "dunnage:cell", "dunnage:huge_pages", "dunnage:storage"
# The ratios that such an object has, and the range of those that Dunnage can hold.
OBJECT_RATIOS = ("cpu", "memory")
_LOWEST, _HIGHEST = 0.001, 1000.0


class Host(NamedTuple):
    """All that is known of one host."""

    service: ComputeService
    hypervisor: Hypervisor
    # Its own provider first, if Placement has it, and then those nested in that.
    tree: list[Provider]
    sharing: list[Provider]
    aggregates: list[keys.Aggregate]
    hypervisor_object: HypervisorObject | Unreadable | None
    # The sizes of the huge pages that its servers use.
    page_sizes: set[str]

    @property
    def layout(self) -> Layout:
        return layout_of((*self.tree, *self.sharing))

    @property
    def shares_disk(self) -> bool:
        return any("DISK_GB" in provider.inventories for provider in self.sharing)

    def allocation(self, consumer: str) -> Counter[str]:
        amounts = Counter[str]()
        for provider in self.tree:
            if held := provider.allocations.get(consumer):
                amounts.update(held.resources)
        return amounts


def aggregates_of(state: CloudState) -> Iterator[tuple[keys.Aggregate, tuple[str, ...]]]:
    for aggregate in state.aggregates:
        metadata = {key: value or "" for key, value in (aggregate.metadata or {}).items()}
        yield keys.Aggregate(aggregate.uuid, aggregate.name or "", metadata), aggregate.hosts or ()


def hosts_of(state: CloudState, objects: Mapping[str, HypervisorObject | Unreadable]) -> dict[str, Host]:
    """Gather what is known of each host. Bare metal is left out, since its service has many machines."""
    trees: dict[str, list[Provider]] = {}
    for provider in sorted(state.providers.values(), key=lambda item: item.uuid != item.root_provider_uuid):
        trees.setdefault(provider.root_provider_uuid or provider.uuid, []).append(provider)
    sharing = [provider for provider in state.providers.values() if provider.sharing]
    aggregates: dict[str, list[keys.Aggregate]] = {}
    for aggregate, members in aggregates_of(state):
        for member in members:
            aggregates.setdefault(member, []).append(aggregate)
    hosts, pages = {}, _page_sizes(state)
    for name, service in state.services.items():
        listed = state.hypervisors.get(name, [])
        # A host that was renamed or set up anew may have left a hypervisor behind.
        current = [item for item in listed if item.id in trees] or listed
        if len(current) == 1 and (hypervisor := current[0]).hypervisor_type != "ironic":
            tree = trees.get(hypervisor.id, [])
            own_aggregates = set(tree[0].aggregates if tree else ())
            near = [provider for provider in sharing if own_aggregates.intersection(provider.aggregates)]
            member_of, sizes = aggregates.get(name, []), pages.get(name, set())
            hosts[name] = Host(service, hypervisor, tree, near, member_of, objects.get(name), sizes)
    return hosts


def _page_sizes(state: CloudState) -> dict[str, set[str]]:
    sizes: dict[str, set[str]] = {}
    for server in state.servers.values():
        if not isinstance(server, Server) or server.status in ("BUILD", "ERROR", "DELETED"):
            continue
        if server.host and "hw:mem_page_size" in (specs := server.flavor.extra_specs or {}):
            size = flavors.huge_page_size(specs, server.image_properties(state.image_of(server)))
            sizes.setdefault(server.host, set()).update(filter(None, [size]))
    return sizes


def _inferred_labels(host: Host) -> dict[str, str]:
    """Labels for a host's cell, huge pages and storage, as its aggregates state them or its use shows."""

    def stated(key: str) -> set[str]:
        lists = (aggregate.metadata.get(key, "") for aggregate in host.aggregates)
        return {item.strip() for items in lists for item in items.split(",")} - {""}

    sizes = host.page_sizes.union(filter(None, map(flavors.page_size, stated(HUGE_PAGES_KEY))))
    labels = {keys.HUGE_PAGES + size: "true" for size in sorted({*sizes, flavors.LARGE})} if sizes else {}
    lists = {keys.CELL: stated(CELL_KEY), keys.STORAGE: stated(STORAGE_KEY) or _disk_providers(host)}
    return labels | {key: ",".join(sorted(items)) for key, items in lists.items() if items}


def _disk_providers(host: Host) -> set[str]:
    """The sharing providers that hold all the disks of a host's servers, since it has no disk of its own."""
    if any("DISK_GB" in provider.inventories for provider in host.tree):
        return set()
    return {provider.uuid for provider in host.sharing if "DISK_GB" in provider.inventories}


def node_of(host: Host, *, ratios_in_objects: bool = False) -> Node:
    name, hypervisor = host.service.host, host.hypervisor
    custom = host.hypervisor_object
    if not isinstance(custom, HypervisorObject):
        custom = HypervisorObject()
    capacity, largest, ratios = _capacity(host)
    writable, annotations = tuple(sorted(ratios)), {}
    if ratios_in_objects:
        writable = tuple(resource for resource in OBJECT_RATIOS if resource in ratios and custom.cluster)
        ratios |= {resource: (custom.spec.overcommit or {}).get(resource, 1.0) for resource in writable}
        annotations = {CLUSTER: custom.cluster} if custom.cluster else {}
    conditions = {condition.type: condition.status for condition in custom.status.conditions or ()}
    domain = custom.status.domain_capabilities
    labels = keys.host_labels(
        zone=host.service.zone,
        hypervisor_type=hypervisor.hypervisor_type,
        cpu_arch=hypervisor.cpu_info.arch if hypervisor.cpu_info else None,
        aggregates=host.aggregates,
        allowed_projects=custom.spec.allowed_projects or (),
        cpu_modes=domain.supported_cpu_modes or (),
        features=domain.supported_features or (),
        emulated_devices=domain.supported_devices or (),
    )
    labels |= {LAYOUT: name_of(host.layout), **_inferred_labels(host)}
    if hypervisor.hypervisor_version:
        labels[HYPERVISOR_VERSION] = str(hypervisor.hypervisor_version)
    traits = {trait for provider in (*host.tree, *host.sharing) for trait in provider.traits}
    if host.tree and (nested := traits.difference(host.tree[0].traits)):
        labels[keys.NESTED_TRAITS] = ",".join(sorted(nested))
    traits.update(custom.spec.custom_traits or (), custom.status.traits or ())
    traits.update(group.trait.name for group in custom.spec.groups or () if group.trait)
    return Node(
        name=name,
        capacity=keys.resources_of(capacity),
        max_request=keys.resources_of(largest),
        overcommit={resource: min(max(ratio, _LOWEST), _HIGHEST) for resource, ratio in ratios.items()},
        writable_ratios=writable,
        labels=labels,
        traits=tuple(sorted(traits)),
        ready=host.service.state == "up",
        fenced=host.service.forced_down,
        cordoned=host.service.status == "disabled"
        # The host still runs its servers, and they can be migrated off it.
        or conditions.get("Ready", "True") != "True"
        or bool(custom.spec.maintenance)
        or "True" in (conditions.get("HypervisorDisabled"), conditions.get("Terminating")),
        fault=_fault(host),
        provider_id=hypervisor.id,
        annotations=annotations,
    )


def _capacity(host: Host) -> tuple[dict[str, int], dict[str, int], dict[str, float]]:
    """Return the capacity and the largest request by class, and the ratios by resource.

    Only a class that the host's own provider alone has keeps its ratio. For any other it is multiplied out.
    """
    offers: dict[str, list[Inventory]] = {}
    for provider in (*host.tree, *host.sharing):
        for name, inventory in provider.inventories.items():
            offers.setdefault(name, []).append(inventory)
    capacity, largest, ratios = {}, {}, {}
    for name, inventories in offers.items():
        first, *others = inventories
        if not others and name in host.tree[0].inventories and first.allocation_ratio >= _LOWEST:
            capacity[name] = first.total - first.reserved
            ratios[keys.resource_of(name)] = float(f"{first.allocation_ratio:.6g}")
        else:
            capacity[name] = sum(
                int(max(inventory.total - inventory.reserved, 0) * min(inventory.allocation_ratio, _HIGHEST))
                for inventory in inventories
            )
        # A server may take some from each of several providers.
        largest[name] = sum(inventory.max_unit for inventory in inventories)
    return capacity, largest, ratios


def _fault(host: Host) -> str | None:
    if host.service.status == "UNKNOWN":
        return "Nova cannot tell its state, as when its cell does not answer"
    if isinstance(host.hypervisor_object, Unreadable):
        return f"its Hypervisor object cannot be read: {host.hypervisor_object.cause}"
    if not host.tree:
        return "Placement has no resource provider for it"
    return next((provider.fault for provider in host.tree if provider.fault), None)
