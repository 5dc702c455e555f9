"""Puts the OpenStack platform together, for the workers and for the commands that need no servers.

Its SDK is imported only when a cloud is used.
"""

import asyncio
from typing import TYPE_CHECKING

from msgspec import structs

from dunnage.cli.base.errors import BadInput, Failure
from dunnage.cli.base.terminal import warn
from dunnage.cli.config import kubernetes
from dunnage.platforms.kubernetes.base.settings import Access
from dunnage.platforms.openstack.base.settings import OpenStackSettings
from dunnage.runtime.base.extras import missing_extra
from dunnage_schemas.base import Name
from dunnage_schemas.fleetfile import FleetFile

if TYPE_CHECKING:
    from dunnage.platforms.kubernetes.client.custom_objects import ClusterObjects
    from dunnage.runtime.fleet.ports import Platform


class CloudEntry(OpenStackSettings, frozen=True, kw_only=True):
    # The Kubernetes clusters that hold the cloud's `Hypervisor` objects, under names of one's own choice.
    hypervisor_clusters: dict[Name, Access] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.overcommit_in == "hypervisors" and not self.hypervisor_clusters:
            raise ValueError("overcommitIn: hypervisors needs hypervisorClusters")


def _require_sdk() -> None:
    if advice := missing_extra("openstack", "OpenStack"):
        raise Failure(advice)


def _cluster(access: Access) -> "ClusterObjects":
    kubernetes.require_sdk()
    from dunnage.platforms.kubernetes.client.custom_objects import ClusterObjects

    return ClusterObjects(access)


def _clusters(settings: CloudEntry) -> dict[str, "ClusterObjects"]:
    return {name: _cluster(access) for name, access in settings.hypervisor_clusters.items()}


def platform(settings: CloudEntry, cortex_cluster: Access | None) -> "Platform":
    _require_sdk()
    from dunnage.platforms.openstack.act.migration import Migrator
    from dunnage.platforms.openstack.act.ratios import CloudRatios
    from dunnage.platforms.openstack.client.cloud import Cloud
    from dunnage.platforms.openstack.watch.watcher import CloudWatcher
    from dunnage.runtime.fleet.ports import Platform

    # The watcher has a connection of its own, so that a resync never holds up a migration.
    clusters, cloud = _clusters(settings), Cloud(settings)
    # Cortex keeps its reservations beside its pipelines, or else in the cluster of their zone's hypervisors.
    every_cluster = [*clusters.values(), *([_cluster(cortex_cluster)] if cortex_cluster else ())]
    return Platform(
        watcher=CloudWatcher(settings, clusters, every_cluster),
        actuator=Migrator(cloud),
        ratios=CloudRatios(cloud, clusters if settings.overcommit_in == "hypervisors" else None),
        closers=tuple(cluster.close for cluster in every_cluster),
    )


async def verify(settings: CloudEntry, cortex_cluster: Access | None = None) -> list[tuple[bool, str]]:
    """Returns whether each check of the credentials and endpoints passed, with a line about it."""
    _require_sdk()
    from dunnage.platforms.openstack.verify import verify

    clusters, cortex = _clusters(settings), _cluster(cortex_cluster) if cortex_cluster else None
    try:
        return await verify(settings, clusters, cortex)
    finally:
        for cluster in filter(None, (*clusters.values(), cortex)):
            await cluster.close()


def with_cloud(fleet: FleetFile, cloud: str) -> FleetFile:
    """Adds a cloud's hosts and servers to the fleet. Of two objects with one name, the fleet's is kept."""
    _require_sdk()
    from dunnage.platforms.openstack.base.errors import BadCredentials, CloudError
    from dunnage.platforms.openstack.watch.watcher import read_cloud

    try:
        read, gap = asyncio.run(read_cloud(OpenStackSettings(cloud=cloud)))
    except CloudError as error:
        raise (BadInput if isinstance(error, BadCredentials) else Failure)(str(error)) from None
    if gap:
        warn(f"{gap}, so the plan lacks their servers")
    nodes = {node.name: node for node in (*read.nodes, *fleet.nodes)}
    workloads = {workload.name: workload for workload in (*read.workloads, *fleet.workloads)}
    return structs.replace(fleet, nodes=tuple(nodes.values()), workloads=tuple(workloads.values()))
