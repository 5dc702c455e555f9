"""Polls Prometheus. Each query is a feed of its own, so one that is slow or failing holds up no other."""

import asyncio
from collections.abc import AsyncIterator

from httpx import AsyncClient

from dunnage.platforms.prometheus.answers import BadQuery, QueryFailed, Series
from dunnage.platforms.prometheus.client import ask, connect
from dunnage.platforms.prometheus.settings import PrometheusSettings, Query
from dunnage.platforms.prometheus.translate import dating_query, translate
from dunnage.runtime.base.tasks import now
from dunnage.runtime.base.telemetry import log
from dunnage.runtime.fleet.ports import Events
from dunnage_schemas.model import Metric


class QueryWatcher:
    def __init__(self, settings: PrometheusSettings, query: Query) -> None:
        self._settings, self._query = settings, query
        # The kinds of trouble that were last logged. None until the first poll.
        self._troubles: frozenset[str] | None = None

    async def watch(self) -> AsyncIterator[Events]:
        clock = asyncio.get_running_loop().time
        while True:
            due = clock() + self._settings.interval.total_seconds()
            if metrics := await self.poll():
                yield metrics
            await asyncio.sleep(max(due - clock(), 0))

    async def poll(self) -> list[Metric]:
        """Run the query once. A failure gives no metrics, so the earlier ones grow old and stop counting."""
        try:
            async with connect(self._settings) as http:
                # Times come first: a scrape between the requests then makes a value look older, not newer.
                times = await self._times(http)
                asked = now()
                values = await ask(http, self._settings, self._query.query)
        except QueryFailed as failure:
            self._report("a Prometheus query failed", {failure.kind: str(failure)})
            return []
        metrics, skipped = translate(self._query, values.series, times, asked, now())
        troubles = {reason: f"{count} series left out: {reason}" for reason, count in skipped.items()}
        if values.warnings:
            troubles["warnings"] = f"Prometheus warns: {values.warnings[0]}"
        if not values.series:
            troubles["empty"] = "no series match"
        self._report("a Prometheus query is incomplete" if troubles else "a Prometheus query works", troubles)
        return metrics

    async def _times(self, http: AsyncClient) -> list[Series] | None:
        if (promql := dating_query(self._query)) is None:
            return None
        try:
            return (await ask(http, self._settings, promql)).series
        except BadQuery as failure:
            if self._query.sampled_at:
                raise QueryFailed("sampledAt is refused", str(failure)) from None
            return None  # the query itself will get a message about the text that the user wrote

    def _report(self, event: str, troubles: dict[str, str]) -> None:
        """Log when the kinds of trouble change, whatever their details do."""
        if self._troubles == frozenset(troubles):
            return
        self._troubles = frozenset(troubles)
        query = self._query
        about = {"prometheus": self._settings.origin, "metric": query.metric, "query": query.query}
        if troubles:
            log.warning(event, cause="; ".join(troubles.values()), **about)
        else:
            log.info(event, **about)
