"""Sets each node's overcommit ratios from its traits."""

from collections.abc import Iterable
from datetime import datetime

from dunnage.engine.planners import Plan
from dunnage.engine.rules.ratios import CONTESTED_FOR, MOST_WRITES, is_same, to_write, with_ratios, writes_of
from dunnage.engine.state import State
from dunnage_schemas.model import Template
from dunnage_schemas.policy import OvercommitRule
from dunnage_schemas.proposals import SetRatios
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
        f"alone until {node.overcommit_writes[name].at + CONTESTED_FOR:%Y-%m-%d %H:%M} UTC"
        for name, ratio in ratios.items()
        if writes_of(node, name, ratio, now) >= MOST_WRITES and not is_same(node.overcommit.get(name), ratio)
    )


def plan_overcommit(state: State, now: datetime) -> Plan:
    """A ratio below what is in use evicts nothing: the node is reported, and takes no more."""
    plan = Plan()
    for name in sorted(state.nodes):
        _plan_node(state, state.nodes[name], plan, now)
    return plan


def _plan_node(state: State, node: NodeRecord, plan: Plan, now: datetime) -> None:
    ratios = mapped_ratios(node, state.policy.overcommit)
    if not (ratios or node.overcommit or node.overcommit_before or node.overcommit_due):
        return
    if node.writable_ratios is None:
        differs = any(node.overcommit.get(resource, 1) != ratio for resource, ratio in ratios.items())
    else:
        # One that cannot be written just now stays Dunnage's, so that it is restored in the end.
        writable = {*node.writable_ratios, *node.overcommit_before}
        ratios = {resource: ratio for resource, ratio in ratios.items() if resource in writable}
        differs = to_write(node, ratios, now) != node.overcommit_due
        if contested := _contested(node, ratios, now):
            plan.obstacles["ratio", node.name] = contested
    rated = node
    if (differs or node.overcommit_before.keys() - ratios.keys()) and not state.undecidable:
        plan.actions.append(SetRatios(node=node.name, ratios=ratios))
        rated = with_ratios(node, ratios, now)
    concerned = node.overcommit | ratios
    if concerned and (over := [name for name in state.overloaded_resources(rated) if name in concerned]):
        plan.obstacles["node", node.name] = (
            f"{node.name} has more {' and '.join(over)} reserved than its overcommit ratio allows; "
            "that alone evicts nothing, and it takes no more"
        )
