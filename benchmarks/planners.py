"""The CPU time of each planner's pass over a large fleet."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import islice
from statistics import median
from time import process_time
from typing import NamedTuple

from msgspec.structs import asdict, replace

from benchmarks import fleets
from benchmarks.fleets import NOW
from benchmarks.report import Table, show
from dunnage.engine.model.amounts import watermarks
from dunnage.engine.model.shape import Shape, shape_of
from dunnage.engine.planners import Plan
from dunnage.engine.planners.autoscaler import Autoscaler
from dunnage.engine.planners.descheduler import Descheduler, plan_drains
from dunnage.engine.planners.notes import note_changes
from dunnage.engine.planners.overcommit import plan_overcommit
from dunnage.engine.planners.packleft import plan_pack_left
from dunnage.engine.planners.scheduler import plan_all_placements
from dunnage.engine.rules import judge
from dunnage.engine.state import State
from dunnage_schemas.codec import convert
from dunnage_schemas.inbound import MoveFinish
from dunnage_schemas.model import Node, Pool, Workload
from dunnage_schemas.policy import Policy
from dunnage_schemas.proposals import Proposal
from dunnage_schemas.quantities import Resources
from dunnage_schemas.records import WorkloadRecord

NODES, WORKLOADS_A_NODE = 10_000, 10
PASSES = 5
_TRIES_A_NODE = 20
POLICY = {
    "watermark": 0.85,
    "consolidate": True,
    "fixViolations": True,
    "steal": {},
    "packLeft": {"percentAvoid": 5},
    "overcommit": [{"hasTrait": "CUSTOM_SSD", "overcommit": {"cpu": 1.5}}],
    "headroom": [{"count": 50, "requests": {"cpu": 4, "memory": "16Gi"}}],
    "autoscaler": {"unneededFor": 0, "maxNodes": 1_000_000},
}

Planner = Callable[[State, datetime], Plan]


def _descheduler(_: bool) -> Planner:
    descheduler = Descheduler()
    return lambda state, now: descheduler.plan(state, now, plan_drains(state, now))


# Each is told whether the workers act.
PLANNERS: dict[str, Callable[[bool], Planner]] = {
    "overcommit": lambda _: plan_overcommit,
    "pack-left": lambda _: lambda state, _: plan_pack_left(state),
    "descheduler": _descheduler,
    "autoscaler": lambda acting: Autoscaler(overcommitting=acting).plan,
}


def _pools(nodes: list[Node]) -> Iterator[Pool]:
    for name, node in {node.pool: node for node in nodes}.items():
        template = {"capacity": node.capacity.written(), "devices": node.devices, "labels": {"kind": name}}
        yield convert({"name": name, "template": template, "min": 1, "max": 100_000}, Pool)


def _state(nodes: list[Node], workloads: Iterable[Workload] = ()) -> State:
    state = fleets.state_of(nodes, workloads, convert(POLICY, Policy))
    for pool in _pools(nodes):
        judge.observe(state, pool, NOW)
    return state


def scattered(count: int) -> State:
    """Workloads on random nodes. Some of those are hot and many little used, and constraints are broken."""
    nodes = fleets.nodes(count)
    return _state(nodes, fleets.running(nodes, fleets.Services().workloads(count * WORKLOADS_A_NODE)))


def packed(count: int) -> State:
    """Each node is filled toward its watermark, all constraints hold and every workload can move.

    So consolidation has to rule out every node. Some more workloads wait, too large for any node.
    """
    nodes = fleets.nodes(count)
    state, stream = _state(nodes), fleets.Services().workloads(sys.maxsize)
    for action in plan_overcommit(state, NOW).actions:
        judge.accept(state, action, NOW)
    for node in nodes:
        room = watermarks(state.nodes[node.name], state.policy.watermark)
        for one in islice(stream, _TRIES_A_NODE):
            # At twice their size, as many fill the fleet as half fill the scattered one.
            size = {name: 2 * one.requests[name] for name in room}
            if all(size[name] <= room[name] for name in room):
                one = replace(one, requests=Resources({**one.requests, **size}), migratable=True)
                if not state.pipeline.refusal(_shape(one), node.name):
                    judge.observe(state, replace(one, node=node.name), NOW)
                    room = {name: room[name] - size[name] for name in room}
    for one in islice(stream, count // 100):
        judge.observe(state, replace(one, requests=Resources({**one.requests, "cpu": 200_000})), NOW)
    for action in plan_all_placements(state, NOW).actions:
        judge.accept(state, action, NOW)
    return state


def _shape(workload: Workload) -> Shape:
    return shape_of(WorkloadRecord(**asdict(workload), state="pending", arrival=0, arrived_at=NOW))


class Case(NamedTuple):
    name: str
    # Whether plans are carried out or only noted, and whether moves then end.
    acting: bool
    finishing: bool = False


class Worker:
    """A planner, and the notes that its worker makes of each plan."""

    def __init__(self, name: str, case: Case, state: State) -> None:
        self._planner, self._name = PLANNERS[name](case.acting), name
        self._case, self._state = case, state

    def take_pass(self) -> tuple[float, Plan, list[Proposal]]:
        """Its time in milliseconds, its plan, and what it proposes."""
        began = process_time()
        plan = self._planner(self._state, NOW)
        acted, noted = (plan.actions, []) if self._case.acting else ([], plan.actions)
        proposals: list[Proposal] = [*acted, *note_changes(self._state, self._name, plan.obstacles, noted)]
        return (process_time() - began) * 1000, plan, proposals

    def settle(self) -> None:
        """Take passes until nothing is proposed. Where moves end, the budget is lifted to get there soon."""
        state, policy = self._state, self._state.policy
        if self._case.finishing:
            judge.observe(
                state, replace(policy, moves=replace(policy.moves, per_fleet=500, per_node=50)), NOW
            )
        while any([judge.attempt(state, proposal, NOW) for proposal in self.take_pass()[2]]):  # noqa: C419
            for move in state.active_moves() if self._case.finishing else ():
                judge.observe(state, MoveFinish(id=move.id, outcome="succeeded"), NOW)
        judge.observe(state, policy, NOW)


def _rows(case: Case, state: State) -> Iterator[tuple[object, ...]]:
    gc.collect()
    gc.freeze()
    for name in PLANNERS:
        worker = Worker(name, case, state)
        worker.settle()
        passes = [worker.take_pass() for _ in range(PASSES)]
        spent, plan = median(spent for spent, *_ in passes), passes[0][1]
        yield case.name, name, len(plan.actions), len(plan.obstacles), f"{spent:.0f}"
    gc.unfreeze()


def measure(count: int = NODES) -> list[Table]:
    tables = []
    header = "Mode", "Planner", "Actions", "Obstacles", "Pass, ms"
    for build, cases in [
        (scattered, [Case("observe", acting=False), Case("act, moves under way", acting=True)]),
        (packed, [Case("act, at rest", acting=True, finishing=True)]),
    ]:
        state = build(count)
        title = (
            f"Planners on a {build.__name__} fleet of {count:,} nodes and {len(state.workloads):,} workloads"
        )
        rows = [row for case in cases for row in _rows(case, state)]
        tables.append(Table(title, header, rows))
    return tables


if __name__ == "__main__":
    show(measure(*map(int, sys.argv[1:])))
