"""Emptying a node to save cost: close it, move everything away, and reopen it if that stops being possible.

A node is closed only after a simulated drain has found every workload a destination. Destinations are in use
already or cost nothing, so each node emptied lowers the count of nodes in use, and the process ends. A search
among many nodes at once decides which go first, and keeps each drain out of the room that the next ones need.
Every other node in use gets a note. Its words have no counts, so that it stands while its cause does.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from dunnage.engine.planners import Obstacles
from dunnage.engine.planners.drain_search import DrainSearch
from dunnage.engine.planners.drain_simulation import DrainSimulation, largest_first, reach_of
from dunnage.engine.planners.mover import Mover, age_of, oldest_first
from dunnage.engine.planners.removable import being_replaced, costs, kept, why_kept, why_stay
from dunnage.engine.planners.repacking import Destinations
from dunnage.engine.rules.disruption_budget import service_is_moving
from dunnage.engine.rules.maintenance import is_under_way
from dunnage.engine.rules.mobility import why_pinned
from dunnage.engine.rules.moves import simulate_move
from dunnage.engine.scoring.node_rows import Mask
from dunnage.engine.scoring.steps.weighers import pack_penalty
from dunnage.engine.state import State
from dunnage_schemas.proposals import Action, Close, PlanMove, Reopen
from dunnage_schemas.records import Drain, Drainer, NodeRecord

CONSOLIDATORS: tuple[Drainer, ...] = ("descheduler", "autoscaler")
_LATER = "other moves come first"
# After this many searches that close no node, a pass tries the remaining nodes one by one.
_FRUITLESS_SEARCHES = 2


def closed_by(state: State, by: Drainer) -> list[NodeRecord]:
    nodes = (state.nodes[name] for name in sorted(state.nodes_by_drainer.of(by)))
    return [node for node in nodes if not node.removing]


def being_emptied(state: State) -> list[NodeRecord]:
    """The nodes that are closed to save cost."""
    return [node for by in CONSOLIDATORS for node in closed_by(state, by)]


def reopen_all(state: State, by: Drainer) -> list[Action]:
    """Reopen the nodes that a worker had closed, for when it no longer acts."""
    return [Reopen(node=node.name, by=by, reason=f"the {by} no longer acts") for node in closed_by(state, by)]


def least_needed_first(state: State, among: Mask) -> list[NodeRecord]:
    """Sorts by highest cost, then by whether pack-left is emptying a node, fewest workloads and least use."""
    nodes, rows = state.columns, np.flatnonzero(among)
    penalty = nodes.of_nodes("pack-left", pack_penalty, rows)
    keys = -costs(state)[rows], -penalty, nodes.population[rows], nodes.use()[rows], nodes.name_order(rows)
    return [state.nodes[nodes.name(row)] for row in rows[np.lexsort(keys[::-1])].tolist()]


class Memory:
    """What a worker keeps from one pass to the next. A restart loses it, and the search is then repeated."""

    def __init__(self) -> None:
        # Why each node was last passed over, until it is tried again. Only the notes use this.
        self.reasons: dict[str, str] = {}
        # The cheaper node that a closed node is being emptied onto.
        self.successors: dict[str, str] = {}
        # The source and the destination that were last found for each workload.
        self._routes: dict[str, tuple[str | None, str]] = {}

    def advice(self, state: State) -> Destinations:
        """The destinations of the workloads that have yet to move."""
        return {
            name: to
            for name, (source, to) in self._routes.items()
            if (workload := state.workloads.get(name)) and workload.node == source
            if not workload.move and to in state.nodes
        }

    def advise(self, state: State, destinations: Destinations) -> None:
        self._routes = {name: (state.workloads[name].node, to) for name, to in destinations.items()}


class Consolidation:
    """Closes, empties and reopens nodes for one pass of one worker."""

    def __init__(self, mover: Mover, by: Drainer, cause: str, memory: Memory) -> None:
        self._mover, self._state = mover, mover.state
        self._by, self._cause, self._memory = by, cause, memory
        self.drains = DrainSimulation(mover, cause)
        # What `_why_hopeless` said of a node, by the state's generation.
        self._screened: dict[tuple[str, int], str | None] = {}

    @property
    def successors(self) -> set[str]:
        """The cheaper nodes that closed ones are being emptied onto."""
        return set(self._memory.successors.values())

    def resume(self) -> Iterator[NodeRecord]:
        """Plan the next moves off the nodes that this worker has closed, and give those that are empty."""
        state, closed, known = self._state, closed_by(self._state, self._by), self._memory.successors
        self._memory.successors = {node.name: known[node.name] for node in closed if node.name in known}
        for node in closed:
            moves = self._why_give_up(node) or self.drains.why_held_up(node) or self._moves_left(node)
            if isinstance(moves, str):
                self.reopen(node, moves)
            elif state.accounts.of(node.name).empty:
                yield node
            else:
                self._carry_out(moves)

    def _moves_left(self, node: NodeRecord) -> list[PlanMove] | str:
        """The moves that finish a drain. If the earlier destinations no longer do, it searches anew."""
        state, successor = self._state, self._memory.successors.get(node.name)
        moves = self.drains.moves([node], self._memory.advice(state), successor)
        search = DrainSearch(state, {})
        if isinstance(moves, str) and search.add(node, self.drains.destinations(node, successor)):
            return self.drains.moves([node], search.best().destinations, successor)
        return moves

    def reopen(self, node: NodeRecord, reason: str) -> None:
        self._attempt(Reopen(node=node.name, by=self._by, reason=reason))

    def begin(self, among: Mask) -> None:
        """Start on as many of these nodes as the budget allows, and say why each of the others stays."""
        state, now = self._state, self._mover.now
        nodes = state.columns
        if not (among := among & (nodes.population > 0) & ~nodes.drained()).any():
            return
        notes: Obstacles = {}
        for reason, rows in kept(state, now, occupied=True):
            notes.update(
                _note(name, why_kept(state.nodes[name]) or reason) for name in nodes.names(among & rows)
            )
            among = among & ~rows
        self._close_some(among & (nodes.population <= nodes.movable))
        later, reasons = "the fleet is paused" if state.status.paused else _LATER, self._memory.reasons
        for name in nodes.names(among & ~state.columns.drained()):
            notes.update([_note(name, _why_pinned_down(state, name) or reasons.get(name, later))])
        for name in reasons.keys() - state.accounts.keys():
            del reasons[name]
        self._mover.plan.obstacles = notes | self._mover.plan.obstacles

    def _close_some(self, among: Mask) -> None:
        """Close nodes one by one, but none while another has moves left to plan, whose room it might take."""
        if not among.any() or self.is_blocked():
            return
        candidates, searches = iter(least_needed_first(self._state, among)), _FRUITLESS_SEARCHES
        while batch := self._next_batch(candidates) if searches else list(candidates):
            planned = len(self._mover.plan.actions)
            for node in batch:
                if self._close_if_possible(node) and self.is_blocked():
                    return
            if searches and len(self._mover.plan.actions) == planned:
                searches -= 1

    def _next_batch(self, candidates: Iterator[NodeRecord]) -> list[NodeRecord]:
        """Take some candidates and search among them. The nodes that the search has chosen come first."""
        state = self._state
        search, others = DrainSearch(state, self._memory.advice(state)), []
        for node in candidates:
            if self._why_hopeless(node) or not search.add(node, self.drains.destinations(node)):
                # It still gets its turn, since one move can make another possible, as with affinity.
                others.append(node)
            elif search.is_full:
                break
        if not search.nodes:
            return others
        packing = search.best()
        self._memory.advise(state, packing.destinations)
        return [*sorted(search.nodes, key=lambda node: node.name not in packing.emptied), *others]

    def _why_hopeless(self, node: NodeRecord) -> str | None:
        """Why an open node cannot be emptied now, as far as that shows without a simulated drain."""
        key = node.name, self._state.generation()
        if key not in self._screened:
            self._screened[key] = self._screen(node)
        return self._screened[key]

    def _screen(self, node: NodeRecord) -> str | None:
        state, mover, reach = self._state, self._mover, reach_of(self._state, node)
        if obstacle := why_stay(state, node, mover.now) or self.drains.why_busy(node):
            return obstacle
        if mover.room.is_short(node.name, oldest_first(state, node.name), soft=True, reach=reach):
            return "its workloads do not all fit on the other nodes in use"
        if obstacle := self.drains.why_held_up(node):
            return obstacle
        if mover.room.only_beside_devices(largest := largest_first(state, node)[0], reach):
            return f"{largest.name} cannot leave: it fits at most on nodes whose free devices need the room"
        return None

    def _close_if_possible(self, node: NodeRecord) -> bool:
        moves = self._why_hopeless(node) or self.drains.moves([node], self._memory.advice(self._state))
        if isinstance(moves, str):
            self._memory.reasons[node.name] = moves
            return False
        return self.close([node], moves, "its workloads fit on other nodes")

    def close(
        self, nodes: Sequence[NodeRecord], moves: list[PlanMove], reason: str, successor: str | None = None
    ) -> bool:
        """Close nodes, and begin the moves of their simulated drain."""
        for node in nodes:
            if not self._attempt(Close(node=node.name, drain=Drain(by=self._by, reason=reason))):
                return False
            self._memory.reasons.pop(node.name, None)
            if successor:
                self._memory.successors[node.name] = successor
        self._carry_out(moves)
        return True

    def simulate_drains_under_way(self) -> None:
        """Show the closed nodes' remaining moves as if they were over. The state must be in a speculation."""
        state = self._state
        if draining := [node for node in being_emptied(state) if oldest_first(state, node.name)]:
            moves = self.drains.moves(draining, self._memory.advice(state))
            for move in () if isinstance(moves, str) else moves:
                simulate_move(state, move)

    def why_needed(self, node: NodeRecord) -> str | None:
        """Why waiting workloads, headroom or failover cannot do without an empty node, if so.

        The moves of a replacement may yet drive the headroom onto it, so it stays until those are known.
        """
        state = self._state
        if state.policy.headroom and being_replaced(state, self._mover.now):
            return "its room may be needed for headroom"
        if not (state.backlog or state.policy.headroom or state.accounts.of(node.name).standby):
            return None
        return moves if isinstance(moves := self.drains.moves([node], {}), str) else None

    def _attempt(self, action: Action) -> bool:
        return self._mover.plan.attempt(self._state, action, self._mover.now)

    def _why_give_up(self, node: NodeRecord) -> str | None:
        if self._state.status.paused:
            return "the fleet was paused"
        if self._state.braked:
            return "removals are held"
        if node.name in self._state.turns and is_under_way(self._state):
            return "it is part of a rolling maintenance"
        if node.keep or not self._state.policy.consolidate:
            return "it is no longer to be emptied"
        return None

    def is_blocked(self) -> bool:
        """Whether no further node may be chosen for now. A replacement counts on the free room too."""
        return self.is_busy() or bool(being_replaced(self._state, self._mover.now))

    def is_busy(self) -> bool:
        """Whether no move can begin, or a closed node has moves left to plan."""
        state = self._state
        if state.status.paused or self._mover.budget_is_used:
            return True
        return any(oldest_first(state, node.name) for node in being_emptied(state))

    def _carry_out(self, moves: list[PlanMove]) -> None:
        """Plan the moves, unless one of them is held up by anything but a move in its own service."""
        state, mover = self._state, self._mover
        self._memory.advise(state, self._memory.advice(state) | {move.workload: move.to for move in moves})
        free = [move for move in moves if not service_is_moving(state, state.workloads[move.workload])]
        if any(mover.why_not_now(state.workloads[move.workload], self._cause) for move in free):
            return
        for move in free:
            if not (service_is_moving(state, state.workloads[move.workload]) or self._attempt(move)):
                return


def _note(node: str, reason: str) -> tuple[tuple[str, str], str]:
    return ("node", node), f"{node} is not emptied, because {reason}"


def cause_in(note: str) -> str:
    """The cause that a note gives for a node that is not emptied, without the node's and workload's names."""
    reason = note.partition(" is not emptied, because ")[2]
    _, is_about_workload, why = reason.partition(" cannot leave: ")
    return f"a workload cannot leave: {why}" if is_about_workload else reason


def _why_pinned_down(state: State, node: str) -> str | None:
    """Why a node can never be emptied, if it has slots or a workload of a kind that does not move."""
    if reservations := state.accounts.slots.on_node.of(node):
        return f"it has slots of the reservation {min(reservations)}"
    oldest = min(filter(why_pinned, state.residents(node)), key=age_of, default=None)
    return f"{oldest.name} cannot leave: {why_pinned(oldest)}" if oldest else None
