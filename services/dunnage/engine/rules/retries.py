"""Decides when the ledger looks again for room that it could not set aside."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from datetime import datetime, timedelta
from typing import Any

from dunnage.engine.scoring.node_rows import Ints
from dunnage.engine.state import State

# Whatever else may have helped is found after this time.
_AT_LEAST_EVERY = timedelta(seconds=30)


class Retries:
    """Everything that waits gets another turn after any node has gained room, or has changed."""

    def __init__(self) -> None:
        self._queue = deque[str]()
        self._free: dict[str, Ints] = {}
        self._version: Hashable = None
        self._began_at: datetime | None = None
        self._has_gained = False

    def due(
        self, state: State, waiting: Collection[str], order: Callable[[str], Any], now: datetime
    ) -> Iterator[str]:
        """Yield those whose turn it is. The caller may stop early, and must then call `note_room`."""
        if not waiting:
            return
        self._has_gained = self._has_gained or self._is_better(state)
        is_late = self._began_at is None or abs(now - self._began_at) >= _AT_LEAST_EVERY
        if not self._queue and (self._has_gained or is_late):
            self._queue, self._has_gained, self._began_at = deque(sorted(waiting, key=order)), False, now
        while self._queue:
            if (name := self._queue.popleft()) in waiting:
                yield name

    def wake(self) -> None:
        """Give everything another turn, although no room was gained."""
        self._has_gained = True

    def note_room(self, state: State) -> None:
        """Remember the room that was not enough."""
        self._version = _version(state)
        self._free = {name: each.limit - each.reserved for name, each in state.columns.resources.items()}

    def _is_better(self, state: State) -> bool:
        if self._version != _version(state):
            return True
        nodes = state.columns
        return any(
            len(free) != len(nodes)
            or (nodes.resource(name).limit - nodes.resource(name).reserved > free).any()
            for name, free in self._free.items()
        )


def _version(state: State) -> Hashable:
    return state.generation("nodes", "policy", "quotas")
