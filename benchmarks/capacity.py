"""The CPU time of `dunnage capacity` on a large fleet, and what failover room costs a placement."""

import gc
import sys
from collections.abc import Iterable, Iterator
from random import Random
from time import process_time

from msgspec.structs import replace

from benchmarks import fleets
from benchmarks.fleets import NOW
from benchmarks.report import Table, show
from dunnage.engine.planners.capacity import Answer, answer
from dunnage.engine.planners.capacity.fit import Fit
from dunnage.engine.planners.capacity.loss import EachLoss, Lost
from dunnage.engine.planners.scheduler import Scheduler
from dunnage.engine.rules import failover
from dunnage.engine.rules.ledger import Ledger
from dunnage.engine.state import State
from dunnage.runtime.admin.capacity_question import Words, read_question
from dunnage_schemas.base import Schema, as_reported
from dunnage_schemas.codec import convert
from dunnage_schemas.inbound import WorkloadRemoval
from dunnage_schemas.model import CapacityReservation, Node, Workload
from dunnage_schemas.policy import Policy

NODES, WORKLOADS_A_NODE, NODES_A_RACK = 10_000, 10, 40
PLACEMENTS, AT_ONCE = 2_000, 100
# The percentages of the services that are protected. The questions are asked at the first, with the last key.
SHARES, KEYS = (10, 30), ("@name", "rack")
QUESTIONS = {
    "--fit cpu=16,memory=64Gi": Words(fit="cpu=16,memory=64Gi"),
    "--fit cpu=100m --project team-1": Words(fit="cpu=100m", project="team-1"),
    "--fit cpu=1,gpu=0.25 --selector zone=a": Words(fit="cpu=1,gpu=0.25", selector=["zone=a"]),
    "--fit cpu=32,memory=128Gi --protected": Words(fit="cpu=32,memory=128Gi", protected=True),
    "--lose-each rack": Words(lose_each="rack"),
    "--lose-each @name": Words(lose_each="@name"),
}


def racked(count: int) -> list[Node]:
    """A rack's nodes are of mixed kinds, and in one zone."""
    nodes = sorted(fleets.nodes(count), key=lambda node: node.labels["zone"])
    return [
        replace(node, labels=node.labels | {"rack": f"{node.labels['zone']}{number // NODES_A_RACK}"})
        for number, node in enumerate(nodes)
    ]


def _reservations(nodes: int) -> Iterator[CapacityReservation]:
    for number in range(5):
        terms = {"count": max(nodes // 100, 1), "requests": {"cpu": 8, "memory": "32Gi"}}
        yield convert({"name": f"launch-{number}", "project": f"team-{number}", **terms}, CapacityReservation)


def _protecting(share: int, workloads: Iterable[Workload]) -> Iterator[Workload]:
    """A service is protected as a whole, and stays so at any larger share."""
    for workload in workloads:
        yield replace(workload, protected=Random(workload.labels["app"]).randrange(100) < share)


def _seconds_to_judge(state: State, ledger: Ledger, events: Iterable[Schema]) -> float:
    began = process_time()
    ledger.judge(state, NOW, events)
    return process_time() - began


def _placement_rate(state: State, ledger: Ledger, workloads: list[Workload]) -> float:
    """The ledger logs each workload, the scheduler decides it, and the ledger judges that decision."""
    gc.collect()
    gc.freeze()
    scheduler, began = Scheduler(), process_time()
    for start in range(0, len(workloads), AT_ONCE):
        ledger.judge(state, NOW, workloads[start : start + AT_ONCE])
        while actions := scheduler.plan(state, NOW).actions:
            assert not ledger.judge(state, NOW, proposals=actions).refusals
    seconds = process_time() - began
    placed = sum(bool(state.workloads[each.name].node) for each in workloads)
    ledger.judge(state, NOW, [WorkloadRemoval(name=each.name) for each in workloads])
    return placed / seconds


def _result(found: Answer) -> str:
    if isinstance(found, Fit):
        return f"{'At least ' if found.at_least else ''}{found.fit:,} fit"
    assert isinstance(found, EachLoss | Lost)
    losses = found.domains if isinstance(found, EachLoss) else [found]
    displaced = sum(len(each.displaced) for each in losses)
    return f"{displaced:,} displaced, {sum(len(each.stranded) for each in losses):,} stranded"


def _answers(state: State) -> Iterator[tuple[str, str, str]]:
    for name, words in QUESTIONS.items():
        began = process_time()
        found = answer(state, read_question(words, str)[0])
        yield f"`{name}`", _result(found), f"{process_time() - began:.2f}"


def measure(count: int = NODES, placements: int = PLACEMENTS) -> list[Table]:
    nodes, services, ledger = racked(count), fleets.Services(), Ledger(NOW)
    state = fleets.state_of(nodes, fleets.running(nodes, services.workloads(count * WORKLOADS_A_NODE)))
    ledger.judge(state, NOW, _reservations(count))
    newcomers, answers, rates = list(services.workloads(placements)), [], []
    _placement_rate(state, ledger, newcomers)
    for share in SHARES:
        reports = _protecting(share, (as_reported(each, Workload) for each in state.workloads.values()))
        ledger.judge(state, NOW, [Policy(), *(each for each in reports if each.protected)])
        arriving = list(_protecting(share, newcomers))
        without = _placement_rate(state, ledger, arriving)
        for key in KEYS:
            seconds = _seconds_to_judge(
                state, ledger, [convert({"failover": [{"topologyKey": key}]}, Policy)]
            )
            covered, rate = len(state.protected.of(1)), _placement_rate(state, ledger, arriving)
            counts = f"{covered:,} of {covered + len(failover.lacking(state)):,}", f"{seconds:.0f}"
            rates.append(
                (f"{share}%", f"`{key}`", *counts, f"{without:,.0f}", f"{rate:,.0f}", f"{rate / without:.0%}")
            )
        answers = answers or list(_answers(state))
    gc.unfreeze()
    header = [
        "Protected",
        "Key",
        "Covered",
        "Seconds to cover",
        "Placements a second without",
        "With",
        "Share",
    ]
    return [
        Table(
            f"Capacity of {count:,} nodes with {len(state.workloads):,} workloads",
            ["Question", "Answer", "CPU seconds"],
            answers,
        ),
        Table("Placements with failover", header, rates),
    ]


if __name__ == "__main__":
    show(measure(*map(int, sys.argv[1:])))
