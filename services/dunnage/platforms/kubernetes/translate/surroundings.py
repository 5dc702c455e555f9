"""What the translation of a pod or node may ask about the rest of its cluster."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

from dunnage.platforms.kubernetes.kinds import Kind
from dunnage.platforms.kubernetes.wire import Budget, Object, Pod

W = TypeVar("W", bound=Object)


class Surroundings(Protocol):
    def find(self, kind: Kind[W], key: str) -> W | None:
        """Raises `ValueError` if the object is there and cannot be read."""

    def knows(self, kind: Kind[Object]) -> bool:
        """Whether the kind was listed at all."""

    def closed_budgets(self, pod: Pod) -> Iterable[Budget]:
        """The disruption budgets that need all their pods, and whose `matchLabels` this pod has."""

    def has_migration_target(self, machine: str) -> bool:
        """Whether a pod has been made for a VirtualMachine to migrate to."""

    def limited_drivers(self) -> Iterable[str]:
        """The storage drivers whose volumes some node can attach only so many of."""
