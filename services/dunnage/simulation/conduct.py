"""Works out from a log how the real fleet behaved: which workers acted, at what pace, and how moves failed.

The log has no modes, but it shows what they led to. A worker keeps a mode until the log shows the other, and
had its first mode from the start.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from operator import itemgetter

from dunnage.engine.rules.mobility import AFFINITY
from dunnage.engine.state import State
from dunnage_schemas import facts
from dunnage_schemas.proposals import Note, PlanMove
from dunnage_schemas.records import DEAD_NODE

# The mode that allows a move of each cause. None means any mode, and other causes are the descheduler's.
_MODE_OF_CAUSE = {
    DEAD_NODE: "evacuation",
    "scale-down": "autoscaler",
    **dict.fromkeys(("operator", "drain", AFFINITY)),
}
PACED = ("scheduler", "descheduler", "autoscaler", "packleft")
# A worker's name, and whether it is seen to act or to observe.
_Sign = tuple[str | None, bool]


class Conduct:
    def __init__(self, state: State) -> None:
        self._changes: dict[str, list[tuple[float, bool]]] = {}
        self._add(_opening_signs(state), 0)
        # When each worker logged something. A worker rests after a costly pass, so its pace is uneven.
        self.passes = defaultdict[str, list[float]](list)
        self._outcomes = Counter[str]()

    @property
    def failure_share(self) -> float:
        """The share of the moves that failed, of those that were not cancelled."""
        failed = self._outcomes["failed"]
        return failed / max(failed + self._outcomes["succeeded"], 1)

    def read(self, fact: facts.Fact, seconds: float) -> None:
        self._add(signs := list(_signs(fact)), seconds)
        workers = {key.partition("/")[0] for key in fact.changes.notes} | {worker for worker, _ in signs}
        for worker in PACED:
            if worker in workers and seconds not in self.passes[worker][-1:]:
                self.passes[worker].append(seconds)
        if isinstance(fact, facts.MoveFinished):
            self._outcomes[fact.outcome] += 1

    def acts(self, worker: str, seconds: float) -> bool:
        """A worker that left no sign was off or had nothing to do, so it does not act."""
        changes = self._changes.get(worker, [(0, False)])
        return changes[max(bisect_right(changes, seconds, key=itemgetter(0)) - 1, 0)][1]

    def _add(self, signs: Iterable[_Sign], seconds: float) -> None:
        for worker, acts in signs:
            changes = self._changes.setdefault(worker, []) if worker else None
            if changes is not None and not (changes and changes[-1][1] == acts):
                changes.append((seconds, acts))


def _observer(note: Note) -> str:
    is_restart = isinstance(note.proposed, PlanMove) and note.proposed.cause == DEAD_NODE
    return "evacuation" if is_restart else note.worker


def _opening_signs(state: State) -> Iterator[_Sign]:
    """The ratios come last, since a run starts without them and has to set them again."""
    yield from ((_observer(note), False) for note in state.notes.values() if note.proposed)
    if any(node.marks for node in state.nodes.values()):
        yield "packleft", True
    if any(node.overcommit_before for node in state.nodes.values()):
        yield "overcommit", True


def _signs(fact: facts.Fact) -> Iterator[_Sign]:
    yield from ((_observer(note), False) for note in fact.changes.notes.values() if note and note.proposed)
    match fact:
        case facts.MovePlanned() if move := fact.changes.moves.get(fact.id):
            yield _MODE_OF_CAUSE.get(move.cause, "descheduler"), True
        case facts.WorkloadPlaced() | facts.WorkloadUnschedulable() | facts.WorkloadGranted():
            yield "scheduler", True
        case facts.NodeClosed():
            yield fact.by, True
        case facts.PoolResized():
            yield "autoscaler", True
        case facts.NodeOvercommitted():
            yield "overcommit", True
        case facts.NodeMarked():
            yield "packleft", True
