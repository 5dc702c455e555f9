"""The weighers that put a node's size, or a measurement of it, on a scale."""

import numpy as np

from dunnage.engine.model.amounts import size_in
from dunnage.engine.model.policies import measured_resource
from dunnage.engine.model.shape import Shape
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.node_rows import Rows, Scores
from dunnage.engine.scoring.steps import Weigher
from dunnage.engine.scoring.steps.weighers import Weights, weighted_mean
from dunnage_schemas.base import Name, Number
from dunnage_schemas.records import NodeRecord


class Smallness(Weigher, frozen=True):
    """1 for the smallest of the nodes that fit and 0 for the largest, as a weighted mean over resources."""

    name = "smallness"
    relative = True
    weights: Weights

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        terms = []
        for name, weight in self.weights.items():
            limit = nodes.resource(name).limit[rows]
            if len(sizes := limit[limit > 0]) and (spread := sizes.max() - sizes.min()):
                terms.append(((sizes.max() - limit) / spread, weight * (limit > 0)))
        return weighted_mean(terms)


class MeasuredUse(Weigher, frozen=True):
    """-1 where the balanced metric is above the mark, and -0.1 where the full request would put it."""

    name = "balance"
    cached_by = "size"

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        if (balance := nodes.policy.balance) is None:
            return None
        resource, measured = measured_resource(balance), nodes.metrics.get((balance.metric, None), {})

        def score(node: NodeRecord | None) -> float:
            if node is None or node.name not in measured:
                return 0
            left = (balance.above - measured[node.name]) / 100
            return -1 if left < 0 else -0.1 * (shape.charge.get(resource, 0) > left * size_in(node, resource))

        return np.array([score(nodes.nodes[row]) for row in nodes.numbers(rows).tolist()], np.float64)


class MetricScale(Weigher, frozen=True):
    """The sum of a node's metrics, each scaled from `low` to `high` onto `lowScore` to `highScore`.

    All four are maps by metric. With `perProject`, the metrics are those of the workload's project there.
    """

    name = "metrics"
    cached_by = "shape"
    low: dict[Name, Number]
    high: dict[Name, Number]
    low_score: dict[Name, Number]
    high_score: dict[Name, Number]
    per_project: bool = False

    def __post_init__(self) -> None:
        if not self.low.keys() == self.high.keys() == self.low_score.keys() == self.high_score.keys():
            raise ValueError("low, high, lowScore and highScore must name the same metrics")
        for metric, low in self.low.items():
            if low == self.high[metric]:
                raise ValueError(f"low and high are equal for {metric}")

    def scores(self, nodes: Columns, shape: Shape, rows: Rows) -> Scores | None:
        if self.per_project and shape.tags.project is None:
            return None
        total = np.zeros(len(nodes))
        for metric, low in self.low.items():
            first, last = self.low_score[metric], self.high_score[metric]
            measured = nodes.metrics.get((metric, shape.tags.project if self.per_project else None), {})
            for node, value in measured.items() if first != last else ():
                if node in nodes.row_of:
                    share = min(max((value - low) / (self.high[metric] - low), 0), 1)
                    total[nodes.row_of[node]] += first + share * (last - first)
        return total[rows]
