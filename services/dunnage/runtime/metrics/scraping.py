"""Computes gauges only when they are scraped, so that the work which they describe pays nothing.

A scrape runs in a thread of its own. It starts all readings at once, each on the event loop that owns the
data, and leaves out those that come late. So a fleet that is stuck holds up no other fleet's gauges.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from threading import Lock
from typing import NamedTuple

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from dunnage.runtime.base.telemetry import log

# Prometheus gives a scrape 10 s by default.
_PATIENCE_SECONDS = 5


class Sample(NamedTuple):
    gauge: "Gauge"
    value: float
    labels: Mapping[str, str]


class Gauge(NamedTuple):
    name: str
    help: str

    def __call__(self, value: float, /, **labels: str) -> Sample:
        return Sample(self, value, labels)


Reading = Callable[[], Awaitable[Iterable[Sample]]]

_COMPLETE = Gauge("dunnage_scrape_complete", "0 if some of a fleet's gauges are missing from this scrape.")


async def _made(reading: Reading) -> list[Sample]:
    return list(await reading())


class _Readings(Collector):
    def __init__(self) -> None:
        self._sources: dict[object, tuple[str, Reading, asyncio.AbstractEventLoop]] = {}
        # While it is held, no source's loop can end.
        self._lock = Lock()

    @contextmanager
    def exporting(self, fleet: str, reading: Reading) -> Iterator[None]:
        """For as long as the block runs, every scrape has the reading's samples, with the label `fleet`."""
        with self._lock:
            self._sources[key := object()] = fleet, reading, asyncio.get_running_loop()
        try:
            yield
        finally:
            with self._lock:
                del self._sources[key]

    def collect(self) -> Iterable[GaugeMetricFamily]:
        with self._lock:
            asked = {
                asyncio.run_coroutine_threadsafe(_made(reading), loop): fleet
                for fleet, reading, loop in self._sources.values()
            }
        wait(asked, _PATIENCE_SECONDS)
        # Two threads may report one series, such as whether a server answers. The worse value counts.
        series: dict[Gauge, dict[tuple[tuple[str, str], ...], float]] = {}
        for answer, fleet in asked.items():
            for gauge, value, labels in _samples(answer, fleet):
                values, key = series.setdefault(gauge, {}), (("fleet", fleet), *labels.items())
                values[key] = min(value, values.get(key, value))
        for gauge, values in series.items():
            family = GaugeMetricFamily(*gauge)
            for key, value in values.items():
                family.add_sample(gauge.name, dict(key), value)
            yield family


def _samples(answer: Future[list[Sample]], fleet: str) -> list[Sample]:
    if not answer.done() or answer.cancelled():
        return [_COMPLETE(0)]
    if error := answer.exception():
        log.error("some gauges could not be read", fleet=fleet, exc_info=error)
        return [_COMPLETE(0)]
    return [*answer.result(), _COMPLETE(1)]


_READINGS = _Readings()
REGISTRY.register(_READINGS)
exporting = _READINGS.exporting
