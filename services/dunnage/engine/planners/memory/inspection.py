"""What was found on each node by looking at that node alone. Only those that changed are looked at again."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Generic, TypeVar

from dunnage.engine.model.indexes import Index
from dunnage.engine.planners import Obstacles
from dunnage.engine.planners.memory.news import Follower
from dunnage.engine.planners.memory.results import on_kin
from dunnage.engine.state import State

T = TypeVar("T")


class ByName(Generic[T]):
    """Things in the order of their names."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self.things: list[T] = []

    def put(self, name: str, thing: T | None) -> None:
        if thing is None and not self.things:
            return
        place = bisect_left(self._names, name)
        end = place + (self._names[place : place + 1] == [name])
        self._names[place:end], self.things[place:end] = ([], []) if thing is None else ([name], [thing])


@dataclass(slots=True)
class Finding(Generic[T]):
    obstacles: Obstacles
    # What there is to do about the node, if anything.
    work: T | None = None
    # When time alone may change it, and the groups and services whose members on other nodes count too.
    until: datetime | None = None
    grounds: Collection[Hashable] = ()


class Inspection(Generic[T]):
    def __init__(self) -> None:
        self._follower = Follower()
        self._clear()

    def _clear(self) -> None:
        self.findings: dict[str, Finding[T]] = {}
        # Those of all findings together.
        self.obstacles: Obstacles = {}
        self.work = ByName[T]()
        self._until: dict[str, datetime] = {}
        self._resting_on = Index[Hashable]()

    def update(
        self,
        state: State,
        now: datetime,
        examine: Callable[[str], Finding[T] | None],
        suspects: Callable[[State], Iterable[str]],
    ) -> None:
        """`suspects` gives every node on which there may be something to find."""
        news = self._follower.news(state, now)
        if news is None:
            self._clear()
            stale = set(suspects(state))
        else:
            stale = news.nodes.union(
                (name for name, until in self._until.items() if until <= now),
                *(self._resting_on.of(ground) for changed in news.workloads for ground in on_kin(changed)),
            )
        for name in self.findings.keys() & stale:
            self._drop(name)
        for name in sorted(stale):
            if name in state.nodes and (finding := examine(name)):
                self._keep(name, finding)

    def _keep(self, name: str, finding: Finding[T]) -> None:
        if finding.obstacles or finding.work is not None or finding.until or finding.grounds:
            self.findings[name] = finding
            self.obstacles |= finding.obstacles
            if finding.work is not None:
                self.work.put(name, finding.work)
            if finding.until:
                self._until[name] = finding.until
            for ground in finding.grounds:
                self._resting_on.file(ground, name, True)

    def _drop(self, name: str) -> None:
        finding = self.findings.pop(name)
        for key in finding.obstacles:
            del self.obstacles[key]
        self.work.put(name, None)
        self._until.pop(name, None)
        for ground in finding.grounds:
            self._resting_on.file(ground, name, False)
