"""Moves everything off the nodes that an operator drains."""

from collections.abc import Iterator
from datetime import datetime

from dunnage.engine.planners.descheduler.detector import Candidate, Detector
from dunnage.engine.planners.mover import oldest_first
from dunnage.engine.state import State


class Drained(Detector, frozen=True):
    name = "drain"

    def detect(self, state: State, now: datetime) -> Iterator[Candidate]:
        for node in sorted(state.nodes_by_drainer.of("operator")):
            for workload in oldest_first(state, node):
                yield Candidate(workload, f"{node} is being drained")
