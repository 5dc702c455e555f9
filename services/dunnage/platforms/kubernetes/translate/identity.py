"""Reads an object's name, uid and version, as nodes and workloads have them."""

from typing import Any

from dunnage.platforms.kubernetes.base.wire import Object


def version_of(resource_version: str) -> int | None:
    """Return a resource version as a number. Those of one kind are integers that only grow."""
    return int(resource_version) if resource_version.isdecimal() and len(resource_version) < 19 else None


def identity(source: Object) -> dict[str, Any]:
    return {
        "name": source.key,
        "uid": source.metadata.uid or None,
        "version": version_of(source.metadata.resource_version),
    }
