"""Sheds load from nodes above their watermark."""

from collections.abc import Iterator
from datetime import datetime

import numpy as np

from dunnage.engine.model.amounts import total_charge, watermarks
from dunnage.engine.planners.descheduler.detector import Candidate, Detector
from dunnage.engine.planners.mover import oldest_first
from dunnage.engine.rules.group_moves import is_to_follow
from dunnage.engine.state import State


def excess(state: State, name: str) -> list[str]:
    """The resources whose load, not counting what is already leaving, is above the watermark.

    A node that is being emptied anyway has none.
    """
    node, account = state.nodes[name], state.accounts.of(name)
    marks = {} if node.is_emptying else watermarks(node, state.policy.watermark)
    following = total_charge(each for each in state.residents(name) if is_to_follow(state, each))
    return [
        resource for resource, mark in marks.items() if account.load(resource) - following[resource] > mark
    ]


def too_high(node: str, resources: list[str]) -> str:
    return f"{node} is above its watermark for {' and '.join(resources)}"


def hot_nodes(state: State) -> list[str]:
    """The nodes that are above their watermark, by name."""
    nodes = state.columns
    hot = np.zeros(len(nodes), np.bool_)
    for column in nodes.resources.values():
        # The columns are capped, so only the accounts can tell for a load at the cap.
        hot |= column.load >= column.watermark
    return [name for name in nodes.names(hot) if excess(state, name)]


class AboveWatermark(Detector, frozen=True):
    """Names the oldest workloads first, until enough is leaving. An ungranted wish counts as load."""

    name = "watermark"

    def detect(self, state: State, now: datetime) -> Iterator[Candidate]:
        for node in hot_nodes(state):
            above = excess(state, node)
            for workload in oldest_first(state, node):
                if workload.migratable and not workload.ballast and any(map(workload.requests.get, above)):
                    yield Candidate(workload, too_high(node, above))
                    if state.workloads[workload.name].move or is_to_follow(state, workload):
                        above = excess(state, node)
