"""Totals over the node records, kept up as they change."""

from dunnage.engine.model.indexes import count
from dunnage.engine.planners.memory.news import Follower
from dunnage.engine.rules.pool_size import naming_labels
from dunnage.engine.state import State
from dunnage_schemas.model import Template
from dunnage_schemas.quantities import WHOLE
from dunnage_schemas.records import NodeRecord


def offered(template: Template, resource: str) -> int:
    """Before overcommit."""
    capacity: int = template.capacity.get(resource, 0)
    return capacity + template.devices.get(resource, 0) * WHOLE


class Census:
    def __init__(self) -> None:
        self._follower = Follower()
        # Of the nodes that are not being removed: how many, and what they have of the limited resources.
        self.nodes = 0
        self.offered: dict[str, int] = {}
        # How many nodes have their own name under each label. Each new node is expected to as well.
        self.naming: dict[str, int] = {}

    def update(self, state: State) -> None:
        news = self._follower.news(state)
        if news is None:
            self.nodes, self.offered, self.naming = 0, {}, {}
        for old, new in ((None, node) for node in state.nodes.values()) if news is None else news.records:
            if old:
                self._enter(state, old, -1)
            if new:
                self._enter(state, new, 1)

    def _enter(self, state: State, node: NodeRecord, sign: int) -> None:
        for key in naming_labels([node]):
            count(self.naming, key, sign)
        if not node.removing:
            self.nodes += sign
            for resource in state.policy.autoscaler.max_resources:
                count(self.offered, resource, sign * offered(node, resource))
