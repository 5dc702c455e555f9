"""Shortens a list of moves, so that a workload goes straight to the node on which it ends up.

The moves are replayed in their order, and a workload waits on its node until the turn of its last move. If
another move needs its room sooner, it goes to its last node at once, or failing that makes the stopover.
"""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from dunnage.engine.rules.mobility import URGENT, why_unfit
from dunnage.engine.rules.moves import simulate_move
from dunnage.engine.state import State
from dunnage_schemas.proposals import PlanMove


def without_stopovers(state: State, moves: Sequence[PlanMove]) -> list[PlanMove]:
    """Returns moves with the same result. `state` is in a speculation, and as it was before the moves."""
    last = {move.workload: move for move in moves}
    replay = _Replay(state, last)
    for move in moves:
        replay.put_off(move)
        if move is last[move.workload] and not replay.carry_out(move.workload):
            return list(moves)
    return replay.done


def _joined(first: PlanMove, last: PlanMove) -> PlanMove:
    return replace(last, source=first.source, reason=first.reason, cause=first.cause)


class _Replay:
    def __init__(self, state: State, last: Mapping[str, PlanMove]) -> None:
        self._state, self._last = state, last
        self.done: list[PlanMove] = []
        # For each workload that lags, the one move that brings it to where the original moves have it now.
        self._due: dict[str, PlanMove] = {}
        # The workloads that have reached their last node, some of them ahead of their turn.
        self._arrived: set[str] = set()

    def put_off(self, move: PlanMove) -> None:
        if move.workload not in self._arrived:
            self._due[move.workload] = _joined(self._due.get(move.workload, move), move)

    def carry_out(self, workload: str) -> bool:
        """Makes a workload's last move, after those that it needs. Returns whether that was possible."""
        while move := self._due.get(workload):
            if not (possible := next(filter(self._is_possible, self._choices(move)), None)):
                return False
            self._make(possible)
        return True

    def _choices(self, move: PlanMove) -> Iterator[PlanMove]:
        """The move itself, and then those that may clear its way, beginning on its destination."""
        yield move
        for other in sorted(self._due.values(), key=lambda other: other.source != move.to):
            yield from (_joined(other, self._last[other.workload]), other)

    def _make(self, move: PlanMove) -> None:
        del self._due[move.workload]
        if move.to == self._last[move.workload].to:
            self._arrived.add(move.workload)
        if move.source != move.to:
            self.done.append(move)
        if self._state.workloads[move.workload].node != move.to:
            simulate_move(self._state, move)

    def _is_possible(self, move: PlanMove) -> bool:
        """Its companions are judged with it, so their own moves find them there already."""
        state = self._state
        members = [state.workloads[name] for name in (move.workload, *move.companions)]
        if members[0].node == move.to:
            return True
        with state.speculation():
            for companion in members[1:]:
                state.put("workloads", companion.name, None)
            for member in members:
                state.put("workloads", member.name, member)
                if why_unfit(state, member, move.to, soft=move.cause not in URGENT):
                    return False
                simulate_move(state, replace(move, workload=member.name, companions=()))
        return True
