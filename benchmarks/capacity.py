"""The CPU time of `dunnage capacity` on a large fleet."""

import gc
import sys
from collections.abc import Iterator
from time import process_time

from msgspec.structs import replace

from benchmarks import fleets
from benchmarks.report import Table, show
from dunnage.engine.planners.capacity import Answer, answer
from dunnage.engine.planners.capacity.fit import Fit
from dunnage.engine.planners.capacity.loss import EachLoss, Lost
from dunnage.engine.state import State
from dunnage.runtime.admin.capacity_question import Words, read_question
from dunnage_schemas.model import Node

NODES, WORKLOADS_A_NODE, NODES_A_RACK = 10_000, 10, 40
_NOTHING = Words(None, (), (), (), None, (), None)
QUESTIONS = {
    "--fit cpu=16,memory=64Gi": _NOTHING._replace(fit="cpu=16,memory=64Gi"),
    "--fit cpu=100m": _NOTHING._replace(fit="cpu=100m"),
    "--fit cpu=1,gpu=0.25 --selector zone=a --project team-1": _NOTHING._replace(
        fit="cpu=1,gpu=0.25", selector=["zone=a"], project="team-1"
    ),
    "--lose-each rack": _NOTHING._replace(lose_each="rack"),
    "--lose-each @name": _NOTHING._replace(lose_each="@name"),
    "--lose zone=a": _NOTHING._replace(lose=["zone=a"]),
}


def racked(count: int) -> list[Node]:
    """A rack's nodes are of mixed kinds, and in one zone."""
    nodes = sorted(fleets.nodes(count), key=lambda node: node.labels["zone"])
    return [
        replace(node, labels=node.labels | {"rack": f"{node.labels['zone']}{number // NODES_A_RACK}"})
        for number, node in enumerate(nodes)
    ]


def _result(found: Answer) -> str:
    if isinstance(found, Fit):
        return f"{found.fit:,} fit"
    assert isinstance(found, EachLoss | Lost)
    losses = found.domains if isinstance(found, EachLoss) else [found]
    displaced, stranded = (
        sum(len(each.displaced) for each in losses),
        sum(len(each.stranded) for each in losses),
    )
    return f"{displaced:,} displaced, {stranded:,} stranded"


def _rows(state: State) -> Iterator[tuple[str, str, str]]:
    gc.collect()
    gc.freeze()
    for name, words in QUESTIONS.items():
        began = process_time()
        found = answer(state, read_question(words, str)[0])
        yield f"`{name}`", _result(found), f"{process_time() - began:.2f}"
    gc.unfreeze()


def measure(count: int = NODES) -> list[Table]:
    nodes = racked(count)
    state = fleets.state_of(
        nodes, fleets.running(nodes, fleets.Services().workloads(count * WORKLOADS_A_NODE))
    )
    title = f"Capacity of {count:,} nodes with {len(state.workloads):,} workloads"
    return [Table(title, ["Question", "Answer", "CPU seconds"], list(_rows(state)))]


if __name__ == "__main__":
    show(measure(*map(int, sys.argv[1:])))
