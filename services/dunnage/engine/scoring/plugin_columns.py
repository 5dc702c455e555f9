"""The nodes as a plug-in's step sees them. Its caches are keyed so that no answer can be stale."""

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import Mask, Rows
from dunnage_schemas.records import NodeRecord


class _Numbers:
    """A number for each row. They are whole until the step gives a fraction."""

    def __init__(self, size: int) -> None:
        self.column: NDArray[Any] = np.zeros(size, np.int64)

    def write(self, row: int, number: float) -> None:
        if self.column.dtype == np.int64 and not isinstance(number, int | np.integer | np.bool_):
            self.column = self.column.astype(np.float64)
        self.column[row] = float(number) if self.column.dtype == np.float64 else number


class PluginColumns:
    def __init__(self, nodes: Columns, step: object) -> None:
        self.columns, self._step = nodes, step

    def __getattr__(self, name: str) -> Any:
        return getattr(self.columns, name)

    def __len__(self) -> int:
        return len(self.columns)

    def where(self, key: object, test: Callable[[NodeRecord], object], rows: Rows) -> Mask:
        """A test of each node record, cached until that record changes."""
        return self.columns.where(self._key(key, test), lambda node: bool(test(node)), rows)

    def of_nodes(self, key: object, value: Callable[[NodeRecord], float], rows: Rows) -> NDArray[Any]:
        """A number for each node record, cached like `where`."""
        nodes = self.columns
        numbers = nodes.kept(self._key(key, value), lambda: _Numbers(len(nodes)))

        def note(node: NodeRecord) -> bool:
            numbers.write(nodes.row_of[node.name], value(node))
            return True

        # That cache calls `note` for just the nodes that have changed.
        nodes.where(numbers, note, rows)
        return numbers.column[rows]

    def _key(self, key: object, function: Callable[..., object]) -> Hashable:
        """All that the function can read besides its node. If that cannot be a key, nothing is reused."""
        inputs: list[object] = [key, function]
        if isinstance(function, FunctionType):
            captured = (cell.cell_contents for cell in function.__closure__ or ())
            defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            inputs = [key, function.__code__, *captured, *defaults]
        # A step's parameters may be lists, which cannot be hashed.
        whole = tuple((type(each), repr(each)) if each is self._step else each for each in inputs)
        try:
            hash(whole)
        except TypeError:
            return object()
        return whole
