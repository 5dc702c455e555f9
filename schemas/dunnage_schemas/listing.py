"""Splits a listing of any size into events that NATS takes."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from dunnage_schemas.inbound import SyncListing

ListedKind = Literal["nodes", "workloads", "volumes", "quotas", "budgets", "reservations"]

# Even with every character escaped, a part fits in NATS's default limit of 1 MiB.
_PART_CHARACTERS = 150_000


def sweep_events(
    kind: ListedKind,
    names: Iterable[str],
    version: int | None = None,
    origin: str | None = None,
) -> Iterator[SyncListing]:
    """Yield the events that list all live names of a kind. They are published inside a sync."""

    def part(start: str, stop: str | None, listed: list[str]) -> SyncListing:
        live: dict[str, Any] = {kind: frozenset(listed)}
        return SyncListing(**live, start=start, stop=stop, version=version, origin=origin)

    start, size = "", 0
    listed: list[str] = []
    for name in sorted(names):
        if size > _PART_CHARACTERS:
            yield part(start, name, listed)
            start, size, listed = name, 0, []
        listed.append(name)
        size += len(name) + 1
    yield part(start, None, listed)
