"""Keeps the newest sample of each metric."""

from datetime import datetime

from msgspec.structs import replace

from dunnage.engine.rules import Facts
from dunnage.engine.state import State
from dunnage_schemas.codec import encode
from dunnage_schemas.facts import Changes, MetricRecorded
from dunnage_schemas.model import Metric


def metric_key(
    name: str, *, node: str | None = None, workload: str | None = None, project: str | None = None
) -> str:
    """A metric is about its workload if it names one, or else about its node and project."""
    return encode((name, workload) if workload else (name, node, project)).decode()


def record_metric(state: State, metric: Metric, at: datetime, now: datetime) -> Facts:
    key = metric_key(metric.name, node=metric.node, workload=metric.workload, project=metric.project)
    at = min(metric.at or at, now)
    old, metric = state.metrics.get(key), replace(metric, at=at)
    if old is None or old.at is None or (at >= old.at and metric != old):
        yield MetricRecorded(changes=Changes(metrics={key: metric}))
