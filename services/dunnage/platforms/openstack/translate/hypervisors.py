"""Follows and decodes the `Hypervisor` objects of one or more Kubernetes clusters."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from dunnage.platforms.openstack.base import keys
from dunnage.platforms.openstack.base.payloads import HypervisorObject, Unreadable
from dunnage.runtime.fleet.ports import ObjectKind, Objects
from dunnage_schemas.model import Node

HYPERVISORS = ObjectKind("kvm.cloud.sap", "v1", "hypervisors")
_VMWARE = "vmware vcenter server"


class HypervisorCache:
    """Holds each cluster's objects. Those of a cluster that cannot be reached stay as they were."""

    def __init__(self, clusters: Mapping[str, Objects]) -> None:
        self._clusters = clusters
        self._found: dict[str, dict[str, HypervisorObject | Unreadable]] = {}

    @property
    def awaited(self) -> list[str]:
        return sorted(self._clusters.keys() - self._found.keys())

    def by_host(self) -> dict[str, HypervisorObject | Unreadable]:
        merged: dict[str, HypervisorObject | Unreadable] = {}
        for _, found in sorted(self._found.items()):
            twice = Unreadable(cause="more than one cluster has an object of its name")
            merged |= found | dict.fromkeys(found.keys() & merged.keys(), twice)
        return merged

    async def follow(self, cluster: str, changed: Callable[[], None]) -> None:
        async for objects in self._clusters[cluster].follow(HYPERVISORS):
            found = {document["metadata"]["name"]: _read(document, cluster) for document in objects}
            if found != self._found.get(cluster):
                self._found[cluster] = found
                changed()


def fault_if_no_object(node: Node, has_object: bool) -> Node:
    """Give a host a fault if it has no object, since it may be reserved for some projects.

    Cortex has objects only for KVM hosts, and schedules to vCenter's without one.
    """
    if has_object or node.fault or node.labels.get(keys.HYPERVISOR_TYPE) == _VMWARE:
        return node
    return replace(node, fault="it has no Hypervisor object")


def _read(document: dict[str, Any], cluster: str) -> HypervisorObject | Unreadable:
    parts = {part: document.get(part) or {} for part in ("spec", "status")}
    try:
        return msgspec.convert(parts | {"cluster": cluster}, HypervisorObject)
    except msgspec.ValidationError as error:
        return Unreadable(cause=str(error)[:300])
