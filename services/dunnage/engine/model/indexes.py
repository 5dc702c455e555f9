"""An index and counters. None keeps an empty entry, so an undone change leaves no trace."""

from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
L = TypeVar("L", bound=Hashable)
# Amounts of resources under each key.
AmountsBy = dict[K, dict[str, int]]
_NO_NAMES: frozenset[str] = frozenset()


class Index(dict[K, set[str]], Generic[K]):
    """Names by key. A key with no names is absent, and reads as empty."""

    def of(self, key: K) -> set[str] | frozenset[str]:
        return self.get(key, _NO_NAMES)

    def set_member(self, key: K | None, name: str, present: bool) -> None:
        """Add a name under a key if it is `present`, or else remove it. A key of None is ignored."""
        if key is None:
            return
        if present:
            self.setdefault(key, set()).add(name)
        elif key in self:
            self[key].discard(name)
            if not self[key]:
                del self[key]


def count(counts: dict[K, int], key: K, change: int) -> None:
    if total := counts.get(key, 0) + change:
        counts[key] = total
    else:
        counts.pop(key, None)


def count_all(table: dict[K, dict[L, int]], key: K, amounts: Mapping[L, int], sign: int) -> None:
    counts = table.setdefault(key, {})
    for name, amount in amounts.items():
        count(counts, name, sign * amount)
    if not counts:
        del table[key]
