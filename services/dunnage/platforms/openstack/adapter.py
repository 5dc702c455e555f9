"""Puts a cloud's watcher, actuator and ratio writer together as a platform."""

from collections.abc import Mapping

from dunnage.platforms.openstack.act.migration import LiveMigrator
from dunnage.platforms.openstack.act.ratios import ObjectRatios, PlacementRatios
from dunnage.platforms.openstack.base.settings import OpenStackSettings
from dunnage.platforms.openstack.client.cloud import Cloud
from dunnage.platforms.openstack.watch.watcher import CloudWatcher
from dunnage.runtime.fleet.ports import Objects, Platform


def cloud_platform(settings: OpenStackSettings, clusters: Mapping[str, Objects]) -> Platform:
    """Build the platform, contacting nothing. `clusters` hold the cloud's `Hypervisor` objects."""
    # The watcher has a connection of its own, so that a resync never holds up a migration.
    cloud = Cloud(settings)
    return Platform(
        watcher=CloudWatcher(settings, clusters),
        actuator=LiveMigrator(cloud),
        ratios=PlacementRatios(cloud) if settings.overcommit_in == "placement" else ObjectRatios(clusters),
    )
