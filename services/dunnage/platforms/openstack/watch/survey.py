"""Reads a cloud into a picture: all of it in a survey, and then what has changed.

Absence from a listing proves nothing, since Nova silently leaves out a cell that does not answer. So a
server is dropped only when Nova says that it is deleted, or answers 404 for it.
"""

from collections.abc import Iterable
from datetime import timedelta

from msgspec import UNSET

from dunnage.engine.rules.upkeep import MOVE_LIFE
from dunnage.platforms.openstack.base.cloud_state import Picture
from dunnage.platforms.openstack.base.payloads import (
    ComputeService,
    Hints,
    Hypervisor,
    Migration,
    Provider,
    Server,
    ServerGroup,
    Unread,
)
from dunnage.platforms.openstack.client import nova, placement
from dunnage.platforms.openstack.client.cloud import Cloud, for_each
from dunnage.platforms.openstack.client.lookups import look_up

# A change is stamped by whichever machine makes it, and some time before it is committed.
_OVERLAP = timedelta(seconds=60)
# Listing hypervisors is slow, so between surveys it is done only for this long after a provider appears.
_DISCOVERY = timedelta(minutes=10)


async def survey(cloud: Cloud, earlier: Picture | None = None) -> Picture:
    """It takes long on a large cloud, so `catch_up` comes next. `earlier` may be updated meanwhile."""
    services = await nova.services(cloud)
    picture = Picture(as_of=cloud.time)
    if earlier:
        picture.services, picture.hypervisors = dict(earlier.services), dict(earlier.hypervisors)
        picture.images = {key: one for key, one in earlier.images.items() if one is not None}
        picture.domains = {key: one for key, one in earlier.domains.items() if one is not None}
    _take_services(picture, services)
    picture.whole = picture.gap is None
    await _read_hypervisors(cloud, picture)
    servers = await nova.servers(cloud)
    _take_migrations(picture, await nova.migrations(cloud, picture.as_of - MOVE_LIFE))
    for group in await nova.groups(cloud):
        _take_group(picture, group)
    picture.providers = await placement.providers(cloud, {})

    listed = {server.id for server in servers}
    known = dict(earlier.servers) if earlier else {}
    consumers = {consumer for one in picture.providers.values() for consumer in one.allocations}
    consumers -= {uuid for migrations in picture.migrations.values() for uuid in migrations}
    living = {key for key, one in known.items() if not one.gone}

    async def ask(server_id: str) -> None:
        if found := await nova.server(cloud, server_id):
            servers.append(found if found.id else Unread(cause="its answer has no id", id=server_id))

    if picture.whole:
        await for_each(sorted((living | consumers) - listed), ask)
    # A cell may have stopped answering since the services were listed.
    picture.whole &= all(isinstance(one, Server) or (one.id and one.status != "UNKNOWN") for one in servers)
    picture.servers = {key: known[key] for key in living if key in listed or not picture.whole}
    await _take_servers(cloud, picture, servers, earlier, surveying=True)
    return picture


async def catch_up(cloud: Cloud, picture: Picture, *, hosts: bool = True) -> None:
    """If it fails part of the way, the picture is no worse, and the next call reads the rest."""
    if hosts:
        _take_services(picture, await nova.services(cloud))
        picture.aggregates = await nova.aggregates(cloud)
    began, since = cloud.time, picture.as_of - _OVERLAP
    servers = await nova.servers(cloud, since)
    await _take_servers(cloud, picture, servers)
    _take_migrations(picture, migrations := await nova.migrations(cloud, since))
    # Last, since a server is given its allocation before its host.
    providers = await placement.providers(cloud, _trusted(picture, servers, migrations))
    if providers.keys() - picture.providers.keys():
        picture.awaited_until = began + _DISCOVERY
    picture.providers = providers
    if hosts and picture.gap is None and _awaits_hypervisors(picture):
        await _read_hypervisors(cloud, picture)
    if picture.gap is None:
        picture.as_of = began


def _trusted(
    picture: Picture, servers: list[Server | Unread], migrations: list[Migration]
) -> dict[str, Provider]:
    """The providers that these changes took no allocation from. A generation does not show that."""
    # By consumer, the hypervisors where it stays.
    homes = {
        one.id: [] if one.gone else [home.id for home in picture.hypervisors.get(one.host or "", ())]
        for one in servers
    }
    homes |= {key: [] for one in migrations for key in (one.uuid, one.instance_uuid)}
    return {
        uuid: one
        for uuid, one in picture.providers.items()
        if all(one.root_provider_uuid in homes[key] for key in one.allocations if key in homes)
    }


def _awaits_hypervisors(picture: Picture) -> bool:
    """A new host shows its service first, then its provider, and its hypervisor once it is in a cell."""
    if picture.awaited_until is None or picture.as_of > picture.awaited_until:
        return False
    return any(
        service.state == "up"
        and not any(one.id in picture.providers for one in picture.hypervisors.get(host, ()))
        for host, service in picture.services.items()
    )


def _take_services(picture: Picture, listed: list[ComputeService | Unread]) -> None:
    services = {
        one.host: one if isinstance(one, ComputeService) else ComputeService(host=one.host, status="UNKNOWN")
        for one in listed
        if one.host
    }
    silent = sorted(host for host, service in services.items() if service.status == "UNKNOWN")
    if not all(one.host for one in listed):
        picture.gap = "a compute service is listed without its host"
    else:
        picture.gap = (
            f"Nova cannot tell the state of {len(silent)} hosts, such as {silent[0]}" if silent else None
        )
    picture.services = picture.services | services if picture.gap else services


async def _read_hypervisors(cloud: Cloud, picture: Picture) -> None:
    found: dict[str, list[Hypervisor]] = {}
    for hypervisor in await nova.hypervisors(cloud):
        found.setdefault(hypervisor.service.host, []).append(hypervisor)
    picture.hypervisors = {
        host: known for host, known in (picture.hypervisors | found).items() if host in picture.services
    }


def _take_migrations(picture: Picture, migrations: Iterable[Migration]) -> None:
    for one in migrations:
        if (known := picture.migrations.get(one.instance_uuid, {})).get(one.uuid) != one:
            picture.migrations[one.instance_uuid] = known | {one.uuid: one}


def _take_group(picture: Picture, group: ServerGroup | Unread) -> None:
    if group.id:
        picture.groups[group.id] = group
        picture.membership |= dict.fromkeys(group.members if isinstance(group, ServerGroup) else (), group.id)


async def _take_servers(
    cloud: Cloud,
    picture: Picture,
    listed: list[Server | Unread],
    earlier: Picture | None = None,
    *,
    surveying: bool = False,
) -> None:
    """A server enters the picture only with its group, so that it is never taken for a free one."""
    servers = [one for one in listed if isinstance(one, Server) and one.host and not one.gone]

    async def find_group(server: Server) -> None:
        if server.scheduler_hints is not UNSET or server.server_groups is not None:
            named = server.server_groups or (server.scheduler_hints or Hints()).group
        elif surveying:
            named = (earlier and earlier.membership.get(server.id)) or ()
        else:
            shown = await nova.server(cloud, server.id)
            named = (isinstance(shown, Server) and shown.server_groups) or ()
        group_id = named if isinstance(named, str) else next(iter(named), None)
        if group_id and group_id not in picture.groups:
            # One that is deleted is still named by its members' hints.
            _take_group(picture, await nova.group(cloud, group_id) or ServerGroup(id=group_id))
        picture.membership[server.id] = group_id

    await for_each([one for one in servers if one.id not in picture.membership], find_group)
    await look_up(cloud, picture, servers)
    for server in listed:
        old = picture.servers.get(server.id or "")
        # What a cell that does not answer shows of a server says less than what is known.
        telling = isinstance(server, Server) or server.host or server.gone or old is None
        if server.id and server != old and telling:
            picture.servers[server.id] = server
