"""Sets each node's overcommit ratios from its traits."""

from collections.abc import Iterable
from datetime import datetime

from dunnage.engine.planners import Plan
from dunnage.engine.state import State
from dunnage_schemas.model import Template
from dunnage_schemas.policy import OvercommitRule
from dunnage_schemas.proposals import SetRatios


def mapped_ratios(node: Template, rules: Iterable[OvercommitRule]) -> dict[str, float]:
    ratios: dict[str, float] = {}
    for rule in rules:
        if rule.has_trait in node.traits if rule.has_trait else rule.hasnt_trait not in node.traits:
            ratios |= rule.overcommit
    return {name: ratio for name, ratio in ratios.items() if name not in node.devices}


def plan_overcommit(state: State, now: datetime) -> Plan:
    """A ratio below what is in use evicts nothing: the node is reported, and takes no more."""
    plan = Plan()
    with state.speculation():
        for name, node in sorted(state.nodes.items()):
            ratios = mapped_ratios(node, state.policy.overcommit)
            differs = any(node.overcommit.get(resource, 1) != ratio for resource, ratio in ratios.items())
            if differs or node.overcommit_before.keys() - ratios.keys():
                plan.attempt(state, SetRatios(node=name, ratios=ratios), now)
            if node.overcommit or ratios:
                over = [
                    one for one in state.over_budget(state.nodes[name]) if one in node.overcommit | ratios
                ]
                if over:
                    plan.obstacles["node", name] = (
                        f"{name} has more {' and '.join(over)} reserved than its overcommit ratio allows; "
                        "that alone evicts nothing, and it takes no more"
                    )
    return plan
