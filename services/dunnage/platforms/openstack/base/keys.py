"""The names under which Nova's hosts and servers appear as nodes and workloads.

A node is named after its compute service's host, a workload after its server's id, and a group after its
server group's id.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dunnage_schemas.quantities import MAX_AMOUNT, WHOLE, Resources

# Labels of a node.
ZONE = "zone"
HYPERVISOR_TYPE = "hypervisor_type"
CPU_ARCH = "cpu_arch"
# Followed by an aggregate's uuid. The value is its name.
AGGREGATE = "aggregate/"
CELL = "cell"
# The storage that holds its servers' disks, if other hosts share that.
STORAGE = "storage"
# Followed by a size in KiB, or by `large` for any size.
HUGE_PAGES = "huge_pages/"
# Labels of a node whose values are lists, with commas between the items.
AGGREGATE_TENANTS = "filter_tenant_id"
ALLOWED_PROJECTS = "allowed_projects"
CPU_MODES = "cpu_modes"
FEATURES = "features"
EMULATED_DEVICES = "emulated_devices"
# The traits that only its nested or sharing providers have.
NESTED_TRAITS = "nested_traits"

# The `hypervisor_type` of a compute service that stands for bare-metal machines.
BARE_METAL = "ironic"

# A label of a workload: the name of its project's domain. It is empty while that cannot be read.
DOMAIN = "domain_name"

DEDICATED_CPU = "PCPU"
# Each of Placement's classes that has a name here, and the base units in one of its own.
_CLASSES = {"VCPU": ("cpu", WHOLE), "MEMORY_MB": ("memory", 2**20), "DISK_GB": ("disk", 2**30)}
_CLASS_OF = {resource: name for name, (resource, _) in _CLASSES.items()}


class Aggregate(NamedTuple):
    uuid: str
    name: str
    metadata: Mapping[str, str]


def resource_of(resource_class: str) -> str:
    return _CLASSES[resource_class][0] if resource_class in _CLASSES else resource_class


def class_of(resource: str) -> str:
    return _CLASS_OF.get(resource, resource)


def resources_of(amounts: Mapping[str, int]) -> Resources:
    """Convert amounts from Placement's classes and units. Those that are not positive are left out."""
    units = ((*_CLASSES.get(name, (name, WHOLE)), amount) for name, amount in amounts.items() if amount > 0)
    return Resources({resource: min(amount * unit, MAX_AMOUNT) for resource, unit, amount in units})


def nested_traits(labels: Mapping[str, str]) -> list[str]:
    """Return the traits of a host's nested providers. They count only for a server that uses those."""
    return labels[NESTED_TRAITS].split(",") if NESTED_TRAITS in labels else []


def host_labels(
    *,
    zone: str | None = None,
    hypervisor_type: str | None = None,
    cpu_arch: str | None = None,
    aggregates: Iterable[Aggregate] = (),
    allowed_projects: Iterable[str] = (),
    cpu_modes: Iterable[str] = (),
    features: Iterable[str] = (),
    emulated_devices: Iterable[str] = (),
) -> dict[str, str]:
    """Return a host's labels, leaving out what is not known."""
    aggregates = sorted(aggregates, key=lambda aggregate: aggregate.uuid)
    tenants = (
        project.strip()
        for aggregate in aggregates
        for key, projects in aggregate.metadata.items()
        if key.startswith(AGGREGATE_TENANTS)
        for project in projects.split(",")
    )
    lists = {
        AGGREGATE_TENANTS: tenants,
        ALLOWED_PROJECTS: allowed_projects,
        CPU_MODES: cpu_modes,
        FEATURES: features,
        EMULATED_DEVICES: emulated_devices,
    }
    labels = {
        ZONE: zone,
        HYPERVISOR_TYPE: hypervisor_type and hypervisor_type.lower(),
        CPU_ARCH: cpu_arch,
        **{key: ",".join(sorted(set(items) - {""})) for key, items in lists.items()},
        **{AGGREGATE + aggregate.uuid: aggregate.name or aggregate.uuid for aggregate in aggregates},
    }
    return {key: value for key, value in labels.items() if value}
