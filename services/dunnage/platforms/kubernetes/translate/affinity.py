"""Translates a pod's selectors, affinity, topology spread and tolerations."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

from msgspec.structs import replace

from dunnage.engine.model.shape import ASSIGNMENT_KEY
from dunnage.platforms.kubernetes.base.wire import Expression, LabelSelector, NodeTerm, Pod, PodTerm
from dunnage.platforms.kubernetes.translate.marks import ASSIGNMENT_PREFIX
from dunnage_schemas.constraints import NAME_KEY, NodeRule, PeerRule, Peers, Requirement, Spread
from dunnage_schemas.model import Toleration

# Every namespace has this label, with its name.
NAMESPACE_LABEL = "kubernetes.io/metadata.name"
_NOBODY = Peers(projects=())
_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")


def _requirement(expression: Expression) -> Requirement:
    if expression.operator not in _OPERATORS:
        raise ValueError(f"the operator {expression.operator!r} is not known")
    return Requirement(key=expression.key, operator=cast(Any, expression.operator), values=expression.values)


def requirements(selector: LabelSelector) -> tuple[Requirement, ...]:
    labels = (Requirement(key=key, values=(value,)) for key, value in sorted(selector.match_labels.items()))
    return *labels, *map(_requirement, selector.match_expressions)


def any_of(terms: Iterable[NodeTerm]) -> tuple[tuple[Requirement, ...], ...]:
    """Translate node terms. An empty term matches no node, and the only field to test is the node's name."""
    translated = []
    for term in terms:
        by_name = (replace(field, key=NAME_KEY) for field in term.match_fields)
        translated.append(tuple(map(_requirement, (*term.match_expressions, *by_name))))
    return tuple(filter(None, translated))


def node_rules(pod: Pod) -> Iterator[NodeRule]:
    affinity = pod.spec.affinity.node_affinity
    if affinity.required is not None:
        yield NodeRule(any_of=any_of(affinity.required.node_selector_terms))
    for term in affinity.preferred:
        if term.weight:
            yield NodeRule(any_of=any_of([term.preference]), weight=term.weight)


def peer_rules(pod: Pod, *, namespaces_known: bool) -> Iterator[PeerRule]:
    """Translate pod affinity. If namespaces' labels are unknown, anti-affinity by them applies to all."""
    affinity = pod.spec.affinity
    for terms, apart in ((affinity.pod_affinity, False), (affinity.pod_anti_affinity, True)):
        preferred = ((entry.pod_affinity_term, entry.weight) for entry in terms.preferred if entry.weight)
        for term, weight in (*((term, 0) for term in terms.required), *preferred):
            peers = _peers(term, pod.metadata.namespace)
            if apart and not namespaces_known and peers.project_labels:
                by_name = tuple(label for label in peers.project_labels if label.key == NAMESPACE_LABEL)
                peers = replace(peers, project_labels=by_name)
            yield PeerRule(peers=peers, topology_key=term.topology_key, apart=apart, weight=weight)


def _peers(term: PodTerm, namespace: str) -> Peers:
    if term.label_selector is None:
        return _NOBODY
    labels = requirements(term.label_selector)
    if term.namespace_selector is None:
        return Peers(labels=labels, projects=term.namespaces or (namespace,))
    project_labels = requirements(term.namespace_selector)
    return Peers(labels=labels, projects=term.namespaces, project_labels=project_labels)


def spread_rules(pod: Pod) -> Iterator[Spread]:
    """Translate spread constraints. Here an empty selector counts no pod, unlike anywhere else."""
    own = pod.metadata.labels
    for constraint in pod.spec.topology_spread_constraints:
        labels: tuple[Requirement, ...] = ()
        if constraint.label_selector is not None:
            keys = (key for key in constraint.match_label_keys if key in own)
            shared = (Requirement(key=key, values=(own[key],)) for key in keys)
            labels = tuple(dict.fromkeys((*requirements(constraint.label_selector), *shared)))
        yield Spread(
            peers=Peers(labels=labels, projects=(pod.metadata.namespace,)) if labels else _NOBODY,
            topology_key=constraint.topology_key,
            max_skew=constraint.max_skew,
            min_domains=constraint.min_domains,
            soft=constraint.when_unsatisfiable == "ScheduleAnyway",
            selected_only=constraint.node_affinity_policy == "Honor",
            tolerated_only=constraint.node_taints_policy == "Honor",
        )


def tolerations(pod: Pod) -> Iterator[Toleration]:
    """Translate tolerations. One with an unknown operator tolerates nothing."""
    for given in pod.spec.tolerations:
        if given.operator in ("", "Equal", "Exists"):
            operator, effect = cast(Any, given.operator or "Equal"), cast(Any, given.effect or None)
            toleration = Toleration(key=given.key, operator=operator, value=given.value, effect=effect)
            yield toleration
            # The engine gives a node its assignment's taint, under its own key, before that is written.
            if given.key.startswith(ASSIGNMENT_PREFIX):
                yield replace(toleration, key=ASSIGNMENT_KEY + given.key.removeprefix(ASSIGNMENT_PREFIX))
