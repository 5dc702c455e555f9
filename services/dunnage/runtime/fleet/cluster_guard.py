"""Keeps a process from working on another cluster than the one that its fleet's state describes.

The state's `origin` says which one that is. Only the leading watcher changes it.
"""

from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from dunnage.runtime.base.tasks import Interrupted

if TYPE_CHECKING:
    from dunnage.runtime.fleet.handles import Fleet

# A mismatch is reported for this long. The call that it stopped is tried again well within this time.
_REMEMBERED_SECONDS = 60.0


class ClusterGuard:
    """Compares the cluster that a connection reaches with the one that the fleet is tied to."""

    def __init__(self, explain: Callable[[str, str], str]) -> None:
        """`explain` returns the message for a mismatch, given the fleet's origin and the one found."""
        self._explain = explain
        self._mismatch: str | None = None
        self._mismatch_at = 0.0

    def attach(self, fleet: "Fleet") -> None:
        """The fleet calls this when it is given its platform."""
        self._fleet = fleet

    async def origin(self) -> str | None:
        """Return the fleet's origin, once everything that an earlier watcher published has been judged."""
        fleet = self._fleet
        verdict = await fleet.ledger.judged([(await fleet.inbox.info()).state.last_seq])
        if fleet.mirror.live:
            return (await fleet.mirror.until(lambda state: state.revision >= verdict.revision)).status.origin
        return (await fleet.new_mirror().catch_up()).status.origin

    def check(self, expected: str | None, found: str) -> None:
        """Raises `Interrupted` unless the two are the same."""
        if expected is None:
            raise Interrupted("the fleet's watcher has yet to say which cluster the fleet is")
        if found != expected:
            self._mismatch_at, self._mismatch = monotonic(), self._explain(expected, found)
            raise Interrupted(self._mismatch)
        self._mismatch = None

    def check_mirrored(self, found: str) -> None:
        """Check a cluster against the origin in the process's shared mirror, on which actuators work."""
        self.check(self._fleet.mirror.state.status.origin, found)

    @property
    def problem(self) -> str | None:
        """The message of the mismatch that has just stopped a call, if there is one."""
        return self._mismatch if monotonic() - self._mismatch_at < _REMEMBERED_SECONDS else None
