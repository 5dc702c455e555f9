"""Checks and translates one `Pipeline` manifest, whether it is from a file, a cluster or the webhook."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import asdict, fields

from dunnage.files.amounts import AmountReader
from dunnage.files.convert import reader_for
from dunnage.files.errors import BadValue, Route, closest, suggest
from dunnage.platforms.openstack.cortex import aliases
from dunnage.runtime.fleet.ports import ObjectKind
from dunnage_schemas.base import Integer, Name, Number, Schema
from dunnage_schemas.policy import PipelineSpec, PolicyExtension, Steal, Step, WeightedStep

KIND = ObjectKind("cortex.cloud", "v1alpha1", "pipelines")
# The longest spec. This bounds the work of the webhook, which anyone may call, and such a spec fits an event.
_MAX_CHARACTERS = 100_000
_MAX_WORDS = 500

T = TypeVar("T")
Warn = Callable[[Route, str], None]


class _Parameter(Schema, frozen=True, kw_only=True):
    key: Name
    string_value: str | None = None
    bool_value: bool | None = None
    int_value: Integer | None = None
    float_value: Number | None = None
    string_list_value: list[str] | None = None
    float_map_value: dict[str, Number] | None = None


class _Step(Schema, frozen=True, kw_only=True):
    name: Name
    description: str = ""
    params: tuple[_Parameter, ...] = ()


class _Weigher(_Step, frozen=True, kw_only=True):
    multiplier: Number = 1


class _Spec(Schema, frozen=True, kw_only=True):
    scheduling_domain: Name
    type: Literal["filter-weigher", "detector"]
    description: str = ""
    ignore_preselection: bool = False
    filters: tuple[_Step, ...] = ()
    weighers: tuple[_Weigher, ...] = ()
    detectors: tuple[_Step, ...] = ()


class _Metadata(Schema, frozen=True, kw_only=True):
    name: Name


_BRANCHES: dict[str, Any] = {"filters": _Step, "weighers": _Weigher, "detectors": _Step, "params": _Parameter}


class Manifest(NamedTuple):
    name: str
    # A detector pipeline has none, and may have a limit of CPU steal instead.
    pipeline: PipelineSpec | None = None
    steal: Steal | None = None

    def fences(self) -> set[str]:
        """The names of its tenant filters."""
        filters = self.pipeline.filters if self.pipeline else ()
        return {step.alias for step in filters if step.alias in aliases.TENANT_FILTERS}


def extension(source: str, manifests: Iterable[Manifest]) -> PolicyExtension:
    """Returns what the manifests add to the policy. Of several limits of CPU steal, the lowest counts."""
    manifests = sorted(manifests, key=lambda manifest: manifest.name)
    pipelines = {manifest.name: manifest.pipeline for manifest in manifests if manifest.pipeline is not None}
    limits = (manifest.steal for manifest in manifests if manifest.steal)
    steal = min(limits, key=lambda limit: limit.above, default=None)
    return PolicyExtension(source=source, pipelines=pipelines, steal=steal)


def name_of(tree: dict[str, Any]) -> str:
    """Returns a manifest's name, which is empty if it has none."""
    metadata = tree.get("metadata")
    name = metadata.get("name") or metadata.get("generateName") if isinstance(metadata, dict) else None
    return str(name) if isinstance(name, str | int) else ""


def intended_fences(tree: dict[str, Any]) -> set[str]:
    """The tenant filters that a manifest names or misspells anywhere, however faulty it is."""
    words = set(re.findall(r"\w{12,40}", str(tree.get("spec"))[:_MAX_CHARACTERS]))
    intended = (closest(word, aliases.FILTERS, 0.8) for word in sorted(words)[:_MAX_WORDS])
    return {name for name in intended if name in aliases.TENANT_FILTERS}


def read_manifest(tree: dict[str, Any], warn: Warn) -> Manifest | None:
    """Returns None for a pipeline that is not Nova's. Raises `BadValue`."""
    name, written = _convert(_Metadata, {"name": name_of(tree) or None}, ("metadata",)).name, tree.get("spec")
    domain = written.get("schedulingDomain") if isinstance(written, dict) else None
    if isinstance(domain, str) and domain != "nova":
        # Skipping a misspelt "nova" would take the pipeline, and its tenant filters, out of force.
        if hint := suggest(domain, ["nova"]):
            raise _fault(("spec", "schedulingDomain"), f"there is no domain {str(domain)!r:.60}{hint}")
        warn(("spec", "schedulingDomain"), f"{name} is skipped, since it is for {domain:.60}, not nova")
        return None
    if len(str(written)) > _MAX_CHARACTERS:
        raise _fault(("spec",), f"it is longer than the limit of {_MAX_CHARACTERS} characters")
    for key in sorted(tree.keys() - {"apiVersion", "kind", "metadata", "spec", "status"}):
        warn((key,), "this field is unknown and ignored")
    spec = _convert(_Spec, _without_unknown_fields(_Spec, written or {}, ("spec",), warn), ("spec",))
    for key in ("filters", "weighers") if spec.type == "detector" else ("detectors",):
        if getattr(spec, key):
            raise _fault(("spec", key), f"a {spec.type} pipeline cannot have {key}")
    if spec.type == "filter-weigher":
        return Manifest(name, _pipeline(spec, warn))
    detectors = (alias for _, alias in _resolve_steps("detector", spec.detectors, aliases.DETECTORS, warn))
    steals = (detector for detector in detectors if isinstance(detector, aliases.HighSteal))
    limits = [detector.max_steal_pct_over_observed_time_span for detector in steals]
    above = min(filter(None, limits), default=None)
    return Manifest(name, steal=None if above is None else Steal(above=min(above, 100)))


def _pipeline(spec: _Spec, warn: Warn) -> PipelineSpec:
    filters = list(_resolve_steps("filter", spec.filters, aliases.FILTERS, warn))
    weighers = [
        WeightedStep(name=step.name, params=step.params, alias=written.name, multiplier=written.multiplier)
        for written, alias in _resolve_steps("weigher", spec.weighers, aliases.WEIGHERS, warn)
        if (step := alias.step())
    ]
    # With no weighers Nova's order stands, which has weighed soft groups already. Any other order replaces
    # Nova's, and so gets the engine's preference for soft groups unless it names the weigher itself.
    if not any(weigher.multiplier or weigher.name == "soft-groups" for weigher in weighers):
        weighers.append(WeightedStep(name="soft-groups", multiplier=0))
    # Cortex keeps no room for other workloads' selectors and traits.
    weighers.append(WeightedStep(name="spare-domains", multiplier=0))
    capacities = (alias for _, alias in filters if isinstance(alias, aliases.EnoughCapacity))
    return PipelineSpec(
        filters=tuple(
            Step(name=step.name, params=step.params, alias=written.name)
            for written, alias in filters
            if (step := alias.step())
        ),
        weighers=tuple(weighers),
        squash=True,
        all_nodes=spec.ignore_preselection,
        assume_empty=any(capacity.ignore_allocations for capacity in capacities),
    )


S = TypeVar("S", bound=_Step)


def _resolve_steps(
    what: str, steps: tuple[S, ...], known: dict[str, type[aliases.Alias]], warn: Warn
) -> Iterator[tuple[S, aliases.Alias]]:
    """An unknown filter is refused, since going on without it could break a constraint."""
    for number, step in enumerate(steps):
        route: Route = ("spec", f"{what}s", number)
        if any(step.name == earlier.name for earlier in steps[:number]):
            raise _fault(route, f"the {what} {step.name} is named twice")
        if step.name not in known:
            unknown = f"there is no {what} named {step.name!r}"
            if what == "filter":
                raise _fault(route, unknown + suggest(step.name, known))
            warn(route, f"{unknown}, so it is skipped{suggest(step.name, known)}")
            continue
        alias = _with_params(known[step.name], step, route)
        if caveat := alias.caveat():
            warn(route, f"{step.name} {caveat}")
        yield step, alias


def _with_params(kind: type[aliases.Alias], step: _Step, route: Route) -> aliases.Alias:
    params: dict[str, object] = {}
    for number, parameter in enumerate(step.params):
        values = [value for name, value in asdict(parameter).items() if name != "key" and value is not None]
        if not fields(kind):
            raise _fault((*route, "params", number), f"{step.name} has no parameters")
        if parameter.key in params:
            raise _fault((*route, "params", number), f"{parameter.key} is given twice")
        if len(values) != 1:
            cause = f"{parameter.key} needs exactly one value, such as floatValue or stringListValue"
            raise _fault((*route, "params", number), cause)
        params[parameter.key] = values[0]
    try:
        return _convert(kind, params, ())
    except BadValue as fault:
        named = [key for key in fault.full_route[:1] if key in params]
        place = ("params", list(params).index(str(named[0]))) if named else ()
        cause = ": ".join((step.name, *map(str, fault.route), fault.cause))
        raise _fault((*route, *place), cause) from None


def _without_unknown_fields(kind: type[Struct], tree: object, route: Route, warn: Warn) -> object:
    """Returns the tree without the fields that the schema lacks, and warns of each."""
    if not isinstance(tree, dict):
        return tree
    names, kept = [field.encode_name for field in fields(kind)], {}
    for key, value in tree.items():
        if key not in names:
            warn((*route, key), f"this field is unknown and ignored{suggest(key, names)}")
        elif key in _BRANCHES and isinstance(value, list):
            kept[key] = [
                _without_unknown_fields(_BRANCHES[key], item, (*route, key, at), warn)
                for at, item in enumerate(value)
            ]
        else:
            kept[key] = value
    return kept


def _convert(kind: type[T], tree: object, route: Route) -> T:
    try:
        built: T = reader_for(kind, AmountReader())(tree)
    except BadValue as fault:
        fault.route = (*route, *fault.route)
        raise
    return built


def _fault(route: Route, cause: str) -> BadValue:
    fault = BadValue(cause)
    fault.route = route
    return fault
