"""A cluster's objects, and which translations rest on which of them.

Whatever a translation asks through `Surroundings` is noted, so that a change to a claim, a namespace or a
budget has just the pods that read it translated again.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from dunnage.engine.model.indexes import Index
from dunnage.platforms.kubernetes.kinds import BUDGETS, NODES, PODS, SERVICES, Kind
from dunnage.platforms.kubernetes.translate import neon
from dunnage.platforms.kubernetes.translate.pods import rejection_of, takes_room
from dunnage.platforms.kubernetes.translate.volumes import attach_limits, claims_of
from dunnage.platforms.kubernetes.wire import Budget, CsiNode, Object, Pod, Quota, Service, Unreadable
from dunnage.runtime.base.tasks import now

W = TypeVar("W", bound=Object)
A = TypeVar("A")
# A kind's plural and an object's key, one of the headings below and a key under it, a question, or a moment.
Topic = Hashable

_TARGETS, _LIMITS, _QUOTAS, _USERS = "migration targets", "attach limits", "quotas", "users of claims"
# A Service or budget is filed by the labels that it matches, so that a pod need not look at them all.
_SELECTORS, _LABELS = "selectors", "labels of selectors"


class _Question(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Hashable, ...]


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
        self._read: dict[Hashable, set[Topic]] = {}
        self._reading: set[Topic] = set()
        # The questions that some translation rests on, those that read each topic, and those to ask again.
        self._answers: dict[_Question, Any] = {}
        self._askers: dict[Topic, set[_Question]] = {}
        self._doubtful: dict[_Question, None] = {}
        self._alarms: set[datetime] = set()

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
        """Add to `dirty` whatever rests on an answer that has changed, or on a moment that has come."""
        present = now()
        for moment in sorted(moment for moment in self._alarms if moment <= present):
            self._alarms.remove(moment)
            self._touch(moment)
        doubtful, self._doubtful = self._doubtful, {}
        for question in doubtful:
            if question in self._answers and self._answers[question] != self._answer(question):
                self._touch(question)

    @contextmanager
    def translating(self, kind: Kind[Any], key: str) -> Iterator[None]:
        """What is asked within the block is what this object's translation now rests on."""
        with self._noting((kind.plural, key), lambda topic, read: self._file_reader(kind, key, topic, read)):
            yield

    def ask(self, question: Callable[..., A], *arguments: Hashable) -> A:
        asked = _Question(question, arguments)
        answer: A = self._answers[asked] if asked in self._answers else self._answer(asked)
        self._reading.add(asked)
        return answer

    def is_before(self, moment: datetime) -> bool:
        if moment <= now():
            return False
        self._alarms.add(moment)
        self._reading.add(moment)
        return True

    def find_readable(self, kind: Kind[W], key: str) -> W | None:
        self._reading.add((kind.plural, key))
        found = self.of(kind).get(key)
        return None if isinstance(found, Unreadable) else found

    def find(self, kind: Kind[W], key: str) -> W | None:
        self._reading.add((kind.plural, key))
        found = self.of(kind).get(key)
        if isinstance(found, Unreadable):
            raise ValueError(f"the {kind.name} {key} cannot be read: {found.cause}")
        return found

    def knows(self, kind: Kind[Object]) -> bool:
        return kind in self._objects

    def selecting(self, kind: Kind[Object], pod: Pod) -> Iterator[str]:
        namespace, labels = pod.metadata.namespace, pod.metadata.labels
        for names in self._under((_LABELS, kind.plural, namespace)):
            keys = names.split()
            if all(name in labels for name in keys):
                yield from self._under(_matching(kind, namespace, {name: labels[name] for name in keys}))

    def quotas(self, namespace: str) -> Iterable[str]:
        return self._under((_QUOTAS, namespace))

    def is_shared(self, claim: str) -> bool:
        return self.ask(Store._has_several_users, claim)

    def _has_several_users(self, claim: str) -> bool:
        self._reading.add((_USERS, claim))
        return len(self._words.get((_USERS, claim), ())) > 1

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
        self._doubtful.update(dict.fromkeys(self._askers.get(topic, ())))

    @contextmanager
    def _noting(self, reader: Hashable, file: Callable[[Topic, bool], None]) -> Iterator[None]:
        """Call `file` for each topic that the block reads and did not read last time, and the reverse."""
        outer, self._reading = self._reading, set()
        try:
            yield
        finally:
            read, self._reading = self._reading, outer
            for topic in self._read.pop(reader, set()) ^ read:
                file(topic, topic in read)
            if read:
                self._read[reader] = read

    def _answer(self, question: _Question) -> Any:
        with self._noting(question, lambda topic, read: self._file_asker(question, topic, read)):
            answer = self._answers[question] = question.function(self, *question.arguments)
        return answer

    def _file_reader(self, kind: Kind[Any], key: str, topic: Topic, read: bool) -> None:
        self._readers[kind].file(topic, key, read)
        if isinstance(topic, _Question) and not any(topic in readers for readers in self._readers.values()):
            del self._answers[topic]
            for unread in self._read.pop(topic, ()):
                self._file_asker(topic, unread, False)

    def _file_asker(self, question: _Question, topic: Topic, read: bool) -> None:
        askers = self._askers.setdefault(topic, set())
        (askers.add if read else askers.remove)(question)
        if not askers:
            del self._askers[topic]


def _matching(kind: Kind[Any], namespace: str, labels: Mapping[str, str]) -> Topic:
    return _SELECTORS, kind.plural, namespace, *sorted(labels.items())


def _selector(kind: Kind[Any], owner: Object, labels: Mapping[str, str]) -> Iterator[tuple[Topic, str]]:
    yield (_LABELS, kind.plural, owner.metadata.namespace), " ".join(sorted(labels))
    yield _matching(kind, owner.metadata.namespace, labels), owner.key


def _entries(one: Object | None) -> Iterator[tuple[Topic, str]]:
    """The words that an object puts under the headings."""
    if isinstance(one, Pod):
        if neon.is_migration_target(one) and takes_room(one) and (machine := neon.machine_of(one)):
            yield (_TARGETS, machine), one.key
        if one.spec.volumes and takes_room(one):
            yield from (((_USERS, claim), one.key) for claim in claims_of(one))
    elif isinstance(one, Budget) and one.spec.selector is not None:
        yield from _selector(BUDGETS, one, one.spec.selector.match_labels)
    elif isinstance(one, Service) and one.spec.selector:
        yield from _selector(SERVICES, one, one.spec.selector)
    elif isinstance(one, Quota):
        yield (_QUOTAS, one.metadata.namespace), one.key
    elif isinstance(one, CsiNode):
        yield from (((_LIMITS, ""), driver) for driver in attach_limits(one))
