"""The steps and pipelines that a policy can name. Plug-ins are registered here at start-up."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, Generic, TypeVar

import msgspec

from dunnage.engine.model.errors import UnknownStep
from dunnage.engine.scoring.steps import Filter, Named, Weigher, filters, optional, scales, topology, weighers
from dunnage.engine.scoring.steps.claims import Claims
from dunnage.engine.scoring.steps.fragmentation import Fragmentation
from dunnage.engine.scoring.steps.gangs import GangDomain
from dunnage.engine.scoring.steps.set_aside import Failover, OwnSlots
from dunnage_schemas.codec import convert
from dunnage_schemas.policy import PipelineSpec, Policy, Step, WeightedStep

S = TypeVar("S", bound=Named)

# Every pipeline runs these. Capacity is last, so that the nearest miss is a node that lacks nothing but room.
CONSTRAINTS: tuple[Filter, ...] = (
    filters.Blocked(),
    filters.Readiness(),
    filters.Selectors(),
    filters.NodeAffinity(),
    filters.Traits(),
    filters.Taints(),
    filters.Groups(),
    GangDomain(),
    filters.Ports(),
    topology.PeerAffinity(),
    topology.TopologySpread(),
    Claims(),
    Failover(),
    filters.MaxRequest(),
    filters.Capacity(),
)
PIPELINES = {
    "pack": PipelineSpec(
        weighers=(
            WeightedStep(name="fragmentation"),
            WeightedStep(name="fullness", multiplier=0.01),
            WeightedStep(name="weightless"),
        )
    ),
    "spread": PipelineSpec(weighers=(WeightedStep(name="emptiness"),)),
    "peak": PipelineSpec(weighers=(WeightedStep(name="peak"),)),
}
# Every pipeline has these unless it names them itself. Each outweighs the pipeline's own score of about 1.
PREFERENCES = tuple(
    WeightedStep(name=name, multiplier=multiplier)
    for name, multiplier in [
        ("spare-devices", 1.5),
        ("spare-domains", 2),
        ("pack-left", 3),
        ("maintenance", 3.5),
        ("spread-replicas", 4),
        ("soft-groups", 6),
        ("soft-peer-affinity", 6),
        ("soft-spread", 6),
        ("soft-node-affinity", 9),
        ("soft-taints", 12),
        ("watermark", 24),
        ("balance", 24),
        ("own-slots", 400),
        ("ready-nodes", 500),
        ("failures", 1000),
    ]
)

# The most steps in one list of a policy.
MAX_STEPS = 100


def _unknown(what: str, name: str, known: Iterable[str]) -> UnknownStep:
    choices = sorted(known)
    if near := get_close_matches(name, choices, 1):
        return UnknownStep(f"there is no {what} named {name!r}; did you mean {near[0]!r}?")
    listed = ", ".join(choices) or "none installed"
    return UnknownStep(f"there is no {what} named {name!r}; there are: {listed}")


@lru_cache(maxsize=1024)
def _renamed(kind: Any, alias: str | None) -> Any:
    if alias is None:
        return kind
    return msgspec.defstruct(kind.__name__, [], bases=(kind,), namespace={"name": alias}, frozen=True)


class Catalog(Generic[S]):
    def __init__(self, what: str, kinds: Iterable[type[S]] = ()) -> None:
        self.what = what
        self._kinds = {kind.name: kind for kind in kinds}

    def register(self, kind: type[S]) -> None:
        if self._kinds.setdefault(kind.name, kind) is not kind:
            raise ValueError(f"there is already a {self.what} named {kind.name!r}")

    def build(self, step: Step) -> S:
        if step.name not in self._kinds:
            raise _unknown(self.what, step.name, self._kinds)
        kind: type[S] = _renamed(self._kinds[step.name], step.alias)
        try:
            return convert(step.params, kind)
        except msgspec.ValidationError as error:
            raise UnknownStep(f"bad params for the {self.what} {step.name}: {error}") from None

    def faults(self, path: str, steps: Iterable[Step]) -> Iterator[tuple[str, str]]:
        for number, step in enumerate(steps):
            if number == MAX_STEPS:
                yield path, f"it has more than the limit of {MAX_STEPS} {self.what}s"
                return
            try:
                self.build(step)
            except UnknownStep as error:
                yield f"{path}[{number}]", str(error)


FILTERS = Catalog[Filter]("filter", optional.BUILT_IN)
WEIGHERS = Catalog[Weigher](
    "weigher",
    (
        *weighers.BUILT_IN,
        Fragmentation,
        OwnSlots,
        topology.SoftPeerAffinity,
        topology.SoftSpread,
        topology.SpreadReplicas,
        scales.Smallness,
        scales.MetricScale,
        scales.MeasuredUse,
    ),
)
DETECTORS = Catalog[Named]("detector")


def pipeline_spec(policy: Policy, name: str | None = None) -> PipelineSpec:
    """The policy's own pipeline, unless another is named."""
    known, name = PIPELINES | policy.pipelines, name or policy.pipeline
    if name not in known:
        raise _unknown("pipeline", name, known)
    return known[name]


def policy_faults(policy: Policy) -> Iterator[tuple[str, str]]:
    """The path and cause of each name in a policy that cannot be used."""
    try:
        pipeline_spec(policy)
    except UnknownStep as error:
        yield "pipeline", str(error)
    for name, spec in policy.pipelines.items():
        yield from FILTERS.faults(f"pipelines.{name}.filters", spec.filters)
        yield from WEIGHERS.faults(f"pipelines.{name}.weighers", spec.weighers)
    yield from FILTERS.faults("fences", policy.fences)
    yield from DETECTORS.faults("detectors", policy.detectors)
