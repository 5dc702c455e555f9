"""What watchers share: the check of a report, the events that end a listing of any size, and a heartbeat."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, get_args

from dunnage_schemas import limits
from dunnage_schemas.base import Schema
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.inbound import SyncFinish, SyncListing, SyncStart

ListedKind = Literal["nodes", "workloads", "volumes", "quotas", "budgets", "reservations"]

# This ends a sync that nobody started. It changes nothing, but keeps a quiet fleet from going stale.
HEARTBEAT = SyncFinish(id="heartbeat")

# Even with every character escaped, a part fits in NATS's default limit of 1 MiB.
_PART_CHARACTERS = 150_000


def require_acceptable(report: Schema, *, spare: int) -> None:
    """Raise `ValueError` if the ledger would set a report aside, and so not count it."""
    limits.check(report, written := encode(report), spare=spare)
    decode(written, type(report))


def origin_events(origin: str, *, forget: bool) -> list[SyncStart | SyncFinish]:
    """Return the events that tie a fleet to a cluster.

    A watcher publishes them inside its own sync, before its objects. With `forget`, they also remove every
    object that came from the previous cluster.
    """
    live = frozenset[str]() if forget else None
    lists: dict[str, Any] = dict.fromkeys(get_args(ListedKind), live)
    finish = SyncFinish(id="origin", **lists, origin=origin, confirmed=forget)
    return [SyncStart(id="origin"), finish]


def sweep_events(
    kind: ListedKind,
    names: Iterable[str],
    version: int | None = None,
    origin: str | None = None,
) -> Iterator[SyncListing]:
    """Yield the events that list all live names of a kind. A watcher publishes them inside its own sync."""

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
