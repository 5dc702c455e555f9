"""Translates a server into a workload."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from msgspec.structs import replace

from dunnage.platforms.openstack.base import keys
from dunnage.platforms.openstack.base.payloads import Image, Migration, Server, ServerGroup, Unreadable
from dunnage.platforms.openstack.translate import demands, flavors
from dunnage.platforms.openstack.translate.hosts import STORAGE_KEY
from dunnage.platforms.openstack.translate.migration_constraints import (
    MigrationConstraints,
    Needs,
    move_rules,
    storage_rule,
)
from dunnage.platforms.openstack.translate.mobility import (
    EVACUATE,
    LIVE_MIGRATING,
    STOPPED,
    needs_host_disks,
    why_pinned,
)
from dunnage_schemas.model import Group, PastMove, Workload
from dunnage_schemas.quantities import Resources

# With the next task of a resize, Nova names the new host.
_LEAVING = (LIVE_MIGRATING, "resize_prep", "resize_migrating")
# How live migrations, cold ones and evacuations end well.
_ARRIVED = ("completed", "finished", "confirming", "confirmed", "done")
_MOVES_KEPT = 50
_UNCONFIRMED = ("RESIZE", "VERIFY_RESIZE", "REVERT_RESIZE")
_LOST_DISKS = f"it would lose its local disks, unless {STORAGE_KEY} or {EVACUATE} says otherwise"
# Nova allows far less by default. The bound keeps any server inside one event.
_DETAIL_CHARACTERS = 16_000


class ServerInputs(NamedTuple):
    """All that a server's workload is made from."""

    server: Server | Unreadable
    # By resource class: what Placement has for it on its host.
    allocation: Mapping[str, int]
    group: ServerGroup | Unreadable | None
    migrations: Mapping[str, Migration] | None
    image: Mapping[str, Any] | None
    domain: str | None
    # None where its host is not a node.
    host_labels: Mapping[str, str] | None
    constraints: MigrationConstraints
    arrival: Migration | None = None
    # Whether its host can take disk from a sharing provider, whose allocations are not read.
    shares_disk: bool = False
    # Whether no member of its group is on another host.
    group_on_one_host: bool = False
    host_is_down: bool = False
    protected: bool = False


def unconfirmed_arrival(
    server: Server, migrations: Mapping[str, Migration], now: datetime
) -> Migration | None:
    """The live migration that brought a server to its host, if it failed or is still under way.

    Nova names the new host before its last steps, which can still fail.
    """
    last = max(migrations.values(), key=_age, default=None)
    if last is None or (last.migration_type, last.dest_compute) != ("live-migration", server.host):
        return None
    return last if last.failed or (not last.ended and last.is_recent(now)) else None


def _age(migration: Migration) -> tuple[datetime, int]:
    return migration.created_at, migration.id


def workload_of(inputs: ServerInputs, *, older: bool = False) -> Workload:
    """Translate a server that has a host. With `older`, it may be moved to an older hypervisor."""
    server, labels = inputs.server, inputs.host_labels or {}
    assert server.id is not None
    if isinstance(server, Unreadable):
        return Workload(
            name=server.id,
            node=server.host,
            requests=keys.resources_of(inputs.allocation),
            group=_group(inputs.group),
            preemptible=False,
            blocked=f"Nova's record of it cannot be read: {server.cause}",
        )
    sizes, specs = server.flavor, server.flavor.extra_specs or {}
    flavor = flavors.Flavor(sizes.vcpus, sizes.ram, sizes.disk, sizes.ephemeral, sizes.swap or 0, specs)
    properties = server.image_properties(inputs.image)
    # A server that shows an image may still boot from one of its volumes, and only Placement can tell.
    volume_backed = bool(server.volumes) or not isinstance(server.image, Image)
    workload = demands.server_workload(
        server.id,
        flavor,
        project=server.tenant_id,
        domain=inputs.domain,
        # Even one that is not pinned stays, since its volumes and networks may not reach another zone.
        zone=labels.get(keys.ZONE) or server.pinned_availability_zone,
        image_properties=properties,
        volume_backed=volume_backed,
        group=_group(inputs.group),
    )
    stopped = server.status == STOPPED
    pinned = why_pinned(server, "cold" if stopped else "live", inputs.image) or _why_held(server, inputs)
    workload = replace(
        workload,
        node=server.host,
        requests=_requests(workload.requests, inputs),
        labels=workload.labels | ({keys.DOMAIN: ""} if inputs.domain is None else {}),
        # The rule for its layout of providers enforces the forbidden traits of nested providers.
        forbidden_traits=tuple(sorted(set(workload.forbidden_traits).difference(keys.nested_traits(labels)))),
        created_at=server.created,
        migratable=pinned is None and not stopped,
        migrating=server.task in _LEAVING or _is_being_evacuated(server, inputs),
        stopped=stopped,
        protected=inputs.protected,
        unconfirmed=server.status in _UNCONFIRMED,
        no_restart=_why_no_restart(server, inputs),
        ending=server.task == "deleting",
        pinned=pinned,
        blocked=_blocked(server, inputs.group),
        fault=fault_of(server),
        past_moves=_past_moves((inputs.migrations or {}).values()),
        details=_details(server, properties),
    )
    if (arrival := inputs.arrival) and not workload.fault:
        if arrival.failed:
            workload = replace(workload, fault=f"Nova's migration ended as {arrival.status}")
        else:
            workload = replace(workload, node=arrival.source_compute or server.host, migrating=True)
    pinning = keys.DEDICATED_CPU in workload.requests or not flavors.may_fall_back(specs, properties)
    groups = flavors.request_groups(flavor, properties, volume_backed=True, pinning=pinning)
    needs = Needs(specs, groups, flavors.huge_page_size(specs, properties))
    # Only a live migration needs a hypervisor that is as new as its source's.
    rules = [
        *move_rules(
            inputs.constraints, workload, needs, labels, older=older or stopped or inputs.host_is_down
        )
    ]
    if inputs.host_is_down and keys.STORAGE in labels and needs_host_disks(server):
        rules.append(storage_rule(labels[keys.STORAGE]))
    return replace(workload, node_affinity=(*workload.node_affinity, *rules))


def _is_being_evacuated(server: Server, inputs: ServerInputs) -> bool:
    """A rebuild in place has the same task states, but no migration."""
    if not (server.task or "").startswith("rebuild"):
        return False
    last = max((inputs.migrations or {}).values(), key=_age, default=None)
    return last is not None and last.migration_type == "evacuation" and not last.ended


def _why_no_restart(server: Server, inputs: ServerInputs) -> str | None:
    """An evacuation that finds no host leaves the server in ERROR, so none is tried in vain."""
    labels, group = inputs.host_labels or {}, inputs.group
    if "vmware" in labels.get(keys.HYPERVISOR_TYPE, ""):
        return "Nova does not evacuate from VMware"
    if isinstance(group, ServerGroup) and group.policy == "affinity":
        return "it is in an affinity group, and Nova keeps such a group on its host"
    loses_disks = keys.STORAGE not in labels and needs_host_disks(server)
    why = why_pinned(server, "restart", inputs.image) or _why_held(server, inputs)
    return why or (_LOST_DISKS if loses_disks else None)


def _why_held(server: Server, inputs: ServerInputs) -> str | None:
    """Why Nova's scheduler would give a server no host that Dunnage would move it to, if so."""
    labels, group = inputs.host_labels, inputs.group
    if labels is None:
        return "its host is not a node"
    if inputs.group_on_one_host and isinstance(group, ServerGroup) and group.policy == "affinity":
        return "its whole affinity group is on its host, and Nova keeps such a group there"
    zone = server.pinned_availability_zone
    # Nova enforces a zone by its aggregates, and the default zone has none.
    zones = (aggregate.metadata.get("availability_zone") for aggregate in inputs.constraints.aggregates)
    if zone and zone != labels.get(keys.ZONE, zone) and zone in zones:
        return f"it is in the zone {labels[keys.ZONE]:.100}, and Nova would move it only to {zone:.100}"
    return None


def fault_of(server: Server) -> str | None:
    if server.status != "ERROR":
        return None
    return f"its status is ERROR: {server.fault.message:.300}" if server.fault else "its status is ERROR"


def _requests(asked: Resources, inputs: ServerInputs) -> Resources:
    """Return a server's allocation, which includes ports and devices, plus any disk on a sharing provider."""
    if not (allocation := inputs.allocation):
        return asked
    disk = {"disk": asked["disk"]} if "disk" in asked and inputs.shares_disk else {}
    return Resources(disk | dict(keys.resources_of(allocation).items()))


def _group(group: ServerGroup | Unreadable | None) -> Group | None:
    return (
        demands.server_group(group.id, group.policy, group.rules) if isinstance(group, ServerGroup) else None
    )


def _blocked(server: Server, group: ServerGroup | Unreadable | None) -> str | None:
    if server.flavor.extra_specs is None:
        return "Nova's policy hides its flavor's extra specs from Dunnage"
    if isinstance(group, Unreadable):
        return f"its server group cannot be read: {group.cause}"
    if group and group.policy and _group(group) is None:
        return f"its server group has the unknown policy {group.policy:.100}"
    return None


def _past_moves(migrations: Iterable[Migration]) -> tuple[PastMove, ...]:
    moves = [
        PastMove(source=migration.source_compute, to=migration.dest_compute)
        for migration in sorted(migrations, key=_age)
        if migration.status in _ARRIVED and migration.source_compute and migration.dest_compute
        if migration.source_compute != migration.dest_compute
    ]
    return tuple(moves[-_MOVES_KEPT:])


def _details(server: Server, image: Mapping[str, Any]) -> dict[str, Any]:
    room, metadata = _DETAIL_CHARACTERS, {}
    for key, value in sorted(server.metadata.items()):
        if (room := room - len(key) - len(value or "") - 8) >= 0:
            metadata[key] = value or ""
    system = image.get("vmware_ostype") or image.get("os_type") or image.get("os_distro")
    details = {
        "displayName": server.name,
        "status": server.status,
        "flavor": server.flavor.original_name,
        "zone": server.zone,
        "hypervisor": server.hypervisor,
        "osType": system and str(system)[:255],
        "tags": tuple(sorted(server.tags)),
        "metadata": metadata,
    }
    return {key: value for key, value in details.items() if value}
