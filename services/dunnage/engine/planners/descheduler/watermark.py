"""Sheds load from nodes above their watermark."""

from collections.abc import Iterator
from datetime import datetime

import numpy as np

from dunnage.engine.amounts import watermarks
from dunnage.engine.planners.descheduler.detector import Candidate, Detector
from dunnage.engine.planners.mover import oldest_first
from dunnage.engine.state import State


def excess(state: State, node: str) -> list[str]:
    """The resources whose load, not counting what is already leaving, is above the watermark."""
    account = state.accounts.of(node)
    marks = watermarks(state.nodes[node], state.policy.watermark)
    return [name for name, mark in marks.items() if account.load(name) > mark]


def hot_nodes(state: State) -> list[str]:
    """Those that are being emptied anyway are left out."""
    nodes = state.columns
    hot = np.zeros(len(nodes), np.bool_)
    for column in nodes.resources.values():
        hot |= column.load > column.watermark
    return sorted(
        name for name in map(nodes.name, np.flatnonzero(hot).tolist()) if state.nodes[name].drain is None
    )


class AboveWatermark(Detector, frozen=True):
    """Oldest first, until enough is leaving. A wish that has not been granted counts as load."""

    name = "watermark"

    def detect(self, state: State, now: datetime) -> Iterator[Candidate]:
        for node in hot_nodes(state):
            for workload in oldest_first(state, node):
                above = excess(state, node)
                if (
                    workload.migratable
                    and not workload.ballast
                    and any(workload.requests.get(name) for name in above)
                ):
                    yield Candidate(workload, f"{node} is above its watermark for {' and '.join(above)}")
