"""Times a scheduler's decisions, and the steps of one in every so many."""

from time import perf_counter

from dunnage.runtime.base.telemetry import DECISIONS, STEPS

_SAMPLE_EVERY = 64
# A policy may give its steps any names. Further ones are counted together.
_MAX_STEPS = 64


class DecisionTimer:
    """A `Stopwatch` that feeds the metrics."""

    def __init__(self, fleet: str) -> None:
        self._fleet, self._decisions = fleet, DECISIONS.labels(fleet)
        self._count, self._began, self._lapped = 0, 0.0, 0.0
        self._laps: list[tuple[str, float]] = []
        self._named: set[str] = set()

    def start(self) -> bool:
        self._count += 1
        self._began = self._lapped = perf_counter()
        return self._count % _SAMPLE_EVERY == 1

    def lap(self, step: str | None) -> None:
        before, self._lapped = self._lapped, perf_counter()
        if step is not None:
            self._laps.append((step, self._lapped - before))

    def stop(self) -> None:
        self._decisions.observe(perf_counter() - self._began)
        while self._laps:
            step, seconds = self._laps.pop()
            if len(self._named) < _MAX_STEPS:
                self._named.add(step)
            STEPS.labels(self._fleet, step if step in self._named else "other").observe(seconds)
