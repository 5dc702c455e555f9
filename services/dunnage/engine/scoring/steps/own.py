"""Applies the filters of the pipeline that a workload names, wherever the workload is placed or moved."""

from collections.abc import Hashable

import numpy as np

from dunnage.engine.model.shape import Shape
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import Mask, Rows
from dunnage.engine.scoring.steps import Filter
from dunnage.engine.scoring.steps.filters import Causes, every


class OwnPipeline(Filter, frozen=True):
    """Runs the filters of the pipeline that a workload names, if the policy has one of that name."""

    name = "own-pipeline"
    filters: dict[str | None, tuple[Filter, ...]]

    def passes(self, nodes: Columns, shape: Shape, rows: Rows) -> Mask | None:
        return every(step.passes(nodes, shape, rows) for step in self.filters.get(shape.pipeline, ()))

    def context(self, nodes: Columns, shape: Shape) -> Hashable:
        return tuple(step.context(nodes, shape) for step in self.filters.get(shape.pipeline, ()))

    def is_local(self) -> bool:
        return all(step.is_local() for steps in self.filters.values() for step in steps)

    def causes(self, nodes: Columns, shape: Shape, rows: Rows) -> Causes:
        for step in self.filters.get(shape.pipeline, ()):
            passed = step.passes(nodes, shape, rows)
            if passed is not None and not np.all(passed):
                yield f"refused by {step.name}", ~passed
