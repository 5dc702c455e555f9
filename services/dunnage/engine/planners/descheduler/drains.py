"""Moves everything off the nodes that an operator drains."""

from collections.abc import Iterable, Iterator

from dunnage.engine.planners.descheduler.detector import Candidate, NodeDetector
from dunnage.engine.planners.mover import oldest_first
from dunnage.engine.state import State


class Drained(NodeDetector, frozen=True):
    name = "drain"

    def suspects(self, state: State) -> Iterable[str]:
        return state.nodes_by_drainer.of("operator")

    def detect_on(self, state: State, node: str) -> Iterator[Candidate]:
        if node in state.nodes_by_drainer.of("operator"):
            for workload in oldest_first(state, node):
                yield Candidate(workload, f"{node} is being drained")
