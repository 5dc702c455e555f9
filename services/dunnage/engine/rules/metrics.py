"""Keeps the newest sample of each metric."""

from datetime import datetime

from msgspec.structs import asdict, replace

from dunnage.engine.rules import Facts
from dunnage.engine.state import State
from dunnage_schemas.base import as_reported
from dunnage_schemas.codec import encode
from dunnage_schemas.facts import Changes, MetricRecorded
from dunnage_schemas.model import Metric
from dunnage_schemas.policy import Balance
from dunnage_schemas.records import MetricRecord

# With so many values before the newest, a median ignores a single spike.
_EARLIER = 2


def metric_key(
    name: str, *, node: str | None = None, workload: str | None = None, project: str | None = None
) -> str:
    """A metric is about its workload if it names one, or else about its node and project."""
    return encode((name, workload) if workload else (name, node, project)).decode()


def record_metric(state: State, metric: Metric, at: datetime, now: datetime) -> Facts:
    key = metric_key(metric.name, node=metric.node, workload=metric.workload, project=metric.project)
    at, old = min(metric.at or at, now), state.metrics.get(key)
    metric = replace(as_reported(metric, Metric), at=at)
    if old is None or old.at is None or (at >= old.at and metric != as_reported(old, Metric)):
        record = _with_past(MetricRecord(**asdict(metric)), old, state.policy.balance)
        yield MetricRecorded(changes=Changes(metrics={key: record}))


def _with_past(new: MetricRecord, old: MetricRecord | None, balance: Balance | None) -> MetricRecord:
    """Keep what tells lasting use from noise. A gap in the samples starts that anew."""
    if balance is None or new.name != balance.metric or not balance.after:
        return new
    since = new.at
    if old and old.at and new.at and new.at - old.at <= balance.max_age:
        earlier = (old.value, *old.earlier)[:_EARLIER] if new.at > old.at else old.earlier
        new = replace(new, earlier=earlier)
        # The mark may have been raised since the older sample, and its clock may have been ahead.
        if old.above_since and old.value > balance.above:
            since = min(old.above_since, old.at)
    return replace(new, above_since=since) if new.value > balance.above and not new.workload else new
