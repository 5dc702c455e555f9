"""Patches an object that others write to as well, and tries again after a conflict."""

from collections.abc import Callable
from typing import Any, TypeVar

from dunnage.platforms.kubernetes.base.kinds import Kind
from dunnage.platforms.kubernetes.base.wire import Object
from dunnage.platforms.kubernetes.client.api import MERGE, Api, ApiError
from dunnage.runtime.base.tasks import Interrupted

W = TypeVar("W", bound=Object)
_TRIES = 20


async def retry_on_conflict(
    api: Api,
    kind: Kind[W],
    key: str,
    patch_for: Callable[[W], dict[str, Any] | None],
    subresource: str = "",
    style: str = MERGE,
) -> bool:
    """Read and patch, again if someone else wrote in between. The patch must name the version that it read.

    Returns whether anything was written.
    """
    for _ in range(_TRIES):
        found = await api.get(kind, key)
        if (patch := patch_for(found) if found else None) is None:
            return False
        try:
            await api.patch(kind.path(key, subresource), patch, style)
            return True
        except ApiError as error:
            if error.status not in (404, 409):
                raise
    raise Interrupted(f"the {kind.name} {key} keeps being changed by others")
