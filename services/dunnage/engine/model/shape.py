"""A shape is the part of a workload that the pipeline reads. Its constraints are matched with nodes here."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dunnage.engine.model.amounts import Parts, charge, shared_parts
from dunnage.engine.model.claims import Claim, open_claims
from dunnage.engine.model.matching import Tags, meets, tags_of
from dunnage_schemas.constraints import FLEET_KEY, NAME_KEY, NodeRule, PeerRule, Port, Spread
from dunnage_schemas.model import Gang, Group, Selector, Taint, Toleration
from dunnage_schemas.quantities import NOTHING, Resources
from dunnage_schemas.records import NodeRecord, WorkloadRecord
from dunnage_schemas.reservations import Occupant

# A node in an assignment group has the label, and perhaps the taint, of this prefix and the group's name.
ASSIGNMENT_KEY = "assignment/"
# A spread that honours taints sees this one on a node that is being emptied.
CLOSED = Taint(key="dunnage/closed")
# No capacity reservation has this name.
NO_SLOT = "\0"

Terms = tuple[tuple[str, tuple[str, ...]], ...]


class Shape(NamedTuple):
    """All that decides where a workload may go. Workloads of one shape share their cached scores."""

    charge: Resources
    selector: Terms = ()
    traits: tuple[str, ...] = ()
    forbidden_traits: tuple[str, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    group: Group | None = None
    migratable: bool = False
    failed_on: tuple[str, ...] = ()
    tags: Tags = Tags()
    node_affinity: tuple[NodeRule, ...] = ()
    peer_affinity: tuple[PeerRule, ...] = ()
    spread: tuple[Spread, ...] = ()
    ports: tuple[Port, ...] = ()
    tolerates_cordon: bool = False
    blocked: str | None = None
    pipeline: str | None = None
    # The node that it runs on. It is set only if the workload names a pipeline, since it splits the caches.
    source: str | None = None
    # Its room is judged as if nothing else were on a node.
    alone: bool = False
    service: str | None = None
    # Only a workload that has yet to start has this, since none is moved to a node that is not ready.
    tolerates_unready: bool = False
    daemon: bool = False
    claims: tuple[Claim, ...] = ()
    # The parts of `charge` that a node which has them already is not charged again.
    shared: Parts = ()
    gang: Gang | None = None
    # The capacity reservation whose slots it may use. None stands for any of its project's.
    slot: str | None = None
    # It also needs standbys, so it may have to wait where a workload that is otherwise alike need not.
    protected: bool = False
    # It may use failover room, since it restarts after a failure or an operator has it moved.
    urgent: bool = False
    # The domains, as keys and values, whose failure it would not survive although it is protected.
    uncovered: tuple[tuple[str, str], ...] = ()

    @property
    def is_spread(self) -> bool:
        """Whether its service, its group or a rule about its peers may draw it away from the best fit."""
        return bool(self.service or self.spread or self.peer_affinity or self.group)


def shape_of(workload: Occupant) -> Shape:
    return Shape(
        charge(workload),
        terms_of(workload.selector),
        workload.traits,
        workload.forbidden_traits,
        workload.tolerations,
        workload.group,
        workload.migratable,
        workload.failed_on,
        tags_of(workload),
        workload.node_affinity,
        workload.peer_affinity,
        workload.spread,
        workload.ports,
        workload.tolerates_cordon,
        workload.blocked,
        workload.pipeline,
        workload.node if workload.pipeline and workload.state == "running" else None,
        False,
        workload.service,
        workload.tolerates_unready and workload.state != "running",
        workload.daemon,
        open_claims(workload) if workload.volume_claims or workload.device_claims else (),
        shared_parts(workload) if workload.shared else (),
        workload.gang,
        _slot_of(workload) if workload.project else None,
        workload.protected,
    )


def _slot_of(workload: Occupant) -> str | None:
    """A workload that runs outside the slots stays outside, so that moves do not use a reservation up."""
    return workload.slot or NO_SLOT if workload.state == "running" else workload.slot


def confinement_of(workload: WorkloadRecord) -> Shape | None:
    """A shape with only the workload's selector, traits and hard node rules, if it has any."""
    hard = workload.node_affinity and tuple(rule for rule in workload.node_affinity if not rule.weight)
    if not (hard or workload.selector or workload.traits or workload.forbidden_traits):
        return None
    terms = terms_of(workload.selector)
    return Shape(NOTHING, terms, workload.traits, workload.forbidden_traits, node_affinity=hard)


def terms_of(selector: Selector) -> Terms:
    if not selector:
        return ()
    return tuple(sorted((key, (text,) if isinstance(text, str) else text) for key, text in selector.items()))


def selects(terms: Terms, labels: Mapping[str, str]) -> bool:
    return all(labels.get(key) in allowed for key, allowed in terms)


def labels_of(node: NodeRecord) -> Mapping[str, str]:
    marks = node.marks.items()
    assigned = {ASSIGNMENT_KEY + group: mark.assignment for group, mark in marks if mark.assignment}
    return node.labels | assigned if assigned else node.labels


def topology_of(node: NodeRecord) -> Mapping[str, str]:
    """A node's labels, with the keys `@name` and `@fleet` that every node has."""
    return {**labels_of(node), NAME_KEY: node.name, FLEET_KEY: ""}


def satisfies(rule: NodeRule, node: NodeRecord) -> bool:
    labels = topology_of(node)
    return any(meets(term, labels) for term in rule.any_of)


def has_traits(required: tuple[str, ...], forbidden: tuple[str, ...], node: NodeRecord) -> bool:
    traits = set(node.traits)
    return traits.issuperset(required) and traits.isdisjoint(forbidden)


def taints_of(node: NodeRecord) -> Iterable[Taint]:
    yield from node.taints
    for group, mark in node.marks.items():
        if mark.assignment and mark.taint_effect:
            yield Taint(key=ASSIGNMENT_KEY + group, value=mark.assignment, effect=mark.taint_effect)


def untolerated(tolerations: tuple[Toleration, ...], node: NodeRecord) -> list[Taint]:
    return [taint for taint in taints_of(node) if not any(tolerates(given, taint) for given in tolerations)]


def tolerates(toleration: Toleration, taint: Taint) -> bool:
    return (
        toleration.effect in (None, taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
    )
