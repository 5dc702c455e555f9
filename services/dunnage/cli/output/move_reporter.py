"""Prints the steps of the moves off some nodes, for a command that waits until those are empty."""

from collections.abc import Iterable

from dunnage.cli.base.terminal import say
from dunnage.engine.rules.mobility import in_order
from dunnage.engine.state import State


class MoveReporter:
    def __init__(self, state: State) -> None:
        """The moves that have already ended are not reported."""
        self._reported = {move.id: move.state for move in state.moves.values() if move.finished_at}

    def report(self, state: State, nodes: Iterable[str]) -> set[str]:
        """Returns the states that it has reported."""
        reported = set[str]()
        for node in nodes:
            left = len(state.accounts.of(node).residents)
            for move in in_order(state.moves[move_id] for move_id in state.moves_by_node.of(node)):
                if move.source == node and self._reported.get(move.id) != move.state:
                    self._reported[move.id] = move.state
                    reported.add(move.state)
                    outcome = ": ".join(filter(None, (move.state, move.detail)))
                    say(f"{move.workload} to {move.to}: {outcome} ({left} left on {node})")
        return reported
