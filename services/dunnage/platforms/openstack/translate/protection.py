"""Says which servers are protected, by Cortex's rule for flavors and by Masakari's key of metadata."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from dunnage.platforms.openstack.base.payloads import Server
from dunnage.platforms.openstack.base.settings import OpenStackSettings

# The values that OpenStack's services take for true.
_TRUE = ("1", "t", "true", "on", "y", "yes")


def is_protected_flavor(name: str | None, patterns: Iterable[str]) -> bool:
    return bool(name and any(fnmatchcase(name, pattern) for pattern in patterns))


def is_protected(server: Server, settings: OpenStackSettings) -> bool:
    value = server.metadata.get(settings.protected_key) if settings.protected_key else None
    is_marked = (value or "").strip().lower() in _TRUE
    return is_marked or is_protected_flavor(server.flavor.original_name, settings.protected_flavors)
