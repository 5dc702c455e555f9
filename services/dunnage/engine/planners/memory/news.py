"""What has changed in a fleet, in a planner's terms."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import numpy as np

from dunnage.engine.scoring.columns import Columns
from dunnage.engine.state import State
from dunnage.engine.state.journal import Reader
from dunnage_schemas.records import NodeRecord, WorkloadRecord

# The time for what does not depend on it.
TIMELESS = datetime.min.replace(tzinfo=UTC)
_TABLES = ("nodes", "workloads", "moves", "metrics", "pools", "policy")


@dataclass(slots=True)
class News:
    # The nodes that differ in their record, their metrics, their workloads or the moves of those.
    nodes: set[str] = field(default_factory=set)
    # Each changed node record, before and after.
    records: list[tuple[NodeRecord | None, NodeRecord | None]] = field(default_factory=list)
    # The records, earlier and present, of the workloads that changed or whose moves did.
    workloads: list[WorkloadRecord] = field(default_factory=list)
    metrics: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.nodes or self.workloads or self.metrics)


class Follower:
    def __init__(self) -> None:
        self._reader: Reader | None = None
        self._standing: object = None
        self._at = TIMELESS

    def news(self, state: State, now: datetime = TIMELESS) -> News | None:
        """What has changed since the last call. None means that anything may have."""
        earlier, self._at = self._at, now
        standing, self._standing = self._standing, (state.status.paused, state.undecidable, state.braked)
        if self._reader is None or self._reader not in state.journal().readers:
            self._reader = Reader(state.journal(), _TABLES)
            return None
        news = News()
        for (table, key), old in self._reader.read().items():
            new = state.tables[table].get(key)
            if old != new:
                if table == "policy" or (table == "pools" and None in (old, new)):
                    return None
                _add(news, state, table, key, old, new)
        news.nodes.update(name for one in news.workloads for name in (one.node, one.target) if name)
        return news if standing == self._standing and earlier <= now else None


def _add(news: News, state: State, table: str, key: str, old: Any, new: Any) -> None:
    both = [record for record in (old, new) if record is not None]
    if table == "nodes":
        news.nodes.add(key)
        news.records.append((old, new))
        if (old and old.ready) != (new and new.ready):
            # Whether a replica serves depends on its node.
            residents = map(state.workloads.__getitem__, state.accounts.of(key).residents)
            news.workloads += [resident for resident in residents if resident.service]
    elif table == "workloads":
        news.workloads += both
    elif table == "moves":
        news.nodes.update(name for move in both for name in (move.source, move.to))
        news.workloads += [state.workloads[move.holder] for move in both if move.holder in state.workloads]
    elif table == "metrics":
        news.nodes.update(metric.node for metric in both if metric.node)
        news.metrics.append(key)


class RowFollower:
    """For what is remembered by row. A node can change rows though its record stays the same."""

    def __init__(self) -> None:
        self._row_of: dict[str, int] | None = None
        self._records: list[NodeRecord | None] = []
        self._clock = 0

    def replaced(self, nodes: Columns) -> dict[int, NodeRecord | None] | None:
        """The rows that have another record, with the one that each had. None if all were laid out anew."""
        clock, self._clock = self._clock, nodes.clock
        if nodes.row_of is not self._row_of:
            self._row_of, self._records = nodes.row_of, list(nodes.nodes)
            return None
        replaced = {}
        for row in np.flatnonzero(nodes.changed > clock).tolist():
            if nodes.nodes[row] is not self._records[row]:
                replaced[row], self._records[row] = self._records[row], nodes.nodes[row]
        return replaced
