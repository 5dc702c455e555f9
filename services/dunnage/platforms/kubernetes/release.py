"""Removes Dunnage's marks, taints and finalizers from a cluster. It needs neither NATS nor Redis."""

from collections.abc import AsyncIterator
from typing import Any

from dunnage.platforms.kubernetes.base.kinds import GROUPS, NODES, PODS, Kind
from dunnage.platforms.kubernetes.base.wire import Node, Object, Pod, Unreadable
from dunnage.platforms.kubernetes.client.api import Api
from dunnage.platforms.kubernetes.client.informer import listing
from dunnage.platforms.kubernetes.translate import groups, marks
from dunnage.platforms.kubernetes.translate.detachment import attaching_patch
from dunnage.runtime.base.tasks import Interrupted


async def release(api: Api, *, keep_labels: bool, dry_run: bool) -> AsyncIterator[tuple[str, str | None]]:
    """Yield each object's name, and why it could not be released, if so. Groups wait for every node."""
    managed = list(filter(groups.is_managed, (await listing(api, GROUPS, GROUPS.decode)).objects))
    names = {group.key for group in managed}

    def clear(node: Node) -> dict[str, Any] | None:
        patch = marks.patch_for(node, marks.our_groups(node, names), {}, closed=False)
        if patch and keep_labels:
            labels = patch["metadata"]["labels"]
            patch["metadata"]["labels"] = {key: None for key in labels if key.startswith(marks.PACK_PREFIX)}
        return patch

    async def change(kind: Kind[Any], item: Object, patch_for: Any) -> tuple[str, str | None]:
        try:
            if not dry_run:
                await api.rewrite(kind, item.key, patch_for)
        except Interrupted as error:
            return f"{kind.name} {item.key}", str(error)
        return f"{kind.name} {item.key}", None

    for pod in (await listing(api, PODS, PODS.decode)).objects:
        if isinstance(pod, Pod) and attaching_patch(pod):
            yield await change(PODS, pod, attaching_patch)
    cleared = True
    for node in (await listing(api, NODES, NODES.decode)).objects:
        if isinstance(node, Unreadable) or clear(node):
            yield (outcome := await change(NODES, node, clear))
            cleared = cleared and outcome[1] is None
    for group in managed if cleared else ():
        yield await change(GROUPS, group, lambda found: groups.ownership_patch(found, None))
