"""Moves everything off the nodes that an operator drains, to as many destinations as the budget needs."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime

from dunnage.engine.planners.descheduler.detector import Candidate, Detector
from dunnage.engine.planners.drain_simulation import largest_first
from dunnage.engine.planners.mover import Mover
from dunnage.engine.scoring.steps.catalog import PREFERENCES
from dunnage.engine.state import State
from dunnage_schemas.proposals import PlanMove

# The weighers that speak for a workload or a node. The others only pack or spread, which is not worth a wait.
_WISHES = frozenset(step.name for step in PREFERENCES) - {"pack-left"}
# A smaller loss in their scores is within the range of the pipeline's own.
_WORTH_WAITING_FOR = 1.0


class Drained(Detector, frozen=True):
    """Names the largest workloads first, so that small ones do not break up the room that they need."""

    name = "drain"
    # By default, all the nodes that an operator drains.
    nodes: tuple[str, ...] = ()

    def detect(self, state: State, now: datetime) -> Iterator[Candidate]:
        for node in self.nodes or sorted(state.nodes_by_drainer.of("operator")):
            for workload in largest_first(state, state.nodes[node]):
                yield Candidate(workload, f"{node} is being drained")


def past_busy_nodes(mover: Mover, best: PlanMove) -> PlanMove:
    """If a move's destination has used its budget, the move to another node that suits the workload too."""
    state = mover.state
    moving = Counter(node for move in state.active_moves() for node in (move.source, move.to))
    busy = [node for node, count in moving.items() if count >= state.policy.moves.per_node]
    if best.to not in busy:
        return best
    idle = {"that are busy with other moves": ~state.columns.named(busy)}
    other = mover.proposal(state.workloads[best.workload], best.cause, best.reason, {}, idle)
    return best if isinstance(other, str) or _wished(best) - _wished(other) >= _WORTH_WAITING_FOR else other


def _wished(move: PlanMove) -> float:
    scores = move.explanation.winner.scores if move.explanation and move.explanation.winner else {}
    return sum(score for name, score in scores.items() if name in _WISHES)
