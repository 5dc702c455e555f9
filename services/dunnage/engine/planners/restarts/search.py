"""Looks for a better layout when the first one strands someone, within a number of steps.

It tries other orders first. Then it takes the stranded and the restarts of a few nodes, and tries every way
to place those while the rest stay. With few restarts, that is all of them, and the answer is exact.
"""

from collections.abc import Hashable, Iterator, Sequence
from hashlib import blake2s
from itertools import islice

import numpy as np

from dunnage.engine.planners.restarts.displaced import Bond, Restart
from dunnage.engine.planners.restarts.greedy import fill, is_broken
from dunnage.engine.planners.restarts.trial import Layout, Trial

# At most this many restarts are searched together, and each tries at most this many nodes.
_MOST_RESTARTS, _MOST_NODES = 12, 12
_STEPS_A_PART = 400
# A restart's size counts in its weight in this many steps.
_SIZES = 1000


class Search:
    def __init__(self, trial: Trial, restarts: Sequence[Restart], bonds: Sequence[Bond], steps: int) -> None:
        """The trial's layout is the one to beat."""
        self._trial, self._bonds, self.best = trial, bonds, dict(trial.layout)
        trial.take_back()
        # More restarts only ever take options away from one that is not ordered.
        self._restarts = [each for each in restarts if each in self.best or self._has_hope(each)]
        weigh(restarts)
        self._cost = self._cost_of(self.best)
        self._end = self._part_end = trial.steps + steps
        self._seen = set[Hashable]()
        self._kinds: dict[Restart, int] = {}

    def _has_hope(self, restart: Restart) -> bool:
        if restart.is_ordered:
            return bool(self._trial.roomy(restart).any())
        return next(self._trial.options(restart), None) is not None

    def run(self) -> Layout:
        trial = self._trial
        for order in self._orders() if self._cost else ():
            fill(trial, order, self._bonds, kept_first=False)
            self._consider()
            if not self._cost:
                break
        if self._cost and len(self._restarts) <= _MOST_RESTARTS:
            self._search(self._restarts, self._end)
        while self._cost and len(self._restarts) > _MOST_RESTARTS and trial.steps < self._end:
            self._search(self._part(), trial.steps + len(self.best) + _STEPS_A_PART)
        return self.best

    def _orders(self) -> Iterator[list[Restart]]:
        """By rank and size, with the fewest nodes to choose from first, and with the stranded first."""
        restarts = self._restarts
        choices = {restart: np.count_nonzero(self._trial.roomy(restart)) for restart in restarts}
        yield restarts
        yield sorted(restarts, key=choices.__getitem__)
        yield sorted(restarts, key=self.best.__contains__)

    def _cost_of(self, layout: Layout) -> int:
        return sum(restart.weight for restart in self._restarts if restart not in layout)

    def _consider(self) -> None:
        layout = self._trial.layout
        cost = self._cost_of(layout)
        if cost < self._cost and not any(is_broken(bond, layout) for bond in self._bonds):
            self.best, self._cost = dict(layout), cost

    def _part(self) -> list[Restart]:
        """A few of the stranded, with the restarts on some nodes, the first of which one of them may use."""
        salt = f" {self._trial.steps}"
        shuffled = sorted(self._restarts, key=lambda each: _scrambled(each.workload.name + salt))
        part = [restart for restart in shuffled if restart not in self.best][: _MOST_RESTARTS // 4]
        at: dict[int, list[Restart]] = {}
        for restart in filter(self.best.__contains__, shuffled):
            at.setdefault(self.best[restart], []).append(restart)
        positions = list(at)
        first = next(([position] for position in positions if part[0].allowed[position]), [])
        for position in dict.fromkeys(first + positions[:_MOST_RESTARTS]):
            part += at[position][: _MOST_RESTARTS // 3]
        return sorted(part[:_MOST_RESTARTS], key=lambda restart: -restart.weight)

    def _search(self, part: Sequence[Restart], end: int) -> None:
        trial = self._trial
        trial.repeat((restart, position) for restart, position in self.best.items() if restart not in part)
        kinds: dict[Hashable, int] = {}
        self._kinds = {each: kinds.setdefault((each.shape, each.weight), len(kinds)) for each in part}
        self._seen, self._part_end = set(), end
        self._visit(tuple(part), (), self._cost_of(trial.layout) - sum(each.weight for each in part), 0)

    def _visit(
        self, queue: Sequence[Restart], path: Sequence[tuple[int, int]], cost: int, waits: int
    ) -> None:
        """Place the first in the queue, send it to the back as `waits` before it were, or strand it."""
        trial = self._trial
        if cost >= self._cost or trial.steps >= self._part_end:
            return
        if not queue:
            self._consider()
            return
        if not waits:
            # Which devices are in use depends on the order, and all else only on who is where.
            devices = [tuple(sorted(trial.account(position).devices.items())) for position, _ in sorted(path)]
            key = *sorted(path), *devices, *sorted(self._kinds[restart] for restart in queue)
            if key in self._seen or cost + self._least_cost(queue) >= self._cost:
                return
            self._seen.add(key)
        restart, rest, before = queue[0], queue[1:], len(trial.layout)
        for position in self._options(restart, queue):
            trial.place(restart, position)
            self._visit(rest, [*path, (position, self._kinds[restart])], cost, 0)
            trial.take_back(before)
        if restart.is_ordered and waits < len(rest):
            self._visit([*rest, restart], path, cost, waits + 1)
        self._visit(rest, path, cost + restart.weight, 0)

    def _options(self, restart: Restart, queue: Sequence[Restart]) -> list[int]:
        """Of nodes that are alike to all that are left, only one is tried."""
        positions = list(islice(self._trial.options(restart), 4 * _MOST_NODES))
        if all(each.is_plain for each in queue):
            names = {name for each in queue for name, _ in each.need}
            columns = [*(self._trial.free[name] for name in names), *(each.allowed for each in queue)]
            likeness = zip(*(column[positions].tolist() for column in columns), strict=True)
            positions = sorted(dict(zip(likeness, positions, strict=True)).values())
        return positions[:_MOST_NODES]

    def _least_cost(self, queue: Sequence[Restart]) -> int:
        """What must be stranded of a queue, since it has no node or the nodes lack the sum that is needed."""
        trial = self._trial
        roomy = {restart: mask for restart in queue if (mask := trial.roomy(restart)).any()}
        cost, short = sum(restart.weight for restart in queue if restart not in roomy), 0
        if roomy:
            usable = np.logical_or.reduce(list(roomy.values())).nonzero()[0]
            for name, free in trial.free.items():
                needs = sorted(amount for each in roomy for which, amount in each.need if which == name)
                excess, count = sum(needs) - (free[usable].clip(0).sum(dtype=float) if needs else 0), 0
                while excess > 0:
                    excess, count = excess - needs.pop(), count + 1
                short = max(short, count)
        return cost + sum(sorted(restart.weight for restart in roomy)[:short])


def _scrambled(text: str) -> bytes:
    return blake2s(text.encode(errors="replace")).digest()


def weigh(restarts: Sequence[Restart]) -> None:
    """By these weights the fewest of the highest rank are stranded, then of the next, then the smallest."""
    base, largest = len(restarts) + 1, max((restart.size for restart in restarts), default=0) or 1
    ranks = sorted({restart.rank for restart in restarts})
    units = {rank: _SIZES * base ** (level + 1) for level, rank in enumerate(ranks)}
    for restart in restarts:
        restart.weight = units[restart.rank] + int(_SIZES * restart.size / largest)
