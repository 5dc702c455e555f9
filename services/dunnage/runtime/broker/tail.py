"""The facts that this process has just logged, so that it need not read them back for the snapshot."""

import asyncio
from collections import deque
from typing import NamedTuple

_KEPT = 8192
_KEPT_BYTES = 2**25


class Tip(NamedTuple):
    """The end of a prefix of the log. Its id tells this log from another with the same revisions."""

    revision: int = 0
    id: str = ""


class Tail:
    """A bounded queue of facts that NATS has acknowledged. They are in order, but any may be missing."""

    def __init__(self) -> None:
        # Set while facts are waiting.
        self.arrived = asyncio.Event()
        self._facts: deque[tuple[Tip, Tip, bytes]] = deque()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._facts)

    def add(self, before: Tip, after: Tip, event: bytes) -> None:
        self._facts.append((before, after, event))
        self._bytes += len(event)
        while len(self._facts) > _KEPT or self._bytes > _KEPT_BYTES:
            self._pop()
        self.arrived.set()

    def take(self, tip: Tip, most: int) -> list[tuple[Tip, bytes]]:
        """Remove and return the facts that follow `tip`. If there are none, the log may still have some."""
        facts, taken = self._facts, list[tuple[Tip, bytes]]()
        while facts and facts[0][1].revision <= tip.revision:
            self._pop()
        while facts and facts[0][0] == tip and len(taken) < most:
            tip, event = self._pop()
            taken.append((tip, event))
        if not taken:
            facts.clear()
            self._bytes = 0
        if not facts:
            self.arrived.clear()
        return taken

    def _pop(self) -> tuple[Tip, bytes]:
        _, after, event = self._facts.popleft()
        self._bytes -= len(event)
        return after, event
