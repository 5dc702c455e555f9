"""A fleet's Cortex settings, and the sources of manifests that they name."""

from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path

from dunnage.cli.base.errors import BadInput
from dunnage.cli.config import kubernetes
from dunnage.platforms.kubernetes.base.settings import Access
from dunnage.platforms.openstack.cortex.manifests import KIND
from dunnage.platforms.openstack.cortex.settings import CortexSettings
from dunnage.platforms.openstack.cortex.sources import Reading, Source, follow_files, read_files, read_objects


class CortexEntry(CortexSettings, frozen=True, kw_only=True):
    # The Kubernetes cluster whose `Pipeline` objects are followed.
    cluster: Access | None = None


def manifest_sources(entry: CortexEntry, *, lacks_hypervisors: bool) -> dict[str, Source | None]:
    """Returns each source by its name in the log, or None for one that the settings do not use."""
    paths = [Path(path) for path in entry.pipelines]
    if lacks_hypervisors:
        # Only a filter that needs `Hypervisor` objects keeps the api from starting, and no other fault.
        reading = read_files(paths)
        for name, fault in reading.without_hypervisors().faults.items():
            if name not in reading.faults:
                raise BadInput(fault)
    return {
        "cortex/cluster": cluster_follower(entry.cluster) if entry.cluster else None,
        "cortex/files": partial(follow_files, paths) if paths else None,
    }


def cluster_follower(access: Access) -> Source:
    """The kubeconfig is resolved once, so a source that starts again stays with the same cluster."""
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
