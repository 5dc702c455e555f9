"""Sets each node's overcommit ratios from its traits."""

from collections.abc import Iterable
from datetime import datetime

from dunnage.engine.planners import Plan
from dunnage.engine.planners.memory.inspection import Finding, Inspection
from dunnage.engine.rules.ratios import MOST_WRITES, TRUCE, is_same, to_write, with_ratios, writes_of
from dunnage.engine.state import State
from dunnage_schemas.model import Template
from dunnage_schemas.policy import OvercommitRule
from dunnage_schemas.proposals import Action, SetRatios
from dunnage_schemas.records import NodeRecord


def mapped_ratios(node: Template, rules: Iterable[OvercommitRule]) -> dict[str, float]:
    ratios: dict[str, float] = {}
    for rule in rules:
        if rule.has_trait in node.traits if rule.has_trait else rule.hasnt_trait not in node.traits:
            ratios |= rule.overcommit
    return {name: ratio for name, ratio in ratios.items() if name not in node.devices}


def _contested(node: NodeRecord, ratios: dict[str, float], now: datetime) -> str:
    return "; ".join(
        f"the {name} ratio of {node.name} was set to {ratio:g} {MOST_WRITES} times, and something else, such "
        f"as the node's own configuration, keeps changing it to {node.overcommit.get(name, 1):g}; it is left "
        f"alone until {node.overcommit_writes[name].at + TRUCE:%Y-%m-%d %H:%M} UTC"
        for name, ratio in ratios.items()
        if writes_of(node, name, ratio, now) >= MOST_WRITES and not is_same(node.overcommit.get(name), ratio)
    )


class Overcommit:
    """A ratio below what is in use evicts nothing: the node is reported, and takes no more."""

    def __init__(self) -> None:
        self._inspection = Inspection[Action]()

    def plan(self, state: State, now: datetime) -> Plan:
        inspection = self._inspection
        inspection.update(state, now, lambda name: _examine(state, state.nodes[name], now), _suspects)
        return Plan(list(inspection.work.things), dict(inspection.obstacles))


def plan_overcommit(state: State, now: datetime) -> Plan:
    return Overcommit().plan(state, now)


def _suspects(state: State) -> Iterable[str]:
    return state.nodes.keys()


def _examine(state: State, node: NodeRecord, now: datetime) -> Finding[Action] | None:
    ratios = mapped_ratios(node, state.policy.overcommit)
    if not (ratios or node.overcommit or node.overcommit_before or node.overcommit_due):
        return None
    finding: Finding[Action] = Finding({})
    if node.writable_ratios is None:
        differs = any(node.overcommit.get(resource, 1) != ratio for resource, ratio in ratios.items())
    else:
        # One that cannot be written just now stays Dunnage's, so that it is restored in the end.
        writable = {*node.writable_ratios, *node.overcommit_before}
        ratios = {resource: ratio for resource, ratio in ratios.items() if resource in writable}
        differs = to_write(node, ratios, now) != node.overcommit_due
        if contested := _contested(node, ratios, now):
            finding.obstacles["ratio", node.name] = contested
        truces = (writes.at + TRUCE for writes in node.overcommit_writes.values())
        finding.until = min((end for end in truces if end > now), default=None)
    rated = node
    if (differs or node.overcommit_before.keys() - ratios.keys()) and not state.undecidable:
        finding.work, rated = SetRatios(node=node.name, ratios=ratios), with_ratios(node, ratios, now)
    if (concerned := node.overcommit | ratios) and (
        over := [one for one in state.over_budget(rated) if one in concerned]
    ):
        finding.obstacles["node", node.name] = (
            f"{node.name} has more {' and '.join(over)} reserved than its overcommit ratio allows; "
            "that alone evicts nothing, and it takes no more"
        )
    return finding
