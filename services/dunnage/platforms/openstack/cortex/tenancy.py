"""Finds a fleet's fences, which are its tenant filters, and says when one lacks the data that it needs."""

from collections.abc import Iterable

from dunnage.engine.model.policies import tenant_filters
from dunnage.platforms.openstack.base import keys
from dunnage_schemas.policy import Policy, Step

# The kinds of fence, as the header `Dunnage-Fences` names them.
PROJECTS, DOMAINS = "projects", "domains"


def fences_of(policy: Policy) -> tuple[Step, ...]:
    """Returns every fence that a request could meet, whichever pipeline it names."""
    return (*policy.fences, *tenant_filters(policy.pipelines.values()))


def fence_kinds(policy: Policy) -> set[str]:
    return {DOMAINS if step.params.get("label") == keys.DOMAIN else PROJECTS for step in fences_of(policy)}


def why_needs_hypervisors(filters: Iterable[Step]) -> str | None:
    """Returns why a filter would pass every host if `Hypervisor` objects are not read, or None."""
    for step in filters:
        if step.params.get("label") == keys.ALLOWED_PROJECTS:
            return (
                f"{step.alias or step.name} would pass every host, since only Hypervisor objects list a "
                "host's allowed projects: set openstack.hypervisorClusters, or remove the filter"
            )
    return None
