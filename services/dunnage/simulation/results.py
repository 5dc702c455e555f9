"""The output of `dunnage simulate` and `dunnage replay --policy`."""

from datetime import datetime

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


class Point(Struct, frozen=True):
    revision: int
    time: datetime


class Difference(Struct, frozen=True, rename="camel"):
    """A policy's figures less the actual ones."""

    policy: str
    node_hours: float
    busy_node_hours: float
    cost: float | None
    peak_nodes: int
    moves: int
    wait_mean: float
    wait_p95: float
    wait_max: float
    never_ran: int
    served: float
    use: dict[str, float]

    @classmethod
    def between(cls, actual: Result, other: Result) -> "Difference":
        ours, theirs = actual.waiting, other.waiting
        return cls(
            policy=other.policy,
            node_hours=round(other.node_hours - actual.node_hours, 4),
            busy_node_hours=round(other.busy_node_hours - actual.busy_node_hours, 4),
            cost=None if actual.cost is None or other.cost is None else round(other.cost - actual.cost, 4),
            peak_nodes=other.peak_nodes - actual.peak_nodes,
            moves=other.moves - actual.moves,
            wait_mean=round(theirs.mean - ours.mean, 3),
            wait_p95=round(theirs.p95 - ours.p95, 3),
            wait_max=round(theirs.max - ours.max, 3),
            never_ran=theirs.never_ran - ours.never_ran,
            served=round(other.served - actual.served, 6),
            use={
                name: round(use - actual.use[name], 4)
                for name, use in other.use.items()
                if name in actual.use
            },
        )


class WhatIf(Struct, frozen=True):
    fleet: str
    since: Point
    until: Point
    workloads: int
    timing: Timing
    actual: Result
    policies: list[Result]
    differences: list[Difference]
