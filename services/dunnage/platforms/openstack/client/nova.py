"""Reads Nova's listings. Each pages in a way of its own, and is returned whole or not at all."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from dunnage.platforms.openstack.base.errors import CloudError
from dunnage.platforms.openstack.base.payloads import (
    Aggregate,
    ComputeService,
    Hypervisor,
    Migration,
    Server,
    ServerGroup,
    Unreadable,
    read_each,
)
from dunnage.platforms.openstack.client.cloud import Cloud, segment

T = TypeVar("T")
Page = dict[str, list[Raw]]
# Later versions drop the processor, and may call every host for its uptime.
_HYPERVISORS_VERSION = "2.53"


async def services(cloud: Cloud, **query: str) -> list[ComputeService | Unreadable]:
    page = await cloud.get("compute", "/os-services", Page, {"binary": "nova-compute", **query})
    return list(read_each(_items(page, "services"), ComputeService))


async def aggregates(cloud: Cloud) -> tuple[Aggregate, ...]:
    """List the aggregates. An unreadable one fails the call, since it might restrict any host."""
    page = await cloud.get("compute", "/os-aggregates", dict[str, tuple[Aggregate, ...]])
    return tuple(sorted(_items(page, "aggregates"), key=lambda aggregate: aggregate.uuid))


async def hypervisors(cloud: Cloud) -> list[Hypervisor]:
    """List the hypervisors. Nova may give no link to the next page, so only an empty page is the last."""
    path = "/os-hypervisors/detail"
    items = await _paged(cloud, path, "hypervisors", {}, _HYPERVISORS_VERSION, linked=False)
    return [item for item in read_each(items, Hypervisor) if isinstance(item, Hypervisor)]


async def servers(cloud: Cloud, since: datetime | None = None) -> list[Server | Unreadable]:
    """List all projects' servers. With `since`, list those that have changed or been deleted."""
    items = await _paged(cloud, "/servers/detail", "servers", {"all_tenants": "1"} | _changed(since))
    return list(read_each(items, Server))


async def migrations(cloud: Cloud, since: datetime | None = None, **query: str) -> list[Migration]:
    items = await _paged(cloud, "/os-migrations", "migrations", query | _changed(since))
    return [item for item in read_each(items, Migration) if isinstance(item, Migration)]


async def groups(cloud: Cloud) -> list[ServerGroup | Unreadable]:
    """List the server groups. They page by offset, so one may be missed if another is deleted meanwhile."""
    items: list[Raw] = []
    previous = None
    while True:
        query = {"all_projects": "true", "offset": len(items)}
        page = _items(await cloud.get("compute", "/os-server-groups", Page, query), "server_groups")
        if not page:
            return list(read_each(items, ServerGroup))
        if page == previous:
            raise CloudError("Nova's listing of server groups repeats a page")
        items += (previous := page)


async def server(cloud: Cloud, server_id: str) -> Server | Unreadable | None:
    return await _one(cloud, f"/servers/{segment(server_id)}", "server", Server)


async def group(cloud: Cloud, group_id: str) -> ServerGroup | Unreadable | None:
    return await _one(cloud, f"/os-server-groups/{segment(group_id)}", "server_group", ServerGroup)


async def _one(cloud: Cloud, path: str, key: str, kind: type[T]) -> T | Unreadable | None:
    found = await cloud.find("compute", path, dict[str, Raw])
    return None if found is None else next(read_each([found.get(key, Raw())], kind))


def _changed(since: datetime | None) -> dict[str, str]:
    return {"changes-since": f"{since:%Y-%m-%dT%H:%M:%SZ}"} if since else {}


def _items(page: dict[str, Any], key: str) -> Sequence[Any]:
    if key not in page:
        raise CloudError(f"Nova's listing of {key} has no {key!r} in it")
    return list(page[key])


async def _paged(
    cloud: Cloud, path: str, key: str, query: dict[str, str], version: str = "", *, linked: bool = True
) -> list[Raw]:
    """Read every page by marker. The address in Nova's link is not used: behind a proxy it is often wrong."""
    items: list[Raw] = []
    markers: set[str] = set()
    while True:
        page = await cloud.get("compute", path, Page, query, version=version)
        items += (listed := _items(page, key))
        if not listed or (linked and not page.get(f"{key}_links")):
            return items
        try:
            last = msgspec.json.decode(listed[-1], type=_Marked)
        except msgspec.DecodeError:
            last = _Marked()
        if not (marker := str(last.uuid or last.id)) or marker in markers:
            raise CloudError(f"Nova's listing of {key} does not say where it goes on")
        markers.add(marker)
        query = query | {"marker": marker}


class _Marked(msgspec.Struct):
    uuid: str | None = None
    id: str | int = ""
