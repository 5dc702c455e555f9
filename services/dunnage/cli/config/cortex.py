"""A fleet's Cortex settings, and its manifests in a cluster."""

from collections.abc import AsyncGenerator, Callable
from pathlib import Path

from dunnage.cli.base.errors import BadInput
from dunnage.cli.config import kubernetes
from dunnage.platforms.kubernetes.base.settings import Access
from dunnage.platforms.openstack.cortex.manifests import KIND
from dunnage.platforms.openstack.cortex.settings import CortexSettings
from dunnage.platforms.openstack.cortex.sources import Reading, read_files, read_objects


class CortexEntry(CortexSettings, frozen=True, kw_only=True):
    # The Kubernetes cluster whose `Pipeline` objects are followed.
    cluster: Access | None = None


def refuse_blind_filters(entry: CortexEntry) -> None:
    """For a cloud whose `Hypervisor` objects are not read. Any other fault lets the api start."""
    reading = read_files([Path(path) for path in entry.pipelines])
    for name, fault in reading.without_hypervisors().faults.items():
        if name not in reading.faults:
            raise BadInput(fault)


def cluster_follower(access: Access) -> Callable[[], AsyncGenerator[Reading, None]]:
    """However often the following is started again, the cluster is the one that was resolved now."""
    kubernetes.require_sdk()
    from dunnage.platforms.kubernetes.client.custom_objects import ClusterObjects

    cluster = ClusterObjects(access)

    async def follow() -> AsyncGenerator[Reading, None]:
        try:
            async for objects in cluster.follow(KIND):
                yield read_objects(objects)
        finally:
            await cluster.close()

    return follow
