"""Follows and patches custom objects, for other platforms that keep part of their data in a cluster."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec

from dunnage.platforms.kubernetes.base.kinds import Kind
from dunnage.platforms.kubernetes.base.settings import Access
from dunnage.platforms.kubernetes.base.wire import Object
from dunnage.platforms.kubernetes.client.api import Api
from dunnage.platforms.kubernetes.client.informer import Changed, Listed, follow
from dunnage.runtime.fleet.ports import ObjectKind


class ClusterObjects:
    def __init__(self, access: Access) -> None:
        self._api = Api(access)

    async def follow(self, kind: ObjectKind) -> AsyncIterator[list[dict[str, Any]]]:
        known: dict[str, dict[str, Any]] = {}
        async for update in follow(self._api, _served(kind), msgspec.json.decode):
            if isinstance(update, Listed):
                known = {item["metadata"]["uid"]: item for item in update.objects}
            elif isinstance(update, Changed) and update.changes:
                for item, exists in update.changes:
                    known[item["metadata"]["uid"]] = item
                    if not exists:
                        del known[item["metadata"]["uid"]]
            else:
                continue
            yield list(known.values())

    async def patch(self, kind: ObjectKind, name: str, changes: dict[str, Any]) -> None:
        await self._api.patch(_served(kind).path(name), changes)

    async def close(self) -> None:
        await self._api.close()


def _served(kind: ObjectKind) -> Kind[Object]:
    return Kind(kind.plural, f"{kind.group}/{kind.version}", kind.plural, Object, optional=True)
