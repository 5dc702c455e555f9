"""Writes overcommit ratios to Placement, or to `Hypervisor` objects."""

from collections.abc import Mapping

from dunnage.engine.rules.ratios import is_same
from dunnage.platforms.openstack.base import keys
from dunnage.platforms.openstack.base.errors import CloudError
from dunnage.platforms.openstack.client import placement
from dunnage.platforms.openstack.client.cloud import Cloud
from dunnage.platforms.openstack.translate.hosts import CLUSTER
from dunnage.platforms.openstack.translate.hypervisors import HYPERVISORS
from dunnage.runtime.fleet.ports import Events, Objects
from dunnage_schemas.inbound import RatiosApplied
from dunnage_schemas.records import NodeRecord


class CloudRatios:
    def __init__(self, cloud: Cloud, clusters: Mapping[str, Objects] | None) -> None:
        """With `clusters`, ratios are written to the objects there, and not to Placement."""
        self._cloud, self._clusters = cloud, clusters

    async def write(self, node: NodeRecord) -> Events:
        writable = node.writable_ratios or ()
        due = {name: ratio for name, ratio in node.overcommit_due.items() if name in writable}
        if due and self._clusters is not None:
            changed = await _to_object(self._clusters, node, due)
        elif due and node.provider_id is not None:
            by_class = {keys.class_of(name): ratio for name, ratio in due.items()}
            classes = await placement.write_ratios(self._cloud, node.provider_id, by_class)
            changed = [keys.resource_of(name) for name in classes]
        else:
            return ()
        return [RatiosApplied(node=node.name, ratios=due, changed=tuple(changed))]


async def _to_object(clusters: Mapping[str, Objects], node: NodeRecord, due: dict[str, float]) -> list[str]:
    if (name := node.annotations.get(CLUSTER, "")) not in clusters:
        raise CloudError(f"the settings have no cluster {name!r}, where the object of {node.name} was seen")
    # An object without a ratio has 1, so going back to that removes the entry.
    entries = {resource: None if ratio == 1 else ratio for resource, ratio in due.items()}
    await clusters[name].patch(HYPERVISORS, node.name, {"spec": {"overcommit": entries}})
    return [resource for resource, ratio in due.items() if not is_same(node.overcommit.get(resource), ratio)]
