"""Gives a starting node's daemons a head start on the pods that already wait.

The DaemonSet controller makes most of a node's pods only once its start-up taints have gone. Waiting pods
would fill the node in that moment, so the taints are reported for a little longer.
"""

from collections.abc import Callable
from time import monotonic

from msgspec.structs import replace

from dunnage.platforms.kubernetes.translate.marks import ASSIGNMENT_PREFIX, CORDON_TAINT
from dunnage_schemas.model import Node

HEAD_START_SECONDS = 2.0


class StartupTaints:
    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        # When each node's lost taints are no longer to be reported.
        self._until: dict[str, float] = {}

    def as_reported(self, old: Node | None, new: Node) -> Node:
        """Return a node with the taints that it has just lost put back. `old` is its last report."""
        until = self._until.pop(new.name, None)
        if old is None or old.uid != new.uid:
            return new
        keys = {(taint.key, taint.effect) for taint in new.taints}
        lost = [
            taint
            for taint in old.taints
            if taint.effect == "NoSchedule"
            and (taint.key, taint.effect) not in keys
            and not taint.key.startswith((CORDON_TAINT, ASSIGNMENT_PREFIX))
        ]
        if not lost or (until is not None and until <= self._clock()):
            return new
        self._until[new.name] = self._clock() + HEAD_START_SECONDS if until is None else until
        return replace(new, taints=(*new.taints, *lost))

    def forget(self, name: str) -> None:
        self._until.pop(name, None)

    def due(self) -> list[str]:
        """Return the nodes whose head start is over, and that are now to be reported as they are."""
        now = self._clock()
        return [name for name, until in self._until.items() if until <= now]

    def seconds_left(self) -> float | None:
        """How long it is until a node is due, if any will be."""
        return max(min(self._until.values()) - self._clock(), 0) if self._until else None
