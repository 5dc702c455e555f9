"""Filters and weighers run over the columns, with the result cached per shape."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dunnage.engine.columns import EVERY_ROW, Columns, Mask, Rows, Scores
from dunnage.engine.shape import Shape
from dunnage.engine.steps import Filter, Weigher
from dunnage.engine.steps.catalog import CONSTRAINTS, FILTERS, PREFERENCES, WEIGHERS, pipeline_spec
from dunnage.engine.steps.filters import NodeAffinity
from dunnage.engine.steps.own import OwnPipeline

# A row's verdict is PASSED, SPARE, or FIRST_FILTER plus the place of the first filter that refused it.
PASSED, SPARE, FIRST_FILTER = 0, 1, 2
# Totals are rounded to this many places, so that rounding errors do not break ties.
_PLACES = 9
_CACHED_CELLS = 4_000_000


@dataclass(slots=True)
class Ranking:
    """Every row's verdict and score for one shape. It holds until the state next changes."""

    context: tuple[Hashable, ...]
    verdicts: NDArray[np.uint8]
    # Minus infinity for the rows that did not pass.
    totals: Scores
    # Each weigher's share of the totals, for those that have had an opinion.
    parts: dict[str, Scores] = field(default_factory=dict)
    clock: int = -1

    def leave_out(self, rows: Mask) -> None:
        self.verdicts[rows], self.totals[rows] = SPARE, -np.inf


class Pipeline:
    def __init__(self, nodes: Columns, name: str | None = None) -> None:
        """The policy's pipeline, or a named one. The filters of the former apply in either case."""
        policy = nodes.policy
        self.name, self.nodes, self.spec = name or policy.pipeline, nodes, pipeline_spec(policy, name)
        everyone = pipeline_spec(policy).filters
        chosen = (*everyone, *(step for step in self.spec.filters if step not in everyone))
        others: dict[str | None, tuple[Filter, ...]] = {
            other: tuple(map(FILTERS.build, spec.filters))
            for other, spec in policy.pipelines.items()
            if spec.filters and other not in (self.name, policy.pipeline)
        }
        *first, capacity = CONSTRAINTS
        own = [OwnPipeline(others)] if others and name is None else []
        self.filters: tuple[Filter, ...] = (*first, *map(FILTERS.build, chosen), *own, capacity)
        named = {step.name for step in self.spec.weighers}
        steps = (*self.spec.weighers, *(step for step in PREFERENCES if step.name not in named))
        self._weighers = [(WEIGHERS.build(step), step.multiplier) for step in steps if step.multiplier]
        self._squashed = {step.alias or step.name for step in self.spec.weighers if self.spec.squash}
        self._relative = any(weigher.relative for weigher, _ in self._weighers)
        self._rankings: dict[Shape, Ranking] = {}

    def refusal(self, shape: Shape, node: str) -> str | None:
        """Why one node cannot take a shape, if it cannot."""
        self.nodes.refresh()
        if node not in self.nodes.row_of:
            return f"there is no node {node}"
        rows = np.array([self.nodes.row_of[node]])
        for step in self.filters:
            passed = step.passes(self.nodes, shape, rows)
            if passed is not None and not passed[0]:
                causes = step.causes(self.nodes, shape, rows)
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

    def filter_context(self, shape: Shape) -> tuple[Hashable, ...]:
        self.nodes.refresh()
        return tuple([step.context(self.nodes, shape) for step in self.filters])

    def rank(self, shape: Shape) -> Ranking:
        nodes = self.nodes
        context = (*self.filter_context(shape), *[step.context(nodes, shape) for step, _ in self._weighers])
        ranking = self._rankings.pop(shape, None)
        if ranking is None or ranking.context != context or len(ranking.totals) != len(nodes):
            ranking = Ranking(context, np.empty(len(nodes), np.uint8), np.empty(len(nodes)))
            self._evaluate(ranking, shape, EVERY_ROW)
            while len(self._rankings) > min(1024, max(8, _CACHED_CELLS // (len(nodes) + 1))):
                del self._rankings[next(iter(self._rankings))]
        elif ranking.clock != nodes.clock:
            rows = np.flatnonzero(nodes.changed > ranking.clock)
            few = len(rows) * 4 < len(nodes) and not self._relative
            self._evaluate(ranking, shape, rows if few else EVERY_ROW)
        self._rankings[shape] = ranking
        return ranking

    def rank_among(self, shape: Shape, candidates: Mask, *, in_place: bool = False) -> Ranking:
        """A ranking of its own, in which all other rows are spare. `in_place` checks only node affinity."""
        size = len(self.nodes)
        ranking = Ranking((), np.full(size, SPARE, np.uint8), np.full(size, -np.inf))
        self._evaluate(ranking, shape, np.flatnonzero(candidates), NodeAffinity if in_place else Filter)
        return ranking

    def best(self, totals: Scores, lean: float = 0) -> int | None:
        """The row with the highest total, if any passed.

        Ties go to the first name or, with a `lean` between 0 and 1, to the one that far through them.
        """
        top = totals.max(initial=-np.inf)
        if top == -np.inf:
            return None
        tied = np.flatnonzero(totals == top)
        return self.nodes.by_name(tied, int(len(tied) * lean))

    def choose(self, shape: Shape) -> str | None:
        """The best node for a shape, without an explanation."""
        row = self.best(self.rank(shape).totals)
        return None if row is None else self.nodes.name(row)

    def _evaluate(self, ranking: Ranking, shape: Shape, rows: Rows, only: type[Filter] = Filter) -> None:
        nodes = self.nodes
        present = nodes.present[rows]
        verdicts = np.zeros(len(present), np.uint8)
        for place in reversed(range(len(self.filters))):
            step = self.filters[place]
            passed = step.passes(nodes, shape, rows) if isinstance(step, only) else None
            if passed is not None:
                verdicts[~passed] = FIRST_FILTER + place
        verdicts[~present] = SPARE
        totals = np.zeros(len(present))
        for weigher, multiplier in self._weighers:
            scores = self._scores(weigher, shape, rows, verdicts)
            if scores is not None:
                if weigher.name not in ranking.parts:
                    ranking.parts[weigher.name] = np.zeros(len(nodes))
                ranking.parts[weigher.name][rows] = part = scores * multiplier
                totals += part
            elif weigher.name in ranking.parts:
                ranking.parts[weigher.name][rows] = 0
        totals = totals.round(_PLACES)
        if not np.isfinite(totals[verdicts == PASSED]).all():
            raise ValueError(f"a weigher of the pipeline {self.name} gave a score that is not finite")
        totals[verdicts != PASSED] = -np.inf
        ranking.verdicts[rows], ranking.totals[rows], ranking.clock = verdicts, totals, nodes.clock

    def _scores(
        self, weigher: Weigher, shape: Shape, rows: Rows, verdicts: NDArray[np.uint8]
    ) -> Scores | None:
        scores: Scores | None
        if weigher.relative:
            passed, scores = verdicts == PASSED, np.zeros(len(verdicts))
            compared = weigher.scores(self.nodes, shape, np.arange(len(self.nodes))[rows][passed])
            scores[passed] = 0 if compared is None else compared
        elif (scores := weigher.scores(self.nodes, shape, rows)) is None:
            return None
        return np.tanh(scores) if weigher.name in self._squashed else scores
