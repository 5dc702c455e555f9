"""A fleet's policy: how it places, when it moves and how far it scales."""

from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta

from dunnage_schemas.base import Count, Name, Number, Percent, Positive, Schema, Share
from dunnage_schemas.model import Effect, Scaling, Selector, Toleration, Workload
from dunnage_schemas.quantities import NOTHING, Duration, Resources

# The group under which the fleet-wide `packLeft` marks nodes.
FLEET_GROUP = "fleet"

Expander = Literal["priority", "price", "least-waste", "most-workloads", "most-pods"]
TopologyKeys = Annotated[tuple[Name, ...], Meta(max_length=4)]


def _refuse_repeats(what: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"there are {count} {what} named {name!r}")


class Step(Schema, frozen=True, kw_only=True):
    """A filter or detector by name, with its parameters."""

    name: Name
    params: dict[str, bool | int | Number | str | tuple[str, ...] | dict[str, Number]] = {}
    # What explanations call it, if not its name.
    alias: Name | None = None


class WeightedStep(Step, frozen=True, kw_only=True):
    """A weigher by name. A negative multiplier turns its preference round."""

    multiplier: Number = 1.0


class PipelineSpec(Schema, frozen=True, kw_only=True):
    """Filters that run besides the built-in ones, and the weighers that rank what is left."""

    filters: tuple[Step, ...] = ()
    weighers: tuple[WeightedStep, ...] = ()
    # Each of these weighers counts as the tanh of its score, times its multiplier.
    squash: bool = False
    # When another scheduler offers nodes: rank all nodes instead, and judge room as if they were empty.
    all_nodes: bool = False
    assume_empty: bool = False

    def __post_init__(self) -> None:
        _refuse_repeats("weighers", (weigher.alias or weigher.name for weigher in self.weighers))


class Steal(Schema, frozen=True, kw_only=True):
    """Move workloads away from CPU steal above a percentage. Older samples than `maxAge` do not count."""

    above: Percent = 20
    metric: Name = "cpu_steal_pct"
    max_age: Duration = Duration(minutes=5)


class Balance(Schema, frozen=True, kw_only=True):
    """Move workloads off the nodes whose measured use stays above a percentage of their capacity."""

    # A node's value is a percentage of its capacity, and a workload's of its request.
    metric: Name = "cpu_used_pct"
    above: Annotated[float, Meta(gt=0, le=100)] = 80
    # What the metric is about. By default that is `memory` or `gpu` if its name says so, and otherwise `cpu`.
    resource: Name | None = None
    # How long every sample of a node has to be above the mark.
    after: Duration = Duration(minutes=5)
    max_age: Duration = Duration(minutes=5)


class MoveLimits(Schema, frozen=True, kw_only=True):
    """The disruption budget, as moves under way at once, and the timers of a move."""

    per_fleet: Count = 10
    per_node: Count = 2
    per_group: Count = 1
    # Restarts have a budget of their own: how many may have their room, and how many start on one node.
    restarts_per_fleet: Count = 100
    restarts_per_node: Positive = 5
    cool_down: Duration = Duration(minutes=10)
    overrun_after: Duration = Duration(minutes=30)
    # How long a move waits for the platform to allow it, and then for a removed workload's successor.
    patience: Duration = Duration(minutes=2)
    # How long a successor has to become ready.
    ready_within: Duration = Duration(minutes=10)


class OvercommitRule(Schema, frozen=True, kw_only=True):
    """Ratios for the nodes that have, or lack, one trait. Later rules win, resource by resource."""

    overcommit: dict[Name, float]
    has_trait: Name | None = None
    hasnt_trait: Name | None = None

    def __post_init__(self) -> None:
        if (self.has_trait is None) == (self.hasnt_trait is None):
            raise ValueError("give exactly one of hasTrait and hasntTrait")
        for resource, ratio in self.overcommit.items():
            if not 1 <= ratio <= 1000:
                raise ValueError(f"the overcommit ratio for {resource} is {ratio:g}; it must be 1 to 1000")


class PackLeft(Schema, frozen=True, kw_only=True):
    """How full a node must be to stay in Use, and how many of the others are Avoid rather than Deny."""

    full_percent: Percent = 80
    num_avoid: Count = 1
    percent_avoid: Percent = 0


class Assignment(Schema, frozen=True, kw_only=True):
    """A share of a group's nodes, labelled with this name and optionally tainted and packed left."""

    name: Name
    mode: Literal["LabelOnly", "LabelAndTaint"] = "LabelOnly"
    taint_effect: Effect = "NoSchedule"
    num_desired: Count = 0
    percent_desired: Percent = 0
    scheduling_mode: Literal["PackLeft"] | None = None
    pack_left: PackLeft | None = None


class AssignmentGroup(Schema, frozen=True, kw_only=True):
    """Shares the nodes that match `targetLabels`, and none of `exceptLabels`, among assignments in order."""

    name: Name
    target_labels: Selector = {}
    except_labels: Selector = {}
    assignments: tuple[Assignment, ...] = ()
    default_assignment: Assignment | None = None

    def __post_init__(self) -> None:
        if self.name == FLEET_GROUP:
            raise ValueError(f"the group name {FLEET_GROUP!r} belongs to the fleet-wide packLeft")
        every = (*self.assignments, self.default_assignment)
        _refuse_repeats("assignments", (assignment.name for assignment in every if assignment))


class Headroom(Schema, frozen=True, kw_only=True):
    """Room to keep free, as slots that must each fit on a node."""

    requests: Resources
    count: Annotated[int, Meta(ge=0, le=10_000)] = 1
    selector: Selector = {}
    traits: tuple[str, ...] = ()
    tolerations: tuple[Toleration, ...] = ()


class Autoscaling(Scaling, frozen=True, kw_only=True):
    """Fleet-wide limits and timers. Each expander breaks the ties of the one before."""

    expanders: tuple[Expander, ...] = ("priority", "price", "least-waste")
    max_nodes: Positive | None = None
    max_resources: Resources = NOTHING
    # What a new node offers of the resources that its pool's template does not name.
    template_defaults: Resources = NOTHING
    # Each starts on every new node that its selector, node rules and tolerations allow. With None, daemons
    # are known only by their copies on nodes.
    daemons: tuple[Workload, ...] | None = None


class Brakes(Schema, frozen=True, kw_only=True):
    """When removals are in doubt, and how fast pools may change."""

    # A loss is in doubt when it is more than both this share of the fleet and the number for its kind.
    share: Share = 0.5
    workloads: Count = 50
    nodes: Count = 10
    # How long a run of named removals is in doubt, if nothing confirms or contradicts it.
    hold_for: Duration = Duration(minutes=30)
    # In each period, all pools together may add and remove this many nodes, or this share if that is more.
    period: Duration = Duration(minutes=5)
    add_nodes: Count = 100
    add_share: Share = 0.5
    remove_nodes: Count = 20
    remove_share: Share = 0.2


class Preemption(Schema, frozen=True, kw_only=True):
    """The timers of evictions for workloads that ask for them with `preempts`."""

    # How long evictions wait for a pool that can help.
    after: Duration = Duration()
    # How long a victim has to end, beyond its grace period, before it is given up on.
    patience: Duration = Duration(minutes=2)


class Queue(Schema, frozen=True, kw_only=True):
    """Room that becomes free is kept for the first in line, once that has waited for `holdAfter`."""

    hold_after: Duration | None = None


class Failover(Schema, frozen=True, kw_only=True):
    """Room is kept so that the protected workloads of any one domain of this label fit on the others."""

    topology_key: Name


class Policy(Schema, frozen=True, kw_only=True):
    """Every key is optional. A feature whose key is absent is off, except for spreading and the brakes.

    Preemption is asked for by workloads, and `preemption: false` forbids it.
    """

    pipeline: Name = "pack"
    pipelines: dict[Name, PipelineSpec] = {}
    # Filters that every pipeline runs, and that bind another scheduler even while ours does not act.
    fences: tuple[Step, ...] = ()
    # The node labels over which a service's replicas are spread, widest domain first. None leaves that to
    # the platform, or else means zones and then nodes. An empty list switches spreading off.
    spread_over: TopologyKeys | None = None
    watermark: Share | None = None
    consolidate: bool = False
    steal: Steal | None = None
    balance: Balance | None = None
    fix_violations: bool = False
    # The descheduler moves workloads aside for one that fits nowhere.
    make_room: bool = False
    preemption: Preemption | bool = True
    queue: Queue = Queue()
    detectors: tuple[Step, ...] = ()
    moves: MoveLimits = MoveLimits()
    overcommit: tuple[OvercommitRule, ...] = ()
    pack_left: PackLeft | None = None
    assignment_groups: tuple[AssignmentGroup, ...] = ()
    headroom: tuple[Headroom, ...] = ()
    failover: Annotated[tuple[Failover, ...], Meta(max_length=4)] = ()
    autoscaler: Autoscaling = Autoscaling()
    brakes: Brakes = Brakes()

    def __post_init__(self) -> None:
        _refuse_repeats("failover keys", (entry.topology_key for entry in self.failover))
        _refuse_repeats("assignment groups", (group.name for group in self.assignment_groups))


class PolicyExtension(Schema, frozen=True, kw_only=True):
    """All that one source adds to the policy. Its entries win over the policy's own of the same name."""

    source: Name
    assignment_groups: tuple[AssignmentGroup, ...] = ()
    pipelines: dict[Name, PipelineSpec] = {}
    daemons: tuple[Workload, ...] | None = None
    # These count only where the policy says nothing itself.
    steal: Steal | None = None
    spread_over: TopologyKeys | None = None
    template_defaults: Resources = NOTHING

    def __post_init__(self) -> None:
        _refuse_repeats("assignment groups", (group.name for group in self.assignment_groups))
