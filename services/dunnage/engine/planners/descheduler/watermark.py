"""Sheds load from nodes above their watermark."""

from collections.abc import Iterator

import numpy as np

from dunnage.engine.model.amounts import watermarks
from dunnage.engine.planners.descheduler.detector import Candidate, NodeDetector
from dunnage.engine.planners.mover import oldest_first
from dunnage.engine.state import State


def excess(state: State, name: str) -> list[str]:
    """The resources whose load, not counting what is already leaving, is above the watermark.

    A node that is being emptied anyway has none.
    """
    node, account = state.nodes[name], state.accounts.of(name)
    marks = {} if node.drain else watermarks(node, state.policy.watermark)
    return [resource for resource, mark in marks.items() if account.load(resource) > mark]


def too_high(node: str, resources: list[str]) -> str:
    return f"{node} is above its watermark for {' and '.join(resources)}"


class AboveWatermark(NodeDetector, frozen=True):
    """Oldest first, until enough is leaving. A wish that has not been granted counts as load."""

    name = "watermark"

    def suspects(self, state: State) -> Iterator[str]:
        nodes = state.columns
        hot = np.zeros(len(nodes), np.bool_)
        for column in nodes.resources.values():
            # The columns are capped, so only the accounts can tell for a load at the cap.
            hot |= column.load >= column.watermark
        return map(nodes.name, np.flatnonzero(hot).tolist())

    def detect_on(self, state: State, node: str) -> Iterator[Candidate]:
        above = excess(state, node)
        reason = too_high(node, above)
        for workload in oldest_first(state, node) if above else ():
            if workload.migratable and not workload.ballast and any(map(workload.requests.get, above)):
                yield Candidate(workload, reason)
                if state.workloads[workload.name].move:
                    reason = too_high(node, above := excess(state, node))
