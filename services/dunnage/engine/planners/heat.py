"""How much of each node is really in use, from its last samples and all that has moved since they were taken.

A sample says nothing of a move that ended after it, and a rate goes on showing the past for a while. So for
the policy's `after` a move counts twice if need be, in whichever way leads to fewer moves: an arrival is
added to its destination's sample, and a departure is taken from its source's. Amounts are in base units.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from statistics import median_low

import numpy as np

from dunnage.engine.model.amounts import is_leaving, size_in
from dunnage.engine.model.policies import measured_resource
from dunnage.engine.rules.metrics import metric_key
from dunnage.engine.scoring.node_rows import Mask, Scores
from dunnage.engine.state import State
from dunnage_schemas.policy import Balance
from dunnage_schemas.records import MetricRecord, Move, NodeRecord, WorkloadRecord
from dunnage_schemas.reservations import Occupant

# A node that is within so many points of the mark may only be hovering, and has to stay above it for longer.
MARGIN, _LONGER = 5, 3


def _least(sample: MetricRecord) -> float:
    """A value that no single spike has raised."""
    return max(min(sample.value, median_low((sample.value, *sample.earlier))), 0)


def _most(sample: MetricRecord) -> float:
    return max(sample.value, *sample.earlier, 0)


class _Rows:
    """What is known of each row. It is kept from pass to pass, and renewed for the rows that change."""

    def __init__(self, size: int) -> None:
        self.generations = np.full(size, -1, np.int64)
        self.room, self.size, self.sampled_at = np.zeros(size), np.zeros(size), np.zeros(size)
        # These rows depend on workloads' samples too, which do not count as a change to a row.
        self.unsettled = np.zeros(size, np.bool_)


class Heat:
    """An instance serves one pass, and follows the moves that are planned or simulated in it."""

    def __init__(self, state: State, balance: Balance, now: datetime) -> None:
        self._state, self.balance, self._now = state, balance, now
        self._resource = measured_resource(balance)
        self._at_first = state.workloads.copy()
        self._rows: _Rows | None = None

    def _of_node(self, node: str) -> MetricRecord | None:
        return self._state.metrics.get(metric_key(self.balance.metric, node=node))

    def _of_workload(self, workload: str) -> MetricRecord | None:
        return self._state.metrics.get(metric_key(self.balance.metric, workload=workload))

    def _is_fresh(self, sample: MetricRecord) -> bool:
        return sample.at is not None and self._now - sample.at <= self.balance.max_age

    def _use(self, workload: Occupant, percent: float) -> int:
        requested: int = workload.requests.get(self._resource, 0)
        return round(requested * percent / 100)

    def points(self, node: NodeRecord, percent: float) -> int:
        return round(size_in(node, self._resource) * percent / 100)

    def relief(self, workload: WorkloadRecord) -> int | None:
        """What a workload's leaving would take off its node, if it has a fresh sample."""
        sample = self._of_workload(workload.name)
        return self._use(workload, _least(sample)) if sample and self._is_fresh(sample) else None

    def burden(self, workload: Occupant) -> int:
        """What a workload may add to a node. Without a sample that is all that it requests."""
        sample = self._of_workload(workload.name)
        return self._use(workload, _most(sample) if sample else 100)

    def above_the_mark(self) -> list[NodeRecord]:
        """The nodes whose last sample is above the mark, highest first."""
        state, above = self._state, self.balance.above
        values = state.columns.metrics.get((self.balance.metric, None), {})
        ranked = sorted((-value, name) for name, value in values.items() if value > above)
        return [state.nodes[name] for _, name in ranked if name in state.nodes]

    def why_not_hot(self, node: NodeRecord) -> str | None:
        """Why a sample above the mark is no reason to act, if it is not."""
        sample = self._of_node(node.name)
        assert sample is not None
        if not size_in(node, self._resource):
            return f"it has no {self._resource}; set balance.resource to what the metric is about"
        if sample.at is None or not self._is_fresh(sample):
            return f"its last sample is older than {self.balance.max_age}"
        needed = self.balance.after * (1 if _least(sample) > self.balance.above + MARGIN else _LONGER)
        return "that may yet be noise" if sample.at - (sample.above_since or sample.at) < needed else None

    def excess(self, node: NodeRecord) -> int:
        """How much has yet to leave a hot node, beyond what its sample may not show to have left."""
        state, sample = self._state, self._of_node(node.name)
        assert sample is not None
        excess = self.points(node, _least(sample) - self.balance.above)
        for workload in state.residents(node.name):
            if is_leaving(workload) or state.reservation("companion", workload.name):
                excess -= self.burden(workload)
        for move, workload in self._recent_moves(node.name, sample):
            if move.source == node.name:
                excess -= self.burden(workload)
            elif _postdates(move, sample):
                excess += self.relief(workload) or 0
        # A move by replacement takes its workload away before it ends.
        for move in map(state.moves.__getitem__, state.moves_by_node.of(node.name)):
            if move.source == node.name and move.state == "running":
                old = state.workloads.get(move.workload)
                holder = state.reservation("move", move.holder) or state.workloads.get(move.holder)
                excess -= self.burden(holder) if holder and not (old and old.node == node.name) else 0
        return excess

    def _recent_moves(self, node: str, sample: MetricRecord) -> Iterator[tuple[Move, WorkloadRecord]]:
        """The moves to and from a node that have succeeded, and that its sample may not show in full."""
        state = self._state
        for move in map(state.moves.__getitem__, state.moves_by_node.of(node)):
            ended = move.finished_at if move.state == "succeeded" else None
            is_recent = ended and sample.at and sample.at - ended <= self.balance.after
            if is_recent and (workload := state.workloads.get(move.holder)):
                yield move, workload

    def room(self) -> Scores:
        """What each row can take before it is above the mark. It is infinite where there is no sample."""
        return self._renewed().room

    def comfortable_for(self, burden: int) -> Mask:
        """The rows that would still be well below the mark."""
        rows = self._renewed()
        return rows.room - burden >= rows.size * MARGIN / 100

    def unmeasured(self) -> Mask:
        """The rows that have no fresh sample."""
        return self._renewed().sampled_at < self._now.timestamp() - self.balance.max_age.total_seconds()

    def heated_by(self, workloads: Sequence[WorkloadRecord], *, with_margin: bool) -> Mask | None:
        """The rows that these workloads would take above the mark, or `with_margin` close to it."""
        if not (burden := sum(map(self.burden, workloads))):
            return None
        return ~self.comfortable_for(burden) if with_margin else self.room() < burden

    def _renewed(self) -> _Rows:
        nodes = self._state.columns
        rows = nodes.kept(("heat", self.balance), lambda: _Rows(len(nodes)))
        if rows is not self._rows:
            rows.generations[rows.unsettled], self._rows = -1, rows
        for row in np.flatnonzero(rows.generations != nodes.row_generations).tolist():
            node = nodes.nodes[row]
            sample = self._of_node(node.name) if node else None
            if node and sample and sample.at and (size := size_in(node, self._resource)):
                changes = list(self._changes_since(node.name, sample))
                room = self.points(node, self.balance.above - _most(sample)) - sum(changes)
                rows.room[row], rows.size[row], rows.sampled_at[row] = room, size, sample.at.timestamp()
                rows.unsettled[row] = bool(changes)
            else:
                rows.room[row], rows.sampled_at[row], rows.unsettled[row] = np.inf, -np.inf, False
        rows.generations[:] = nodes.row_generations
        return rows

    def _changes_since(self, node: str, sample: MetricRecord) -> Iterator[int]:
        """What may have come to a node since its sample or is on its way, less what has surely left."""
        state, counted = self._state, set[str]()
        for move, workload in self._recent_moves(node, sample):
            if move.to == node:
                counted.add(workload.name)
                yield self.burden(workload)
            elif _postdates(move, sample) and (own := self._of_workload(workload.name)):
                yield -self._use(workload, _least(own))
        for key in state.accounts.of(node).reservations:
            if state.reservations[key].purpose in ("move", "companion"):
                yield self.burden(state.reservations[key])
        for workload in state.residents(node):
            if workload.name not in counted and self._is_new(workload, sample):
                yield self.burden(workload)

    def _is_new(self, workload: WorkloadRecord, sample: MetricRecord) -> bool:
        """Whether a workload has come to its node since the sample, by a placement or in a simulation."""
        first = self._at_first.get(workload.name)
        if first is None or first.node != workload.node or workload.state == "placed":
            return True
        if sample.at is None or sample.at - workload.arrived_at > self.balance.after:
            return False
        # One that was first seen on its node has no explanation, and may have run there for long.
        return workload.name in self._state.explanations or (
            workload.arrived_at > sample.at and self._of_workload(workload.name) is None
        )


def _postdates(move: Move, sample: MetricRecord) -> bool:
    return bool(move.finished_at and sample.at and move.finished_at >= sample.at)
