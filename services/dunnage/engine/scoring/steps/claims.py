"""The filter that keeps a workload to the nodes that can meet its claims.

A node is judged in Python, so each verdict is kept for like claims until the node, its load or a volume that
it can use changes.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from dunnage.engine.model.claims import Claim, anonymous
from dunnage.engine.model.shape import Shape, topology_of
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import Mask, RowNumbers, Rows
from dunnage.engine.scoring.steps import QuickFilter
from dunnage.engine.scoring.steps.filters import every, satisfying
from dunnage.engine.usage.device_choice import choose_devices
from dunnage.engine.usage.holdings import keys_of
from dunnage.engine.usage.volume_choice import Supply, choose_volumes, supplies_for
from dunnage_schemas.claims import DeviceClaim, VolumeClaim

_UNKNOWN, _MET = -1, 0
# It pays to look for like rows only among at least this many.
_MANY_ROWS = 32


class Claims(QuickFilter, frozen=True):
    name = "claims"

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        return every(~hit for _, hit in self.causes(nodes, shape, rows)) if shape.claims else None

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        return nodes.accounts.holdings.stamp if shape.claims else None

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Iterator[tuple[str, Mask]]:
        holdings, wanted = nodes.accounts.holdings, list[Claim]()
        for claim in shape.claims:
            if (holder := holdings.holder(claim)) is None:
                wanted.append(anonymous(claim, len(wanted)))
            elif (rules := holdings.sharing_rules(holder[1])) is None:
                yield (
                    f"away from its claim {claim.name}, which is on {holder[0]}",
                    ~nodes.named(holder[:1])[rows],
                )
            elif (usable := every(satisfying(nodes, rule, rows) for rule in rules)) is not None:
                yield f"out of reach of its claim {claim.name}", ~usable
        if key := tuple(wanted):
            yield from nodes.kept(key, partial(_Verdicts.blank, key, len(nodes))).refusals(nodes, rows)


@dataclass(slots=True)
class _Verdicts:
    """For each row, whether it meets some claims or else the number of what it lacks."""

    volume_claims: list[VolumeClaim]
    device_claims: list[DeviceClaim]
    codes: NDArray[np.int32]
    lacks: dict[str, int] = field(default_factory=dict)
    # The columns' generation and the holdings' stamp up to which changes have been taken into account.
    generation: int = -1
    stamp: int = -1

    @classmethod
    def blank(cls, claims: tuple[Claim, ...], size: int) -> "_Verdicts":
        volumes = [claim for claim in claims if isinstance(claim, VolumeClaim)]
        devices = [claim for claim in claims if isinstance(claim, DeviceClaim)]
        return cls(volumes, devices, np.full(size, _UNKNOWN, np.int32))

    def refusals(self, nodes: Columns, rows: Rows) -> Iterator[tuple[str, Mask]]:
        self._forget_changed(nodes)
        self._judge(nodes, nodes.numbers(rows)[self.codes[rows] == _UNKNOWN])
        codes = self.codes[rows]
        for lack, code in sorted(self.lacks.items()):
            if (hit := codes == code).any():
                yield lack, hit

    def _forget_changed(self, nodes: Columns) -> None:
        holdings = nodes.accounts.holdings
        self.codes[nodes.row_generations > self.generation] = _UNKNOWN
        values: dict[str, list[str]] = {}
        for key, value in holdings.changed_since(self.stamp) if self.volume_claims else ():
            values.setdefault(key, []).append(value)
        for key, changed in values.items():
            self.codes[nodes.domains(key).having(changed)] = _UNKNOWN
        self.generation, self.stamp = nodes.generation, holdings.stamp

    def _judge(self, nodes: Columns, rows: RowNumbers) -> None:
        self.codes[rows] = _MET
        rows = rows[nodes.present[rows]]
        if self.volume_claims:
            models, model_of_row = self._models(nodes, rows)
            by_supply: dict[tuple[Supply, ...], int] = {}
            codes = [self._volume_code(nodes, row, by_supply) for row in models.tolist()]
            self.codes[rows] = np.array(codes, np.int32)[model_of_row]
        for row in rows[self.codes[rows] == _MET].tolist() if self.device_claims else ():
            node = nodes.nodes[row]
            assert node is not None
            choice = choose_devices(self.device_claims, node.inventory, nodes.accounts.of(node.name))
            self.codes[row] = self._code_of(choice)

    def _models(self, nodes: Columns, rows: RowNumbers) -> tuple[RowNumbers, RowNumbers]:
        """Rows that agree on every label that the volumes test are alike.

        Returns one row of each kind, and for every row the place of its kind among those.
        """
        if len(rows) < _MANY_ROWS:
            return rows, np.arange(len(rows))
        keys = keys_of(claim.provision_on for claim in self.volume_claims if claim.provision_on)
        for claim in self.volume_claims:
            keys.update(nodes.accounts.holdings.tested_keys(claim.storage_class))
        firsts, kinds = np.zeros(1, np.intp), np.zeros(len(rows), np.intp)
        for domains in map(nodes.domains, keys):
            refined = kinds * len(domains) + domains.of_row[rows]
            _, firsts, kinds = np.unique(refined, return_index=True, return_inverse=True)
        return rows[firsts], kinds

    def _volume_code(self, nodes: Columns, row: int, by_supply: dict[tuple[Supply, ...], int]) -> int:
        node, holdings = nodes.nodes[row], nodes.accounts.holdings
        assert node is not None
        supplies = supplies_for(self.volume_claims, holdings, topology_of(node))
        if supplies not in by_supply:
            by_supply[supplies] = self._code_of(choose_volumes(self.volume_claims, supplies, holdings))
        return by_supply[supplies]

    def _code_of(self, choice: object) -> int:
        return self.lacks.setdefault(choice, len(self.lacks) + 1) if isinstance(choice, str) else _MET
