"""Turns Prometheus' series into metrics, none of which looks fresher than its data.

The time on an instant query's result is that of its evaluation, however old the samples behind it are. So a
value is dated by other evidence, and left out if there is none.
"""

import math
from collections import Counter
from collections.abc import Hashable
from datetime import UTC, datetime

from msgspec import ValidationError

from dunnage.engine.rules.metrics import metric_key
from dunnage.platforms.prometheus.answers import Series
from dunnage.platforms.prometheus.settings import Query
from dunnage_schemas.codec import convert
from dunnage_schemas.model import Metric

_NO_AGE = "Prometheus cannot tell the age of a computed value; give the query sampledAt or lookback"


class _Unusable(Exception):
    """Why a series is left out."""


def dating_query(query: Query) -> str | None:
    """Return the PromQL that says when the query's data was sampled, or None if it needs none."""
    if query.lookback:
        return None
    # The line break ends a comment that the query may finish with.
    return query.sampled_at or f"timestamp({query.query}\n)"


def translate(
    query: Query, values: list[Series], times: list[Series] | None, asked: datetime, answered: datetime
) -> tuple[list[Metric], Counter[str]]:
    """Return the highest value for each workload, node or project, and count the series left out by reason.

    `times` answers `dating_query`. `asked` and `answered` bracket the request for `values`, by our clock.
    """
    sampled = None if times is None else _sample_times(query, times)
    worst: dict[str, Metric] = {}
    skipped: Counter[str] = Counter()
    for series in values:
        try:
            about = _about(query, series)
            if series.value is None:
                raise _Unusable("the value is a histogram")
            evaluated, value = series.value[0], _number(series.value[1])
            if not math.isfinite(value):
                raise _Unusable("the value is NaN or infinite")
            # An evaluation that seems to come after its answer shows that Prometheus' clock is ahead of ours.
            ahead = evaluated - asked.timestamp() if evaluated > answered.timestamp() else 0
            at = datetime.fromtimestamp(max(_date(query, series, evaluated, sampled) - ahead, 0), UTC)
            metric = convert({"name": query.metric, "value": value, "at": at, **about}, Metric)
        except (_Unusable, ValidationError) as error:
            skipped[str(error) if isinstance(error, _Unusable) else f"it does not fit a metric: {error}"] += 1
            continue
        key = metric_key(metric.name, **about)
        rival = worst.get(key)
        if rival is None or (value, at) > (rival.value, rival.at):
            worst[key] = metric
    return list(worst.values()), skipped


def _about(query: Query, series: Series) -> dict[str, str]:
    for label in query.labels.values():
        if not series.labels.get(label):
            raise _Unusable(f"there is no label {label!r}")
    return {field: series.labels[label] for field, label in query.labels.items()}


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _identity(query: Query, series: Series) -> Hashable:
    """Return the labels that link a value to its sample time. `timestamp` keeps all but the name."""
    if query.sampled_at:
        return tuple(series.labels.get(label) for label in query.labels.values())
    return frozenset(pair for pair in series.labels.items() if pair[0] != "__name__")


def _sample_times(query: Query, times: list[Series]) -> dict[Hashable, float]:
    """Return the oldest sample time for each identity, or minus infinity if it cannot be believed."""
    oldest: dict[Hashable, float] = {}
    for series in times:
        if series.value:
            evaluated, sampled = series.value[0], _number(series.value[1])
            # For anything but a plain selector, `timestamp` only repeats the time of evaluation.
            told = sampled if 0 < sampled < evaluated - 0.0005 else -math.inf
            identity = _identity(query, series)
            oldest[identity] = min(told, oldest.get(identity, told))
    return oldest


def _date(query: Query, series: Series, evaluated: float, sampled: dict[Hashable, float] | None) -> float:
    if query.lookback:
        return evaluated - query.lookback.total_seconds()
    if sampled is None:
        raise _Unusable(_NO_AGE)
    moment = sampled.get(_identity(query, series))
    if moment is None:
        raise _Unusable("no time was found for it")
    if math.isinf(moment):
        raise _Unusable("sampledAt does not give a past Unix time" if query.sampled_at else _NO_AGE)
    return moment
