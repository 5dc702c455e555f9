"""Counts how many more workloads of one kind can be placed, and says what limits that.

The pipeline says which nodes take one. They are all alike and have no rules about each other, so each of
those nodes takes as many as its room holds, in whatever order they come. Where that is not so, they are
placed one by one.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from dunnage.engine.model.amounts import charge
from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.model.wording import counted
from dunnage.engine.planners.capacity.loss import Tick
from dunnage.engine.planners.capacity.wording import amounts_text
from dunnage.engine.rules import Invalid, quotas, rearranging
from dunnage.engine.rules.admission import Applicant
from dunnage.engine.rules.placements import simulate_placement, simulate_way
from dunnage.engine.rules.reservations import reserve
from dunnage.engine.rules.standby_search import Effort
from dunnage.engine.scoring.columns import Columns
from dunnage.engine.scoring.explain import causes
from dunnage.engine.scoring.node_rows import CEILING, EVERY_ROW, Ints, Mask, RowNumbers
from dunnage.engine.scoring.slot_room import usable
from dunnage.engine.state import State
from dunnage.engine.usage.devices import devices_needed
from dunnage_schemas.model import Workload
from dunnage_schemas.quantities import WHOLE, Resources
from dunnage_schemas.records import WorkloadRecord

# The name of the workload that a question is about. No real one has it.
NEWCOMER = "\N{OBJECT REPLACEMENT CHARACTER}"
# Where nodes limit how many workloads they hold, each workload takes one of this resource.
_COUNT = "pods"
# No more than this many workloads are placed one by one.
MOST_TRIED = 10_000
# Counting ends once this many steps have been spent on rearranging the room that is set aside.
_STEPS = 2048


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
    # How many of `by_nodes` fit only once room that is set aside is kept on other nodes. No limit has them.
    by_rearranging: int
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
    own, has_several = _own_slots(nodes, shape)
    places = np.array([_places(nodes, shape, name, rows, own[name]) for name in names]).clip(1)
    counts, scarcest, tried = places.min(axis=0), places.argmin(axis=0), 0
    one_by_one = has_several[rows] | state.pipeline.has_plugins | workload.protected
    more, is_cut_short, rearranges = 0, False, rearranging.may_help(state)
    if rearranges:
        one_by_one |= not nodes.device_resources.isdisjoint(names)
        one_by_one |= np.logical_or.reduce([amounts[rows] > 0 for amounts in own.values()])
    with state.speculation():
        for name in list(state.quotas):
            state.put("quotas", name, None)
        if one_by_one.any():
            placed = _simulate_placing(state, workload, rows[one_by_one], tick)
            tried, counted_first = int(placed.sum()), counts.copy()
            counts[one_by_one] = placed
            scarcest[counts < counted_first] = len(names)
        if rearranges and tried < MOST_TRIED:
            _simulate_filling(state, workload, rows[~one_by_one], counts[~one_by_one])
            more, is_cut_short = _simulate_rearranging(state, workload, tick)
    nodes.refresh()
    early = "not counted to the end" if tried == MOST_TRIED else _why_early(state, workload)
    for place, cause in enumerate([*(f"short of {name}" for name in names), early]):
        if (bound := scarcest == place).any():
            limits.append(Limit(cause, int(bound.sum()), sum(counts[bound].tolist())))
    limits.sort(key=lambda limit: (-limit.fit, -limit.nodes, limit.cause))
    by_nodes, (by_quota, quota) = sum(counts.tolist()) + more, _by_quota(state, workload, shape)
    most = by_nodes if by_quota is None else min(by_nodes, by_quota)
    at_least = (tried == MOST_TRIED or is_cut_short) and most != by_quota
    found = Fit(most, workload.requests, by_nodes, by_quota, more, at_least, limits, [])
    found.summary += [_headline(found, workload), *_about_quota(found, quota)]
    if more and found.fit == by_nodes:
        found.summary.append(f"For {more:,} of them, room that is set aside would be kept on other nodes.")
    if found.fit == by_nodes and not at_least:
        found.summary += _about_set_aside(nodes, ranking.suited, own)
        if not workload.protected:
            found.summary += _about_room(nodes, shape, ranking.suited, own, by_nodes)
        found.summary += _about_watermark(nodes, shape, rows, counts)
    return found


def _why_early(state: State, workload: WorkloadRecord) -> str:
    if workload.protected:
        return "more would have no room to restart, or would take the room of others"
    return "refused by a plug-in's filter" if state.pipeline.has_plugins else "short of room in any one slot"


def _as_pending(state: State, workload: Workload) -> WorkloadRecord:
    if workload.protected and not state.policy.failover:
        raise Invalid("the policy has no `failover`, so no room is kept for protected workloads")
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


def _own_slots(nodes: Columns, shape: Shape) -> tuple[dict[str, Ints], Mask]:
    """What each row has unused in the slots that a shape may take, and the rows with several reservations."""
    own = {name: np.zeros(len(nodes), np.int64) for name, amount in shape.charge.items() if amount}
    reservations = np.zeros(len(nodes), np.int64)
    for reservation in usable(nodes, shape):
        unused = nodes.accounts.slots.unused.get(reservation, {})
        reservations += nodes.named(unused)
        for name, amounts in own.items():
            amounts += nodes.amounts(("unused", reservation), unused, name, EVERY_ROW)
    return own, reservations > 1


def _places(nodes: Columns, shape: Shape, resource: str, rows: RowNumbers, own: Ints) -> Ints:
    """How many workloads each row has enough of one resource for, with their `own` slots."""
    column, amount = nodes.resource(resource), shape.charge[resource]
    places: Ints = (column.limit - column.reserved + own)[rows] // amount
    if resource not in nodes.device_resources:
        return places
    unused = (column.unused + (own - column.set_aside) // WHOLE)[rows].clip(0)
    if amount < WHOLE:
        on_devices = unused * (WHOLE // amount) + (nodes.device_gaps[resource][:, rows] // amount).sum(axis=0)
    else:
        on_devices = unused // devices_needed(amount)
    return np.where(column.devices[rows] > 0, np.minimum(places, on_devices), places)


def _simulate_placing(state: State, workload: WorkloadRecord, rows: RowNumbers, tick: Tick) -> Ints:
    """How many each of some rows gets when they are placed one by one."""
    nodes, placed = state.columns, Counter[str]()
    among = nodes.named(map(nodes.name, rows.tolist()))
    for number in range(MOST_TRIED):
        tick(number, MOST_TRIED)
        copy = replace(workload, name=f"{workload.name}{number}")
        node = simulate_placement(state, copy, lambda shape: state.pipeline.choose(shape, among)).node
        if node is None:
            break
        placed[node] += 1
    return nodes.by_row(placed)[rows].astype(np.int64)


def _simulate_filling(state: State, workload: WorkloadRecord, rows: RowNumbers, counts: Ints) -> None:
    """Charge each row for so many workloads at once."""
    for node, count in zip(map(state.columns.name, rows.tolist()), counts.tolist(), strict=True):
        requests = Resources({name: amount * count for name, amount in charge(workload).items()})
        room = reserve(workload, "headroom", node, name=f"{workload.name}/{node}", requests=requests)
        state.put("reservations", room.key, room)


def _simulate_rearranging(state: State, workload: WorkloadRecord, tick: Tick) -> tuple[int, bool]:
    """How many more a full fleet takes as the room that is set aside makes way, and whether more may fit."""
    effort, count = Effort(), 0
    while effort.spent + count < _STEPS:
        tick(effort.spent + count, _STEPS)
        copy = replace(workload, name=f"{workload.name}+{count}")
        if not simulate_placement(state, copy, state.pipeline.choose).node:
            if not (way := rearranging.way_for(state, Applicant("placement", copy), effort=effort)):
                return count, False
            simulate_way(state, copy, way)
        count += 1
    return count, True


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


def _headline(found: Fit, workload: WorkloadRecord) -> str:
    count = f"At least {found.fit:,}" if found.at_least else f"{found.fit:,}" if found.fit else "No"
    how = ", with failover room for each" if workload.protected else ""
    return f"{count} more of {found.requests} {'fits' if found.fit == 1 else 'fit'}{how}."


def _about_quota(found: Fit, quota: str) -> Iterator[str]:
    if found.by_quota is not None and found.by_quota < found.by_nodes:
        yield f"The limit is the quota {quota}. The nodes have room for {found.by_nodes:,}."
    elif found.by_quota is not None:
        yield f"The quota {quota}, allows {found.by_quota:,}."


def _sums(columns: Mapping[str, Ints], rows: Mask) -> dict[str, int]:
    return {name: sum(amounts[rows].clip(0).tolist()) for name, amounts in columns.items()}


def _about_set_aside(nodes: Columns, suited: Mask, own: Mapping[str, Ints]) -> Iterator[str]:
    """`suited` are the rows that lack nothing but room."""
    standby = {name: nodes.resource(name).standby for name in own}
    others = {name: nodes.resource(name).set_aside - standby[name] - own[name] for name in own}
    parts = (
        ("This counts {} in the project's unused slots.", own),
        ("It leaves {} in reserved slots that it may not use.", others),
        ("It leaves {} that is kept for failover already.", standby),
    )
    for sentence, columns in parts:
        if amounts := {name: amount for name, amount in _sums(columns, suited).items() if amount}:
            yield sentence.format(amounts_text(amounts))


def _about_room(
    nodes: Columns, shape: Shape, suited: Mask, own: Mapping[str, Ints], fit: int
) -> Iterator[str]:
    left = {name: nodes.resource(name).limit - nodes.resource(name).reserved + own[name] for name in own}
    free = _sums(left, suited)
    if (in_one_piece := min(free[name] // shape.charge[name] for name in free)) > fit:
        yield (
            f"Free on the {counted(int(suited.sum()), 'node')} that it may use: {amounts_text(free)}. "
            f"That would hold {in_one_piece:,} if it were all in one piece."
        )


def _about_watermark(nodes: Columns, shape: Shape, rows: RowNumbers, counts: Ints) -> Iterator[str]:
    below = counts
    for name in (name for name, amount in shape.charge.items() if amount):
        column = nodes.resource(name)
        room = (column.watermark - column.load)[rows].clip(0) // shape.charge[name]
        below = np.where(column.watermark[rows] < CEILING, np.minimum(below, room), below)
    if (calm := sum(below.tolist())) < sum(counts.tolist()):
        yield f"With more than {calm:,}, some nodes go above their watermark."
