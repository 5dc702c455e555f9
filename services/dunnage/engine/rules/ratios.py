"""Overcommit ratios. Where the platform holds them, one that Dunnage sets is due until it is there."""

from datetime import datetime, timedelta
from math import isclose

from msgspec.structs import replace

from dunnage.engine.rules import Facts, Refused
from dunnage.engine.state import State
from dunnage_schemas.facts import Changes, NodeOvercommitted, NodeUpdated
from dunnage_schemas.inbound import RatiosApplied
from dunnage_schemas.model import Node
from dunnage_schemas.proposals import SetRatios
from dunnage_schemas.records import NodeRecord, RatioWrites

# After this many writes of a ratio, each within this time of the last, it is left alone for that time.
MOST_WRITES = 3
CONTESTED_FOR = timedelta(hours=24)


def is_same(stored: float | None, other: float) -> bool:
    """Whether two ratios are equal to six digits, since a platform may store no more."""
    return stored is not None and isclose(stored, other, rel_tol=1e-5)


def writes_of(node: NodeRecord, resource: str, ratio: float, now: datetime) -> int:
    writes = node.overcommit_writes.get(resource)
    return writes.count if writes and writes.ratio == ratio and now - writes.at < CONTESTED_FOR else 0


def to_write(node: NodeRecord, ratios: dict[str, float], now: datetime) -> dict[str, float]:
    """What the platform has to be told, for these to be the only ratios of the node that Dunnage sets."""
    earlier = node.overcommit_due | node.overcommit_before
    restored = {name: ratio for name, ratio in earlier.items() if name not in ratios}
    return restored | {
        name: ratio
        for name, ratio in ratios.items()
        if (name in node.overcommit_due or not is_same(node.overcommit.get(name), ratio))
        and writes_of(node, name, ratio, now) < MOST_WRITES
    }


def with_ratios(node: NodeRecord, ratios: dict[str, float], now: datetime) -> NodeRecord:
    """A node's record once these are the only ratios that Dunnage sets on it."""
    earlier = node.overcommit | node.overcommit_due | node.overcommit_before
    record = replace(node, overcommit_before={name: earlier.get(name, 1.0) for name in ratios})
    if node.writable_ratios is None:
        return replace(record, overcommit=node.overcommit | node.overcommit_before | ratios)
    return replace(record, overcommit_due=to_write(node, ratios, now))


def set_ratios(state: State, proposal: SetRatios, now: datetime) -> Facts:
    node = state.nodes.get(proposal.node)
    if node is None:
        raise Refused("there is no such node")
    if proposal.ratios.keys() & node.devices.keys():
        raise Refused("devices cannot be overcommitted")
    record, written = with_ratios(node, proposal.ratios, now), node.overcommit_before | proposal.ratios
    if record != node:
        yield NodeOvercommitted(node=node.name, ratios=written, changes=Changes(nodes={node.name: record}))


def still_due(old: NodeRecord, report: Node) -> dict[str, float]:
    """A report confirms a ratio by changing to it. One that had it all along may predate an earlier write."""
    return {
        name: ratio
        for name, ratio in old.overcommit_due.items()
        if report.writable_ratios is not None
        and (is_same(old.overcommit.get(name), ratio) or not is_same(report.overcommit.get(name), ratio))
    }


def applied(state: State, report: RatiosApplied, now: datetime) -> Facts:
    node = state.nodes.get(report.node)
    if node is None:
        return
    due = dict(node.overcommit_due)
    writes = {name: last for name, last in node.overcommit_writes.items() if now - last.at < CONTESTED_FOR}
    for name, ratio in report.ratios.items():
        count = writes_of(node, name, ratio, now)
        if name in report.changed:
            writes[name] = RatioWrites(ratio=ratio, count=(count := count + 1), at=now)
        if due.get(name) == ratio and (count >= MOST_WRITES or is_same(node.overcommit.get(name), ratio)):
            del due[name]
    record = replace(node, overcommit_due=due, overcommit_writes=writes)
    if record != node:
        yield NodeUpdated(node=node.name, changes=Changes(nodes={node.name: record}))
