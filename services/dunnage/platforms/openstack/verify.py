"""Checks, by reading alone, that a cloud lets Dunnage in and shows it all that it needs."""

import asyncio
from collections.abc import Awaitable, Mapping
from contextlib import aclosing
from typing import Any, cast

from dunnage.platforms.openstack.base.errors import CloudError
from dunnage.platforms.openstack.base.payloads import Server, Unreadable, read_each
from dunnage.platforms.openstack.base.settings import Broker, OpenStackSettings
from dunnage.platforms.openstack.client import nova, placement
from dunnage.platforms.openstack.client.cloud import Cloud
from dunnage.platforms.openstack.client.notifications import subscription
from dunnage.platforms.openstack.translate.hypervisors import HYPERVISORS
from dunnage.platforms.openstack.watch.cortex_objects import COMMITMENTS, RESERVATIONS
from dunnage.runtime.fleet.ports import ObjectKind, Objects

Finding = tuple[bool, str]


async def verify(
    settings: OpenStackSettings, clusters: Mapping[str, Objects] = {}, cortex: Objects | None = None
) -> list[Finding]:
    """Return whether each check passed, with a line about it. If the login fails, no other check is made."""
    cloud = Cloud(settings)
    if not (login := await _finding(_login(cloud)))[0]:
        return [login]
    checks = [_hosts(cloud), _servers(cloud), _placement(cloud), *map(_broker, settings.notifications)]
    seconds = settings.timeout.total_seconds()
    checks += [_cluster(name, clusters[name], seconds) for name in clusters]
    checks += [_reservations("Cortex's cluster", cortex, seconds)] if cortex else []
    return [login, *await asyncio.gather(*map(_finding, checks))]


async def _finding(check: Awaitable[str]) -> Finding:
    try:
        return True, await check
    except CloudError as error:
        return False, str(error)


async def _login(cloud: Cloud) -> str:
    access = await cloud.access()
    roles = ", ".join(sorted(access.role_names or ())) or "none"
    return f"Keystone accepts {access.username} in the project {access.project_name}, with the roles {roles}"


async def _hosts(cloud: Cloud) -> str:
    services, aggregates = await nova.services(cloud), await nova.aggregates(cloud)
    await cloud.get("compute", "/os-hypervisors", nova.Page, {"limit": 1})
    if silent := [item.host for item in services if isinstance(item, Unreadable) or item.status == "UNKNOWN"]:
        raise CloudError(f"Nova cannot tell the state of {len(silent)} hosts, such as {silent[0]}")
    version = ".".join(map(str, await cloud.version("compute")))
    return f"Nova lists {len(services)} hosts and {len(aggregates)} aggregates, at microversion {version}"


async def _servers(cloud: Cloud) -> str:
    page = await cloud.get("compute", "/servers/detail", nova.Page, {"all_tenants": 1, "limit": 1})
    await cloud.get("compute", "/os-migrations", nova.Page, {"limit": 1})
    await cloud.get("compute", "/os-server-groups", nova.Page, {"all_projects": "true", "limit": 1})
    for server in read_each(page.get("servers", ()), Server):
        if isinstance(server, Unreadable):
            raise CloudError(f"Nova's record of a server cannot be read: {server.cause}")
        if server.flavor.extra_specs is None:
            raise CloudError("Nova's policy hides flavors' extra specs from Dunnage, so nothing can be moved")
    return "Nova shows the servers, server groups and migrations of all projects"


async def _placement(cloud: Cloud) -> str:
    return f"Placement lists {len(await placement.heads(cloud))} resource providers"


async def _broker(broker: Broker) -> str:
    async with subscription(broker):
        return f"RabbitMQ lets Dunnage receive {broker.topic} from the exchange {broker.exchange}"


async def _cluster(name: str, cluster: Objects, seconds: float) -> str:
    where = f"the cluster {name}"
    if not (found := await _count(where, cluster, HYPERVISORS, "Hypervisor", seconds)):
        raise CloudError(f"{where} has no Hypervisor objects")
    await _reservations(where, cluster, seconds)
    return f"{where} has {found} Hypervisor objects"


async def _reservations(where: str, cluster: Objects, seconds: float) -> str:
    slots = await _count(where, cluster, RESERVATIONS, "Reservation", seconds)
    commitments = await _count(where, cluster, COMMITMENTS, "CommittedResource", seconds)
    return f"{where} has {slots} Reservation and {commitments} CommittedResource objects"


async def _count(where: str, cluster: Objects, kind: ObjectKind, title: str, seconds: float) -> int:
    try:
        async with asyncio.timeout(seconds), aclosing(cast(Any, cluster.follow(kind))) as listings:
            return len(await anext(listings))
    except TimeoutError:
        raise CloudError(f"{where} did not list its {title} objects") from None
