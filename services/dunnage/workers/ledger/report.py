"""What the leading ledger tells operators: gauges of the fleet, and counts and lines for each batch."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import get_args

from dunnage.engine.rules.evictions import OPERATOR_DRAINS
from dunnage.runtime.base import log_context
from dunnage.runtime.base.telemetry import DEAD_LETTERS, EVICTIONS, FACTS, MOVES_FINISHED, log
from dunnage.runtime.fleet.handles import Fleet
from dunnage.runtime.metrics import gauges, worker_metrics
from dunnage.runtime.metrics.scraping import Sample, exporting
from dunnage.runtime.store.mirror import Mirror
from dunnage.workers.ledger.batch import Batch
from dunnage_schemas.codec import decode
from dunnage_schemas.facts import Event, MoveFinished, WorkloadEvicted
from dunnage_schemas.records import Outcome


@contextmanager
def reporting(fleet: Fleet, mirror: Mirror) -> Iterator[None]:
    async def of_state() -> Iterable[Sample]:
        return gauges.of_fleet(mirror.state, fleet.clock.now()) if mirror.state.revision else ()

    # A counter that first appears at 1 shows no increase.
    DEAD_LETTERS.labels(fleet.name)
    for outcome in get_args(Outcome):
        MOVES_FINISHED.labels(fleet.name, outcome)
    for cause in "preemption", "drain", "gang":
        EVICTIONS.labels(fleet.name, cause)
    of_ledger = partial(worker_metrics.of_ledger, fleet, mirror)
    with exporting(fleet.name, of_state), exporting(fleet.name, of_ledger):
        yield


def report(fleet: str, batch: Batch) -> None:
    counts = Counter(entry.type for entry in batch.entries)
    for event_type, count in counts.items():
        FACTS.labels(fleet, event_type).inc(count)
    for entry in batch.entries if MoveFinished.TYPE in counts else ():
        if entry.type == MoveFinished.TYPE:
            MOVES_FINISHED.labels(fleet, decode(entry.payload, Event[MoveFinished]).data.outcome).inc()
    for entry in batch.entries if WorkloadEvicted.TYPE in counts else ():
        if entry.type == WorkloadEvicted.TYPE:
            fact = decode(entry.payload, Event[WorkloadEvicted]).data
            otherwise = "drain" if fact.reason.startswith(OPERATOR_DRAINS) else "gang"
            EVICTIONS.labels(fleet, "preemption" if fact.taker else otherwise).inc()
    for message, why in batch.dead:
        DEAD_LETTERS.labels(fleet).inc()
        log.warning("an event went to the dead letters", cause=why[:500], **log_context.of_message(message))
    for message, reason in batch.refused:
        log.info("a request was refused", cause=reason[:500], **log_context.of_message(message))
