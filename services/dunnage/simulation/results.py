"""The output of `dunnage simulate`."""

from msgspec import Struct

from dunnage.simulation.scenario import Timing


class Waiting(Struct, frozen=True, rename="camel"):
    """Seconds from arrival to placement. One that never ran waited until it left, or the run ended."""

    # How many waits there were: one for each workload but those that the warm-up placed.
    count: int
    mean: float
    p95: float
    max: float
    never_ran: int
    # The first of those, and why it had no node.
    example: str | None


class Series(Struct, frozen=True):
    """A value for each of the run's equal slices: the highest for `waiting` and `moves`, else the mean."""

    nodes: list[float]
    bound: list[float]
    waiting: list[float]
    # Finished so far.
    moves: list[float]
    use: dict[str, list[float]]


class Result(Struct, frozen=True, rename="camel"):
    policy: str
    # A node counts from its launch to its removal, and is busy while anything is charged to it.
    node_hours: float
    busy_node_hours: float
    bound_node_hours: float
    # Node-hours times their pool's cost. None unless some pool has one.
    cost: float | None
    peak_nodes: int
    moves: int
    waiting: Waiting
    # The share of the workloads' time in the fleet that they spent on a node.
    served: float
    # By resource: what workloads were charged, as a share of what the registered nodes offered.
    use: dict[str, float]
    series: Series


class Comparison(Struct, frozen=True):
    trace: str
    workloads: int
    timing: Timing
    policies: list[Result]
