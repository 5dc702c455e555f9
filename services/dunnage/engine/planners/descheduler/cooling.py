"""Chooses the fewest loads to move so that hot nodes are cooled, within the room that the others have.

It is a branch-and-bound search on plain numbers. Its first descent takes the largest loads, which is best
while room is plentiful. Where room is scarce it is exact for a small fleet, and stops after some steps.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

from numpy.typing import NDArray

# Leaving a node hot counts as this many moves.
_LEFT_HOT = 1_000_000
_STEPS_ALONE, _STEPS_TOGETHER = 10_000, 40_000
# Nodes that need more moves than this between them are only searched one after another.
_MOST_TOGETHER = 64

# What each row has left, by the names that loads use for their needs.
Room = Mapping[str, NDArray[Any]]


@dataclass(eq=False)
class Load:
    """A workload, with those that have to move with it."""

    name: str
    moves: int
    relief: int
    needs: Mapping[str, int]
    find_destinations: Callable[[], list[int]]

    @cached_property
    def destinations(self) -> list[int]:
        """The rows that could take it alone, in the order in which they are tried."""
        return self.find_destinations()


@dataclass(eq=False)
class HotNode:
    name: str
    excess: int
    # Of two choices with as many moves, one that sheds this much more is better.
    margin: int
    # The greatest relief comes first.
    loads: list[Load]

    def fewest(self, start: int, excess: int) -> int:
        """No fewer moves than this shed so much with the loads from `start` on."""
        shed = accumulate(load.relief for load in self.loads[start:])
        return next((count for count, total in enumerate(shed, 1) if total >= excess), _LEFT_HOT)


# The loads that leave each node that can be cooled, each with its row.
Cooling = dict[str, list[tuple[Load, int]]]


def fewest_moves(nodes: Sequence[HotNode], room: Room) -> Cooling:
    """Cool as many nodes as possible, and with the fewest moves. Ties go to the earlier nodes."""
    cooling: Cooling = {}
    for node in nodes:
        cooling |= _Search([node], room, cooling).run({}, _STEPS_ALONE)
    if len(nodes) == 1 or _cost(nodes, cooling) == sum(node.fewest(0, node.excess) for node in nodes):
        return cooling
    alone = {node: _cost([node], _Search([node], room, {}).run({}, _STEPS_ALONE)) for node in nodes}
    rivals = [node for node in nodes if alone[node] < _LEFT_HOT]
    if sum(alone[node] for node in rivals) > _MOST_TOGETHER:
        return cooling
    return _Search(rivals, room, {}, [alone[node] for node in rivals]).run(cooling, _STEPS_TOGETHER)


def _cost(nodes: Sequence[HotNode], cooling: Cooling) -> int:
    moves = sum(load.moves for chosen in cooling.values() for load, _ in chosen)
    return moves + _LEFT_HOT * sum(node.name not in cooling for node in nodes)


class _Search:
    def __init__(
        self, nodes: Sequence[HotNode], room: Room, given: Cooling, least: Sequence[int] = ()
    ) -> None:
        """`given` is what other nodes have been promised, and `least` what each of these needs at least."""
        self._nodes, self._room = nodes, room
        self._least = least or [node.fewest(0, node.excess) for node in nodes]
        self._used = Counter[tuple[int, str]]()
        self._chosen: list[tuple[str, Load, int]] = []
        for load, row in (choice for chosen in given.values() for choice in chosen):
            self._charge(load, row, 1)

    def run(self, known: Cooling, steps: int) -> Cooling:
        """The best cooling that is found, which is `known` unless there is a better one."""
        self._best, self._best_cost, self._steps = known, _cost(self._nodes, known), steps
        self._next_node(0, 0)
        return self._best

    def _charge(self, load: Load, row: int, sign: int) -> None:
        for name, amount in load.needs.items():
            self._used[row, name] += sign * amount

    def _fits(self, load: Load, row: int) -> bool:
        self._steps -= 1
        return all(
            self._used[row, name] + need <= self._room[name].item(row) for name, need in load.needs.items()
        )

    def _next_node(self, place: int, cost: int) -> None:
        if cost + sum(self._least[place:]) >= self._best_cost:
            return
        if place == len(self._nodes):
            self._best, self._best_cost = {}, cost
            for name, load, row in self._chosen:
                self._best.setdefault(name, []).append((load, row))
        elif self._steps > 0:
            self._next_load(place, 0, self._nodes[place].excess, cost)
            self._next_node(place + 1, cost + _LEFT_HOT)

    def _next_load(self, place: int, start: int, excess: int, cost: int) -> None:
        node, later = self._nodes[place], sum(self._least[place + 1 :])
        for index in sorted(range(start, len(node.loads)), key=lambda index: _rank(node, index, excess)):
            load = node.loads[index]
            left, spent = excess - load.relief, cost + load.moves
            self._steps -= 1
            if (more := node.fewest(index + 1, left) if left > 0 else 0) == _LEFT_HOT:
                continue
            for row in (
                load.destinations if spent + more + later < self._best_cost and self._steps > 0 else ()
            ):
                if self._fits(load, row):
                    self._charge(load, row, 1)
                    self._chosen.append((node.name, load, row))
                    if left > 0:
                        self._next_load(place, index + 1, left, spent)
                    else:
                        self._next_node(place + 1, spent)
                    self._chosen.pop()
                    self._charge(load, row, -1)
                if spent + more + later >= self._best_cost or self._steps <= 0:
                    break


def _rank(node: HotNode, index: int, excess: int) -> tuple[int, ...]:
    """First comes the smallest load that ends the excess with a margin, and then the others by size."""
    load = node.loads[index]
    if load.relief < excess:
        return 1, index
    return (
        (0, load.moves, 0, load.relief) if load.relief >= excess + node.margin else (0, load.moves, 1, index)
    )
