"""A cluster's objects, and which translations rest on which of them.

Whatever a translation asks through `Surroundings` is noted, so that a change to a claim, a namespace or a
budget has just the pods that read it translated again.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from dunnage.engine.indexes import Index
from dunnage.platforms.kubernetes.kinds import BUDGETS, NODES, PODS, Kind
from dunnage.platforms.kubernetes.translate import eviction, neon
from dunnage.platforms.kubernetes.translate.pods import rejection_of, takes_room
from dunnage.platforms.kubernetes.translate.volumes import attach_limits
from dunnage.platforms.kubernetes.wire import Budget, CsiNode, Object, Pod, Unreadable

W = TypeVar("W", bound=Object)
# A kind's plural and an object's key, or else one of the headings below and a key under it.
Topic = tuple[str, str]

_TARGETS, _LIMITS = "migration targets", "attach limits"
# A closed budget is filed by the labels that it matches, so that a pod need not look at them all.
_CLOSED_BUDGETS, _BUDGET_LABELS = "closed budgets", "labels of closed budgets"


class Store:
    def __init__(self) -> None:
        # For each kind, the keys to translate again, in the order in which they changed.
        self.dirty: dict[Kind[Any], dict[str, None]] = {PODS: {}, NODES: {}}
        # The pods that a kubelet has rejected. Each may be deleted, or have a namesake, before it is read.
        self.rejected: list[Pod] = []
        self._objects: dict[Kind[Any], dict[str, Any]] = {}
        # Under each heading's key, some words, each with the objects that put it there.
        self._words: dict[Topic, Index[str]] = {}
        self._readers: dict[Kind[Any], Index[Topic]] = {PODS: Index(), NODES: Index()}
        self._read: dict[Topic, set[Topic]] = {}
        self._reading: set[Topic] = set()

    def of(self, kind: Kind[W]) -> dict[str, W | Unreadable]:
        return self._objects.get(kind, {})

    def replace(self, kind: Kind[W], objects: Iterable[W | Unreadable]) -> None:
        listed = {one.key: one for one in objects}
        for key in self._objects.setdefault(kind, {}).keys() - listed.keys():
            self.put(kind, key, None)
        for key, one in listed.items():
            self.put(kind, key, one)

    def put(self, kind: Kind[W], key: str, new: W | Unreadable | None) -> None:
        objects = self._objects.setdefault(kind, {})
        old = objects.pop(key, None)
        if new is not None:
            objects[key] = new
        if new == old:
            return
        if isinstance(new, Pod) and rejection_of(new):
            self.rejected.append(new)
        before, after = set(_entries(old)), set(_entries(new))
        for entry in before ^ after:
            self._file(*entry, key, entry in after)
        self._touch((kind.plural, key))
        self.dirty.setdefault(kind, {})[key] = None

    def catch_up(self) -> None:
        """Call before `dirty` is read."""

    @contextmanager
    def translating(self, kind: Kind[Any], key: str) -> Iterator[None]:
        """What is asked within the block is what this object's translation now rests on."""
        self._reading = set()
        try:
            yield
        finally:
            before = self._read.pop((kind.plural, key), set())
            for topic in before ^ self._reading:
                self._readers[kind].file(topic, key, topic in self._reading)
            if self._reading:
                self._read[kind.plural, key], self._reading = self._reading, set()

    def find(self, kind: Kind[W], key: str) -> W | None:
        self._reading.add((kind.plural, key))
        found = self.of(kind).get(key)
        if isinstance(found, Unreadable):
            raise ValueError(f"the {kind.name} {key} cannot be read: {found.cause}")
        return found

    def knows(self, kind: Kind[Object]) -> bool:
        return kind in self._objects

    def closed_budgets(self, pod: Pod) -> Iterator[Budget]:
        namespace, labels = pod.metadata.namespace, pod.metadata.labels
        for names in self._under((_BUDGET_LABELS, namespace)):
            matched = {name: labels[name] for name in names.split() if name in labels}
            keys = self._under(_budgets_matching(namespace, matched))
            yield from filter(None, (self.find(BUDGETS, key) for key in keys))

    def has_migration_target(self, machine: str) -> bool:
        return bool(self._under((_TARGETS, machine)))

    def limited_drivers(self) -> Iterable[str]:
        return self._under((_LIMITS, ""))

    def _under(self, topic: Topic) -> list[str]:
        self._reading.add(topic)
        return sorted(self._words.get(topic, ()))

    def _file(self, topic: Topic, word: str, key: str, present: bool) -> None:
        words = self._words.pop(topic, Index())
        before = len(words)
        words.file(word, key, present)
        if words:
            self._words[topic] = words
        if len(words) != before:
            self._touch(topic)

    def _touch(self, topic: Topic) -> None:
        for kind, readers in self._readers.items():
            self.dirty[kind].update(dict.fromkeys(sorted(readers.of(topic))))


def _budgets_matching(namespace: str, labels: Mapping[str, str]) -> Topic:
    return _CLOSED_BUDGETS, f"{namespace} {sorted(labels.items())}"


def _entries(one: Object | None) -> Iterator[tuple[Topic, str]]:
    """The words that an object puts under the headings."""
    if isinstance(one, Pod):
        if neon.is_migration_target(one) and takes_room(one) and (machine := neon.machine_of(one)):
            yield (_TARGETS, machine), one.key
    elif isinstance(one, Budget) and eviction.is_closed(one) and one.spec.selector is not None:
        namespace, labels = one.metadata.namespace, one.spec.selector.match_labels
        yield (_BUDGET_LABELS, namespace), " ".join(sorted(labels))
        yield _budgets_matching(namespace, labels), one.key
    elif isinstance(one, CsiNode):
        yield from (((_LIMITS, ""), driver) for driver in attach_limits(one))
