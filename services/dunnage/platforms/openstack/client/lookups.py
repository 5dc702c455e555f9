"""Reads servers' images from Glance and their domains from Keystone. The cloud works without either."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import Struct

from dunnage.platforms.openstack.base.cloud_state import CloudState
from dunnage.platforms.openstack.base.errors import CloudError
from dunnage.platforms.openstack.base.payloads import Image, Server
from dunnage.platforms.openstack.client.cloud import Cloud, for_each, segment
from dunnage.runtime.base.telemetry import log

T = TypeVar("T")
_IMAGE_KEYS = (
    "trait:",
    "hw_",
    "os_type",
    "os_distro",
    "os_secure_boot",
    "vmware_ostype",
    "hypervisor_type",
    "img_hv_type",
)
# With more new projects than this, one listing is cheaper than asking for each.
_MANY_PROJECTS = 20


class _Project(Struct):
    id: str
    domain_id: str | None = None


class _Projects(Struct):
    projects: list[_Project]


class _Domain(Struct):
    name: str


async def look_up(cloud: Cloud, state: CloudState, servers: Collection[Server]) -> None:
    async def image(image_id: str) -> dict[str, Any]:
        found = await cloud.find("image", f"/images/{segment(image_id)}", dict[str, Any]) or {}
        return {key: value for key, value in found.items() if key.startswith(_IMAGE_KEYS)}

    owners: dict[str, str | None] = {}
    names: dict[str, str] = {}

    async def domain(project: str) -> str:
        if project not in owners:
            found = await cloud.find("identity", f"/projects/{segment(project)}", dict[str, _Project])
            owners[project] = next((entry.domain_id for entry in (found or {}).values()), None)
        if (owner := owners[project]) and owner not in names:
            named = await cloud.get("identity", f"/domains/{segment(owner)}", dict[str, _Domain])
            names[owner] = next((entry.name for entry in named.values()), "")
        return names.get(owner or "", "")

    projects = {server.tenant_id for server in servers if server.tenant_id} - state.domains.keys()
    if len(projects) > _MANY_PROJECTS:
        with suppress(CloudError):
            listed = await cloud.get("identity", "/projects", _Projects)
            owners |= {project.id: project.domain_id for project in listed.projects}
    images = {server.image.id for server in servers if isinstance(server.image, Image)} - state.images.keys()
    await _fill(state.images, images, image, "images' properties")
    await _fill(state.domains, projects, domain, "projects' domains")


async def _fill(
    known: dict[str, T | None], keys: set[str], read: Callable[[str], Awaitable[T]], what: str
) -> None:
    """Read the missing keys. A failure skips the rest, so that a hanging service costs one time-out."""

    async def fill(key: str) -> None:
        known[key] = await read(key)

    try:
        await for_each(sorted(keys), fill)
    except CloudError as error:
        log.warning(f"some {what} are unknown until the next resync", cause=str(error))
        known |= dict.fromkeys(keys - known.keys())
