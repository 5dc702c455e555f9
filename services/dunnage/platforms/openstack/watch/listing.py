"""Reads a cloud into a `CloudState`: all of it in `list_cloud`, and then what changed in `catch_up`.

Absence from a listing proves nothing, since Nova silently leaves out a cell that does not answer. So a server
is dropped only when Nova says that it is deleted, or answers 404 for it.
"""

from collections.abc import Iterable
from datetime import timedelta

from msgspec import UNSET

from dunnage.engine.rules.upkeep import MOVE_LIFE
from dunnage.platforms.openstack.base.cloud_state import CloudState
from dunnage.platforms.openstack.base.payloads import (
    ComputeService,
    Hints,
    Hypervisor,
    Migration,
    Provider,
    Server,
    ServerGroup,
    Unreadable,
)
from dunnage.platforms.openstack.client import nova, placement
from dunnage.platforms.openstack.client.cloud import Cloud, for_each
from dunnage.platforms.openstack.client.lookups import look_up

# A change is stamped by whichever machine makes it, and some time before it is committed.
_OVERLAP = timedelta(seconds=60)
# Listing hypervisors is slow, so between resyncs it is done only for this long after a provider appears.
_DISCOVERY = timedelta(minutes=10)


async def list_cloud(cloud: Cloud, earlier: CloudState | None = None) -> CloudState:
    """Read the whole cloud. That takes long, so call `catch_up` next. `earlier` may change meanwhile."""
    services = await nova.services(cloud)
    state = CloudState(as_of=cloud.time)
    if earlier:
        state.services, state.hypervisors = dict(earlier.services), dict(earlier.hypervisors)
        state.images = {key: image for key, image in earlier.images.items() if image is not None}
        state.domains = {key: domain for key, domain in earlier.domains.items() if domain is not None}
    _take_services(state, services)
    state.complete = state.gap is None
    await _read_hypervisors(cloud, state)
    servers = await nova.servers(cloud)
    _take_migrations(state, await nova.migrations(cloud, state.as_of - MOVE_LIFE))
    for group in await nova.groups(cloud):
        _take_group(state, group)
    state.providers = await placement.providers(cloud, {})

    listed = {server.id for server in servers}
    known = dict(earlier.servers) if earlier else {}
    consumers = {consumer for provider in state.providers.values() for consumer in provider.allocations}
    consumers -= {uuid for migrations in state.migrations.values() for uuid in migrations}
    living = {key for key, server in known.items() if not server.gone}

    async def ask(server_id: str) -> None:
        if found := await nova.server(cloud, server_id):
            servers.append(found if found.id else Unreadable(cause="its answer has no id", id=server_id))

    if state.complete:
        await for_each(sorted((living | consumers) - listed), ask)
    # A cell may have stopped answering since the services were listed.
    unreadable = (server for server in servers if isinstance(server, Unreadable))
    state.complete &= all(server.id and server.status != "UNKNOWN" for server in unreadable)
    state.servers = {key: known[key] for key in living if key in listed or not state.complete}
    await _take_servers(cloud, state, servers, earlier, listing=True)
    return state


async def catch_up(cloud: Cloud, state: CloudState, *, hosts: bool = True) -> None:
    """Read what has changed. If this fails part of the way, the next call reads the rest."""
    if hosts:
        _take_services(state, await nova.services(cloud))
        state.aggregates = await nova.aggregates(cloud)
    began, since = cloud.time, state.as_of - _OVERLAP
    servers = await nova.servers(cloud, since)
    await _take_servers(cloud, state, servers)
    _take_migrations(state, migrations := await nova.migrations(cloud, since))
    # Providers are read last, since a server is given its allocation before its host.
    providers = await placement.providers(cloud, _unchanged_providers(state, servers, migrations))
    if providers.keys() - state.providers.keys():
        state.awaited_until = began + _DISCOVERY
    state.providers = providers
    if hosts and state.gap is None and _awaits_hypervisors(state):
        await _read_hypervisors(cloud, state)
    if state.gap is None:
        state.as_of = began


def _unchanged_providers(
    state: CloudState, servers: list[Server | Unreadable], migrations: list[Migration]
) -> dict[str, Provider]:
    """Return the providers from which these changes took no allocation. A generation does not show that."""
    # By consumer, the hypervisors where it stays.
    homes = {
        server.id: [] if server.gone else [home.id for home in state.hypervisors.get(server.host or "", ())]
        for server in servers
    }
    homes |= {key: [] for migration in migrations for key in (migration.uuid, migration.instance_uuid)}
    return {
        uuid: provider
        for uuid, provider in state.providers.items()
        if all(provider.root_provider_uuid in homes[key] for key in provider.allocations if key in homes)
    }


def _awaits_hypervisors(state: CloudState) -> bool:
    """Whether a new host may lack its hypervisor, which shows only after its service and its provider."""
    if state.awaited_until is None or state.as_of > state.awaited_until:
        return False
    return any(
        service.state == "up"
        and not any(hypervisor.id in state.providers for hypervisor in state.hypervisors.get(host, ()))
        for host, service in state.services.items()
    )


def _take_services(state: CloudState, listed: list[ComputeService | Unreadable]) -> None:
    services = {
        service.host: service
        if isinstance(service, ComputeService)
        else ComputeService(host=service.host, status="UNKNOWN")
        for service in listed
        if service.host
    }
    silent = sorted(host for host, service in services.items() if service.status == "UNKNOWN")
    state.gap = None
    if not all(service.host for service in listed):
        state.gap = "a compute service is listed without its host"
    elif silent:
        state.gap = f"Nova cannot tell the state of {len(silent)} hosts, such as {silent[0]}"
    state.services = state.services | services if state.gap else services


async def _read_hypervisors(cloud: Cloud, state: CloudState) -> None:
    found: dict[str, list[Hypervisor]] = {}
    for hypervisor in await nova.hypervisors(cloud):
        found.setdefault(hypervisor.service.host, []).append(hypervisor)
    known = state.hypervisors | found
    state.hypervisors = {host: listed for host, listed in known.items() if host in state.services}


def _take_migrations(state: CloudState, migrations: Iterable[Migration]) -> None:
    for migration in migrations:
        if (known := state.migrations.get(migration.instance_uuid, {})).get(migration.uuid) != migration:
            state.migrations[migration.instance_uuid] = known | {migration.uuid: migration}


def _take_group(state: CloudState, group: ServerGroup | Unreadable) -> None:
    if group.id:
        state.groups[group.id] = group
        state.membership |= dict.fromkeys(group.members if isinstance(group, ServerGroup) else (), group.id)


async def _take_servers(
    cloud: Cloud,
    state: CloudState,
    listed: list[Server | Unreadable],
    earlier: CloudState | None = None,
    *,
    listing: bool = False,
) -> None:
    """Enter servers in the state. Their groups are read first, so that none looks unconstrained."""
    servers = [server for server in listed if isinstance(server, Server) and server.host and not server.gone]

    async def find_group(server: Server) -> None:
        if server.scheduler_hints is not UNSET or server.server_groups is not None:
            named = server.server_groups or (server.scheduler_hints or Hints()).group
        elif listing:
            named = (earlier and earlier.membership.get(server.id)) or ()
        else:
            shown = await nova.server(cloud, server.id)
            named = (isinstance(shown, Server) and shown.server_groups) or ()
        group_id = named if isinstance(named, str) else next(iter(named), None)
        if group_id and group_id not in state.groups:
            # One that is deleted is still named by its members' hints.
            _take_group(state, await nova.group(cloud, group_id) or ServerGroup(id=group_id))
        state.membership[server.id] = group_id

    await for_each([server for server in servers if server.id not in state.membership], find_group)
    await look_up(cloud, state, servers)
    for server in listed:
        old = state.servers.get(server.id or "")
        # What a cell that does not answer shows of a server says less than what is known.
        telling = isinstance(server, Server) or server.host or server.gone or old is None
        if server.id and server != old and telling:
            state.servers[server.id] = server
