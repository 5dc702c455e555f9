"""Works out where a running server may not be moved, beyond its own selectors and traits.

Dunnage cannot see which of Nova's filters are switched on, so it always obeys the limits that aggregates set.
Every rule here allows the host that the server is on.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from dunnage.engine.model.matching import meets
from dunnage.platforms.openstack.base import keys
from dunnage.platforms.openstack.translate.flavors import RequestGroups, traits_of
from dunnage.platforms.openstack.translate.hosts import HUGE_PAGES_KEY, HYPERVISOR_VERSION
from dunnage.platforms.openstack.translate.layouts import LAYOUT, Layout, can_serve, name_of
from dunnage.platforms.openstack.translate.operators import matches
from dunnage_schemas.constraints import NAME_KEY, NodeRule, Requirement
from dunnage_schemas.model import Node, Workload

Labels = Mapping[str, str]
Terms = list[tuple[Requirement, ...]]

_SCOPE = "aggregate_instance_extra_specs:"
_PROJECT_LISTS = {keys.AGGREGATE_TENANTS: "tenant isolation", keys.ALLOWED_PROJECTS: "allowed projects"}
_HUGE_PAGES = f"its huge pages, which Nova does not show (name their hosts with {HUGE_PAGES_KEY})"
_AGGREGATES = "its flavor's aggregates"


class MigrationConstraints(NamedTuple):
    """What the cloud's aggregates and hosts say about where servers may go."""

    aggregates: tuple[keys.Aggregate, ...]
    # For each label that lists projects, this maps a project to the label's values that name it.
    admitting: Mapping[str, Mapping[str, tuple[str, ...]]]
    layouts: frozenset[Layout]


class Needs(NamedTuple):
    """What a server's flavor and image ask for."""

    specs: Mapping[str, str]
    groups: RequestGroups
    page_size: str | None


def constraints_of(
    aggregates: Iterable[keys.Aggregate], nodes: Iterable[Node], layouts: Iterable[Layout] = ()
) -> MigrationConstraints:
    # A list that no host has yet still gets its rule, which then holds from the moment that one does.
    admitting: dict[str, dict[str, tuple[str, ...]]] = {key: {} for key in _PROJECT_LISTS}
    lists = {(key, node.labels[key]) for node in nodes for key in _PROJECT_LISTS if key in node.labels}
    for key, value in sorted(lists):
        for project in value.split(","):
            admitting[key][project] = (*admitting[key].get(project, ()), value)
    return MigrationConstraints(tuple(aggregates), admitting, frozenset(layouts))


def move_rules(
    constraints: MigrationConstraints, workload: Workload, needs: Needs, labels: Labels, *, older: bool
) -> Iterator[NodeRule]:
    """Yield a server's rules, given its host's `labels`. With `older`, it may go to an older hypervisor."""
    stay = (Requirement(key=NAME_KEY, values=(workload.node or "",)),)

    def holds(terms: Terms) -> bool:
        return any(meets(term, labels) for term in terms)

    def rule(what: str, terms: Terms) -> NodeRule:
        return NodeRule(any_of=tuple(terms) if holds(terms) else (*terms, stay), imposed_by=what)

    def preference(what: str, terms: Terms) -> NodeRule:
        return NodeRule(any_of=tuple(terms), weight=100, imposed_by=what)

    yield rule("live migration", [tuple(_alike(labels, older))])

    for key, by_project in constraints.admitting.items():
        own = _labelled(key, by_project.get(workload.project or "", ()))
        yield rule(_PROJECT_LISTS[key], [*own, _unlabelled(key)])
        # Nova can also be set to keep a project inside its aggregates, and then refuses any other host.
        if holds(own):
            yield preference(_PROJECT_LISTS[key], own)

    required = {trait for group in needs.groups.values() for trait in group.required}.union(workload.traits)
    forbidden = {trait for group in needs.groups.values() for trait in group.forbidden}
    has_suffixed = any(group.required or group.forbidden for suffix, group in needs.groups.items() if suffix)
    if has_suffixed or required != set(workload.traits) or forbidden != set(workload.forbidden_traits):
        able = sorted(name_of(layout) for layout in constraints.layouts if can_serve(layout, needs.groups))
        yield rule("the traits that its flavor and image need", _labelled(LAYOUT, able))

    if needs.page_size:
        yield rule(_HUGE_PAGES, [(Requirement(key=keys.HUGE_PAGES + needs.page_size, operator="Exists"),)])

    aggregates = {keys.AGGREGATE + aggregate.uuid: aggregate for aggregate in constraints.aggregates}
    isolated = (label for label, aggregate in aggregates.items() if not _required(aggregate) <= required)
    # Where it is inside one already, Nova evidently does not isolate that one.
    if outside := _unlabelled(*(key for key in isolated if key not in labels)):
        yield rule("isolated aggregates", [outside])

    for key, wanted in sorted(needs.specs.items()):
        if key.startswith(_SCOPE) or ":" not in key:
            name = key.removeprefix(_SCOPE)
            matching = (label for label, aggregate in aggregates.items() if _offers(aggregate, name, wanted))
            terms: Terms = [(Requirement(key=label, operator="Exists"),) for label in matching]
            if terms:
                # On a host that does not match, either Nova lacks the filter or the aggregates have changed.
                yield rule(_AGGREGATES, terms) if holds(terms) else preference(_AGGREGATES, terms)


def storage_rule(storage: str) -> NodeRule:
    """Keeps an evacuated server where its disks are. Anywhere else Nova would build it anew."""
    return NodeRule(any_of=tuple(_labelled(keys.STORAGE, [storage])), imposed_by="the storage of its disks")


def _alike(labels: Labels, older: bool) -> Iterator[Requirement]:
    """What a destination must have in common with the source."""
    for key in (keys.HYPERVISOR_TYPE, keys.CPU_ARCH, keys.CELL):
        if value := labels.get(key):
            yield Requirement(key=key, values=(value,))
    if keys.CELL not in labels:
        yield from _unlabelled(keys.CELL)
    if (version := labels.get(HYPERVISOR_VERSION)) and not older:
        yield Requirement(key=HYPERVISOR_VERSION, operator="Gt", values=(str(int(version) - 1),))


def _labelled(key: str, values: Iterable[str]) -> Terms:
    return [(Requirement(key=key, values=allowed),)] if (allowed := tuple(values)) else []


def _unlabelled(*label_keys: str) -> tuple[Requirement, ...]:
    return tuple(Requirement(key=key, operator="DoesNotExist") for key in label_keys)


def _required(aggregate: keys.Aggregate) -> set[str]:
    return set(traits_of(aggregate.metadata, "required"))


def _offers(aggregate: keys.Aggregate, key: str, wanted: str) -> bool:
    offered = aggregate.metadata[key].split(",") if key in aggregate.metadata else ()
    return any(matches(value.strip(), wanted) for value in offered)
