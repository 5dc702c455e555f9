"""Restarts that have been given nodes, one after another, and that can be taken back in reverse order.

Room is counted on arrays. A restart is also written to the state only if the pipeline has to see it there,
which most never are. All of this happens in a speculation that the caller holds.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from msgspec.structs import replace

from dunnage.engine.planners.restarts.displaced import Loss, Restart
from dunnage.engine.planners.restarts.survey import Survey
from dunnage.engine.rules.reservations import with_devices
from dunnage.engine.scoring.node_rows import Mask, RowNumbers
from dunnage.engine.usage.accounts import Account

# The pipeline is asked about this many nodes first, since that is much quicker than asking about all.
_FIRST_FEW = 16
# Restarts in their order, each with its position.
Layout = dict[Restart, int]


class Trial:
    def __init__(self, survey: Survey, loss: Loss, *, scored: bool) -> None:
        """With `scored`, the pipeline's weighers choose among the nodes. Otherwise the fullest is taken."""
        self.survey, self.state, self.scored = survey, survey.state, scored
        self.layout: Layout = {}
        # How often a restart has been placed or has looked for a node, which is what a search is bounded by.
        self.steps = 0
        self.free = {name: amounts.copy() for name, amounts in survey.free.items()}
        self._before: list[list[tuple[str, int]]] = []
        self._unwritten = defaultdict[int, set[Restart]](set)
        relieved = loss.carry_out(wholly=scored)
        self.surviving = ~survey.nodes.named(loss.lost)
        self._alive = survey.positions(self.surviving)
        for position in self.positions_of(relieved):
            self._read(position)

    def positions_of(self, nodes: Iterable[str]) -> list[int]:
        row_of = self.survey.nodes.row_of
        return [self.survey.position_of.item(row_of[name]) for name in nodes if name in row_of]

    def name(self, position: int) -> str:
        return self.survey.nodes.name(self.survey.rows.item(position))

    def account(self, position: int) -> Account:
        return self.state.accounts.of(self.name(position))

    def roomy(self, restart: Restart) -> Mask:
        """The positions that have room for a restart by the arrays. A plain one fits on exactly these."""
        roomy = restart.allowed & self._alive
        for name, amount in restart.need:
            if name not in self.free:
                return np.zeros_like(roomy)
            roomy &= self.free[name] >= amount
        return roomy

    def fits(self, restart: Restart, position: int) -> bool:
        if not (restart.allowed[position] and self._alive[position]):
            return False
        if any(name not in self.free or self.free[name][position] < amount for name, amount in restart.need):
            return False
        return restart.is_plain or any(True for _ in self._passing(restart, np.array([position])))

    def options(self, restart: Restart, within: Mask | None = None) -> Iterator[int]:
        """Yield the positions where a restart fits, the fullest first."""
        self.steps += 1
        self.survey.tick()
        roomy = self.roomy(restart) if within is None else self.roomy(restart) & within
        if restart.is_plain:
            while roomy.size and roomy[position := int(roomy.argmax())]:
                roomy[position] = False
                yield position
        else:
            positions = roomy.nonzero()[0]
            yield from self._passing(restart, positions[:_FIRST_FEW])
            yield from self._passing(restart, positions[_FIRST_FEW:])

    def choose(self, restart: Restart, within: Mask | None = None) -> int | None:
        if not self.scored:
            return next(self.options(restart, within), None)
        among = self.surviving & self.survey.nodes.present
        if within is not None:
            among[self.survey.rows[~within]] = False
        # The failover room of other domains is a last resort.
        pipeline, sparing = self.state.pipeline, restart.shape._replace(urgent=False)
        node = pipeline.choose(sparing, among) if self.state.accounts.standbys.needs else None
        node = node or pipeline.choose(restart.shape, among)
        return None if node is None else self.positions_of([node])[0]

    def place(self, restart: Restart, position: int) -> None:
        """Give a restart a position at which it fits."""
        self.steps += 1
        self.layout[restart] = position
        self._unwritten[position].add(restart)
        if restart.is_counted:
            self._before.append([(name, self.free[name].item(position)) for name, _ in restart.need])
            for name, amount in restart.need:
                self.free[name][position] -= amount
            if self.scored or not restart.is_plain:
                self._write(restart)
        else:
            self._before.append([(name, amounts.item(position)) for name, amounts in self.free.items()])
            self._write_all(position)
            self._read(position)

    def take_back(self, kept: int = 0) -> None:
        """Undo all but the first so many placements."""
        while len(self.layout) > kept:
            restart, position = self.layout.popitem()
            for name, amount in self._before.pop():
                self.free[name][position] = amount
            if restart in self._unwritten[position]:
                self._unwritten[position].remove(restart)
            else:
                self.state.put("workloads", restart.workload.name, None)

    def repeat(self, placements: Iterable[tuple[Restart, int]]) -> None:
        """Start again with these placements, less any that no longer fit."""
        self.take_back()
        for restart, position in placements:
            if self.fits(restart, position):
                self.place(restart, position)

    def write_everything(self) -> None:
        for position in list(self._unwritten):
            self._write_all(position)

    def _passing(self, restart: Restart, positions: RowNumbers) -> Iterator[int]:
        if not len(positions):
            return
        pipeline, rows = self.state.pipeline, self.survey.rows
        for position in map(int, positions[pipeline.fitting(restart.shape, rows[positions])]):
            if not restart.is_counted and self._unwritten[position]:
                self._write_all(position)
                if not pipeline.fitting(restart.shape, rows[[position]])[0]:
                    continue
            yield position

    def _write(self, restart: Restart) -> None:
        position = self.layout[restart]
        self._unwritten[position].remove(restart)
        record = replace(restart.workload, node=self.name(position))
        self.state.put("workloads", record.name, with_devices(self.state, record))

    def _write_all(self, position: int) -> None:
        for restart in list(self._unwritten[position]):
            self._write(restart)

    def _read(self, position: int) -> None:
        self.survey.nodes.refresh()
        for name, amounts in self.free.items():
            amounts[position] = self.survey.free_now(name, self.survey.rows[[position]])[0]
