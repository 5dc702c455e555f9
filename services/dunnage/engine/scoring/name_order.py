"""The order of the rows by their nodes' names, kept up as nodes come and go."""

from bisect import bisect_left
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

# More new names than this are sorted with the rest, and not inserted one by one.
_FEW = 32


class NameOrder:
    def __init__(self, row_of: Mapping[str, int], size: int) -> None:
        self._row_of = row_of
        # `_places` gives each row's place in `_names`, which is sorted and lacks only the `_new`.
        self._places = np.zeros(size, np.int64)
        self._names: list[str] = []
        self._new: set[str] = set()

    def add(self, name: str) -> None:
        self._new.add(name)

    def remove(self, name: str) -> None:
        if name in self._new:
            self._new.remove(name)
        else:
            place = bisect_left(self._names, name)
            del self._names[place]
            self._places -= self._places > place

    def places(self, rows: NDArray[np.intp]) -> NDArray[np.int64]:
        if self._new:
            self._take_in()
        return self._places.take(rows)

    def _take_in(self) -> None:
        if len(self._new) > _FEW:
            self._names = sorted(self._row_of)
            self._places[[self._row_of[name] for name in self._names]] = np.arange(len(self._names))
        else:
            for name in self._new:
                place = bisect_left(self._names, name)
                self._names.insert(place, name)
                self._places += self._places >= place
                self._places[self._row_of[name]] = place
        self._new.clear()
