"""Runs a pipeline's filters and weighers over the columns. Every node is considered each time."""

from collections.abc import Hashable
from math import isnan
from typing import get_args

import numpy as np

from dunnage.engine.model.policies import TENANT_FILTERS, distinct
from dunnage.engine.model.shape import Shape
from dunnage.engine.model.stopwatch import Lap
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import EVERY_ROW, Mask, RowNumbers, Rows, Scores
from dunnage.engine.scoring.ranking import Ranking, Removal
from dunnage.engine.scoring.score_cache import PLACES, CacheEntry, ScoreCache, Weighted
from dunnage.engine.scoring.steps import Basis, Filter, optional
from dunnage.engine.scoring.steps.catalog import CONSTRAINTS, FILTERS, PREFERENCES, WEIGHERS, pipeline_spec
from dunnage.engine.scoring.steps.filters import NodeAffinity
from dunnage.engine.scoring.steps.own import OwnPipeline

# The filters, other than capacity, that may pass a node once some of its workloads are gone.
_ABOUT_NEIGHBOURS = frozenset({"groups", "ports", "peer-affinity", "spread", "claims", "failover"})


class Pipeline:
    def __init__(self, nodes: Columns, name: str | None = None) -> None:
        """Build the policy's pipeline, or a named one, which also gets that one's filters and the fences."""
        policy = nodes.policy
        self.name, self.nodes, self.spec = name or policy.pipeline, nodes, pipeline_spec(policy, name)
        chosen = distinct((*pipeline_spec(policy).filters, *self.spec.filters, *policy.fences))
        others: dict[str | None, tuple[Filter, ...]] = {
            other: further
            for other, spec in policy.pipelines.items()
            if (further := tuple(FILTERS.build(step) for step in spec.filters if step not in chosen))
        }
        self.fences = [
            FILTERS.build(step) for step in chosen if step.name in TENANT_FILTERS or step in policy.fences
        ]
        *first, capacity = CONSTRAINTS
        own = [OwnPipeline(others)] if others and name is None else []
        self.filters: tuple[Filter, ...] = (*first, *map(FILTERS.build, chosen), *own, capacity)
        built_in = (*map(type, CONSTRAINTS), *optional.BUILT_IN, OwnPipeline)
        # A plug-in's filter may judge a node by anything, so no count can stand in for running it.
        self.has_plugins = not all(
            isinstance(step, built_in) for steps in (self.filters, *others.values()) for step in steps
        )
        named = {step.name for step in self.spec.weighers}
        steps = (*self.spec.weighers, *(step for step in PREFERENCES if step.name not in named))
        self.weighers = [
            Weighted(WEIGHERS.build(step), step.multiplier, self.spec.squash and step.name in named)
            for step in steps
            if step.multiplier
        ]
        self._is_local = all(step.is_local() for step in self.filters)
        self._contexts = [step.context for step in self.filters if step.has_context()]
        self._yielding = [weigher for weigher in self.weighers if weigher.step.yielding]
        summed = [weigher for weigher in self.weighers if not weigher.step.yielding]
        self._uncached = [entry for entry in summed if entry.step.relative or not entry.step.cached_by]
        self._caches = []
        for basis in get_args(Basis):
            filters = {place: step for place, step in enumerate(self.filters) if step.cached_by == basis}
            weighers = [each for each in summed if each.step.cached_by == basis and not each.step.relative]
            if filters or weighers:
                self._caches.append(ScoreCache(nodes, basis, filters, weighers))

    def refusal(self, shape: Shape, node: str) -> str | None:
        """Why one node cannot take a shape, if it cannot."""
        nodes = self.nodes
        nodes.refresh()
        if node not in nodes.row_of:
            return f"there is no node {node}"
        rows = np.array([nodes.row_of[node]])
        for step in self.filters:
            passed = step.passes(nodes, shape, rows)
            if passed is not None and not passed[0]:
                causes = step.causes(nodes, shape, rows)
                return f"{node} is " + " and ".join(text for text, hit in causes if hit is None or hit[0])
        return None

    def fitting(self, shape: Shape, rows: Rows = EVERY_ROW) -> Mask:
        """Which of the rows pass every filter. Nothing is scored or cached."""
        self.nodes.refresh()
        fits = self.nodes.present[rows]
        for step in reversed(self.filters):
            passed = step.passes(self.nodes, shape, rows)
            if passed is not None and not (fits := fits & passed).any():
                break
        return fits

    def suitable(self, shape: Shape) -> tuple[Mask, Mask]:
        """The rows that could take a shape without their workloads, and those that lack nothing but room."""
        self.nodes.refresh()
        alone, suitable, sure = shape._replace(alone=True), self.nodes.present, self.nodes.present
        for step in self.filters:
            if (passed := step.passes(self.nodes, alone, EVERY_ROW)) is not None:
                sure = sure & passed
                suitable = suitable if step.name in _ABOUT_NEIGHBOURS else suitable & passed
        return suitable, sure

    def any_fitting(self, shape: Shape) -> str | None:
        """Some node that passes every filter, if there is one."""
        fits = self.fitting(shape)
        return self.nodes.name(int(fits.argmax())) if fits.any() else None

    def filter_context(self, shape: Shape) -> Hashable:
        """While this stays equal, a node that was refused can pass only if its own row has changed."""
        self.nodes.refresh()
        if not self._is_local:
            return object()
        return self, *[context(self.nodes, shape) for context in self._contexts]

    def rank(
        self,
        shape: Shape,
        among: Mask | None = None,
        *,
        in_place: bool = False,
        rivals: Mask | None = None,
        lap: Lap | None = None,
    ) -> Ranking:
        """Rank every node, or those `among` some. `in_place` checks only node affinity.

        Weighers that compare nodes also see those `rivals` that pass the filters.
        """
        nodes = self.nodes
        nodes.refresh()
        if lap:
            lap(None)
        entries = [entry for cache in self._caches if (entry := cache.of(shape, lap))]
        masks = self._masks(shape, entries, NodeAffinity if in_place else None, lap)
        passed = suited = nodes.present if among is None else among
        left = considered = len(nodes.row_of) if among is None else int(np.count_nonzero(among))
        removals = []
        for step, mask in masks:
            suited, after = passed, passed & mask
            if removed := left - int(np.count_nonzero(after)):
                removals.append(Removal(step, removed, passed, after))
                passed, left = after, left - removed
        rows = passed.nonzero()[0]
        if rivals is None:
            parts = self._uncached_parts(shape, rows, lap)
        else:
            compared = np.logical_and.reduce([rivals, *(mask for _, mask in masks)]).nonzero()[0]
            parts = self._uncached_parts(shape, compared, lap)
            parts = {name: part[passed[compared]] for name, part in parts.items()}
        cached_parts = {name: part for entry in entries for name, part in entry.parts.items()}
        totals, gaps = self._totals(entries, parts, rows), entries[0].gaps
        assert gaps is not None
        for weigher in self._yielding if len(rows) else ():
            if (part := weigher.yielding_part(nodes, shape, rows, totals)) is not None:
                parts[weigher.step.name], totals = part, (totals + part).round(PLACES)
            if lap:
                lap(weigher.step.name)
        return Ranking(considered, removals, passed, suited, rows, totals, cached_parts, parts, gaps)

    def best(self, ranking: Ranking, totals: Scores) -> int | None:
        """The place in a ranking of the highest total above minus infinity. Ties go to the first name."""
        if not len(totals) or (top := totals[totals.argmax()]) == -np.inf:
            return None
        if isnan(top):
            raise self.unusable_score()
        tied = (totals == top).nonzero()[0]
        return int(tied[self.nodes.place_by_name(ranking.rows[tied])])

    def unusable_score(self) -> ValueError:
        return ValueError(f"a weigher of the pipeline {self.name} gave a score that is NaN or beyond ±3e38")

    def choose(self, shape: Shape, among: Mask | None = None) -> str | None:
        """The best node for a shape, without an explanation."""
        ranking = self.rank(shape, among)
        place = self.best(ranking, ranking.totals)
        return None if place is None else self.nodes.name(ranking.rows[place])

    def _masks(
        self, shape: Shape, entries: list[CacheEntry], only: type[Filter] | None, lap: Lap | None
    ) -> list[tuple[Filter, Mask]]:
        cached = {place: mask for entry in entries for place, mask in entry.passes.items()}
        masks = []
        for place, step in enumerate(self.filters):
            if only is None or isinstance(step, only):
                mask = cached.get(place) if step.cached_by else step.passes(self.nodes, shape, EVERY_ROW)
                if mask is not None:
                    masks.append((step, mask))
                if lap and not step.cached_by:
                    lap(step.name)
        return masks

    def _uncached_parts(self, shape: Shape, rows: RowNumbers, lap: Lap | None) -> dict[str, Scores]:
        if lap:
            lap(None)
        parts = {}
        for weigher in self._uncached:
            if (part := weigher.part(self.nodes, shape, rows)) is not None:
                parts[weigher.step.name] = part
            if lap:
                lap(weigher.step.name)
        return parts

    def _totals(self, entries: list[CacheEntry], parts: dict[str, Scores], rows: RowNumbers) -> Scores:
        by_size = entries[0].totals
        totals = np.zeros(len(rows)) if by_size is None else by_size.take(rows)
        others = [entry.totals.take(rows) for entry in entries[1:] if entry.totals is not None]
        if others := [*others, *parts.values()]:
            totals = np.round(sum(others, totals), PLACES)
            if not np.isfinite(totals).all():
                raise self.unusable_score()
        return totals
