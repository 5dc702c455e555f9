"""Moves workloads away from CPU steal."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from dunnage.engine.planners.descheduler.detector import Candidate, Detector
from dunnage.engine.planners.mover import oldest_first
from dunnage.engine.rules.group_moves import is_to_follow
from dunnage.engine.rules.mobility import history
from dunnage.engine.state import State
from dunnage_schemas.model import Metric
from dunnage_schemas.records import Move


class HighSteal(Detector, frozen=True):
    """A sample moves one workload at most, since it says nothing of how things are after that move."""

    name = "steal"
    # Worst first.
    samples: list[Metric]

    def detect(self, state: State, now: datetime) -> Iterator[Candidate]:
        nodes = (sample.node for sample in self.samples if sample.node and not sample.workload)
        finished: dict[str, list[Move]] = {node: [] for node in nodes}
        for move in state.moves.values() if finished else ():
            if move.finished_at and move.source in finished:
                finished[move.source].append(move)
        for sample in self.samples:
            reason = f"the CPU steal of {sample.workload or sample.node} is {sample.value:g}%"
            if sample.workload:
                workload = state.workloads.get(sample.workload)
                if workload and workload.node and not _outdated(history(state, workload.name), sample, now):
                    yield Candidate(workload, reason)
            elif sample.node:
                active = (move for move in state.active_moves() if move.source == sample.node)
                if _outdated((*finished[sample.node], *active), sample, now):
                    continue
                for workload in oldest_first(state, sample.node):
                    if workload.migratable:
                        yield Candidate(workload, reason)
                        if state.workloads[workload.name].move or is_to_follow(state, workload):
                            break


def _outdated(moves: Iterable[Move], sample: Metric, now: datetime) -> bool:
    effective = (move for move in moves if move.state not in ("failed", "cancelled"))
    return any((move.finished_at or now) >= (sample.at or now) for move in effective)
