"""Caches filter and score results for each workload size. Only the rows that changed are recomputed.

A fleet has far fewer sizes than shapes, so the costly steps, which read only the size, are shared by all
workloads of one size whatever their labels and constraints.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from dunnage.engine.model.shape import Shape
from dunnage.engine.model.stopwatch import Lap
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import EVERY_ROW, Mask, Rows, Scores
from dunnage.engine.scoring.steps import Basis, Filter, Weigher
from dunnage.engine.scoring.steps.filters import Capacity, gaps

# Totals are rounded to this many places, so that rounding errors do not break ties.
PLACES = 9
# The most rows times entries in a cache. A cell takes about 30 bytes.
_CACHED_CELLS = 10_000_000
# What each basis caches by. A shape whose key is None is of no concern to those steps.
_KEYS: dict[Basis, Callable[[Shape], Hashable]] = {
    "size": attrgetter("charge", "migratable", "alone", "is_spread", "urgent"),
    "group": attrgetter("group"),
    "shape": lambda shape: shape,
}


class Weighted(NamedTuple):
    """A weigher as a pipeline uses it."""

    step: Weigher
    multiplier: float
    squashed: bool

    def part(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        if (scores := self.step.scores(nodes, shape, rows)) is None:
            return None
        # A plug-in may give a mask or small counts, whose sums would overflow.
        scores = np.asarray(scores, np.float64)
        scores = np.tanh(scores) if self.squashed else scores
        return scores if self.multiplier == 1 else scores * self.multiplier

    def yielding_part(self, nodes: Columns, shape: Shape, rows: Rows, totals: Scores) -> Scores | None:
        """The part of a weigher that scores in levels, given the other weighers' totals on these rows.

        The contenders are the rows within one multiplier of the best total. Their best level scores 1, as
        does any better one, and each level below it scores 1 less.
        """
        if (levels := self.step.scores(nodes, shape, rows)) is None:
            return None
        levels, step = levels if self.multiplier > 0 else -levels, abs(self.multiplier)
        contenders = levels[totals > totals.max() - step + 10**-PLACES / 2]
        part: Scores = (np.minimum(levels - (contenders if len(contenders) else levels).max(), 0) + 1) * step
        return part


@dataclass(slots=True)
class CacheEntry:
    """The results for one key, valid until the state changes. Steps that returned None are left out."""

    context: list[Hashable]
    size: int
    generation: int = -1
    # By the filter's place in the pipeline.
    passes: dict[int, Mask] = field(default_factory=dict)
    parts: dict[str, Scores] = field(default_factory=dict)
    # The rounded sum of the parts.
    totals: Scores | None = None
    # How far each row is from having the room, if the capacity filter is among the steps.
    gaps: Scores | None = None


class ScoreCache:
    def __init__(
        self, nodes: Columns, basis: Basis, filters: dict[int, Filter], weighers: list[Weighted]
    ) -> None:
        self._nodes, self._key, self._filters, self._weighers = nodes, _KEYS[basis], filters, weighers
        steps = (*filters.values(), *(weigher.step for weigher in weighers))
        self._contexts = [step.context for step in steps if step.has_context()]
        # Least recently used first.
        self._entries: dict[Hashable, CacheEntry] = {}

    def of(self, shape: Shape, lap: Lap | None) -> CacheEntry | None:
        if (key := self._key(shape)) is None:
            return None
        nodes = self._nodes
        context = [context(nodes, shape) for context in self._contexts]
        entry = self._entries.pop(key, None)
        if entry is None or entry.context != context or entry.size != len(nodes):
            self._fill(entry := CacheEntry(context, len(nodes)), shape, EVERY_ROW, lap)
            while len(self._entries) > min(1024, max(8, _CACHED_CELLS // (len(nodes) + 1))):
                del self._entries[next(iter(self._entries))]
        elif entry.generation != nodes.generation:
            rows = (nodes.row_generations > entry.generation).nonzero()[0]
            self._fill(entry, shape, rows if len(rows) * 4 < entry.size else EVERY_ROW, lap)
        self._entries[key] = entry
        return entry

    def _fill(self, entry: CacheEntry, shape: Shape, rows: Rows, lap: Lap | None) -> None:
        nodes, size = self._nodes, entry.size
        for place, step in self._filters.items():
            passed: Mask | None
            if isinstance(step, Capacity):
                entry.gaps = np.empty(size, np.float32) if entry.gaps is None else entry.gaps
                entry.gaps[rows] = gap = gaps(nodes, shape, rows)
                passed = gap == 0
            else:
                passed = step.passes(nodes, shape, rows)
            if passed is not None and place not in entry.passes:
                entry.passes[place] = np.ones(size, np.bool_)
            if place in entry.passes:
                entry.passes[place][rows] = True if passed is None else passed
            if lap:
                lap(step.name)
        total = None
        for weighted in self._weighers:
            name, part = weighted.step.name, weighted.part(nodes, shape, rows)
            if part is not None:
                total = part if total is None else total + part
                if name not in entry.parts:
                    entry.parts[name] = np.zeros(size, np.float32)
            if name in entry.parts:
                entry.parts[name][rows] = 0 if part is None else part
            if lap:
                lap(name)
        if entry.parts:
            entry.totals = np.zeros(size) if entry.totals is None else entry.totals
            entry.totals[rows] = 0 if total is None else total.round(PLACES)
        entry.generation = nodes.generation
