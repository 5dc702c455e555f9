"""The results of searches over the whole fleet, each kept until a change touches what it rests on."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from datetime import datetime
from typing import Generic, TypeVar

import numpy as np

from dunnage.engine.model.matching import PeersIndex, tags_of
from dunnage.engine.model.shape import Shape, labels_of, taints_of
from dunnage.engine.planners.feasibility import Need, has_plug_in_filters, met_on
from dunnage.engine.planners.memory.news import TIMELESS, Follower, News
from dunnage.engine.state import State
from dunnage_schemas.constraints import NAME_KEY, Peers
from dunnage_schemas.records import NodeRecord, WorkloadRecord

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

# What a result can rest on, besides needs, peers, rules, and nodes, groups and services by name.
ANYTHING = "anything"
_TOPOLOGY = "which nodes there are, with their labels and taints, and which are closed"
WIDE_RULES = "the workloads that keep others from more than their own node"


class Results(Generic[K, V]):
    """`known` is true of the state that `catch_up` was last given, and only that state's may be added."""

    def __init__(self) -> None:
        self._follower = Follower()
        self._shunned: Collection[str] = ()
        self._clear()

    def _clear(self) -> None:
        self.known: dict[K, V] = {}
        self._grounds: dict[K, set[Hashable]] = {}
        self._resting_on: dict[Hashable, set[K]] = {}
        self._needs: set[Need] = set()
        self._peers = PeersIndex[Peers]()
        self._until: dict[K, datetime] = {}

    def catch_up(self, state: State, now: datetime = TIMELESS, shunned: Collection[str] = ()) -> None:
        """`shunned` are the nodes that searches pass over for a reason that is not in their own records."""
        news, earlier, self._shunned = self._follower.news(state, now), self._shunned, shunned
        if news is None:
            self._clear()
        elif self.known:
            news.nodes |= {*earlier} ^ {*shunned}
            ended = {key for key, until in self._until.items() if until <= now}
            for ground in self._touched(state, news) if news else ():
                ended.update(self._resting_on.get(ground, ()))
            for key in ended:
                self.drop(key)

    def add(self, key: K, value: V, grounds: Iterable[Hashable], until: datetime | None = None) -> None:
        """A `Need` among the grounds stands for every node that could meet it. See below for the others."""
        self.drop(key)
        self.known[key], self._grounds[key] = value, set(grounds)
        for ground in self._grounds[key]:
            if ground not in self._resting_on:
                self._resting_on[ground] = set()
                self._file(ground, True)
            self._resting_on[ground].add(key)
        if until:
            self._until[key] = until

    def drop(self, key: K) -> None:
        self.known.pop(key, None)
        self._until.pop(key, None)
        for ground in self._grounds.pop(key, ()):
            self._resting_on[ground].remove(key)
            if not self._resting_on[ground]:
                del self._resting_on[ground]
                self._file(ground, False)

    def _file(self, ground: Hashable, present: bool) -> None:
        if isinstance(ground, Need):
            (self._needs.add if present else self._needs.remove)(ground)
        elif isinstance(ground, Peers):
            self._peers.file(ground, ground, present)

    def _touched(self, state: State, news: News) -> Iterator[Hashable]:
        yield ANYTHING
        yield from map(on_node, news.nodes)
        if any(_topology(old) != _topology(new) for old, new in news.records):
            yield _TOPOLOGY
        for workload in news.workloads:
            if workload.node or workload.target:
                yield from self._peers.concerning(tags_of(workload))
                yield from workload.peer_affinity
                if any(rule.apart and rule.topology_key != NAME_KEY for rule in workload.peer_affinity):
                    yield WIDE_RULES
            yield from on_kin(workload)
        if self._needs:
            nodes = state.columns
            rows = np.array([nodes.row_of[name] for name in news.nodes if name in nodes.row_of], np.intp)
            yield from met_on(state, self._needs, rows)


def on_node(name: str) -> Hashable:
    """The node's record, its workloads and their moves."""
    return "node", name


def on_group(name: str) -> Hashable:
    """The group's members and their moves."""
    return "group", name


def on_service(name: str) -> Hashable:
    """The service's replicas, their moves, and whether their nodes are ready."""
    return "service", name


def on_kin(workload: WorkloadRecord) -> Iterator[Hashable]:
    """The workload's group and service."""
    if workload.group:
        yield on_group(workload.group.name)
    if workload.service:
        yield on_service(workload.service)


def on_spread(workload: WorkloadRecord) -> Iterator[Hashable]:
    """All beyond a node itself that decides whether a move there would leave a service worse spread."""
    grounds: list[Hashable] = [on_service(workload.service)] if workload.service else []
    grounds += [rule.peers for rule in workload.spread if rule.soft]
    grounds += [rule.peers for rule in workload.peer_affinity if rule.apart and rule.weight]
    if grounds:
        yield from (_TOPOLOGY, *grounds)


def on_neighbours(state: State, shape: Shape) -> Iterator[Hashable]:
    """All beyond a node itself that could make the filters stop refusing it for a shape."""
    if has_plug_in_filters(state):
        yield ANYTHING
    if shape.group:
        yield on_group(shape.group.name)
    rules: list[Hashable] = [rule.peers for rule in shape.peer_affinity if not rule.weight]
    rules += [rule.peers for rule in shape.spread if not rule.soft]
    theirs = state.accounts.neighbours.rules_about(shape.tags)
    rules += [rule for rule, _ in theirs if rule.apart and not rule.weight]
    if rules:
        yield from (_TOPOLOGY, *rules)


def _topology(node: NodeRecord | None) -> object:
    return node and (labels_of(node), list(taints_of(node)), node.drain is None)
