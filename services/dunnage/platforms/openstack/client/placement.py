"""Reads resource providers from Placement, and writes their ratios."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from dunnage.engine.rules.ratios import is_same
from dunnage.platforms.openstack.base.errors import CloudError
from dunnage.platforms.openstack.base.payloads import Provider, ProviderHead
from dunnage.platforms.openstack.client.cloud import Cloud, for_each, segment

# Every claim on a host changes its generation, so on a busy one a write often has to be made again.
_WRITE_TRIES = 8


class _Listing(Struct):
    resource_providers: list[ProviderHead]


class _Inventories(Struct):
    resource_provider_generation: int
    # These are kept as they came, since a field that is not written back is reset.
    inventories: dict[str, dict[str, Any]]


async def heads(cloud: Cloud) -> list[ProviderHead]:
    """List the providers, each with only its uuid, root and generation."""
    return (await cloud.get("placement", "/resource_providers", _Listing)).resource_providers


async def providers(cloud: Cloud, known: Mapping[str, Provider]) -> dict[str, Provider]:
    """Read all providers in full. One that is `known` at its present generation is not read again."""
    found: dict[str, Provider] = {}

    async def read(head: ProviderHead) -> None:
        old = known.get(head.uuid)
        if old and (old.generation, old.root_provider_uuid) == (head.generation, head.root_provider_uuid):
            found[head.uuid] = old
        elif provider := await _provider(cloud, head):
            found[head.uuid] = provider

    await for_each(await heads(cloud), read)
    return found


async def _provider(cloud: Cloud, head: ProviderHead) -> Provider | None:
    fields = msgspec.structs.asdict(head)
    for part in ("traits", "inventories", "aggregates", "allocations"):
        answer = await cloud.find("placement", f"{_path(head.uuid)}/{part}", dict[str, Any])
        if answer is None:
            return None
        try:
            provider = msgspec.convert(fields | {part: answer.get(part)}, Provider)
        except msgspec.ValidationError as error:
            return Provider(**fields, fault=f"Placement's {part} for it cannot be read: {error}"[:300])
        fields[part] = getattr(provider, part)
        # A sharing provider's allocations may be those of the whole cloud, and belong to no one host.
        if part == "aggregates" and provider.sharing:
            break
    return provider


async def write_ratios(cloud: Cloud, provider: str, ratios: Mapping[str, float]) -> list[str]:
    """Set ratios by resource class, and nothing else. Returns the classes that did not have theirs."""
    path = f"{_path(provider)}/inventories"
    for tries_left in reversed(range(_WRITE_TRIES)):
        held = await cloud.get("placement", path, _Inventories)
        changed = [
            name
            for name, inventory in held.inventories.items()
            if name in ratios and not is_same(inventory.get("allocation_ratio"), ratios[name])
        ]
        for name in changed:
            held.inventories[name]["allocation_ratio"] = ratios[name]
        try:
            if changed:
                await cloud.send("placement", "PUT", path, msgspec.to_builtins(held))
            break
        except CloudError as error:
            if error.status != 409 or not tries_left:
                raise
    return changed


def _path(provider: str) -> str:
    return f"/resource_providers/{segment(provider)}"
