"""A decision with its reasons: the winner's scores, what each filter removed, and the nearest miss."""

from collections.abc import Iterator, Mapping
from math import isfinite

import numpy as np

from dunnage.engine.model.shape import Shape
from dunnage.engine.model.stopwatch import Stopwatch
from dunnage.engine.scoring.node_rows import Mask, Scores
from dunnage.engine.scoring.pipeline import Pipeline
from dunnage.engine.scoring.ranking import Ranking
from dunnage.engine.scoring.steps.filters import Capacity, lacking
from dunnage_schemas.records import Explanation, Filtered, Miss, Ranked

_MAX_REASON = 1000
# This outweighs what starting on an empty node costs a packing score, but not a poor fit or a preference.
_OWN_SHARE = 0.125


def decide(
    pipeline: Pipeline,
    workload: str,
    shape: Shape,
    *,
    own_rows: Mask | None = None,
    excluded: Mapping[str, Mask] = {},
    stopwatch: Stopwatch | None = None,
) -> Explanation:
    """Choose the best node and say why. `excluded` rules out more rows, and its keys give the reasons.

    A scheduler that has replicas gives its `own_rows`, which it packs first so as not to collide with them.
    """
    lap = stopwatch.lap if stopwatch and stopwatch.start() else None
    ranking = pipeline.rank(shape, lap=lap)
    if own_rows is not None:
        part = ranking.parts["own-share"] = own_rows[ranking.rows] * _OWN_SHARE
        ranking.totals = ranking.totals + part
    explanation = explained(pipeline, workload, shape, ranking, excluded)
    if stopwatch:
        stopwatch.stop()
    return explanation


def explained(
    pipeline: Pipeline,
    workload: str,
    shape: Shape,
    ranking: Ranking,
    excluded: Mapping[str, Mask] = {},
) -> Explanation:
    filtered = [Filtered(filter=removal.step.name, removed=removal.removed) for removal in ranking.removals]
    totals, passed = ranking.totals.copy(), len(ranking.rows)
    unsuited = []
    for words, rows in excluded.items():
        hit = rows[ranking.rows]
        if count := int(np.count_nonzero(totals[hit] != -np.inf)):
            totals[hit], passed = -np.inf, passed - count
            unsuited.append(f"{count} {words}")
    if unsuited:
        filtered.append(Filtered(filter="destination", removed=len(ranking.rows) - passed))
    winner, miss = _take_best(pipeline, ranking, totals), _nearest_miss(pipeline, shape, ranking)
    if winner:
        reason = f"{passed} of {ranking.nodes} nodes fit, and {winner.node} scored highest"
    elif shape.blocked:
        reason, miss = shape.blocked, None
    else:
        counts = (f"{count} {text}" for count, text in causes(pipeline, shape, ranking))
        reason = _refusal(ranking.nodes, [*counts, *unsuited], miss)
    return Explanation(
        workload=workload,
        reason=reason,
        pipeline=pipeline.name,
        nodes=ranking.nodes,
        filters=tuple(filtered),
        winner=winner,
        runner_up=_take_best(pipeline, ranking, totals) if passed > 1 else None,
        nearest_miss=miss,
    )


def _take_best(pipeline: Pipeline, ranking: Ranking, totals: Scores) -> Ranked | None:
    place = pipeline.best(ranking, totals)
    if place is None:
        return None
    totals[place] = -np.inf
    return ranked_at(pipeline, ranking, place)


def ranked_at(pipeline: Pipeline, ranking: Ranking, place: int) -> Ranked:
    row = ranking.rows.item(place)
    # These have single precision, and are read as the shortest decimals that stand for them.
    parts = [(name, float(str(part[row]))) for name, part in ranking.cached_parts.items() if part.item(row)]
    parts += [(name, part.item(place)) for name, part in ranking.parts.items()]
    scores = {name: round(float(part), 6) for name, part in sorted(parts) if part}
    if not all(map(isfinite, scores.values())):
        raise pipeline.unusable_score()
    return Ranked(node=pipeline.nodes.name(row), score=round(ranking.totals.item(place), 6), scores=scores)


def _nearest_miss(pipeline: Pipeline, shape: Shape, ranking: Ranking) -> Miss | None:
    """The node that got furthest through the filters and, if it lacks only room, lacks the least."""
    if not ranking.removals:
        return None
    nodes, step, rows = pipeline.nodes, ranking.removals[-1].step, ranking.removals[-1].rows
    if not isinstance(step, Capacity):
        return Miss(node=nodes.name(nodes.by_name(rows)), filter=step.name)
    gaps = ranking.gaps.take(rows)
    row = nodes.by_name(rows[gaps == gaps[gaps.argmin()]])
    return Miss(node=nodes.name(row), filter=step.name, short=lacking(nodes, shape, row))


def causes(pipeline: Pipeline, shape: Shape, ranking: Ranking) -> Iterator[tuple[int, str]]:
    """How many nodes were refused for each cause."""
    for removal in ranking.removals:
        for text, hit in removal.step.causes(pipeline.nodes, shape, removal.rows):
            if count := removal.removed if hit is None else int(np.count_nonzero(hit)):
                yield count, text


def _refusal(nodes: int, causes: list[str], miss: Miss | None) -> str:
    if not nodes:
        return "the fleet has no nodes"
    reason = f"0 of {nodes} nodes fit: {', '.join(causes)}"[:_MAX_REASON]
    return f"{reason}; the nearest, {miss.node}, lacks {miss.short}" if miss and miss.short else reason
