"""The policy in force: the fleet's own, with what other sources add to it."""

import re
from collections.abc import Iterable, Mapping
from functools import reduce

from msgspec.structs import replace

from dunnage_schemas.constraints import NAME_KEY
from dunnage_schemas.facts import CURRENT
from dunnage_schemas.limits import MAX_HEADROOM_ENTRIES, MAX_SLOTS
from dunnage_schemas.policy import Autoscaling, Balance, Brakes, PipelineSpec, Policy, PolicyExtension, Step
from dunnage_schemas.quantities import Resources

# The filters that keep tenants apart.
TENANT_FILTERS = ("listed-projects", "label-needs-trait")
# The resource that each word in the name of a metric stands for.
_MEASURED = {"cpu": "cpu", "memory": "memory", "mem": "memory", "ram": "memory", "gpu": "gpu"}


def spread_keys(policy: Policy) -> tuple[str, ...]:
    """The topology keys over which a service's replicas are spread, unless they have rules of their own."""
    return ("zone", NAME_KEY) if policy.spread_over is None else policy.spread_over


def measured_resource(balance: Balance) -> str:
    """The resource that the balanced metric is about."""
    words = re.split("[^a-z]+", balance.metric.lower())
    return balance.resource or next((_MEASURED[word] for word in words if word in _MEASURED), "cpu")


def tenant_filters(pipelines: Iterable[PipelineSpec]) -> tuple[Step, ...]:
    return distinct(step for spec in pipelines for step in spec.filters if step.name in TENANT_FILTERS)


def distinct(steps: Iterable[Step]) -> tuple[Step, ...]:
    """A step's parameters cannot be hashed, so steps are compared one by one."""
    kept: list[Step] = []
    for step in steps:
        if step not in kept:
            kept.append(step)
    return tuple(kept)


def unbraked(policy: Policy) -> Policy:
    """The policy with no removal in doubt, and no limit on how fast pools change."""
    return replace(policy, brakes=Brakes(share=1, add_nodes=1_000_000, remove_nodes=1_000_000))


def stored_as(given: Policy | PolicyExtension) -> tuple[str, Policy]:
    """The key and the record under which a policy or an extension is stored."""
    if isinstance(given, Policy):
        return CURRENT, given
    return f"from/{given.source}", Policy(
        assignment_groups=given.assignment_groups,
        pipelines=given.pipelines,
        steal=given.steal,
        spread_over=given.spread_over,
        autoscaler=Autoscaling(template_defaults=given.template_defaults, daemons=given.daemons),
    )


def extended(policy: Policy, part: Policy) -> Policy:
    groups = {group.name: group for group in (*policy.assignment_groups, *part.assignment_groups)}
    defaults = Resources({**part.autoscaler.template_defaults, **policy.autoscaler.template_defaults})
    daemons = policy.autoscaler.daemons
    if part.autoscaler.daemons is not None:
        by_name = {daemon.name: daemon for daemon in (*(daemons or ()), *part.autoscaler.daemons)}
        daemons = tuple(by_name.values())
    return replace(
        policy,
        assignment_groups=tuple(groups.values()),
        pipelines=policy.pipelines | part.pipelines,
        steal=policy.steal or part.steal,
        spread_over=part.spread_over if policy.spread_over is None else policy.spread_over,
        autoscaler=replace(policy.autoscaler, template_defaults=defaults, daemons=daemons),
    )


def in_force(policies: Mapping[str, Policy]) -> Policy:
    """Merge the stored policies. A source's tenant filters become fences, so no pipeline avoids them."""
    parts = [policies[key] for key in sorted(policies.keys() - {CURRENT})]
    policy = reduce(extended, parts, with_bounded_headroom(policies.get(CURRENT) or Policy()))
    added = sorted({name for part in parts for name in part.pipelines})
    fences = tenant_filters(policy.pipelines[name] for name in added)
    return replace(policy, fences=distinct((*policy.fences, *fences))) if fences else policy


def with_bounded_headroom(policy: Policy) -> Policy:
    """A policy that was stored before the limits existed counts only as far as they go."""
    entries, left = [], MAX_SLOTS
    for entry in policy.headroom[:MAX_HEADROOM_ENTRIES]:
        entries.append(replace(entry, count=min(entry.count, left)))
        left -= entries[-1].count
    return policy if tuple(entries) == policy.headroom else replace(policy, headroom=tuple(entries))
