"""Where a running server may not be moved, beyond what its own flavor and image say.

Dunnage cannot see which of its filters Nova has switched on, so it keeps to the fences that aggregates put
up in any case. No rule here ever puts a server in the wrong where it is.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from dunnage.engine.matching import meets
from dunnage.platforms.openstack import keys
from dunnage.platforms.openstack.demands import traits_of, values_of
from dunnage.platforms.openstack.hosts import HYPERVISOR_VERSION
from dunnage_schemas.constraints import NAME_KEY, NodeRule, Requirement
from dunnage_schemas.model import Node, Workload

_SCOPE = "aggregate_instance_extra_specs:"
_PROJECT_LISTS = {keys.AGGREGATE_TENANTS: "tenant isolation", keys.ALLOWED_PROJECTS: "allowed projects"}


class Fences(NamedTuple):
    aggregates: tuple[keys.Aggregate, ...]
    # For each label that lists projects: by project, the values of it that name the project.
    admitting: Mapping[str, Mapping[str, tuple[str, ...]]]


def fences_of(aggregates: Iterable[keys.Aggregate], nodes: Iterable[Node]) -> Fences:
    admitting: dict[str, dict[str, tuple[str, ...]]] = {}
    lists = {(key, node.labels[key]) for node in nodes for key in _PROJECT_LISTS if key in node.labels}
    for key, value in sorted(lists):
        by_project = admitting.setdefault(key, {})
        for project in value.split(","):
            by_project[project] = (*by_project.get(project, ()), value)
    return Fences(tuple(aggregates), admitting)


def move_rules(
    fences: Fences, workload: Workload, specs: Mapping[str, str], labels: Mapping[str, str], *, older: bool
) -> Iterator[NodeRule]:
    """`labels` are those of the server's host. With `older`, it may go to an older hypervisor."""
    stay = (Requirement(key=NAME_KEY, values=(workload.node or "",)),)

    def rule(what: str, terms: list[tuple[Requirement, ...]]) -> NodeRule:
        holds = any(meets(term, labels) for term in terms)
        return NodeRule(any_of=tuple(terms) if holds else (*terms, stay), imposed_by=what)

    alike = []
    if kind := labels.get(keys.HYPERVISOR_TYPE):
        alike.append(Requirement(key=keys.HYPERVISOR_TYPE, values=(kind,)))
    if architecture := labels.get(keys.CPU_ARCH):
        alike.append(Requirement(key=keys.CPU_ARCH, values=(architecture,)))
    if (version := labels.get(HYPERVISOR_VERSION)) and not older:
        alike.append(Requirement(key=HYPERVISOR_VERSION, operator="Gt", values=(str(int(version) - 1),)))
    if alike:
        yield rule("live migration", [tuple(alike)])

    for key, by_project in fences.admitting.items():
        own = by_project.get(workload.project or "", ())
        terms: list[tuple[Requirement, ...]] = [(Requirement(key=key, values=own),)] if own else []
        # Nova can also keep a project inside the aggregates that name it.
        if key != keys.AGGREGATE_TENANTS or labels.get(key) not in own:
            terms.append((Requirement(key=key, operator="DoesNotExist"),))
        yield rule(_PROJECT_LISTS[key], terms)

    if isolated := [one for one in fences.aggregates if not _required(one) <= set(workload.traits)]:
        outside = (Requirement(key=keys.AGGREGATE + one.uuid, operator="DoesNotExist") for one in isolated)
        # Where it is inside one already, Nova evidently does not isolate that one.
        if term := tuple(one for one in outside if one.key not in labels):
            yield rule("isolated aggregates", [term])

    for key in sorted(one for one in specs if one.startswith(_SCOPE)):
        matching = (one for one in fences.aggregates if _offers(one, key.removeprefix(_SCOPE), specs[key]))
        terms = [(Requirement(key=keys.AGGREGATE + one.uuid, operator="Exists"),) for one in matching]
        if any(meets(term, labels) for term in terms):
            yield rule("its flavor's aggregates", terms)


def _required(aggregate: keys.Aggregate) -> set[str]:
    return set(traits_of(aggregate.metadata, "required"))


def _offers(aggregate: keys.Aggregate, key: str, wanted: str) -> bool:
    offered = aggregate.metadata[key].split(",") if key in aggregate.metadata else ()
    return any(one.strip() in values_of(wanted) for one in offered)
