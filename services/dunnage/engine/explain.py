"""A decision with its reasons: the winner's scores, what each filter removed, and the nearest miss."""

from collections.abc import Iterator, Mapping

import numpy as np

from dunnage.engine.columns import Mask, Scores
from dunnage.engine.pipeline import FIRST_FILTER, PASSED, SPARE, Pipeline, Ranking
from dunnage.engine.shape import Shape
from dunnage.engine.steps.filters import Capacity, shortfalls
from dunnage_schemas.quantities import MAX_AMOUNT, Resources
from dunnage_schemas.records import Explanation, Filtered, Miss, Ranked

_MAX_REASON = 1000


def decide(
    pipeline: Pipeline, workload: str, shape: Shape, *, lean: float = 0, shunned: Mapping[str, Mask] = {}
) -> Explanation:
    """Choose the best node and say why. A move's `shunned` rows are under words that follow a count."""
    return explained(pipeline, workload, shape, pipeline.rank(shape), lean, shunned)


def explained(
    pipeline: Pipeline,
    workload: str,
    shape: Shape,
    ranking: Ranking,
    lean: float = 0,
    shunned: Mapping[str, Mask] = {},
) -> Explanation:
    counts = np.bincount(ranking.verdicts, minlength=FIRST_FILTER + len(pipeline.filters)).tolist()
    removed = zip(pipeline.filters, counts[FIRST_FILTER:], strict=True)
    filtered = [Filtered(filter=step.name, removed=count) for step, count in removed if count]
    totals, passed = ranking.totals.copy(), counts[PASSED]
    unsuited = []
    for words, rows in shunned.items():
        if count := int(np.isfinite(totals[rows]).sum()):
            totals[rows], passed = -np.inf, passed - count
            unsuited.append(f"{count} {words}")
    if unsuited:
        filtered.append(Filtered(filter="destination", removed=counts[PASSED] - passed))
    winner = _take_best(pipeline, ranking, totals, lean)
    miss = _nearest_miss(pipeline, shape, ranking, counts)
    nodes = len(ranking.verdicts) - counts[SPARE]
    if winner:
        reason = f"{passed} of {nodes} nodes fit, and {winner.node} scored highest"
    elif shape.blocked:
        reason, miss = shape.blocked, None
    else:
        reason = _refusal(nodes, [*_causes(pipeline, shape, ranking, counts), *unsuited], miss)
    return Explanation(
        workload=workload,
        reason=reason,
        pipeline=pipeline.name,
        nodes=nodes,
        filters=tuple(filtered),
        winner=winner,
        runner_up=_take_best(pipeline, ranking, totals, 0) if passed > 1 else None,
        nearest_miss=miss,
    )


def _take_best(pipeline: Pipeline, ranking: Ranking, totals: Scores, lean: float) -> Ranked | None:
    row = pipeline.best(totals, lean)
    if row is None:
        return None
    totals[row] = -np.inf
    return standing(pipeline, ranking, row)


def standing(pipeline: Pipeline, ranking: Ranking, row: int) -> Ranked:
    parts = {name: round(float(part[row]), 6) for name, part in sorted(ranking.parts.items()) if part[row]}
    return Ranked(node=pipeline.nodes.name(row), score=round(float(ranking.totals[row]), 6), scores=parts)


def _nearest_miss(pipeline: Pipeline, shape: Shape, ranking: Ranking, counts: list[int]) -> Miss | None:
    """The node that got furthest through the filters and, if it lacks only room, lacks the least."""
    verdict = next((v for v in reversed(range(FIRST_FILTER, len(counts))) if counts[v]), None)
    if verdict is None:
        return None
    nodes, step = pipeline.nodes, pipeline.filters[verdict - FIRST_FILTER]
    rows = np.flatnonzero(ranking.verdicts == verdict)
    if not isinstance(step, Capacity):
        return Miss(node=nodes.name(nodes.by_name(rows)), filter=step.name)
    lacking = shortfalls(nodes, shape, rows)
    distance = np.zeros(len(rows))
    for name, short in lacking.items():
        distance += np.maximum(short, 0) / shape.charge[name]
        # A node with none of a resource is further off than any that has some.
        distance += (nodes.resource(name).limit[rows] == 0) * len(lacking)
    row = nodes.by_name(rows[distance == distance.min()])
    place = rows.searchsorted(row)
    missing = {
        name: min(int(short[place]), MAX_AMOUNT) for name, short in lacking.items() if short[place] > 0
    }
    return Miss(node=nodes.name(row), filter=step.name, short=Resources(missing))


def _causes(pipeline: Pipeline, shape: Shape, ranking: Ranking, counts: list[int]) -> Iterator[str]:
    for verdict, step in enumerate(pipeline.filters, FIRST_FILTER):
        if counts[verdict]:
            for text, hit in step.causes(pipeline.nodes, shape, np.flatnonzero(ranking.verdicts == verdict)):
                if count := counts[verdict] if hit is None else int(hit.sum()):
                    yield f"{count} {text}"


def _refusal(nodes: int, causes: list[str], miss: Miss | None) -> str:
    if not nodes:
        return "the fleet has no nodes"
    reason = f"0 of {nodes} nodes fit: {', '.join(causes)}"[:_MAX_REASON]
    return f"{reason}; the nearest, {miss.node}, lacks {miss.short}" if miss and miss.short else reason
