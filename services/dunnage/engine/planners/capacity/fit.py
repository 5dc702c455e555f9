"""Counts how many more workloads of one kind can be placed, and says what limits that.

The pipeline says which nodes take one. They are all alike and have no rules about each other, so each of
those nodes takes as many as its room holds, in whatever order they come.
"""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.planners.capacity.loss import Tick
from dunnage.engine.planners.capacity.wording import amounts_text, counted
from dunnage.engine.rules import quotas
from dunnage.engine.rules.placements import simulate_placement
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.explain import causes
from dunnage.engine.scoring.node_rows import CEILING, Ints, RowNumbers
from dunnage.engine.state import State
from dunnage.engine.usage.devices import devices_needed
from dunnage_schemas.model import Workload
from dunnage_schemas.quantities import WHOLE, Resources
from dunnage_schemas.records import WorkloadRecord

# The name of the workload that a question is about. No real one has it.
NEWCOMER = "\N{OBJECT REPLACEMENT CHARACTER}"
# Where nodes limit how many workloads they hold, each workload takes one of this resource.
_COUNT = "pods"
# Where a plug-in has a say, workloads are placed one by one, but no more than this many.
MOST_TRIED = 10_000


class Limit(Struct):
    """So many nodes take no more for one cause, and together they take `fit` until then."""

    cause: str
    nodes: int
    fit: int


class Fit(Struct, rename="camel"):
    """How many more of a size can be placed."""

    fit: int
    requests: Resources
    # How many the nodes have room for, and how many the project's quota allows if it sets a limit.
    by_nodes: int
    by_quota: int | None
    # Counting was stopped at `fit`, and more may fit.
    at_least: bool
    limits: list[Limit]
    summary: list[str]


def count_fitting(state: State, asked: Workload, tick: Tick) -> Fit:
    workload = _as_pending(state, asked)
    shape, nodes = shape_of(workload), state.columns
    ranking = state.pipeline.rank(shape)
    rows, limits = (
        ranking.rows,
        [Limit(text, count, 0) for count, text in causes(state.pipeline, shape, ranking)],
    )
    names = [name for name, amount in shape.charge.items() if amount]
    places = np.array([_places(nodes, shape, name, rows) for name in names]).clip(1)
    counts, scarcest, tried = places.min(axis=0), places.argmin(axis=0), 0
    if state.pipeline.has_plugins:
        counts = _by_placing(state, workload, rows, tick)
        tried, scarcest = int(counts.sum()), np.where(counts < places.min(axis=0), len(names), scarcest)
    early = "not counted to the end" if tried == MOST_TRIED else "refused by a plug-in's filter"
    for place, cause in enumerate([*(f"short of {name}" for name in names), early]):
        if (bound := scarcest == place).any():
            limits.append(Limit(cause, int(bound.sum()), sum(counts[bound].tolist())))
    limits.sort(key=lambda limit: (-limit.fit, -limit.nodes, limit.cause))
    by_nodes, (by_quota, quota) = sum(counts.tolist()), _by_quota(state, workload, shape)
    most = by_nodes if by_quota is None else min(by_nodes, by_quota)
    found = Fit(most, workload.requests, by_nodes, by_quota, most == tried == MOST_TRIED, limits, [])
    found.summary += [_headline(found), *_about_quota(found, quota)]
    if found.fit == by_nodes and not found.at_least:
        found.summary += _about_room(nodes, shape, ranking.suited.nonzero()[0], rows, counts)
    return found


def _as_pending(state: State, workload: Workload) -> WorkloadRecord:
    if _COUNT in state.columns.resources and _COUNT not in workload.requests:
        running = (other for other in state.workloads.values() if other.node)
        if all(_COUNT in other.requests for other in running):
            workload = replace(workload, requests=Resources({**workload.requests, _COUNT: WHOLE}))
    # Rules about a project's labels apply to it as they do to the project's other workloads.
    peers = (other for other in state.workloads.values() if other.project == workload.project)
    if workload.project and (peer := max(peers, key=lambda other: other.arrival, default=None)):
        workload = replace(workload, project_labels=peer.project_labels)
    return WorkloadRecord(
        **asdict(workload), state="pending", arrival=0, arrived_at=datetime.fromtimestamp(0, UTC)
    )


def _places(nodes: Columns, shape: Shape, resource: str, rows: RowNumbers) -> Ints:
    """How many workloads each row has enough of one resource for."""
    column, amount = nodes.resource(resource), shape.charge[resource]
    places: Ints = (column.limit[rows] - column.reserved[rows]) // amount
    if resource not in nodes.device_resources:
        return places
    unused = column.unused[rows]
    if amount < WHOLE:
        on_devices = unused * (WHOLE // amount) + (nodes.device_gaps[resource][:, rows] // amount).sum(axis=0)
    else:
        on_devices = unused // devices_needed(amount)
    return np.where(column.devices[rows] > 0, np.minimum(places, on_devices), places)


def _by_placing(state: State, workload: WorkloadRecord, rows: RowNumbers, tick: Tick) -> Ints:
    """How many each of some rows gets when they are placed one by one. No project's quota is asked."""
    nodes, placed = state.columns, Counter[str]()
    among = nodes.named(map(nodes.name, rows.tolist()))
    with state.speculation():
        for name in list(state.quotas):
            state.put("quotas", name, None)
        for number in range(MOST_TRIED):
            tick(number, MOST_TRIED)
            copy = replace(workload, name=f"{workload.name}{number}")
            node = simulate_placement(state, copy, lambda shape: state.pipeline.choose(shape, among)).node
            if node is None:
                break
            placed[node] += 1
    return nodes.by_row(placed)[rows].astype(np.int64)


def _by_quota(state: State, workload: WorkloadRecord, shape: Shape) -> tuple[int | None, str]:
    """How many a project's quotas allow, and the limit that says so."""
    allowed = [
        (
            max(left, 0) // shape.charge[name],
            f"{quota.name}, whose max is {Resources({name: quota.max[name]})}",
        )
        for name, (left, quota) in quotas.room_left(state, workload).items()
        if shape.charge.get(name)
    ]
    return min(allowed) if allowed else (None, "")


def _headline(found: Fit) -> str:
    count = f"At least {found.fit:,}" if found.at_least else f"{found.fit:,}" if found.fit else "No"
    return f"{count} more of {found.requests} {'fits' if found.fit == 1 else 'fit'}."


def _about_quota(found: Fit, quota: str) -> Iterator[str]:
    if found.by_quota is not None and found.by_quota < found.by_nodes:
        yield f"The limit is the quota {quota}. The nodes have room for {found.by_nodes:,}."
    elif found.by_quota is not None:
        yield f"The quota {quota}, allows {found.by_quota:,}."


def _about_room(
    nodes: Columns, shape: Shape, suited: RowNumbers, rows: RowNumbers, counts: Ints
) -> Iterator[str]:
    """`suited` are the rows that lack nothing but room, and `rows` those that take their `counts`."""
    columns = {name: nodes.resource(name) for name, amount in shape.charge.items() if amount}
    free = {
        name: sum((each.limit - each.reserved)[suited].clip(0).tolist()) for name, each in columns.items()
    }
    total, in_one_piece = sum(counts.tolist()), min(free[name] // shape.charge[name] for name in free)
    if in_one_piece > total:
        yield (
            f"Free on the {counted(len(suited), 'node')} that it may use: {amounts_text(free)}. "
            f"That would hold {in_one_piece:,} if it were all in one piece."
        )
    below = counts
    for name, column in columns.items():
        room = (column.watermark - column.load)[rows].clip(0) // shape.charge[name]
        below = np.where(column.watermark[rows] < CEILING, np.minimum(below, room), below)
    if (calm := sum(below.tolist())) < total:
        yield f"With more than {calm:,}, some nodes go above their watermark."
