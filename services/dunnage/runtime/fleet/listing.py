"""What watchers share: the check of a report, the events that tie a fleet to a cluster, and a heartbeat."""

from typing import Any, get_args

from dunnage_schemas import limits
from dunnage_schemas.base import Schema
from dunnage_schemas.codec import decode, encode
from dunnage_schemas.inbound import SyncFinish, SyncStart
from dunnage_schemas.listing import ListedKind

# This ends a sync that nobody started. It changes nothing, but keeps a quiet fleet from going stale.
HEARTBEAT = SyncFinish(id="heartbeat")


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
