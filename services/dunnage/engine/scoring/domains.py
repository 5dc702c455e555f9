"""One label of every row as a column of small numbers, so that a rule is tested once for each value."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dunnage.engine.model.matching import meets_value
from dunnage.engine.model.shape import topology_of
from dunnage_schemas.constraints import Requirement
from dunnage_schemas.records import NodeRecord

# The domain of the rows that lack the label.
NO_DOMAIN = 0


class Domains:
    """A domain is the rows that have one value. Some numbers may no longer have any row."""

    def __init__(self, key: str, size: int) -> None:
        self.of_row: NDArray[np.intp] = np.zeros(size, np.intp)
        self._key = key
        self._numbers: dict[str | None, int] = {None: NO_DOMAIN}

    def __len__(self) -> int:
        return len(self._numbers)

    def write(self, row: int, node: NodeRecord | None) -> None:
        value = topology_of(node).get(self._key) if node else None
        self.of_row[row] = self._numbers.setdefault(value, len(self._numbers))

    def meeting(self, requirement: Requirement) -> NDArray[np.bool_]:
        """The rows that meet a requirement on this label."""
        if requirement.operator in ("In", "NotIn"):
            listed = self.having(requirement.values)
            return listed if requirement.operator == "In" else ~listed
        if requirement.operator in ("Exists", "DoesNotExist"):
            labelled: NDArray[np.bool_] = self.of_row != NO_DOMAIN
            return labelled if requirement.operator == "Exists" else ~labelled
        return np.array([meets_value(requirement, value) for value in self._numbers]).take(self.of_row)

    def having(self, values: Iterable[str]) -> NDArray[np.bool_]:
        listed = np.zeros(len(self), np.bool_)
        listed[[self._numbers[value] for value in values if value in self._numbers]] = True
        return listed.take(self.of_row)
