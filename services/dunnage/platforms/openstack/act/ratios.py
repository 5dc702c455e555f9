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


def _due(node: NodeRecord) -> dict[str, float]:
    return {
        name: ratio for name, ratio in node.overcommit_due.items() if name in (node.writable_ratios or ())
    }


class PlacementRatios:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud

    async def write(self, node: NodeRecord) -> Events:
        if not (due := _due(node)) or node.provider_id is None:
            return ()
        by_class = {keys.class_of(name): ratio for name, ratio in due.items()}
        changed = await placement.write_ratios(self._cloud, node.provider_id, by_class)
        return [RatiosApplied(node=node.name, ratios=due, changed=tuple(map(keys.resource_of, changed)))]


class ObjectRatios:
    def __init__(self, clusters: Mapping[str, Objects]) -> None:
        self._clusters = clusters

    async def write(self, node: NodeRecord) -> Events:
        if not (due := _due(node)):
            return ()
        if (cluster := node.annotations.get(CLUSTER, "")) not in self._clusters:
            raise CloudError(
                f"the settings have no cluster {cluster!r}, where the object of {node.name} was seen"
            )
        # An object without a ratio has 1, so going back to that removes the entry.
        entries = {name: None if ratio == 1 else ratio for name, ratio in due.items()}
        await self._clusters[cluster].patch(HYPERVISORS, node.name, {"spec": {"overcommit": entries}})
        changed = tuple(name for name, ratio in due.items() if not is_same(node.overcommit.get(name), ratio))
        return [RatiosApplied(node=node.name, ratios=due, changed=changed)]
