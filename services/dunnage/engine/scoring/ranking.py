"""The result of running a pipeline for one shape: which nodes passed, and their scores."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dunnage.engine.scoring.node_rows import Mask, RowNumbers, Scores
from dunnage.engine.scoring.steps import Filter


class Removal(NamedTuple):
    """A filter that refused some of the rows that earlier ones had left."""

    step: Filter
    removed: int
    before: Mask
    after: Mask

    @property
    def rows(self) -> RowNumbers:
        return (self.before ^ self.after).nonzero()[0]


@dataclass(slots=True)
class Ranking:
    """A ranking is valid until the state changes. Its arrays may belong to a cache, so only read them."""

    # How many nodes were considered.
    nodes: int
    removals: list[Removal]
    # The rows that pass every filter, and those that pass all but the one for capacity.
    passed: Mask
    suited: Mask
    # The numbers of the `passed` rows in rising order, and their totals.
    rows: RowNumbers
    totals: Scores
    # Each weigher's share of the totals: on every row where it is cached, and else in the order of `rows`.
    cached_parts: dict[str, Scores]
    parts: dict[str, Scores]
    # On every row, how far it is from having the room.
    gaps: Scores

    def place_of(self, row: int) -> int:
        """Where a row that passed stands in `rows`."""
        return int(np.searchsorted(self.rows, row))
