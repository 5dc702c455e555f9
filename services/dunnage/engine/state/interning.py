"""Makes the records of nodes and workloads share their equal parts, which halves the memory of a fleet."""

from collections.abc import Hashable, Mapping
from itertools import compress
from operator import attrgetter
from typing import Any

from msgspec.structs import fields, force_setattr

from dunnage_schemas.records import NodeRecord, WorkloadRecord

# Replicas have equal values in these fields. The maps hold only text, so equal ones encode alike.
_COMMON_MAPS = ("labels", "project_labels", "selector")
_COMMON_VALUES = (
    "project",
    "service",
    "group",
    "tolerations",
    "traits",
    "node_affinity",
    "peer_affinity",
    "spread",
    "no_restart",
)
# These differ among replicas, but are most often empty.
_OWN_MAPS = ("devices", "overcommit", "details", "shared")
_MAPS = (*_COMMON_MAPS, *_OWN_MAPS)
_maps, _common_values = attrgetter(*_MAPS), attrgetter(*_COMMON_VALUES)
_NODE_MAPS = tuple(field.name for field in fields(NodeRecord) if field.default_factory is dict)
# The shared values are forgotten once they outnumber both this and an eighth of the workloads.
_MIN_PARTS = 1024
_EMPTY: Mapping[str, Any] = {}


class Interner:
    def __init__(self, nodes: Mapping[str, NodeRecord], workloads: Mapping[str, WorkloadRecord]) -> None:
        self._nodes, self._workloads = nodes, workloads
        self._parts: dict[Hashable, Any] = {}

    def name(self, key: str) -> str:
        """The copy of a name that its workload's record has."""
        stored = self._workloads.get(key)
        return stored.name if stored else key

    def enter_node(self, node: NodeRecord) -> None:
        for field in _NODE_MAPS:
            if not getattr(node, field):
                force_setattr(node, field, _EMPTY)

    def enter(self, key: str, workload: WorkloadRecord) -> None:
        """Replace a workload's parts with equal, shared ones. This is safe, since records never change."""
        if workload.name == key:
            force_setattr(workload, "name", self.name(key))
        if workload.node is None:
            return
        if node := self._nodes.get(workload.node):
            force_setattr(workload, "node", node.name)
        if len(parts := self._parts) > _MIN_PARTS and len(parts) > len(self._workloads) // 8:
            parts.clear()
        for field, mapping in zip(_MAPS, _maps(workload), strict=True):
            if not mapping:
                force_setattr(workload, field, _EMPTY)
            elif field in _COMMON_MAPS:
                force_setattr(workload, field, parts.setdefault((dict, *mapping.items()), mapping))
        for field in compress(_COMMON_VALUES, _common_values(workload)):
            value = getattr(workload, field)
            force_setattr(workload, field, parts.setdefault(value, value))
        for resource, numbers in workload.devices.items():
            workload.devices[resource] = parts.setdefault(numbers, numbers)
