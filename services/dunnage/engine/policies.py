"""The policy in force: the fleet's own, with what other sources add to it."""

from collections.abc import Mapping
from functools import reduce

from msgspec.structs import replace

from dunnage_schemas.constraints import NAME_KEY
from dunnage_schemas.facts import CURRENT
from dunnage_schemas.policy import Autoscaling, Policy, PolicyExtension
from dunnage_schemas.quantities import Resources


def spread_keys(policy: Policy) -> tuple[str, ...]:
    """The topology keys over which a service's replicas are spread, unless they have rules of their own."""
    return ("zone", NAME_KEY) if policy.spread_over is None else policy.spread_over


def as_policy(extension: PolicyExtension) -> Policy:
    """How an extension is stored."""
    return Policy(
        assignment_groups=extension.assignment_groups,
        pipelines=extension.pipelines,
        steal=extension.steal,
        spread_over=extension.spread_over,
        autoscaler=Autoscaling(template_defaults=extension.template_defaults),
    )


def extended(policy: Policy, part: Policy) -> Policy:
    groups = {one.name: one for one in (*policy.assignment_groups, *part.assignment_groups)}
    defaults = Resources({**part.autoscaler.template_defaults, **policy.autoscaler.template_defaults})
    return replace(
        policy,
        assignment_groups=tuple(groups.values()),
        pipelines=policy.pipelines | part.pipelines,
        steal=policy.steal or part.steal,
        spread_over=part.spread_over if policy.spread_over is None else policy.spread_over,
        autoscaler=replace(policy.autoscaler, template_defaults=defaults),
    )


def in_force(policies: Mapping[str, Policy]) -> Policy:
    parts = (policies[key] for key in sorted(policies.keys() - {CURRENT}))
    return reduce(extended, parts, policies.get(CURRENT) or Policy())
