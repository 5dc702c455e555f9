"""Translates Nova's request into an `Offer`, which the engine answers."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from msgspec.structs import replace

from dunnage.engine.model.errors import UnknownStep
from dunnage.engine.planners.offers import Offer
from dunnage.engine.rules.failover import standbys_for_restart
from dunnage.engine.rules.holds import hold_of
from dunnage.engine.rules.reservations import destination_of
from dunnage.engine.scoring.node_rows import EVERY_ROW
from dunnage.engine.scoring.steps.catalog import pipeline_spec
from dunnage.engine.state import State
from dunnage.platforms.openstack.base import keys
from dunnage.platforms.openstack.cortex import request as nova
from dunnage.platforms.openstack.cortex.request import Malformed, Request, ServerGroup, Spec, unwrapped
from dunnage.platforms.openstack.cortex.settings import CortexSettings
from dunnage.platforms.openstack.cortex.tenancy import DOMAINS, fence_kinds
from dunnage.platforms.openstack.translate import demands, flavors
from dunnage.platforms.openstack.translate.protection import is_protected_flavor
from dunnage_schemas.codec import encode
from dunnage_schemas.constraints import NAME_KEY, NodeRule, Requirement
from dunnage_schemas.limits import excess
from dunnage_schemas.model import Selector, Workload
from dunnage_schemas.proposals import Claim
from dunnage_schemas.quantities import MAX_AMOUNT, Resources
from dunnage_schemas.records import WorkloadRecord

# To Nova a cold migration is a resize. One of ours is told apart, since it has its room already.
_COLD = "cold_migrate"
_PURPOSES = {
    "create": "a new server",
    "rebuild": "a rebuild",
    "resize": "a resize",
    "live_migrate": "a live migration",
    "evacuate": "an evacuation",
    _COLD: "a cold migration",
}
# Where Cortex reads a host's zone.
_TOPOLOGY_ZONE = "topology.kubernetes.io/zone"
_NO_DOMAIN = f"the request has no hint {keys.DOMAIN}, so it was not taken for an external customer's"


def wanted_pipeline(request: Request) -> str | None:
    return request.pipeline or demands.inferred_pipeline(request.spec.data.flavor.data.specs())


def offer_of(
    request: Request, state: State, settings: CortexSettings, seed: str, protected_flavors: Iterable[str] = ()
) -> Offer:
    """`seed` is unique to the request. Raises `Malformed`."""
    spec, options, offered = request.spec.data, request.options or nova.Options(), request.offered()
    name = spec.instance_uuid or f"unnamed-{seed}"
    hold = hold_of(state, name)
    known = state.workloads.get(name)
    known = known if known and known.node and known.state != "expected" else None
    group = unwrapped(spec.instance_group) or ServerGroup()
    zone = _zone(state, spec, known, offered)
    workload = _as_known_to(state, _server(name, spec, known, zone=zone), offered)
    if known is None and is_protected_flavor(spec.flavor.data.name, protected_flavors):
        workload = replace(workload, protected=True)

    intent = _intent(state, spec, workload, known)
    source = spec.hint("source_host") if intent not in ("create", "rebuild") else None
    source = source or (known.node if known else None)
    # Nova asks once more after the last server of a multiple boot, and only to find alternates.
    repeated = hold if (spec.num_instances or 1) > 1 and intent == "create" else None
    charged_on = repeated.node if repeated else _charged_on(state, intent, known)

    rules = [*workload.node_affinity, *_instructions(state, spec)]
    # A user can give any hint, so only the host that a server is on is spared the filters for a rebuild.
    home = known.node if known else next(iter(spec.force_hosts or ()), None)
    in_place = intent == "rebuild" and home in offered
    if in_place:
        rules += _hosts("In", [home], "a rebuild in place")
    if intent in ("live_migrate", "evacuate") and source:
        rules += _hosts("NotIn", [source], "a move away")
    if not in_place and (own := workload.group) and group.hosts:
        if own.policy == "affinity":
            # Nova knows where the members are. A hold of ours may still be on a host that it did not take.
            rules += _hosts("In", group.hosts, "its affinity group")
            workload = replace(workload, group=None)
        elif own.policy == "anti-affinity" and own.max_per_node == 1:
            # Nova lists the server's own host too, but not one that it is only to be moved to.
            others = set(group.hosts) - {source, repeated.node if repeated else None}
            rules += _hosts("NotIn", others, "its anti-affinity group")

    # A user can give any hint, so a new server gets no failover room by it.
    members, restarts = group.members or (), intent == "evacuate" and known is not None
    claim = Claim(
        workload=replace(workload, node_affinity=tuple(rules), pipeline=_pipeline(state, request)),
        group_members=tuple(member for member in members if member != name and member in state.workloads),
        source=source if intent == "live_migrate" else None,
        urgent=restarts,
    )
    if found := excess(claim, encode(claim)):
        raise Malformed("spec", f"its constraints are beyond a limit: {': '.join(filter(None, found))}")
    lacks_domain = keys.DOMAIN not in workload.labels and DOMAINS in fence_kinds(state.policy)
    holding = not (options.read_only or options.skip_inflight or repeated)
    return Offer(
        claim=claim,
        purpose=_PURPOSES[intent],
        weights=offered,
        unmeasured=frozenset(host for host in offered if _is_bare_metal(state, host)),
        doubt=_NO_DOMAIN if lacks_domain else None,
        limited=settings.nova_limit_hosts_to_request,
        most=options.max_candidates or 0,
        shuffled=settings.evacuation_shuffle_k if intent == "evacuate" else 0,
        seed=seed,
        charged_on=charged_on,
        standbys=standbys_for_restart(state, name) if restarts else (),
        in_place=in_place,
        assume_empty=bool(options.assume_empty_hosts),
        hold_for=settings.hold_for if holding else None,
        logged=not (options.read_only or options.skip_history),
        fallback=None if in_place else _unpinned(state, spec, claim, offered),
    )


def _server(
    name: str, spec: Spec, known: WorkloadRecord | None, *, zone: str | None = None, pinning: bool = True
) -> Workload:
    flavor, group = spec.flavor.data, unwrapped(spec.instance_group) or ServerGroup()
    sizes = (flavor.root_gb or 0, flavor.ephemeral_gb or 0, flavor.swap or 0)
    policy, group_name = group.policy or next(iter(group.policies or ()), None), group.uuid or group.name
    return demands.server_workload(
        name,
        flavors.Flavor(flavor.vcpus, flavor.memory_mb, *sizes, flavor.specs()),
        project=spec.project_id,
        domain=spec.hint("domain_name") or (known.labels.get(keys.DOMAIN) if known else None),
        zone=zone,
        image_properties=spec.image_properties(),
        volume_backed=bool(spec.is_bfv),
        pinning=pinning,
        group=demands.server_group(group_name, policy, group.rules) if group_name else None,
    )


def _zone(state: State, spec: Spec, known: WorkloadRecord | None, offered: Iterable[str]) -> str | None:
    """A server that is outside its pinned zone stays in its present one, if Nova offers a host there."""
    if known is None or not spec.availability_zone:
        return spec.availability_zone
    if destination_of(state, known.name):
        # A move of ours keeps to the present zone already.
        return None

    def zone_of(host: str | None) -> str | None:
        labels = state.nodes[host].labels if host and host in state.nodes else {}
        return labels.get(keys.ZONE) or labels.get(_TOPOLOGY_ZONE)

    present, ignored = zone_of(known.node), spec.ignore_hosts or ()
    is_offered = present and any(zone_of(host) == present for host in offered if host not in ignored)
    return present if is_offered else spec.availability_zone


def _unpinned(state: State, spec: Spec, claim: Claim, offered: Iterable[str]) -> Claim | None:
    """The claim for the hosts that have no `PCPU`, which Nova offers to a pinned server for their `VCPU`."""
    if not flavors.may_fall_back(spec.flavor.data.specs(), spec.image_properties()):
        return None
    nodes = (state.nodes[host] for host in offered if host in state.nodes)
    if not (hosts := [node.name for node in nodes if keys.DEDICATED_CPU not in node.capacity]):
        return None
    pinned = claim.workload
    unpinned = _as_known_to(state, _server(pinned.name, spec, None, pinning=False), hosts)
    rules = (*pinned.node_affinity, *_hosts("In", hosts, "the fall-back to VCPU"))
    return replace(claim, workload=replace(pinned, requests=unpinned.requests, node_affinity=rules))


def _as_known_to(state: State, workload: Workload, offered: Iterable[str]) -> Workload:
    """Drops the demands that the fleet cannot judge, as when its nodes come from a file. Nova checks them."""
    nodes = [state.nodes[host] for host in offered if host in state.nodes]
    forbidden = set(workload.forbidden_traits)
    for node in nodes if forbidden else ():
        forbidden.difference_update(keys.nested_traits(node.labels))
    requests = dict(workload.requests)
    selector: Selector = {}
    if any("disk" not in node.capacity for node in nodes):
        requests.pop("disk", None)
    for resource in sorted(requests.keys() - {"cpu"}):
        if not state.columns.resource(resource).limit.any():
            amount = requests.pop(resource)
            if resource == keys.DEDICATED_CPU:
                requests["cpu"] = min(amount + requests.get("cpu", 0), MAX_AMOUNT)
    for key, allowed in workload.selector.items():
        labels = (key, _TOPOLOGY_ZONE) if key == keys.ZONE else (key,)
        if label := next((candidate for candidate in labels if _is_stated(state, candidate)), None):
            selector[label] = allowed
    return replace(
        workload, requests=Resources(requests), selector=selector, forbidden_traits=tuple(sorted(forbidden))
    )


def _is_bare_metal(state: State, host: str) -> bool:
    return host in state.nodes and state.nodes[host].labels.get(keys.HYPERVISOR_TYPE) == keys.BARE_METAL


def _is_stated(state: State, label: str) -> bool:
    return bool(state.columns.where(("labelled", label), lambda node: label in node.labels, EVERY_ROW).any())


def _intent(state: State, spec: Spec, workload: Workload, known: WorkloadRecord | None) -> str:
    """Stock Nova names only a rebuild. What else it does to a server that we know shows in the request."""
    hinted = spec.hint("_nova_check_type")
    same_size = known is not None and _size(workload.requests) == _size(known.requests)
    move = state.moves.get(known.move or "") if known else None
    if move and move.method == "cold" and same_size and hinted in (None, "resize"):
        return _COLD
    if hinted and hinted in _PURPOSES and hinted != _COLD:
        return hinted
    if known is None or known.node is None:
        return "create"
    if known.node in (spec.ignore_hosts or ()):
        if known.node not in state.nodes or not state.nodes[known.node].ready:
            return "evacuate"
        if destination_of(state, known.name) or same_size:
            return "live_migrate"
    return "create" if same_size else "resize"


def _size(requests: Mapping[str, int]) -> tuple[int, int]:
    return requests.get("cpu", 0) + requests.get(keys.DEDICATED_CPU, 0), requests.get("memory", 0)


def _charged_on(state: State, intent: str, known: WorkloadRecord | None) -> str | None:
    """Returns the node that is already charged: a move's destination, or the host of a server that stays."""
    if known is None or intent == "resize":
        return None
    if intent == "rebuild":
        return known.node
    return destination_of(state, known.name) or (known.node if intent == "create" else None)


def _instructions(state: State, spec: Spec) -> Iterator[NodeRule]:
    destination = unwrapped(spec.requested_destination) or nova.Destination()
    yield from _hosts("NotIn", spec.ignore_hosts or (), "ignore_hosts")
    yield from _hosts("In", spec.force_hosts or (), "force_hosts")
    yield from _hosts("In", filter(None, [destination.host]), "the requested destination")
    for choice in destination.aggregates or ():
        labels = [keys.AGGREGATE + uuid.strip() for uuid in choice.split(",")]
        # Placement has aggregates that Nova's API does not show.
        if stated := [label for label in labels if _is_stated(state, label)]:
            terms = tuple((Requirement(key=label, operator="Exists"),) for label in stated)
            yield NodeRule(any_of=terms, imposed_by="the requested aggregates")
    if forbidden := sorted(destination.forbidden_aggregates or ()):
        outside = tuple(Requirement(key=keys.AGGREGATE + uuid, operator="DoesNotExist") for uuid in forbidden)
        yield NodeRule(any_of=(outside,), imposed_by="the forbidden aggregates")


def _hosts(operator: Literal["In", "NotIn"], hosts: Iterable[str | None], cause: str) -> list[NodeRule]:
    if not (names := tuple(sorted(set(filter(None, hosts))))):
        return []
    term = (Requirement(key=NAME_KEY, operator=operator, values=names),)
    return [NodeRule(any_of=(term,), imposed_by=cause)]


def _pipeline(state: State, request: Request) -> str | None:
    """Returns None for the fleet's default, which replaces any of Cortex's usual four that is not loaded."""
    name = wanted_pipeline(request)
    try:
        pipeline_spec(state.policy, name)
    except UnknownStep as error:
        if name in demands.INFERRED_PIPELINES:
            return None
        raise Malformed("pipeline", str(error)) from None
    return name
