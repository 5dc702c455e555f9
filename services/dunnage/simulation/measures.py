"""Measures a run from its facts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from math import ceil, inf

import numpy as np

from dunnage.engine.model.amounts import charge, limits
from dunnage.engine.model.indexes import count
from dunnage.engine.state import State
from dunnage.simulation.clock import Clock
from dunnage.simulation.curves import Curve
from dunnage.simulation.results import Result, Series, Waiting
from dunnage_schemas.facts import Fact, MoveFinished
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import PoolRecord, WorkloadRecord


class _Sums:
    """The sum, over time, of the amounts of some named things."""

    def __init__(self, curve: Callable[[], Curve]) -> None:
        self.parts: dict[str, Mapping[str, int]] = {}
        self.curves: dict[str, Curve] = defaultdict(curve)
        self._totals: Counter[str] = Counter()

    def put(self, seconds: float, name: str, amounts: Mapping[str, int] | None) -> None:
        old = self.parts.pop(name, None)
        if amounts is not None:
            self.parts[name] = amounts
        if amounts != old:
            for sign, part in (-1, old), (1, amounts):
                for resource, amount in part.items() if part else ():
                    self._totals[resource] += sign * amount
                    self.curves[resource].set(seconds, self._totals[resource])


class Meter:
    def __init__(self, clock: Clock) -> None:
        self.warming_up = True
        # What each kind of node has offered.
        self.shapes: dict[Resources, None] = {}
        self._clock, self._until = clock, inf
        self._curves: list[Curve] = []
        self._offered, self._charged = _Sums(self._curve), _Sums(self._curve)
        self._nodes, self._busy, self._cost = self._curve(), self._curve(), self._curve()
        self._running, self._waiting, self._moves = self._curve(), self._curve(), self._curve()
        # The node of each reservation and each workload but a daemon, and how many of them each node has.
        self._node_of: dict[tuple[str, str], str] = {}
        self._occupants: dict[str, int] = {}
        self._priced = False
        self._moved = 0
        # For each workload that waits now: since when, and why.
        self._queue: dict[str, tuple[float, str | None]] = {}
        self._waits: list[float] = []
        self._never_ran: list[str] = []

    def read(self, fact: Fact) -> None:
        seconds = self._clock.seconds
        for name, node in fact.changes.nodes.items():
            self._offered.put(seconds, name, limits(node) if node else None)
            if node:
                self.shapes[Resources(self._offered.parts[name])] = None
        for name, workload in fact.changes.workloads.items():
            self._charged.put(seconds, name, charge(workload) if workload and workload.node else None)
            self._occupy(("workloads", name), workload.node if workload and not workload.daemon else None)
            self._track_wait(name, workload, seconds)
        for key, reservation in fact.changes.reservations.items():
            self._occupy(("reservations", key), reservation.node if reservation else None)
        if isinstance(fact, MoveFinished) and fact.outcome == "succeeded":
            self._moved += 1

    def sample(self, state: State) -> None:
        seconds, pools = self._clock.seconds, state.pools.values()
        costs = [
            pool.cost * (len(state.nodes_by_pool.of(pool.name)) + _awaited(pool))
            for pool in pools
            if pool.cost is not None
        ]
        self._priced |= bool(costs)
        self._cost.set(seconds, sum(costs))
        self._nodes.set(seconds, len(state.nodes) + sum(map(_awaited, pools)))
        self._busy.set(seconds, len(self._occupants))
        self._running.set(seconds, len(self._charged.parts))
        self._waiting.set(seconds, len(self._queue))
        self._moves.set(seconds, self._moved)

    def result(self, policy: str, bound: Curve) -> Result:
        """Ends the measuring, where the bound ends."""
        self._until = bound.until
        for curve in self._curves:
            curve.until = bound.until
        for name in list(self._queue):
            self._track_wait(name, None, self._until)
        charged = self._charged.curves
        offered = {name: curve for name, curve in sorted(self._offered.curves.items()) if curve.hours()}
        asked = self._running.hours() + self._waiting.hours()
        return Result(
            policy=policy,
            node_hours=round(self._nodes.hours(), 4),
            busy_node_hours=round(self._busy.hours(), 4),
            bound_node_hours=round(bound.hours(), 4),
            cost=round(self._cost.hours(), 4) if self._priced else None,
            peak_nodes=int(self._nodes.peak()),
            moves=self._moved,
            waiting=self._summed_waits(),
            served=round(self._running.hours() / asked, 6) if asked else 1.0,
            use={name: round(charged[name].hours() / curve.hours(), 4) for name, curve in offered.items()},
            series=Series(
                nodes=_rounded(self._nodes.means()),
                bound=_rounded(bound.means()),
                waiting=_rounded(self._waiting.peaks()),
                moves=_rounded(self._moves.peaks()),
                use={
                    name: _rounded(charged[name].means() / np.maximum(curve.means(), 1))
                    for name, curve in offered.items()
                },
            ),
        )

    def _curve(self) -> Curve:
        self._curves.append(Curve(self._until))
        return self._curves[-1]

    def _occupy(self, key: tuple[str, str], node: str | None) -> None:
        if earlier := self._node_of.pop(key, None):
            count(self._occupants, earlier, -1)
        if node:
            self._node_of[key] = node
            count(self._occupants, node, 1)

    def _track_wait(self, name: str, workload: WorkloadRecord | None, seconds: float) -> None:
        if workload and workload.node is None:
            self._queue[name] = self._queue.get(name, (seconds, None))[0], workload.reason
        elif name in self._queue:
            since, reason = self._queue.pop(name)
            if workload is None:
                self._never_ran.append(f"{name}: {reason}")
            if workload is None or not self.warming_up:
                self._waits.append(seconds - since)

    def _summed_waits(self) -> Waiting:
        waits = sorted(self._waits) or [0.0]
        return Waiting(
            count=len(self._waits),
            mean=round(sum(waits) / len(waits), 3),
            p95=round(waits[ceil(len(waits) * 95 / 100) - 1], 3),
            max=round(waits[-1], 3),
            never_ran=len(self._never_ran),
            example=next(iter(self._never_ran), None),
        )


def _awaited(pool: PoolRecord) -> int:
    return len(pool.launches) + len(pool.unjoined)


def _rounded(values: Iterable[float]) -> list[float]:
    return [round(float(value), 3) for value in values]
